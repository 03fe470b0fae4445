"""Run a sweep, or one shard of it, and summarise it."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.progress import ProgressCallback
from bnrepro.runs.board import check_installed
from bnrepro.runs.folder import MANIFEST, SUMMARY, RunFolder, remove_runs, require_removable
from bnrepro.runs.listing import outcome
from bnrepro.runs.run import Run
from bnrepro.runs.tables import to_csv
from bnrepro.settings import spell
from bnrepro.sweeps.grid import Grid
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import Task, manifest_of, plan

log = logging.getLogger(__name__)

_OUTCOME_COLUMNS = ("status", "steps_done", "final_accuracy", "best_accuracy")
# How the files that a sweep writes begin.
_OWN_FILE_BEGINNINGS = {
    SUMMARY: rb"\W*run,.*status,steps_done,",
    MANIFEST: rb'(?s)\W*format_version.*"command"',
}


@dataclass(frozen=True)
class SweepOutcome:
    """What a sweep did. Its `failures` say why each run that failed did so."""

    folder: Path
    runs: int
    trained: int
    failures: dict[Path, str]
    summary: Path | None  # a shard writes none
    commands: Sequence[str] = ()  # of a dry run, which trains nothing


def run_grid(
    grid: Grid,
    out: Path,
    launch: Launch,
    progress: ProgressCallback,
    force: bool = False,
    tensorboard: bool = False,
    summarise: bool = True,
) -> SweepOutcome:
    """Train what this shard of the grid lacks, in `out`. With `summarise`, write summary.csv too."""
    if tensorboard:
        check_installed()
    _refuse_others_files(out)
    tasks = [replace(task, tensorboard=tensorboard) for task in plan(grid, out, trains_here=not launch.slurm)]
    own_tasks = tasks[launch.part]
    replaced = []
    if force:  # here and not in each job, or a requeued job would start over
        replaced = [RunFolder(task.folder) for task in own_tasks if task.folder.exists()]
    require_removable(replaced)
    try:
        out.mkdir(parents=True, exist_ok=True)
        manifest_of(grid, tasks).write(out / MANIFEST)
    except OSError as error:
        raise BadInput(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    remove_runs(replaced)

    tally = launch.train(grid.name, tasks, out, progress)
    if tensorboard:
        for task in own_tasks:
            if task not in tally.pending:
                task.train()  # a finished run only gets its curves
    summary = _write_summary(grid, tasks, tally.failures, out / SUMMARY) if summarise else None
    trained = len(tally.pending) - len(tally.failures)
    return SweepOutcome(out, tally.runs, trained, tally.failures, summary)


def preview(grid: Grid, out: Path, launch: Launch, force: bool, tensorboard: bool) -> list[str]:
    """Return the command of each job of this shard, checked against its data.

    Data that would have to be downloaded is not checked, and the commands then name no folder.
    """
    flags = {}
    if force:
        flags["force"] = True
    if tensorboard:
        flags["tensorboard"] = True
    if not all(job.data or job.settings.default_fingerprint for job in grid.jobs):
        log.warning("The data is not checked, since it would have to be downloaded. So the commands name no folder.")
        return [job.command_line(**flags) for job in grid.jobs[launch.part]]
    tasks = plan(grid, out, trains_here=False)
    return [task.job.command_line(out=task.folder, **flags) for task in tasks[launch.part]]


def _refuse_others_files(out: Path) -> None:
    """Refuse to overwrite a summary.csv or a sweep.json that no sweep wrote."""
    for name, pattern in _OWN_FILE_BEGINNINGS.items():
        path = out / name
        if not path.is_file():
            continue
        with path.open("rb") as file:
            beginning = file.read(4096)
        if not re.match(pattern, beginning):
            raise BadInput(f"{path} was not written by a sweep. Move it, or choose another --out.")


def _write_summary(grid: Grid, tasks: list[Task], failures: dict[Path, str], path: Path) -> Path:
    """Write a row for each run, with the settings that vary and how it ended. Return the path."""
    rows = []
    for task in tasks:
        settings = task.job.settings
        facts = settings.listed() | {"data": task.data.name, "preset": settings.preset_name}
        ending = {"status": "failed"} if task.folder in failures else outcome(Run.open(task.folder))
        if int(ending.get("steps_done", 0)) > settings.steps:
            log.warning(
                "%s has gone past the sweep's steps, so it is not grouped with the rest. --force mends that.",
                task.folder,
            )
        setting_cells = [spell(facts[key]) for key in grid.varying]
        outcome_cells = [ending.get(column) for column in _OUTCOME_COLUMNS]
        rows.append([task.folder.name, *setting_cells, *outcome_cells])
    write_whole(path, to_csv(["run", *grid.varying, *_OUTCOME_COLUMNS], rows))
    return path
