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
from bnrepro.signals import StopRequest, deferred_signals
from bnrepro.sweeps.plan import Tally, Task
from bnrepro.text import suggest

log = logging.getLogger(__name__)

_DEFAULT_MINUTES = 60  # a job that runs out is requeued
_SECONDS_TO_AWAIT_A_REQUEUE = 120  # Slurm kills a cancelled job sooner
_MOST_REQUEUES = 1000
_LARGEST_ARRAY = 1000  # Slurm's default limit
_SHORTEST_WAIT = 1.0  # seconds between two looks at the queue
_LONGEST_WAIT = 15.0
_MOST_FAILED_LOOKS = 20  # in a row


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
    """Check a sweep file's [slurm] table, and return it as submitit's parameters, with our defaults."""
    parameters = _with_submitits_keys(table)
    parameters["time"] = _minutes(parameters.get("time", _DEFAULT_MINUTES))
    additional = parameters.get("additional_parameters", {})
    if not isinstance(additional, dict):
        raise BadInput("[slurm] additional-parameters should be a table, such as { qos = 'long' }.")
    srun_args = parameters.get("srun_args", [])
    if not isinstance(srun_args, list):
        raise BadInput("[slurm] srun-args should be a list, such as ['--cpu-bind=none'].")

    given = {key.replace("-", "_"): value for key, value in (parameters | additional).items()}
    if not any(key.startswith("cpus_per_") for key in given):  # sbatch refuses our default beside cpus-per-gpu
        parameters["cpus_per_task"] = 1
        given["cpus_per_task"] = 1
    if "cpus_per_task" in given:  # some versions of srun do not inherit it from sbatch
        parameters["srun_args"] = [f"--cpus-per-task={given['cpus_per_task']}", *srun_args]
    parameters["additional_parameters"] = {"requeue": True, **additional}
    if jobs:
        parameters["array_parallelism"] = jobs
    return parameters


def _with_submitits_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table with its keys as submitit spells them, and refuse one that it does not know."""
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
    return parameters


def _minutes(limit: object) -> int:
    """Return a time limit in minutes, from any of sbatch's ways to write one.

    submitit would pass those on, but its requeue needs a number.
    """
    text = str(limit)  # an unquoted 04:00:00 is a time of day to TOML, and is spelled the same
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        days, _, clock = text.rpartition("-")
        numbers = [int(part) for part in clock.split(":")]
        starts_with_hours = bool(days) or len(numbers) == 3
        units = ("hours", "minutes", "seconds") if starts_with_hours else ("minutes", "seconds")
        amounts = dict(zip(units, numbers, strict=False))
        hours = 24 * int(days or 0) + amounts.get("hours", 0)
        minutes = 60 * hours + amounts.get("minutes", 0) + math.ceil(amounts.get("seconds", 0) / 60)
        if minutes:
            return minutes
    raise BadInput(f'[slurm] time is {text!r}, but should be whole minutes, or like "04:00:00" or "2-12".')


def run_on_slurm(tally: Tally, out: Path, parameters: dict[str, Any]) -> None:
    """Submit the tasks that have no job in the queue, and wait for them all."""
    logs = out.resolve() / "slurm"
    default_name = "bnrepro-" + hashlib.sha256(bytes(logs)).hexdigest()[:8]
    parameters = {"job_name": default_name} | parameters
    job_name = parameters["job_name"]
    with deferred_signals() as stop:
        with RunFolder(logs).locked():
            job_ids = _rejoin_or_submit(tally.pending, logs, parameters)
        log.info("Waiting. The jobs go on if this stops; to cancel them: scancel --name %s", job_name)
        _wait_for_jobs(tally, job_ids, job_name, logs, stop)


def _rejoin_or_submit(tasks: list[Task], logs: Path, parameters: dict[str, Any]) -> dict[str, str]:
    """Return the id of each run's job, by the run's name. A ledger keeps them, so that the next call can rejoin."""
    ledger = logs / "jobs.json"
    queued = _queue(parameters["job_name"])
    job_ids = {run: job_id for run, job_id in _read_ledger(ledger).items() if job_id in queued}
    if job_ids:
        log.info("Rejoining %s jobs that are still in the queue.", len(job_ids))
    # The folders are looked at again after the queue, since a job may have ended in between.
    new = [task for task in tasks if task.folder.name not in job_ids and task.steps_left() is not None]
    for first in range(0, len(new), _LARGEST_ARRAY):
        job_ids |= _submit(new[first : first + _LARGEST_ARRAY], logs, parameters)
        write_whole(ledger, json.dumps(job_ids, indent=2))
    return job_ids


def _wait_for_jobs(tally: Tally, job_ids: dict[str, str], job_name: str, logs: Path, stop: StopRequest) -> None:
    """Look at the queue, ever less often, until every task has ended. squeue may fail for a while."""
    waiting = list(tally.pending)
    pause = _SHORTEST_WAIT
    failed_looks = 0
    while waiting:
        try:
            waiting = _update_tally(tally, waiting, job_ids, _queue(job_name), logs)
            failed_looks = 0
        except RunFailed:
            failed_looks += 1
            if failed_looks == _MOST_FAILED_LOOKS:
                raise
        if waiting:
            _sleep_unless_stopped(pause, stop)
        pause = min(1.1 * pause, _LONGEST_WAIT)


def _sleep_unless_stopped(seconds: float, stop: StopRequest) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if stop.signal_number:
            raise Stopped(stop.signal_number)
        time.sleep(0.1)


def _read_ledger(path: Path) -> dict[str, str]:
    """Return the job ids that an earlier call wrote down, by the run's name."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise BadInput(f"{path} is damaged. Cancel this sweep's jobs, if any are left, and remove it.") from None


