"""Against a real one-node Slurm on loopback: `make test-slurm`, as root, with slurm-wlm and munge installed."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from bnrepro.api.sweeps import run_sweep
from bnrepro.runs.folder import RunFolder
from tests.helpers import bnrepro, logs, rows, start, wait_until

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=3
PartitionName=test Nodes=ALL Default=YES State=UP
"""
GRID = """
command = "train-mnist"
[settings]
steps = 30000
[grid]
seed = [0, 1, 2]
[slurm]
partition = "{partition}"
time = 10
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as name, ExitStack() as daemons:
        folder = Path(name)
        folder.chmod(0o755)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        munged = ["munged", "-F", *(f"--{option}={folder / file}" for option, file in files.items())]
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemons.callback(daemons.enter_context(subprocess.Popen(command)).terminate)
            wait_until((folder / "munge.socket").exists, seconds=10)
        wait_until(lambda: "idle" in slurm("sinfo"), seconds=60)
        yield
        slurm("scancel", "--signal=KILL", "--user=root")
        slurm("scancel", "--user=root")
        wait_until(lambda: not slurm("squeue", "--noheader"), seconds=60)


def release(job):
    """A requeued job would otherwise wait two minutes."""
    wait_until(lambda: "PENDING" in slurm("squeue", "--noheader", "--array", "--format=%T", f"--jobs={job}"))
    slurm("scontrol", "update", f"jobid={job}", "StartTime=now")


def test_a_sweep_survives_requeues_a_killed_job_and_a_closed_terminal(cluster):
    Path("grid.toml").write_text(GRID.format(partition="nowhere"))
    command = ["sweep", "grid.toml", "--launcher", "slurm", "--out", "out"]
    refused = bnrepro(*command)
    assert refused.returncode == 2 and "invalid partition" in refused.stderr.lower()

    Path("grid.toml").write_text(GRID.format(partition="test"))
    first = start(*command)
    runs = [Path(f"out/mnist-no-bn_seed-{seed}") for seed in range(3)]
    wait_until(lambda: all((run / "checkpoint.safetensors").exists() for run in runs))
    jobs = json.loads(Path("out/slurm/jobs.json").read_text())
    requeued, warned, killed = (jobs[run.name] for run in runs)
    first.send_signal(signal.SIGHUP)
    first.communicate()
    second = start(*command)
    assert "Rejoining 3 jobs" in second.stderr.readline()

    slurm("scontrol", "requeue", requeued)  # as Slurm pre-empts
    slurm("scancel", "--signal=USR2", warned)  # as it warns of the time limit; the job requeues itself
    slurm("scancel", "--signal=KILL", killed)
    release(requeued), release(warned)
    _, messages = second.communicate(timeout=300)
    assert second.returncode == 1 and f"job {killed} ended early" in messages
    assert [row["status"] for row in rows("out", "summary.csv")] == ["finished", "finished", "failed"]
    assert all(
        "Resuming" in "".join(log.read_text() for log in Path("out/slurm").glob(f"{job}_*.err"))
        for job in (requeued, warned)
    )
    assert RunFolder(runs[2]).read_record().steps_done < 30_000

    third = bnrepro(*command)
    assert third.returncode == 0 and "Submitted 1 runs" in third.stderr
    run_sweep("grid.toml", out=Path("local"))
    assert logs("out") == logs("local")
