import itertools
import json
import logging
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.inception.backend import choose_backend
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.feed import Feed
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.trainer import ProcessGroup
from bnrepro.runs.execution import Execution
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train
from tests.helpers import ROOT, TINY_FLAGS, TINY_INCEPTION, invoke, logs, rows, start, wait_until, write_photos

ON_CPU = Execution(device="cpu", threads=1)


def tiny(variant="bn-baseline", **values):
    return InceptionSettings(variant=variant, **TINY_INCEPTION | values)


@pytest.mark.parametrize(
    "values",
    [
        {"staleness": 4},
        {"preset": "paper"},
        pytest.param({"batch_size": 32, "staleness": 4}, marks=pytest.mark.xdist_group("inception kernels")),
    ],
)
def test_resumed_with_other_workers_and_moved_data_gives_the_same_bytes(photos, values):
    settings = tiny(steps=14, eval_every=5, **values)
    whole = train(settings, photos, Path("whole"), Execution(device="cpu", threads=1, workers=0))
    for steps, workers in ((3, 1), (10, 3), (14, 2)):
        photos = photos.rename(f"moved {steps}")
        parts = train(settings.replace(steps=steps), photos, None, Execution(device="cpu", threads=1, workers=workers))
    assert logs(parts) == logs(whole)
    assert RunFolder(parts).read_record().execution["engine"] == ("fused" if "batch_size" in values else "torch")
    assert (rows(parts)[-1]["examples"], rows(parts)[-1]["evaluated"]) == (str(14 * settings.batch_size), "15")


def kill_at_its_first_checkpoint(*flags):
    process = start(*flags)
    wait_until(Path("killed/checkpoint.safetensors").exists)
    process.kill()
    process.communicate()


def test_killed_and_resumed_gives_the_same_bytes(photos, caplog):
    flags = ["imagenet-variant", "bn-baseline", *TINY_FLAGS, "--preset", "paper", "--data", photos, "--out", "killed"]
    flags += ["--steps", 80, "--eval-every", 10]
    kill_at_its_first_checkpoint(*flags, "--workers", 2)
    with caplog.at_level(logging.INFO, "bnrepro"):
        invoke(*flags, "--workers", 0)
    assert "Resuming" in caplog.text
    assert logs("killed") == logs(train(tiny(preset="paper", steps=80, eval_every=10), photos, None, ON_CPU))


@pytest.mark.xdist_group("inception kernels")
def test_it_learns(photos):
    folder = train(tiny("bn-x5", batch_size=32, steps=100), photos, None, ON_CPU)
    assert float(rows(folder)[-1]["accuracy"]) > 0.9


def test_a_disk_that_goes_away_fails_the_run_resumably(photos):
    settings, hidden = tiny(preset="paper", steps=12), Path("unplugged")

    def unplug(progress):
        if progress.done == 2:
            photos.rename(hidden)

    with pytest.raises(RunFailed, match="Cannot read"):
        train(settings, photos, Path("run"), ON_CPU, progress=unplug)
    assert RunFolder(Path("run")).read_record().status == "failed"
    train(settings, hidden, Path("run"), ON_CPU)
    assert logs("run") == logs(train(settings, hidden, None, ON_CPU))


def test_overflow_is_divergence(photos):
    folder = train(tiny("inception", lr=1e9, steps=30), photos, None, ON_CPU)
    assert RunFolder(folder).read_record().status == "diverged"


@pytest.mark.parametrize(
    ("execution", "message"),
    [({"device": "cuda"}, "no device cuda"), ({"engine": "fused"}, "needs a batch-size of 32")],
)
def test_what_the_machine_cannot_do_is_refused_before_any_work(execution, message):
    with pytest.raises(BadInput, match=message):
        train(tiny(), Path("not even looked for"), None, Execution(**execution))
    assert not Path("results").exists()


def can_isolate_the_network():
    return shutil.which("unshare") and not subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode


