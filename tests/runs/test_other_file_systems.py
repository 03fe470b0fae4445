import errno
import os
from pathlib import Path

import pytest

from bnrepro.api.sweeps import run_sweep
from bnrepro.errors import BadInput
from bnrepro.files import replacing
from bnrepro.runs import folder as folders
from bnrepro.runs.folder import CHECKPOINT, RunFolder
from tests.helpers import write_sweep


@pytest.fixture
def without_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_sweep_stops_waiting_for_a_marker_from_another_node(without_flock, idx, no_workers, monkeypatch):
    run_sweep(write_sweep("[settings]\nsteps = 2\n[grid]\nseed = [0]"), out=Path("out"), data=idx)
    marker, waits = next(Path("out").glob("*seed-0")) / ".lock", []
    marker.write_text("123\nanother-node\n")
    wait = RunFolder.wait_until_free

    def while_time_passes(folder):
        waits.append(folder)
        monkeypatch.setattr(folders, "_SECONDS_OF_SILENCE", 0)
        wait(folder)

    monkeypatch.setattr(RunFolder, "wait_until_free", while_time_passes)
    longer = write_sweep("[settings]\nsteps = 4\n[grid]\nseed = [0]")
    [failure] = run_sweep(longer, out=Path("out"), data=idx).failures.values()
    assert waits and str(marker) in failure
    marker.unlink()
    assert run_sweep(longer, out=Path("out"), data=idx).trained == 1


def test_a_real_lock_is_never_called_abandoned():
    folder = RunFolder(Path("run"))
    with folder.locked():
        os.utime("run/.lock", (0, 0))
        with pytest.raises(BadInput) as refusal, folder.locked():
            pass
    assert ".lock" not in str(refusal.value)


def test_a_checkpoints_temporary_name_is_no_longer_than_its_own_and_is_cleared_away():
    with replacing(Path(CHECKPOINT)) as file:
        partial = Path(file.name)
    partial.touch(), Path(".notes.partial").touch()
    RunFolder(Path()).remove_partial_files()
    assert len(partial.name) <= len(CHECKPOINT) and list(Path().glob(".*.partial")) == [Path(".notes.partial")]
