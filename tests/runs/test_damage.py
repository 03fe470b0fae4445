"""Damaged files, awkward systems, and TensorBoard."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bnrepro import files
from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs import loop
from bnrepro.runs.folder import CHECKPOINT
from tests.helpers import COMMAND, rows
from tests.runs.test_loop import Counter, train


@pytest.mark.parametrize("place", [0, 0.01, 0.5, 0.9])
def test_a_checkpoint_with_a_zeroed_block_is_refused(idx, place):
    checkpoint = loop.train(MnistSettings(steps=5), idx) / CHECKPOINT
    with checkpoint.open("r+b") as file:
        file.seek(int(place * checkpoint.stat().st_size))
        file.write(bytes(512))
    with pytest.raises(BadInput, match=r"checkpoint.*--force"):
        loop.train(MnistSettings(steps=9), idx)


def test_a_file_that_a_reader_holds_for_a_moment_is_still_replaced(monkeypatch):
    refusals, replace = [PermissionError(errno.EACCES, "Access is denied")] * 3, Path.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    assert train().status == "finished" and not refusals


@pytest.mark.posix
def test_a_file_system_without_locks_is_not_taken_for_a_busy_folder(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(BadInput, match="No locks available"):
        train()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: 9 bytes")])
def test_running_out_of_memory_is_explained(error):
    def allocate(_):
        raise error

    with pytest.raises(RunFailed, match=r"(?s)Out of memory.*--batch-size"):
        train(trainer=Counter(allocate))


def test_a_cut_off_kernel_cache_is_compiled_again():
    Path("tiny.py").write_text(
        "from bnrepro.models.simd.jit import kernel\n@kernel\ndef f(x):\n    return x + 1\nprint(f(1))"
    )
    for suffix in ("none", "nbc", "nbi"):
        for file in Path("cache").rglob(f"*.{suffix}"):
            file.write_bytes(file.read_bytes()[:50])
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path("cache").resolve())}
        assert subprocess.run([sys.executable, "tiny.py"], env=environment, capture_output=True).stdout.strip() == b"2"
        assert [file.stat().st_size > 50 for file in Path("cache").rglob("*.nb?")] == [True, True]


@pytest.mark.posix
@pytest.mark.parametrize("how", ["2>&-", "2>/dev/full", "pipe"])
def test_a_closed_stderr_stops_nothing(idx, how):
    if how == "2>/dev/full" and not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    loop.train(MnistSettings(steps=1), idx, Path("run"))  # so that there is something to say before training
    reader, writer = os.pipe()
    os.close(reader)
    command = [
        "sh",
        "-c",
        f'"$@" {how.replace("pipe", "")}',
        "sh",
        *COMMAND,
        "train-mnist",
        "--steps",
        "5",
        "--data",
        idx,
        "--out",
        "run",
    ]
    assert subprocess.run(command, stderr=writer, stdout=subprocess.PIPE).returncode == 0
    os.close(writer)
    assert rows("run")[-1]["step"] == "5"


def test_tensorboard_has_the_csvs_numbers_once_each_after_a_resume(idx):
    for steps, tensorboard in ((30, True), (70, False), (120, True), (130, True), (130, True)):
        folder = loop.train(MnistSettings(steps=steps), idx, tensorboard=tensorboard)
        if not tensorboard:
            continue
        events = EventAccumulator(str(folder / "tensorboard"), {"tensors": 0}, purge_orphaned_data=False).Reload()
        for column in rows(folder)[0].keys() - {"step"}:
            expected = [(int(row["step"]), pytest.approx(float(row[column]))) for row in rows(folder) if row[column]]
            assert [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(column)] == expected


def test_without_tensorboard_the_flag_is_refused_first(idx, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(BadInput, match="pip install"):
        loop.train(MnistSettings(), idx, tensorboard=True)
    assert not Path("results").exists()