@pytest.mark.skipif(not can_isolate_the_network(), reason="torchrun listens on every interface, so needs unshare")
def test_two_processes_train_resume_and_end_with_equal_weights(photos):
    script = ROOT / "tests" / "models" / "inception" / "under_torchrun.py"
    finished = subprocess.run(
        ["unshare", "-rn", sys.executable, script, "launch", photos], capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr
    first, second = (torch.load(f"weights-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert logs("resumed") == logs("whole")
    last = rows("whole")[-1]
    assert (last["step"], last["examples"], last["evaluated"]) == ("6", "48", "15")
    assert json.loads(Path("whole/run.json").read_text())["settings"]["processes"] == 2
    assert finished.stdout.count("finished at step 6") == 1


def test_held_out_images_reach_no_training_batch_and_are_the_same_for_every_seed(photos):
    held = []
    for seed in (0, 1):
        settings = tiny(holdout=6, seed=seed, distortion=0.0)
        images, record = open_images(photos, settings, 0)
        held.append(set(images.validation.files))
        assert (record.training_images, record.evaluated_images) == (30, 6) and not held[-1] & set(images.train.files)
        feed = Feed(settings, images, torch.device("cpu"), 0)
        # Paint the held-out images white in the array that both splits share. No other is nearly as bright.
        pixels = feed.train_squares.pixels.copy()
        pixels[feed.validation_squares.rows] = 255
        feed.train_squares, feed.validation_squares = (
            replace(s, pixels=pixels) for s in (feed.train_squares, feed.validation_squares)
        )
        assert all(batch.min() > 1.9 for batch, _ in feed.validation())
        assert all(batch.flatten(1).mean(1).max() < 1 for batch, _ in itertools.islice(feed.training(0), 30))
    assert held[0] == held[1]


def test_killed_with_a_holdout_and_a_decay_it_resumes_and_its_clock_keeps_counting(photos):
    flags = ["imagenet-variant", "bn-x5", *TINY_FLAGS, "--data", photos, "--out", "killed", "--holdout", 6]
    flags += ["--decay-steps", 40, "--steps", 80, "--eval-every", 10]
    kill_at_its_first_checkpoint(*flags)
    invoke(*flags)
    whole = train(tiny("bn-x5", holdout=6, decay_steps=40, steps=80, eval_every=10), photos, None, ON_CPU)
    assert logs("killed") == logs(whole) and float(rows(whole)[-1]["lr"]) == pytest.approx(0.075 * 81 / 300 / 100)
    timing = rows("killed", "timing.csv")
    assert [row["step"] for row in timing] == [row["step"] for row in rows(whole)]
    assert all(float(a["seconds"]) < float(b["seconds"]) for a, b in itertools.pairwise(timing))


def trainer_for(settings, data):
    return InceptionTrainer(
        settings, open_images(data, settings, 0)[0], choose_backend(ON_CPU, settings), ProcessGroup()
    )


def test_top_5_counts_the_five_highest_scores():
    with closing(trainer_for(tiny(), write_photos(Path("seven"), 2, 1, classes="abcdefg"))) as trainer:
        trainer.engine.predict = lambda images: torch.arange(7.0).expand(len(images), 7)
        measured = trainer.measure(0)
    assert (measured.accuracy, measured.columns["top5"]) == (1 / 7, 5 / 7)


def test_only_convolution_and_linear_weights_get_l2(photos):
    with closing(trainer_for(tiny(), photos)) as trainer:
        decays = {
            (p.dim() > 1, group["weight_decay"])
            for group in trainer.optimizer.sgd.param_groups
            for p in group["params"]
        }
    assert decays == {(True, 2e-4), (False, 0)}


@pytest.mark.xdist_group("inception kernels")
def test_joined_parameters_take_the_steps_that_separate_ones_do(photos):
    settings = tiny("bn-x5-sigmoid", batch_size=32, lr=0.01, weight_decay=1.0)
    images, states = open_images(photos, settings, 0)[0], []
    for engine in ("torch", "fused"):
        backend = choose_backend(Execution(device="cpu", threads=1, engine=engine, precision="fp32"), settings)
        with closing(InceptionTrainer(settings, images, backend, ProcessGroup())) as trainer:
            trainer.advance(0, 3)
            states.append({name: each for name, each in trainer.state().items() if "num_batches" not in name})
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)