def _submit(tasks: list[Task], logs: Path, parameters: dict[str, Any]) -> dict[str, str]:
    """Submit the tasks as one job array, and return each one's job id by its run's name."""
    import submitit

    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_REQUEUES)
    try:
        executor.update_parameters(**parameters)
        with_absolute_folders = [replace(task, folder=task.folder.resolve()) for task in tasks]
        jobs = executor.map_array(_Resumable(), with_absolute_folders)
    except (
        submitit.core.utils.FailedJobError,
        submitit.core.utils.FailedSubmissionError,
        TypeError,
        ValueError,
    ) as error:
        raise BadInput(f"Slurm refused the jobs: {str(error).strip()}\nCheck the sweep file's [slurm] table.") from None
    array_id = jobs[0].job_id.partition("_")[0]
    log.info("Submitted %s runs as job %s.", len(jobs), array_id)
    return {task.folder.name: job.job_id for task, job in zip(tasks, jobs, strict=True)}


def _queue(job_name: str) -> set[str]:
    """Return the ids of this user's jobs of that name that are waiting or running."""
    ours = ["--all", f"--user={getpass.getuser()}", f"--name={job_name}"]  # --all takes in hidden partitions
    command = ["squeue", "--noheader", "--array", "--format=%i", *ours]
    # In a session of its own, so that Ctrl-C does not pass for an empty or broken queue.
    answer = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if answer.returncode:
        raise RunFailed(f"squeue failed: {answer.stderr.strip()} The same command rejoins the jobs.")
    return set(answer.stdout.split())


def _update_tally(
    tally: Tally, waiting: list[Task], job_ids: dict[str, str], queued: set[str], logs: Path
) -> list[Task]:
    """Tell the tally how far each task has come, and return those that have not ended."""
    still_waiting = []
    for task in waiting:
        job_id = job_ids.get(task.folder.name)
        steps_left = task.steps_left()
        if steps_left is None:
            tally.end(task, None)
        elif job_id in queued:
            tally.advance(task, steps_left)
            still_waiting.append(task)
        else:
            tally.end(task, f"job {job_id} ended early; its log is in {logs}. The same command resumes it.")
    return still_waiting
