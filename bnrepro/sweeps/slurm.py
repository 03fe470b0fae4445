"""Run tasks as Slurm job arrays, through submitit.

Waiting rests on squeue and the run folders. Without Slurm's accounting, submitit never sees a killed job end,
and may take a requeued one for done.
"""

import getpass
import hashlib
import inspect
import json
import logging
import math
import re
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from bnrepro.errors import BadInput, RunFailed, Stopped
from bnrepro.files import write_whole
from bnrepro.runs.folder import RunFolder
from bnrepro.signals import deferred_signals
from bnrepro.sweeps.plan import Tally, Task
from bnrepro.text import suggest

log = logging.getLogger(__name__)

_DEFAULT_MINUTES = 60  # a job that runs out is requeued
_SECONDS_TO_AWAIT_A_REQUEUE = 120  # Slurm kills a cancelled job sooner
_MOST_REQUEUES = 1000
_LARGEST_ARRAY = 1000  # Slurm's default limit
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 15.0  # seconds between looks at the queue
_PATIENCE = 20  # failed looks in a row


class _Resumable:
    """What a job runs. Before its time is up, or when pre-empted, submitit asks for it again and requeues it."""

    def __call__(self, task: Task) -> None:
        logging.basicConfig(level=logging.INFO)
        try:
            task.train()
        except Stopped as stop:
            # Slurm may send SIGTERM ahead of the signal on which submitit requeues. The run is saved, so wait for that.
            if stop.signal_number == signal.SIGTERM:
                time.sleep(_SECONDS_TO_AWAIT_A_REQUEUE)
            raise RunFailed(str(stop)) from stop  # submitit records only an Exception

    def checkpoint(self, task: Task) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, task)


def slurm_parameters(table: dict[str, Any], jobs: int | None) -> dict[str, Any]:
    """Check a sweep file's [slurm] table, and add the defaults."""
    try:
        from submitit.slurm import slurm
    except ImportError:
        raise BadInput('--launcher slurm needs submitit. In the checkout, run: pip install ".[slurm]"') from None
    known = set(inspect.signature(slurm._make_sbatch_string).parameters) - {"command", "folder", "map_count"}
    parameters: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_").removeprefix("slurm_").replace("timeout_min", "time")
        if key not in known:
            raise BadInput(f"[slurm] has no key '{written}'. {suggest(key, sorted(known))}")
        parameters[key] = value
    parameters["time"] = _minutes(parameters.get("time", _DEFAULT_MINUTES))
    if not isinstance(extra := parameters.get("additional_parameters", {}), dict):
        raise BadInput("[slurm] additional-parameters should be a table, such as { qos = 'long' }.")
    given = {key.replace("-", "_"): value for key, value in (parameters | extra).items()}
    if not any(key.startswith("cpus_per_") for key in given):
        parameters["cpus_per_task"] = given["cpus_per_task"] = 1  # sbatch refuses this beside cpus-per-gpu
    if not isinstance(srun_args := parameters.get("srun_args", []), list):
        raise BadInput("[slurm] srun-args should be a list, such as ['--cpu-bind=none'].")
    if "cpus_per_task" in given:  # some versions of srun do not inherit it from sbatch
        parameters["srun_args"] = [f"--cpus-per-task={given['cpus_per_task']}", *srun_args]
    parameters["additional_parameters"] = {"requeue": True, **extra}
    return parameters | ({"array_parallelism": jobs} if jobs else {})


def _minutes(limit: object) -> int:
    """From any of sbatch's ways to write a time. submitit passes those on, but its requeue needs a number."""
    text = str(limit)  # an unquoted 04:00:00 is a time of day to TOML, and is spelled the same
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        days, dash, rest = text.rpartition("-")
        parts = list(map(int, rest.split(":")))
        hours, minutes, seconds = [*([] if dash or len(parts) == 3 else [0]), *parts, 0, 0][:3]
        if total := 24 * 60 * int(days or 0) + 60 * hours + minutes + math.ceil(seconds / 60):
            return total
    raise BadInput(f'[slurm] time is {text!r}, but should be whole minutes, or like "04:00:00" or "2-12".')


