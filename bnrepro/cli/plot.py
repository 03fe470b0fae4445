"""The command that draws a figure or a table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bnrepro.cli.flags import Folders, Json, Quiet, Reference, Where, flags_from
from bnrepro.plotting.options import PlotOptions
from bnrepro.terminal.results import print_json, print_table, table_fits
from bnrepro.text import printable

if TYPE_CHECKING:
    from bnrepro.plotting.table import Table


@flags_from("options", PlotOptions)
def plot(
    name: Annotated[str, typer.Argument(metavar="NAME", help="One of those below.")],
    options: dict[str, Any],
    folders: Folders = None,
    where: Where = None,
    reference: Reference = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="png, svg or pdf; or its numbers as csv, md or tex. Default: results/figures/NAME.png."
        ),
    ] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Draw a figure or a table from the runs."""
    checked = PlotOptions.parse(options)  # before the slow imports, so that a mistake is refused at once
    from bnrepro.api.reading import find_and_draw
    from bnrepro.plotting.drawing import DEFAULT_FIGURES, as_table, table_to_show

    path = out or DEFAULT_FIGURES / f"{name}.png"
    drawn = find_and_draw(name, folders, where, reference, path, checked)
    if as_json:
        table = as_table(drawn)
        print_json({"file": path, "caption": table.caption, "rows": table.records()})
        return
    shown = table_to_show(drawn)
    if shown:
        print_figures_table(shown, whole=checked.paper)
    print(printable(str(path)))


def print_figures_table(table: "Table", whole: bool = False) -> None:
    """Print a figure's table. One that is too wide for the terminal comes in two parts, unless it must stay `whole`."""
    in_one_part = whole or table_fits(table.titles, table.text_rows())
    parts = [table] if in_one_part else table.in_two_parts()
    for part in parts:
        print_table(part.titles, part.text_rows(), right=range(1, len(part.columns)), note=part.caption)
        print()
