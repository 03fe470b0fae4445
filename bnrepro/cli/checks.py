"""The commands that pass or fail a user's own work: a night's runs, and a normalization layer."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bnrepro
from bnrepro.cli.flags import Jobs, Json, Quiet
from bnrepro.errors import BnreproError
from bnrepro.terminal.results import print_json, print_table
from bnrepro.text import printable

if TYPE_CHECKING:
    from bnrepro.models.norms.checks import LayerChecks
    from bnrepro.yours.contest import Contest


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier runs.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later ones.")],
    tolerance: Annotated[float, typer.Option(metavar="POINTS", help="A fall in accuracy that always passes.")] = 1.0,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Exit 1 if a group of runs got worse, diverged or is gone. Prints a Markdown table."""
    from bnrepro.plotting.comparison import comparison_table

    changes = bnrepro.compare(old, new, tolerance)
    if as_json:
        print_json([vars(change) | {"failed": change.failed} for change in changes])
    else:
        print(printable(comparison_table(changes, tolerance).markdown(aligned=True)))
    failed = [f"{change.group}: {change.outcome}" for change in changes if change.failed]
    if failed:
        raise BnreproError(f"Worse than before. {'; '.join(failed)}.")


def check_layer(
    layer: Annotated[str, typer.Argument(metavar="LAYER", help="module:Name, or 'module:Name(alpha=2)'.")],
    train: Annotated[
        bool, typer.Option("--train/--no-train", help="Also run the contest, which takes minutes.")
    ] = True,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For the contest. Default: results/check-layer.")
    ] = None,
    jobs: Jobs = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Check a normalization of your own, and compare it with others on MNIST. Exit 1 if a check fails."""
    from bnrepro.api.checking import run_checks_and_contest

    def print_checks(checks: "LayerChecks") -> None:
        if as_json:
            return
        print_table(["Check", "Outcome", "Detail"], checks.checks, whole=(0, 1))
        if train:
            print(flush=True)  # so that a pipe's reader has the checks while the contest runs

    checks, contest = run_checks_and_contest(
        layer, train=train, out=out, jobs=jobs, progress=not quiet, show_checks=print_checks
    )
    if as_json:
        print_json(_layer_as_json(layer, checks, contest))
    elif contest:
        table = contest.table
        print_table(table.titles, table.text_rows(), right=range(1, len(table.columns)), note=table.caption)
        print(f"\n{contest.figure}")
    if checks.failed:
        raise BnreproError(f"{layer} fails these checks: {', '.join(checks.failed)}.")


def _layer_as_json(layer: str, checks: "LayerChecks", contest: "Contest | None") -> dict[str, Any]:
    return {
        "layer": layer,
        "passed": not checks.failed,
        "failed": checks.failed,
        "checks": [check._asdict() for check in checks.checks],
        "contest": checks.contest,
        "figure": str(contest.figure) if contest else None,
    }
