import errno
import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from bnrepro import machine
from bnrepro.errors import BadInput, RunFailed, Stopped
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.trainer import DataRecord, Measurement
from bnrepro.runs import writer
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.groups import group_runs
from bnrepro.runs.loop import train_run
from bnrepro.runs.run import Run
from tests.helpers import logs, rows

DATA = DataRecord(name="toy", fingerprint="aaaa", classes=2, training_images=1, evaluated_images=1)
RUN = Path("run")


class Counter:
    """Its one weight counts the steps taken, and step n has the loss n."""

    stride = 30

    def __init__(self, on_advance=None, diverges_at=None):
        self.weight, self.execution = np.zeros(1), {}
        self.on_advance, self.diverges_at = on_advance, diverges_at

    def advance(self, step, count):
        if self.on_advance:
            self.on_advance(step)
        self.weight += count
        return np.array([math.inf if n == self.diverges_at else n for n in range(step + 1, step + count + 1)])

    def measure(self, step):
        return Measurement(self.weight[0] / 10_000, 1.0, percentiles={3: np.array([[0, 1, self.weight[0]]])})

    def state(self):
        return {"weight": self.weight}

    def restore(self, state):
        self.weight = state["weight"].copy()

    def close(self):
        pass


def train(path=RUN, trainer=None, data=DATA, force=False, **values):
    train_run(path, MnistSettings(**{"steps": 1100} | values), data, lambda: trainer or Counter(), force)
    return RunFolder(path).read_record()


def undisturbed():
    train(Path("undisturbed"))
    return logs("undisturbed")


def edit_record(**changes):
    (RUN / "run.json").write_text(json.dumps(json.loads((RUN / "run.json").read_text()) | changes))


def test_rows_and_their_mean_training_loss():
    assert train().status == "finished"
    assert [(row["step"], row["train_loss"]) for row in rows(RUN)] == [
        *(("0", ""), ("50", "25.5"), ("100", "75.5"), ("200", "150.5")),
        *(("500", "350.5"), ("1000", "750.5"), ("1100", "1050.5")),
    ]


def test_a_continued_run_is_the_longer_run():
    for steps in (70, 500, 730, 1100):
        train(steps=steps)
    assert logs(RUN) == undisturbed()


def test_a_finished_run_is_left_alone():
    train()
    before = {path: path.stat().st_mtime_ns for path in RUN.iterdir()}
    for steps in (1100, 10):
        assert train(trainer=Counter(pytest.fail), steps=steps).steps_done == 1100
    assert {path: path.stat().st_mtime_ns for path in RUN.iterdir()} == before


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_next_call_resumes(number):
    handler = signal.getsignal(number)
    with pytest.raises(Stopped) as stopped:
        train(trainer=Counter(lambda step: step == 230 and signal.raise_signal(number)))
    record = RunFolder(RUN).read_record()
    assert (stopped.value.exit_status, record.status, record.steps_done) == (128 + number, "interrupted", 260)
    assert signal.getsignal(number) == handler
    with pytest.raises(BadInput, match="already at step 260"):
        train(steps=100)
    train(trainer=Counter(lambda step: step < 260 and pytest.fail("a step was taken again")))
    assert logs(RUN) == undisturbed()


@pytest.mark.parametrize("writes_that_work", [0, 1, 2, 3, 4, 9, 10, 11, 12, 60])
def test_a_full_disk_at_any_write_is_resumable(monkeypatch, writes_that_work):
    left, fsync = iter(range(writes_that_work)), os.fsync

    def filling_up(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="No space left"):
        patch.setattr(writer, "_LONGEST_WAIT", 0)
        patch.setattr(writer, "_SHORTEST_WAIT", 0)
        patch.setattr(os, "fsync", filling_up)
        train()
    if rows(RUN):
        with (RUN / "metrics.csv").open("a") as file:
            file.write("999,0.")
    assert train().status == "finished"
    assert logs(RUN) == undisturbed() and not list(RUN.glob("*.partial"))


def test_divergence_is_a_result_that_is_not_tried_again():
    for trainer in (Counter(diverges_at=123), Counter(pytest.fail)):
        record = train(trainer=trainer)
        assert (record.status, record.steps_done, rows(RUN)[-1]["step"]) == ("diverged", 123, "100")


def test_another_run_in_the_folder_is_refused_and_force_replaces_only_its_files():
    train()
    (RUN / "notes.txt").write_text("mine")
    with pytest.raises(BadInput, match=r"lr is 0\.12 there and 0\.5 here"):
        train(lr=0.5)
    with pytest.raises(BadInput, match="the data is toy"):
        train(data=DATA.model_copy(update={"fingerprint": "bbbb"}))
    assert train(lr=0.5, steps=60, force=True).settings.lr == 0.5
    assert len(rows(RUN)) == 3 and (RUN / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_record(format_version=2), "format_version 2"),
        (lambda: edit_record(numerics_version=0), "numerics_version is 0"),
        (lambda: (RUN / "run.json").write_text("{"), "Cannot read"),
        (lambda: (RUN / "run.json").unlink(), "no run.json"),
        (lambda: (RUN / "checkpoint.safetensors").unlink(), "no checkpoint"),
        (lambda: (RUN / "checkpoint.safetensors").write_text("x"), "Cannot read"),
        (
            lambda: (RUN / "metrics.csv").write_bytes((RUN / "metrics.csv").read_bytes().replace(b"\n", b"\r\n")),
            "was changed",
        ),
    ],
)
def test_a_run_that_cannot_go_on_is_refused_and_loses_nothing(damage, message):
    train()
    damage()
    before = logs(RUN)
    with pytest.raises(BadInput, match=message):
        train(steps=2000)
    assert logs(RUN) == before


def test_a_setting_that_an_older_run_lacks_takes_the_value_of_its_release():
    train(preset="plain")
    edit_record(settings={"steps": 1100})
    assert train(steps=1200, preset="plain").settings == MnistSettings(
        steps=1200, lr=0.1, init_std=0.1, percentiles="test"
    )


def test_force_leaves_another_tools_files_alone():
    RUN.mkdir()
    (RUN / "metrics.csv").write_text("theirs")
    with pytest.raises(BadInput, match=r"no run\.json"):
        train(force=True)
    assert (RUN / "metrics.csv").read_text() == "theirs"


def test_the_lock_keeps_two_processes_apart():
    with RunFolder(RUN).locked():
        assert RunFolder(RUN).is_live()
        with pytest.raises(BadInput, match="Another process"):
            train()
    assert not RunFolder(RUN).is_live()


def test_runs_at_once_share_the_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    with machine.using_a_core():
        assert machine.share_of_cores() == 8
        with machine.using_a_core(), machine.using_a_core():
            assert machine.share_of_cores() == 2
        assert machine.share_of_cores() == 8


def test_a_run_that_goes_on_in_another_precision_records_both():
    for steps, precision in ((100, "bf16"), (200, "fp32"), (300, "fp32")):
        trainer = Counter()
        trainer.execution = {"precision": precision}
        record = train(trainer=trainer, steps=steps)
    assert record.precisions == {"bf16", "fp32"}
    assert "mixing bf16 and fp32" in describe_data(group_runs([Run.open(RUN)]))
