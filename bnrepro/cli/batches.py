"""The commands that work through many runs."""

from pathlib import Path
from typing import Annotated

import typer

from bnrepro.cli.flags import Folders, Jobs, Where
from bnrepro.cli.terminal import print_table, progress_display
from bnrepro.errors import RunFailed

Data = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The data, in place of the default or the recorded one.")
]


def sweep(
    file: Annotated[
        str | None, typer.Argument(help="A TOML file, or a shipped sweep. Without one, lists those.")
    ] = None,
    jobs: Jobs = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only the I-th of N parts, from 1.")] = None,
    launcher: Annotated[str, typer.Option(metavar="local|slurm", help="Where the runs train.")] = "local",
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The runs' parent.", show_default="results/runs/NAME")
    ] = None,
    data: Data = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the grid and print each run's command.")] = False,
) -> None:
    """Train a grid of runs. The same command again trains only what is missing."""
    from bnrepro.sweeps import grid
    from bnrepro.sweeps import sweep as sweeping

    if file is None:
        rows = [[name, str(len(grid.read_grid(path).jobs)), grid.purpose(path)] for name, path in grid.SHIPPED.items()]
        print_table(["Shipped sweep", "Runs", "Purpose"], rows, right=(1,))
        return
    if dry_run:
        for job in sweeping.preview(file, shard, data):
            print(job.settings.command_line(job.data))
        return
    with progress_display() as progress:
        outcome = sweeping.run_sweep(file, out, jobs, shard, launcher, data, progress)
    failed = len(outcome.failures)
    done_before = outcome.runs - outcome.trained - failed
    print(f"{outcome.folder}: {outcome.trained} trained, {done_before} already done, {failed} failed")
    if outcome.summary:
        print(outcome.summary)
    if failed:
        raise RunFailed(f"{failed} of {outcome.runs} runs failed. The same command tries them again.")


def experiment(
    name: Annotated[str, typer.Argument(help="bias-growth, algebra, jacobian, adaptation or moving-average.")],
    folders: Folders = None,
    where: Where = None,
    data: Data = None,
) -> None:
    """Measure trained MNIST networks, for the claims that a grid cannot express."""
    from bnrepro.experiments.run import run_experiment

    with progress_display() as progress:
        files = run_experiment(name, folders or [], where or [], data, progress)
    print(*files, sep="\n")
