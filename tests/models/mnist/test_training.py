import signal
from functools import cache
from pathlib import Path

import pytest

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.folder import CHECKPOINT, RunFolder
from bnrepro.runs.loop import train
from tests.helpers import bnrepro, logs, rows, start, wait_until


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    return cache(lambda bn: train(MnistSettings(bn=bn), out=tmp_path_factory.mktemp("default")))


@pytest.mark.xdist_group("default runs")
@pytest.mark.parametrize(("bn", "least"), [(False, 0.96), (True, 0.97)])
def test_the_default_run_reaches_its_accuracy(default_run, bn, least):
    last = rows(default_run(bn))[-1]
    assert last["step"] == "50000" and float(last["accuracy"]) > least


@pytest.mark.xdist_group("default runs")
@pytest.mark.posix
def test_killed_at_several_moments_and_resumed_gives_the_same_bytes(default_run):
    flags = ["train-mnist", "--bn", "--steps", 24_000, "--out", "killed"]
    checkpoint = Path("killed") / CHECKPOINT
    moments = [
        (signal.SIGKILL, lambda: rows("killed")),
        (signal.SIGKILL, lambda: len(rows("killed")) > 8),
        (signal.SIGTERM, lambda: len(rows("killed")) > 14),
        (signal.SIGINT, lambda: len(rows("killed")) > 20),
        (signal.SIGKILL, lambda: checkpoint.exists() and len(rows("killed")) > 26),
    ]
    for number, reached in moments:
        process = start(*flags)
        wait_until(reached)
        process.send_signal(number)
        _, messages = process.communicate()
        assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in messages
    assert "Resuming" in bnrepro(*flags).stderr
    killed, whole = logs("killed"), logs(default_run(True))
    assert killed == {name: log[: log.index(b"\n24500,") + 1] for name, log in whole.items()}


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_neither_evaluating_nor_resuming_changes_the_weights(idx, engine):
    settings = MnistSettings(bn=True, steps=90, dropout=0.1, noise=0.1, engine=engine)
    train(settings.replace(steps=33, eval_every=7), idx)
    often, seldom = (RunFolder(train(settings.replace(eval_every=n), idx)).read_trained()[2] for n in (7, 500))
    assert all((often[name] == seldom[name]).all() for name in often if not name.startswith("pooled"))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_overflow_is_recorded_as_divergence(idx, engine):
    folder = train(MnistSettings(bn=True, lr=1e30, steps=300, engine=engine), idx)
    assert RunFolder(folder).read_record().status == "diverged"


def test_held_out_images_are_not_trained_on(idx):
    data = RunFolder(train(MnistSettings(steps=1, holdout=40), idx)).read_record().data
    assert (data.training_images, data.evaluated_images) == (200, 40)
    for values in ({"holdout": 40, "train_size": 201}, {"batch_size": 241}):
        with pytest.raises(BadInput, match="training images"):
            train(MnistSettings(**values), idx, Path("refused"))
    assert not Path("refused").exists()
