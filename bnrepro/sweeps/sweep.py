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

_OUTCOME = ("status", "steps_done", "final_accuracy", "best_accuracy")


@dataclass(frozen=True)
class SweepOutcome:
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
    if tensorboard:
        check_installed()
    _refuse_others_files(out)
    tasks = [replace(task, tensorboard=tensorboard) for task in plan(grid, out, trains_here=not launch.slurm)]
    # Here and not in each job, or a requeued job would start over.
    replaced = [RunFolder(task.folder) for task in tasks[launch.part] if force and task.folder.exists()]
    require_removable(replaced)
    try:
        out.mkdir(parents=True, exist_ok=True)
        manifest_of(grid, tasks).write(out / MANIFEST)
    except OSError as error:
        raise BadInput(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    remove_runs(replaced)

    tally = launch.train(grid.name, tasks, out, progress)
    for task in tasks[launch.part]:
        if tensorboard and task not in tally.pending:
            task.train()  # a finished run only gets its curves
    summary = _summarise(grid, tasks, tally.failures, out / SUMMARY) if summarise else None
    return SweepOutcome(out, tally.runs, len(tally.pending) - len(tally.failures), tally.failures, summary)


def preview(grid: Grid, out: Path, launch: Launch, **flags: object) -> list[str]:
    """Each job's command, checked against its data. Data that would have to be downloaded gives no folder."""
    if any(not (job.data or job.settings.default_fingerprint) for job in grid.jobs):
        log.warning("The data is not checked, since it would have to be downloaded. So the commands name no folder.")
        return [job.command_line(**flags) for job in grid.jobs[launch.part]]
    return [task.job.command_line(out=task.folder, **flags) for task in plan(grid, out, trains_here=False)[launch.part]]


def _refuse_others_files(out: Path) -> None:
    ours = {SUMMARY: rb"\W*run,.*status,steps_done,", MANIFEST: rb'(?s)\W*format_version.*"command"'}
    for name, beginning in ours.items():
        if (out / name).is_file():
            with (out / name).open("rb") as file:
                if not re.match(beginning, file.read(4096)):
                    raise BadInput(f"{out / name} was not written by a sweep. Move it, or choose another --out.")


def _summarise(grid: Grid, tasks: list[Task], failures: dict[Path, str], path: Path) -> Path:
    rows = []
    for task in tasks:
        facts = task.job.settings.listed() | {"data": task.data.name, "preset": task.job.settings.preset_name}
        found = {"status": "failed"}
        if task.folder not in failures:
            found = outcome(Run.open(task.folder))
        if int(found.get("steps_done", 0)) > task.job.settings.steps:
            log.warning(
                "%s has gone past the sweep's steps, so it is not grouped with the rest. --force mends that.",
                task.folder,
            )
        rows.append([task.folder.name, *(spell(facts[key]) for key in grid.varying), *map(found.get, _OUTCOME)])
    write_whole(path, to_csv(["run", *grid.varying, *_OUTCOME], rows))
    return path
