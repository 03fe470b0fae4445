"""The command for whoever writes a normalization."""

from pathlib import Path
from typing import Annotated

import typer

from bnrepro.cli.flags import Jobs, Json
from bnrepro.errors import BnreproError
from bnrepro.models.norms.own_layer import own_layer
from bnrepro.terminal import print_json, print_table, progress_display


def check_layer(
    layer: Annotated[str, typer.Argument(metavar="LAYER", help="module:Name, or 'module:Name(alpha=2)'.")],
    train: Annotated[
        bool, typer.Option("--train/--no-train", help="Also run the contest, which takes minutes.")
    ] = True,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For the contest. Default: results/check-layer.")
    ] = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Check a normalization of your own, and compare it with others on MNIST. Exit 1 if a check fails."""
    make = own_layer(layer)
    from bnrepro.models.norms.checks import run_checks

    checked, contest = run_checks(make), None
    if not as_json:
        print_table(["Check", "Outcome", "Detail"], checked.checks, whole=(0, 1))
        print(flush=True, end="\n" * train)
    if train:
        from bnrepro.yours.contest import run_contest

        with progress_display() as progress:
            contest = run_contest(layer, out, jobs, progress)
    if as_json:
        print_json(
            {
                "layer": layer,
                "passed": bool(checked),
                "failed": checked.failed,
                "checks": [check._asdict() for check in checked.checks],
                "contest": contest and [score._asdict() for score in contest.scores],
                "figure": contest and str(contest.figure),
            }
        )
    elif contest:
        table = contest.table
        print_table(table.titles, table.text_rows(), range(1, len(table.columns)), table.caption)
        print(f"\n{contest.figure}")
    if not checked:
        raise BnreproError(f"{layer} fails these checks: {', '.join(checked.failed)}.")
