from pathlib import Path

import pytest

from bnrepro.api.sweeps import run_sweep
from bnrepro.claims.catalogue import SWEEPS
from bnrepro.claims.suites import SUITES
from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.sweeps.grid import Sweep, read_grid

MNIST = 'command = "train-mnist"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MNIST + "[grid]\ninit-sdt = [1]", "Did you mean 'init-std'"),
        (MNIST + "[gird]\nlr = [1]", "Did you mean 'grid'"),
        (MNIST + "lr = 1", r"under \[settings\]"),
        ('command = "train_mnist"', "Did you mean 'train-mnist'"),
        (MNIST + "[grid]\nsteps = [1, 2]", "cannot be a grid key"),
        (MNIST + '[grid]\nlr = ["fast"]', "lr is 'fast'"),
        (MNIST + "[grid]\nlr = [1]\nLR = [2]", "'lr' is given twice"),
        (MNIST + "[grid]\nseed = [1.5]", "seed is 1.5"),
        (MNIST + "[grid]\nlr = []", "takes a list"),
        (MNIST + "[settings]\nlr = [0.1, 1]", "takes one value"),
        (MNIST + "[grid]\nlr = [1, 1.0]", "twice"),
        (MNIST + "[settings]\nlr = 1\n[grid]\nlr = [2]", "both"),
        (MNIST + "[grid]\nseed = [true]", "seed is True"),
        (MNIST + "[grid]\nbn = [false, true]\nbatch-size = [2, 1]", "at bn=true batch-size=1: BN needs"),
        (MNIST + "[grid]\ntrain-size = [100, 70000]", "only 60,000"),
        (
            MNIST + f"[grid]\nseed = {list(range(2000))}\nlr = {list(range(2000))}\nunit = {list(range(99))}",
            "limit is 10,000",
        ),
        (MNIST + "[grid]\nbn = [yes]", "as TOML"),
        ('command = "imagenet-variant"\n[grid]\nvariant = ["bn-x5", "bn-x3"]', "Did you mean 'bn-x30'"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_is_written(text, message):
    Path("sweep.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        run_sweep("sweep.toml")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    "typed",
    [
        '[Settings]\nSteps = 2000\nBN = true\nActivation = "ReLU"\n[GRID]\nLR = [0.1, 1]\n"Batch Size" = [10]',
        '[grid]\nsteps = 2e3\nbn\xa0= True\nactivation = "relu"\nlr = [0.1, 1]\nBatch_Size = 10',
        '[settings]\nsteps = "2000"\nbn = "true"\nactivation = ["relu"]\nbatch-size = "10"\n[grid]\nlr = ["0.1", "1"]',
    ],
)
def test_a_sweep_reads_the_same_however_it_was_typed(typed):
    Path("sweep.toml").write_text(MNIST + typed, encoding="utf-8")
    grid = read_grid(Path("sweep.toml"))
    expected = [MnistSettings(steps=2000, bn=True, activation="relu", batch_size=10, lr=lr) for lr in (0.1, 1.0)]
    assert [job.settings for job in grid.jobs] == expected and grid.varying == ["lr"]


def test_a_file_saved_on_windows_reads_the_same():
    Path("sweep.toml").write_bytes(
        ("\ufeff" + MNIST + "[grid]\nbn = [false, true]\nseed = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n")
        .replace("\n", "\r\n")
        .encode()
    )
    assert read_grid(Path("sweep.toml")).jobs == SWEEPS["fig1"].expanded().jobs


def preview(name, shard=None):
    return run_sweep(name, shard=shard, dry_run=True).commands


def test_shards_share_out_the_grid_exactly():
    parts = [job for index in (1, 2, 3) for job in preview("fig1", f"{index}/3")]
    assert len(parts) == len(preview("fig1")) > 3 and set(parts) == set(preview("fig1"))
    for shard in ("0/3", "4/3", "1", ""):
        with pytest.raises(BadInput, match="I/N"):
            preview("fig1", shard)


def test_the_suites_run_every_shipped_sweep_that_a_claim_reads():
    sweeps = {name: {need for need in needs if isinstance(need, Sweep)} for name, needs in SUITES.items()}
    only_chose_settings = {"accuracy-trials", "learning-rate-holdout"}
    expected = {name for name in SWEEPS if "race-" not in name} - only_chose_settings
    assert {sweep.name for sweep in sweeps["all"] | sweeps["fig3"]} == expected
    assert [sweep.name for sweep in sweeps["fig1"]] == ["fig1"]
    assert (
        sweeps["inception"]
        == {sweep for sweep in sweeps["all"] if sweep.on_photographs}
        == sweeps["all"] - sweeps["mnist"]
    )


def test_a_file_nested_too_deeply_is_refused():
    Path("deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(BadInput, match="Cannot read"):
        read_grid(Path("deep.toml"))
