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
    job: Job
    data: DataRecord
    folder: Path
    device: str = "cpu"  # that it would take on this machine, left to itself
    tensorboard: bool = False
    until: float | None = None  # an accuracy at which it ends early

    def train(self, progress: ProgressCallback = no_progress) -> None:
        """If another sweep is training this run, wait for that."""
        job = self.job
        while True:
            try:
                train(job.settings, job.data, self.folder, job.execution, False, progress, self.tensorboard, self.until)
                return
            except Busy:
                log.info("Another process is working in %s. Waiting for it.", self.folder)
                RunFolder(self.folder).wait_until_free()

    def on_gpu(self, index: int) -> "Task":
        """Unless it was given a device by number."""
        if not self.device.startswith("cuda") or ":" in self.job.execution.device:
            return self
        execution = self.job.execution.model_copy(update={"device": f"cuda:{index}"})
        return replace(self, job=replace(self.job, execution=execution))

    def steps_left(self) -> int | None:
        """None if the run is complete. A folder that will be refused is left for training to report."""
        try:
            record = RunFolder(self.folder).earlier_run(self.job.settings, self.data)
        except BadInput:
            record = None
        if not needs_training(record, self.job.settings):
            return None
        return self.job.settings.steps - (record.steps_done if record else 0)


def plan(grid: Grid, out: Path, trains_here: bool = True) -> list[Task]:
    """A login node need not have the GPU that its jobs ask for, so devices are checked only if it `trains_here`."""
    tasks, opened, parent = [], dict[Any, Any](), RunsDirectory(out)
    for job in grid.jobs:
        device = job.kind.device(job.settings, job.execution) if trains_here else "cpu"
        record = job.kind.check(job.settings, job.data, opened)
        tasks.append(Task(job, record, parent.folder_for(job.settings, record.fingerprint), device))
    if len({task.folder for task in tasks}) < len(tasks):
        raise BadInput(f"Two points of the grid of {grid.name} have the same settings and the same data. Keep one.")
    return tasks


def manifest_of(grid: Grid, tasks: list[Task]) -> Manifest:
    settings = tasks[0].job.settings
    return Manifest(
        name=grid.name,
        command=settings.command,
        numerics_version=settings.numerics_version,
        varying=grid.varying,
        data=list({task.data.fingerprint: task.data.model_copy(update={"path": None}) for task in tasks}.values()),
        runs=[
            PlannedRun(name=task.folder.name, settings=task.job.settings.listed(), fingerprint=task.data.fingerprint)
            for task in tasks
        ],
    )


class Tally:
    def __init__(self, name: str, tasks: list[Task], progress: ProgressCallback) -> None:
        self.name, self.runs, self.progress = name, len(tasks), progress
        left = {task: task.steps_left() for task in tasks}
        self.pending = [task for task, steps in left.items() if steps is not None]
        self.steps_left = {task.folder: steps for task, steps in left.items() if steps is not None}
        self.total = sum(task.job.settings.steps for task in tasks)
        self.failures: dict[Path, str] = {}

    def advance(self, task: Task, steps_left: int) -> None:
        self.steps_left[task.folder] = steps_left
        self._show()

    def end(self, task: Task, failure: str | None) -> None:
        del self.steps_left[task.folder]
        if failure:
            self.failures[task.folder] = failure
            log.warning("%s failed: %s", task.folder.name, failure)
        self._show()

    def _show(self) -> None:
        note = f"steps, {self.runs - len(self.steps_left)} of {self.runs} runs"
        self.progress(Progress(self.name, self.total - sum(self.steps_left.values()), self.total, note))
