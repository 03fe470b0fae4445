"""The command that a nightly job gates on."""

from pathlib import Path
from typing import Annotated

import typer

from bnrepro.cli.flags import Json
from bnrepro.cli.terminal import print_json, printable
from bnrepro.errors import BnreproError


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier runs.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later ones.")],
    tolerance: Annotated[float, typer.Option(metavar="POINTS", help="A fall in accuracy that always passes.")] = 1.0,
    as_json: Json = False,
) -> None:
    """Exit 1 if a group of runs got worse, diverged or is gone. Prints a Markdown table."""
    from bnrepro.analysis import compare as comparing
    from bnrepro.figures.comparison import comparison_table

    changes = comparing.compare(old, new, tolerance)
    if as_json:
        print_json([vars(change) | {"failed": change.failed} for change in changes])
    else:
        print(printable(comparison_table(changes, tolerance).markdown(aligned=True)))
    if failed := [f"{change.group}: {change.outcome}" for change in changes if change.failed]:
        raise BnreproError(f"Worse than before. {'; '.join(failed)}.")
