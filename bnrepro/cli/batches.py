"""The commands that work through many runs."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from bnrepro.cli.flags import Folders, Jobs, TensorBoard, Where, flags_from
from bnrepro.cli.terminal import print_table, progress_display
from bnrepro.errors import RESUMES, BadInput, RunFailed
from bnrepro.race.settings import RaceSettings
from bnrepro.settings import Execution

log = logging.getLogger(__name__)

Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The data, in place of the default or the recorded one.")
]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Run only the I-th of N parts, from 1.")]
Launcher = Annotated[str, typer.Option(metavar="local|slurm", help="Where the runs train.")]


def sweep(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="A TOML file, or a shipped sweep. Without one, lists those.")
    ] = None,
    jobs: Jobs = None,
    shard: Shard = None,
    launcher: Launcher = "local",
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The runs' parent. Default: results/runs/NAME.")
    ] = None,
    data: Data = None,
    force: Annotated[bool, typer.Option("--force", help="Train every run again, as a nightly job would.")] = False,
    tensorboard: TensorBoard = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the grid and print each run's command.")] = False,
) -> None:
    """Train a grid of runs. The same command again trains only what is missing."""
    from bnrepro.sweeps import grid
    from bnrepro.sweeps import sweep as sweeping

    if file is None:
        if jobs or shard or out or data or force or tensorboard or dry_run or launcher != "local":
            log.warning("No sweep is named, so the flags do not apply.")
        rows = [[name, str(len(grid.read_grid(path).jobs)), grid.purpose(path)] for name, path in grid.SHIPPED.items()]
        print_table(["Shipped sweep", "Runs", "Purpose"], rows, right=(1,))
        return
    if dry_run:
        for job, folder in sweeping.preview(file, shard, data, out, launcher):
            print(job.command_line(out=folder, force=force or None, tensorboard=tensorboard or None))
        return
    with progress_display() as progress:
        outcome = sweeping.run_sweep(file, out, jobs, shard, launcher, data, progress, force, tensorboard)
    failed = len(outcome.failures)
    done_before = outcome.runs - outcome.trained - failed
    print(f"{outcome.folder}: {outcome.trained} trained, {done_before} already done, {failed} failed")
    if outcome.summary:
        print(outcome.summary)
    if failed:
        raise RunFailed(f"{failed} of {outcome.runs} runs failed. {RESUMES}")


@flags_from("execution", Execution)
@flags_from("settings", RaceSettings)
def race(
    settings: dict[str, Any],
    execution: dict[str, Any],
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="The photographs. Default: Imagenette.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The race's folder. Default: in results/runs.")
    ] = None,
    jobs: Jobs = None,
    shard: Shard = None,
    launcher: Launcher = "local",
    slurm: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A line of a sweep's slurm table. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the data, and say how long it will take.")] = False,
) -> None:
    """Tune Inception with and without BN alike, then race the winners. The same command resumes."""
    checked, how = RaceSettings.parse(settings), Execution.parse(execution)
    if slurm and launcher != "slurm":
        raise BadInput("--slurm needs --launcher slurm.")
    pairs = (line.partition("=") for line in slurm or [])
    table = {key.strip(): int(value) if value.isdecimal() else value for key, _, value in pairs}
    from bnrepro.race import protocol as racing

    with progress_display() as progress:
        folder, finished = racing.race(checked, data, out, jobs, shard, launcher, table, how, dry_run, progress)
    if finished:
        print(f"{folder}: finished. To draw it: bnrepro plot race {shlex.quote(str(folder))}")


def experiment(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="bias-growth, gradient-shift, gradient-ratio, algebra, jacobian, adaptation, moving-average or "
            "own-batch.",
        ),
    ],
    folders: Folders = None,
    where: Where = None,
    data: Data = None,
) -> None:
    """Measure inside networks, for the claims that a grid cannot express."""
    from bnrepro.experiments.run import run_experiment

    with progress_display() as progress:
        files = run_experiment(name, folders or [], where or [], data, progress)
    print(*files, sep="\n")