def run_on_slurm(tally: Tally, out: Path, parameters: dict[str, Any]) -> None:
    """Submit the tasks that have no job in the queue, and wait for them all."""
    logs = out.resolve() / "slurm"
    name = "bnrepro-" + hashlib.sha256(bytes(logs)).hexdigest()[:8]
    parameters = {"job_name": name} | parameters
    ledger = logs / "jobs.json"
    with deferred_signals() as stop:
        with RunFolder(logs).locked():
            queued = _queue(parameters["job_name"])
            jobs = {run: job for run, job in _read_ledger(ledger).items() if job in queued}
            if jobs:
                log.info("Rejoining %s jobs that are still in the queue.", len(jobs))
            # Looked at again after the queue, since a job may have ended in between.
            new = [task for task in tally.pending if task.folder.name not in jobs and task.steps_left() is not None]
            for first in range(0, len(new), _LARGEST_ARRAY):
                jobs |= _submit(new[first : first + _LARGEST_ARRAY], logs, parameters)
                write_whole(ledger, json.dumps(jobs, indent=2))
        log.info("Waiting. The jobs go on if this stops; to cancel them: scancel --name %s", parameters["job_name"])

        waiting, pause, failed_looks = list(tally.pending), _SHORTEST_WAIT, 0
        while waiting:
            try:
                waiting, failed_looks = _look(waiting, jobs, _queue(parameters["job_name"]), tally, logs), 0
            except RunFailed:
                if (failed_looks := failed_looks + 1) == _PATIENCE:
                    raise
            until, pause = time.monotonic() + pause, min(1.1 * pause, _LONGEST_WAIT)
            while waiting and time.monotonic() < until:
                if stop.signal_number:
                    raise Stopped(stop.signal_number)
                time.sleep(0.1)


def _read_ledger(path: Path) -> dict[str, str]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise BadInput(f"{path} is damaged. Cancel this sweep's jobs, if any are left, and remove it.") from None


def _submit(tasks: list[Task], logs: Path, parameters: dict[str, Any]) -> dict[str, str]:
    import submitit

    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_REQUEUES)
    try:
        executor.update_parameters(**parameters)
        jobs = executor.map_array(_Resumable(), [replace(task, folder=task.folder.resolve()) for task in tasks])
    except (
        submitit.core.utils.FailedJobError,
        submitit.core.utils.FailedSubmissionError,
        TypeError,
        ValueError,
    ) as error:
        raise BadInput(f"Slurm refused the jobs: {str(error).strip()}\nCheck the sweep file's [slurm] table.") from None
    log.info("Submitted %s runs as job %s.", len(jobs), jobs[0].job_id.partition("_")[0])
    return {task.folder.name: job.job_id for task, job in zip(tasks, jobs, strict=True)}


def _queue(job_name: str) -> set[str]:
    ours = ["--all", f"--user={getpass.getuser()}", f"--name={job_name}"]  # --all takes in hidden partitions
    command = ["squeue", "--noheader", "--array", "--format=%i", *ours]
    # In a session of its own, so that Ctrl-C does not pass for an empty or broken queue.
    answer = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if answer.returncode:
        raise RunFailed(f"squeue failed: {answer.stderr.strip()} The same command rejoins the jobs.")
    return set(answer.stdout.split())


def _look(waiting: list[Task], jobs: dict[str, str], queued: set[str], tally: Tally, logs: Path) -> list[Task]:
    still_waiting = []
    for task in waiting:
        job, steps_left = jobs.get(task.folder.name), task.steps_left()
        if steps_left is None:
            tally.end(task, None)
        elif job in queued:
            tally.advance(task, steps_left)
            still_waiting.append(task)
        else:
            tally.end(task, f"job {job} ended early; its log is in {logs}. The same command resumes it.")
    return still_waiting
