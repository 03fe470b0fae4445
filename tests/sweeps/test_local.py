import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from bnrepro.api.sweeps import run_sweep
from tests.helpers import bnrepro, logs, rows, start, wait_until, write_idx

GRID = 'command = "train-mnist"\n[settings]\nsteps = 2000\ndata = "{}"\n[grid]\nbn = [false, true]\nseed = [0, 1]\n'


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The file, and the CSVs of one undisturbed call."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "grid.toml").write_text(GRID.format(write_idx(folder / "idx").as_posix()))
    assert bnrepro("sweep", folder / "grid.toml", "--jobs", 2, "--out", folder / "whole").returncode == 0
    return folder / "grid.toml", logs(folder / "whole")


pytestmark = pytest.mark.xdist_group("sweep")


def living(process, pattern="."):
    """The processes in the sweep's group that are not just waiting to be reaped."""
    found = subprocess.run(["pgrep", "-g", str(process.pid), "-r", "R,S,D", "-f", pattern], capture_output=True)
    return list(map(int, found.stdout.split()))


def test_joined_shards_give_the_same_bytes_and_train_nothing(sweep, no_workers):
    file, whole = sweep
    for index in (1, 2, 3):
        assert run_sweep(file, out=Path(f"shard{index}"), jobs=1, shard=f"{index}/3").summary is None
        shutil.copytree(f"shard{index}", "joined", dirs_exist_ok=True)
    assert len({Path(f"shard{index}/sweep.json").read_bytes() for index in (1, 2, 3)}) == 1
    assert run_sweep(file, out=Path("joined")).trained == 0
    assert logs("joined") == whole
    summary = rows("joined", "summary.csv")
    assert [(row["bn"], row["seed"], row["status"]) for row in summary] == [
        (bn, seed, "finished") for bn in ("false", "true") for seed in "01"
    ]
    assert float(summary[0]["final_accuracy"]) == float(rows(Path("joined") / summary[0]["run"])[-1]["accuracy"])


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
@pytest.mark.parametrize(
    ("disturb", "status"),
    [
        (lambda process: process.kill(), -9),
        (lambda process: process.terminate(), 143),
        (lambda process: os.killpg(process.pid, signal.SIGINT), 130),
        (lambda process: os.kill(living(process, "spawn_main")[0], signal.SIGKILL), 1),
    ],
    ids=["kill", "terminate", "ctrl-c", "kill a worker"],
)
def test_a_disturbed_sweep_leaves_no_worker_and_finishes_on_the_next_call(sweep, disturb, status, no_workers):
    file, whole = sweep
    process = start("sweep", file, "--jobs", 2, "--out", "out")
    wait_until(lambda: list(Path("out").glob("*/metrics.csv")))
    disturb(process)
    _, messages = process.communicate()
    assert process.returncode == status and "Traceback" not in messages
    wait_until(lambda: not living(process), seconds=10)
    assert run_sweep(file, out=Path("out"), jobs=1).trained > 0
    assert logs("out") == whole


def test_one_failure_does_not_stop_the_others(sweep):
    file, whole = sweep
    blocked = Path("out") / min(path.parent for path in whole if path.parent.name)
    blocked.parent.mkdir()
    blocked.write_text("in the way")
    finished = bnrepro("sweep", file, "--jobs", 1, "--out", "out")
    assert finished.returncode == 1 and blocked.name in finished.stderr
    assert sorted(row["status"] for row in rows("out", "summary.csv")) == ["failed", "finished", "finished", "finished"]


def test_an_inception_sweep_describes_its_data_once(photos):
    settings = "steps = 2\nwidth = 0.0625\nimage-size = 32\nbatch-size = 4\ndevice = 'cpu'"
    Path("grid.toml").write_text(
        f"command = 'imagenet-variant'\n[settings]\n{settings}\n[grid]\nvariant = ['inception', 'bn-x5']"
    )
    finished = bnrepro("sweep", "grid.toml", "--jobs", 1, "--data", photos, "--out", "out")
    assert finished.returncode == 0 and finished.stderr.count(" classes: ") == 1
    assert [(row["variant"], row["steps_done"]) for row in rows("out", "summary.csv")] == [
        ("inception", "2"),
        ("bn-x5", "2"),
    ]


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
def test_ctrl_c_while_the_workers_start_gives_no_traceback(sweep):
    process = start("sweep", sweep[0], "--jobs", 2)
    wait_until(lambda: living(process, "spawn_main"))
    time.sleep(0.1)  # into their imports
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
