"""A sweep's overall progress and its failures, whichever launcher runs it."""

import logging
from pathlib import Path

from bnrepro.progress import Progress, ProgressCallback
from bnrepro.sweeps.plan import Task

log = logging.getLogger(__name__)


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
