"""The commands that work through many runs."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import bnrepro
from bnrepro.cli.flags import Folders, Jobs, Json, Quiet, TensorBoard, Where, flags_from
from bnrepro.errors import RESUMES, RunFailed
from bnrepro.race import RaceSettings
from bnrepro.runs.execution import Execution
from bnrepro.terminal.results import print_json, print_table
from bnrepro.text import counted, printable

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
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train a grid of runs. The same command again trains only what is missing."""
    if file is None:
        if jobs or shard or out or data or force or tensorboard or dry_run or launcher != "local":
            log.warning("No sweep is named, so the flags do not apply.")
        _print_shipped_sweeps(as_json)
        return
    outcome = bnrepro.run_sweep(
        file,
        jobs=jobs,
        shard=shard,
        launcher=launcher,
        out=out,
        data=data,
        force=force,
        tensorboard=tensorboard,
        dry_run=dry_run,
        progress=not quiet,
    )
    failed = len(outcome.failures)
    if as_json:
        failures = {str(folder): reason for folder, reason in outcome.failures.items()}
        print_json(vars(outcome) | {"failures": failures})
    elif dry_run:
        print(*outcome.commands, sep="\n")
    else:
        done_before = outcome.runs - outcome.trained - failed
        print(printable(f"{outcome.folder}: {outcome.trained} trained, {done_before} already done, {failed} failed"))
        if outcome.summary:
            print(printable(str(outcome.summary)))
    if failed:
        raise RunFailed(f"{failed} of {counted(outcome.runs, 'run')} failed. {RESUMES}")


def _print_shipped_sweeps(as_json: bool) -> None:
    from bnrepro.claims.catalogue import SWEEPS, by_heading
    from bnrepro.sweeps.grid import Sweep

    if as_json:
        listed = [
            {"name": shipped.name, "runs": len(shipped.expanded().jobs), "purpose": shipped.purpose}
            for shipped in SWEEPS.values()
        ]
        print_json(listed)
        return
    for heading, sweeps in by_heading(Sweep).items():
        rows = [[shipped.name, str(len(shipped.expanded().jobs)), shipped.purpose] for shipped in sweeps]
        print_table([heading, "Runs", "Purpose"], rows, right=(1,), whole=(0,))
        print()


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
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Tune Inception with and without BN alike, then race the winners. The same command resumes."""
    outcome = bnrepro.run_race(
        data=data,
        out=out,
        jobs=jobs,
        shard=shard,
        launcher=launcher,
        slurm=_slurm_table(slurm or []),
        dry_run=dry_run,
        progress=not quiet,
        **settings,
        **execution,
    )
    if as_json:
        print_json(outcome._asdict())
    elif outcome.finished:
        plot_command = f"bnrepro plot race {shlex.quote(str(outcome.folder))}"
        print(printable(f"{outcome.folder}: finished. To draw it: {plot_command}"))


def _slurm_table(lines: list[str]) -> dict[str, int | str]:
    """Turn the KEY=VALUE of each --slurm into a table, like a sweep file's [slurm]."""
    table: dict[str, int | str] = {}
    for line in lines:
        key, _, value = line.partition("=")
        table[key.strip()] = int(value) if value.isdecimal() else value
    return table


def experiment(
    name: Annotated[str, typer.Argument(metavar="NAME", help="One of those below.")],
    folders: Folders = None,
    where: Where = None,
    data: Data = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Measure inside networks, for the claims that a grid cannot express."""
    files = bnrepro.run_experiment(name, folders, where=where, data=data, progress=not quiet)
    if as_json:
        print_json({"files": files})
    else:
        print(*files, sep="\n")
