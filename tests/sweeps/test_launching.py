import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from bnrepro.api.sweeps import run_sweep
from bnrepro.errors import BadInput, Stopped
from bnrepro.runs.folder import RunFolder
from bnrepro.sweeps import local
from bnrepro.sweeps.slurm import _queue, _Resumable, slurm_parameters
from tests.helpers import invoke, logs, rows, write_sweep

GRID = "[settings]\nsteps = 5\n[grid]\nseed = [0, 1]\n"


def test_force_trains_a_shards_runs_again_and_keeps_other_files(idx, no_workers):
    grid, out = write_sweep(GRID), Path("out")
    run_sweep(grid, out=out, data=idx)
    before, notes = logs(out), next(out.glob("*seed-0")) / "notes.txt"
    notes.write_text("mine")
    assert [run_sweep(grid, out=out, data=idx, shard=shard, force=True).trained for shard in (None, "1/2")] == [2, 1]
    assert logs(out) == before and notes.exists()


@pytest.mark.parametrize("name", ["summary.csv", "sweep.json"])
def test_a_file_that_no_sweep_wrote_is_not_overwritten(idx, name):
    Path(name).write_text("run,mine\n")
    with pytest.raises(BadInput, match="not written by a sweep"):
        run_sweep(write_sweep(GRID), out=Path(), data=idx)
    assert Path(name).read_text() == "run,mine\n"


def test_force_removes_nothing_if_any_folder_is_refused(idx, no_workers):
    grid, out = write_sweep(GRID), Path("out")
    run_sweep(grid, out=out, data=idx)
    before = logs(out)
    for folder in (path.parent for path in out.glob("*/run.json")):
        with RunFolder(folder).locked(), pytest.raises(BadInput, match="Another process"):
            run_sweep(grid, out=out, data=idx, force=True)
        assert logs(out) == before


def test_a_run_that_another_sweep_holds_is_waited_for(idx, no_workers, caplog):
    caplog.set_level("INFO")
    grid, out = write_sweep(GRID), Path("out")
    folder = RunFolder(Path(invoke("sweep", grid, "--dry-run", "--data", idx, "--out", out).split()[-1].strip("'")))
    second = threading.Thread(target=run_sweep, args=[grid], kwargs={"out": out, "data": idx})
    with folder.locked():
        second.start()
        while "Waiting for it" not in caplog.text and second.is_alive():
            second.join(0.05)
    second.join()
    assert [row["status"] for row in rows(out, "summary.csv")] == ["finished"] * 2


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(30, 30), ("30", 30), ("4:30", 5), ("04:00:00", 240), ("2-12", 3600), ("1-0:30", 1470), ("1-0:0:1", 1441)],
)
def test_sbatchs_times_become_the_minutes_that_a_requeue_needs(time, minutes):
    assert slurm_parameters({"time": time}, None)["time"] == minutes


def test_cpus_per_gpu_takes_the_place_of_our_default():
    assert [slurm_parameters(table, None).get("cpus_per_task") for table in ({}, {"cpus-per-gpu": 8})] == [1, None]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, ["--cpus-per-task=1"]),
        ({"cpus-per-task": 4, "srun-args": ["--label"]}, ["--cpus-per-task=4", "--label"]),
        ({"additional-parameters": {"cpus-per-task": 8}}, ["--cpus-per-task=8"]),
        ({"cpus-per-gpu": 8}, None),
    ],
)
def test_srun_is_told_the_cpus_too(table, expected):
    assert slurm_parameters(table, None).get("srun_args") == expected


def test_a_job_in_a_hidden_partition_is_seen(monkeypatch):
    def squeue(command, **_):
        return SimpleNamespace(returncode=0, stdout="7_0\n" + "8_0\n" * ("--all" in command))

    monkeypatch.setattr("subprocess.run", squeue)
    assert _queue("name") == {"7_0", "8_0"}


def test_windows_gets_no_more_workers_than_it_can_wait_for(monkeypatch):
    class Worker:
        def __init__(self, gpu):
            self.gpu, self.connection, self.give = gpu, object(), lambda task: None

    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(local, "_Worker", Worker)
    monkeypatch.setattr(local, "_dismiss", lambda _: None)
    monkeypatch.setattr(local, "wait", lambda connections, timeout: pytest.fail(str(len(connections))))
    with pytest.raises(pytest.fail.Exception, match="61"):
        local.run_locally(SimpleNamespace(pending=range(100)), jobs=64)


def test_sigterm_leaves_the_job_alive_for_the_signal_that_requeues_it(monkeypatch):
    def train():
        raise Stopped(signal.SIGTERM)

    monkeypatch.setattr("time.sleep", lambda _: sys.exit("requeued"))  # as submitit's handler does
    with pytest.raises(SystemExit, match="requeued"):
        _Resumable()(SimpleNamespace(train=train))


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("", "--launcher slrum", "Did you mean 'slurm'"),
        ("partiton = 'a'", "", "'partition'"),
        ("time = '4h'", "--launcher slurm", "time is"),
    ],
)
def test_a_dry_run_checks_the_launcher_and_the_slurm_table(table, flags, message):
    with pytest.raises(BadInput, match=message):
        invoke("sweep", write_sweep(f"{GRID}[slurm]\n{table}"), "--dry-run", *flags.split())
