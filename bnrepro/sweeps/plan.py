"""Check every job against its data, give it a folder, and keep a tally of those that are done."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bnrepro.errors import BadInput, Busy
from bnrepro.models.trainer import DataRecord
from bnrepro.progress import Progress, ProgressCallback, no_progress
from bnrepro.runs.folder import RunFolder, needs_training
from bnrepro.runs.loop import train
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.record import Manifest, PlannedRun
from bnrepro.sweeps.grid import Grid, Job

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Task:
    """A job that has been checked against its data, and has a folder."""

    job: Job
    data: DataRecord
    folder: Path
    device: str = "cpu"  # that it would take on this machine, left to itself
    tensorboard: bool = False
    until: float | None = None  # an accuracy at which it ends early

    def train(self, progress: ProgressCallback = no_progress) -> None:
        """Train the run. If another sweep is training it, wait for that to end first."""
        job = self.job
        while True:
            try:
                train(
                    job.settings,
                    job.data,
                    self.folder,
                    job.execution,
                    progress=progress,
                    tensorboard=self.tensorboard,
                    until=self.until,
                )
                return
            except Busy:
                log.info("Another process is working in %s. Waiting for it.", self.folder)
                RunFolder(self.folder).wait_until_free()

    @property
    def takes_any_gpu(self) -> bool:
        """Whether it trains with CUDA, and was not given a device by number."""
        return self.device.startswith("cuda") and ":" not in self.job.execution.device

    def on_gpu(self, index: int) -> "Task":
        """Return the task moved to this GPU, if it is free to move."""
        if not self.takes_any_gpu:
            return self
        execution = self.job.execution.model_copy(update={"device": f"cuda:{index}"})
        return replace(self, job=replace(self.job, execution=execution))

    def steps_left(self) -> int | None:
        """Return the steps still to train, or None if the run is complete."""
        try:
            record = RunFolder(self.folder).earlier_run(self.job.settings, self.data)
        except BadInput:  # a folder that will be refused is left for training to report
            record = None
        if not needs_training(record, self.job.settings):
            return None
        steps_done = record.steps_done if record else 0
        return self.job.settings.steps - steps_done


def plan(grid: Grid, out: Path, trains_here: bool = True) -> list[Task]:
    """Check each job against its data, and give it a folder in `out`.

    A login node need not have the GPU that its jobs ask for, so devices are checked only if it `trains_here`.
    """
    directory = RunsDirectory(out)
    opened_data: dict[Any, Any] = {}  # shared by the jobs, so that each data set is read once
    tasks = []
    for job in grid.jobs:
        device = job.kind.device(job.settings, job.execution) if trains_here else "cpu"
        data = job.kind.check(job.settings, job.data, opened_data)
        folder = directory.folder_for(job.settings, data.fingerprint)
        tasks.append(Task(job, data, folder, device))
    if len({task.folder for task in tasks}) < len(tasks):
        raise BadInput(f"Two points of the grid of {grid.name} have the same settings and the same data. Keep one.")
    return tasks


def manifest_of(grid: Grid, tasks: list[Task]) -> Manifest:
    """Return the content of sweep.json, which lists the sweep's runs. It names no path, so that it can be shared."""
    settings = tasks[0].job.settings
    data_by_fingerprint = {task.data.fingerprint: task.data for task in tasks}
    return Manifest(
        name=grid.name,
        command=settings.command,
        numerics_version=settings.numerics_version,
        varying=grid.varying,
        data=[data.model_copy(update={"path": None}) for data in data_by_fingerprint.values()],
        runs=[
            PlannedRun(name=task.folder.name, settings=task.job.settings.listed(), fingerprint=task.data.fingerprint)
            for task in tasks
        ],
    )


class Tally:
    """How far the tasks of a sweep have come, and which have failed. It reports each change as progress."""

    def __init__(self, name: str, tasks: list[Task], progress: ProgressCallback) -> None:
        self.name = name
        self.runs = len(tasks)
        self.progress = progress
        self.total_steps = sum(task.job.settings.steps for task in tasks)
        self.pending: list[Task] = []  # those that needed training at the start
        self.steps_left: dict[Path, int] = {}  # of those that have not ended
        for task in tasks:
            steps = task.steps_left()
            if steps is not None:
                self.pending.append(task)
                self.steps_left[task.folder] = steps
        self.failures: dict[Path, str] = {}

    def advance(self, task: Task, steps_left: int) -> None:
        """Note how many steps a task still has to train."""
        self.steps_left[task.folder] = steps_left
        self._show()

    def end(self, task: Task, failure: str | None) -> None:
        """Note that a task has ended. `failure` says why, if it failed."""
        del self.steps_left[task.folder]
        if failure:
            self.failures[task.folder] = failure
            log.warning("%s failed: %s", task.folder.name, failure)
        self._show()

    def _show(self) -> None:
        runs_ended = self.runs - len(self.steps_left)
        steps_done = self.total_steps - sum(self.steps_left.values())
        self.progress(Progress(self.name, steps_done, self.total_steps, f"steps, {runs_ended} of {self.runs} runs"))
