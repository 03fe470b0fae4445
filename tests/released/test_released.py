"""Each folder here was written by the release that it is named after. `continued` has the logs as that went on."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import bnrepro
from bnrepro.api.sweeps import run_sweep
from bnrepro.figures.evaluate import evaluate
from bnrepro.figures.evaluations import best_comparison
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import Execution
from bnrepro.runs.groups import group_runs
from bnrepro.runs.loop import train
from bnrepro.runs.run import Run
from tests.helpers import logs, write_photos, write_sweep

RUNS = Path("results/runs")
IN_FP32 = Execution(device="cpu", threads=1, precision="fp32")
FORMER_BN_X5 = {"init": "xavier", "warmup": 0, "lr": 0.0075, "side_tower": False}


def copy(release):
    shutil.copytree(Path(__file__).with_name(release) / "runs", RUNS)


@pytest.fixture
def photos():
    return write_photos(Path("photos"), suffix="bmp")  # a PNG's bytes, and so the fingerprint, depend on zlib


def assert_went_on_as_released(release, folder):
    expected = pd.read_csv(Path(__file__).with_name(release) / "continued" / f"{folder.name}.csv")
    logged = pd.read_csv(folder / "metrics.csv")
    # Batch Renorm cancels the bias before it, which Adam then moves by rounding alone. The percentiles show that.
    loose = ["p15", "p50", "p85"] if "renorm" in folder.name else []
    pd.testing.assert_frame_equal(logged.drop(columns=loose), expected.drop(columns=loose), atol=1e-3, rtol=0)
    pd.testing.assert_frame_equal(logged[loose], expected[loose], atol=0.03, rtol=0)
    assert pd.read_csv(folder / "timing.csv")["step"].iloc[-1] == expected["step"].iloc[-1]


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("0.1.0", {"preset": "plain", "eval_every": 60, "bn": True}),
        ("0.1.0", {"preset": "plain", "eval_every": 60, "engine": "torch", "lr": 0.5}),
        ("0.2.0", {"preset": "plain", "bn": True, "depth": 1}),
        ("0.2.0", {"bn": True, "depth": 1, "batch_size": 4, "eval_every": 20}),
    ],
)
def test_mnist_runs_continue(idx, release, values, caplog):
    copy(release)
    caplog.set_level("INFO")
    assert_went_on_as_released(release, train(MnistSettings(steps=130, **values), idx))
    assert "Resuming" in caplog.text


@pytest.mark.parametrize("left_by_a_later_release", [{}, {"training_seconds": None}])
def test_the_clock_of_a_run_from_0_1_goes_on_from_its_whole_time(idx, left_by_a_later_release):
    copy("0.1.0")
    [file] = RUNS.glob("mnist-bn_*/run.json")
    record = json.loads(file.read_text())
    record["timings"] |= {"seconds": 1000.0, **left_by_a_later_release}
    file.write_text(json.dumps(record))
    run = Run.open(train(MnistSettings(steps=130, preset="plain", eval_every=60, bn=True), idx))
    assert run.timing.index[0] > record["steps_done"] and run.timing["seconds"].min() >= 1000


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_inception_run_continues(photos, release, caplog):
    copy(release)
    caplog.set_level("INFO")
    tiny = {"width": 0.01, "image_size": 32, "batch_size": 4, "activation": "sigmoid"}
    settings = InceptionSettings(variant="bn-x5", steps=6, eval_every=2, **tiny, **FORMER_BN_X5)
    assert_went_on_as_released(release, train(settings, photos, None, IN_FP32))
    assert "Resuming" in caplog.text


TINY = {"width": 0.01, "image_size": 32, "batch_size": 4, "activation": "sigmoid", "eval_every": 2, "steps": 6}
AS_IN_THE_CHANGELOG = {"side_tower": False, "lrn_alpha": 0.0001, "pixel_unit": 63.75}


@pytest.mark.parametrize(
    "settings",
    [
        MnistSettings(bn=True, depth=1, steps=130),  # 0.3 tagged its name, and that of BN-x5, with a digest
        MnistSettings(preset="plain", norm="renorm", depth=1, width=8, optimizer="adam", steps=130),
        LstmSettings(bn=True, width=4, steps=6, eval_every=2),
        InceptionSettings(variant="bn-x5", **TINY, **AS_IN_THE_CHANGELOG),
        InceptionSettings(variant="inception", preset="paper", dropout=0.0, **TINY, **AS_IN_THE_CHANGELOG),
    ],
    ids=lambda settings: settings.base_name,
)
def test_a_run_from_0_3_is_found_without_out_and_continues(settings, idx, photos, caplog):
    copy("0.3.0")
    caplog.set_level("INFO")
    data = photos if isinstance(settings, InceptionSettings) else idx
    assert_went_on_as_released("0.3.0", train(settings, data, None, IN_FP32))
    assert "Resuming" in caplog.text


def test_folders_from_0_3_open_and_say_whose_defaults_they_have(idx, no_workers):
    copy("0.3.0")
    assert [run.status for run in find().runs] == ["finished"] * 8
    caption = " ".join(bnrepro.plot("fig2", where="preset=small").get_supxlabel().split())
    assert "side tower" in caption and "bnrepro 0.3" in caption
    small = group_runs(find(where=["preset=small"]).runs)
    assert {(group.former_release, group.facts["side_tower"]) for group in small} == {("0.3", False)}
    grid = write_sweep("[settings]\nsteps = 1\ndepth = 1\nwidth = 4\n[grid]\nbn = [false, true]")
    assert run_sweep(grid, data=idx).trained == 0


def test_an_ensemble_opens_and_keeps_its_folder(photos):
    copy("0.1.0")
    assert best_comparison(find()).ensemble[1].top1 == pytest.approx(4 / 15)
    result = evaluate(sorted(RUNS.glob("bn-x5*")), data=photos, execution=IN_FP32)
    assert (Path(result["saved_in"]).name, result["top1"]) == ("ensemble-of-2_4e6bcea8", pytest.approx(4 / 15))


@pytest.mark.parametrize("force", [False, True])
def test_todays_defaults_train_beside_a_run_that_has_their_name(idx, force):
    copy("0.2.0")
    before = logs(RUNS)
    for _ in range(2):
        bnrepro.train_mnist(bn=True, depth=1, steps=5, data=idx, force=force)
        bnrepro.train_lstm(bn=True, width=4, steps=3, data=idx, force=force)
    after = logs(RUNS)
    assert before.items() <= after.items() and len({path.parent for path in after.keys() - before.keys()}) == 2


def test_a_sweep_goes_on_with_the_plain_preset_and_trains_beside_without_it(idx, no_workers):
    copy("0.2.0")
    grid = "[settings]\n{}steps = 1\ndepth = 1\nwidth = 4\n[grid]\nbn = [false, true]"
    assert run_sweep(write_sweep(grid.format('preset = "plain"\n')), data=idx).trained == 0
    assert run_sweep(write_sweep(grid.format("")), data=idx, force=True).trained == 2
    assert sorted(run.settings.preset for run in find([RUNS / "grid"]).runs) == ["paper"] * 2 + ["plain"] * 2


def test_every_kind_of_folder_opens_and_keeps_its_figures():
    copy("0.2.0")
    assert {run.status for run in find().runs} == {"finished"} and len(find().runs) == 13
    assert "bnrepro 0.2" in " ".join(bnrepro.plot("fig2").get_supxlabel().split())
    assert "no warm-up" in " ".join(bnrepro.plot("race").get_supxlabel().split())
    assert bnrepro.plot("activations", RUNS / "tracked").axes[0].lines
