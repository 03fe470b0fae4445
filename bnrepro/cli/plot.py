"""The commands that only read run folders."""

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bnrepro.cli.flags import Folders, Json, Quiet, Reference, Where, flags_from
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import find, no_runs
from bnrepro.runs.listing import differences, list_runs
from bnrepro.settings import spell_all
from bnrepro.terminal import print_json, print_table, table_fits
from bnrepro.text import printable

if TYPE_CHECKING:
    from bnrepro.plotting.table import Table

log = logging.getLogger(__name__)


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
    checked = PlotOptions.parse(options)
    from bnrepro.api.reading import find_and_draw
    from bnrepro.plotting.drawing import DEFAULT_FIGURES, as_table, table_to_show

    path = out or DEFAULT_FIGURES / f"{name}.png"
    drawn = find_and_draw(name, folders, where, reference, path, checked)
    if as_json:
        table = as_table(drawn)
        print_json({"file": path, "caption": table.caption, "rows": table.records()})
        return
    if shown := table_to_show(drawn):
        print_figures_table(shown, whole=checked.paper)
    print(printable(str(path)))


def print_figures_table(table: "Table", whole: bool = False) -> None:
    for part in [table] if whole or table_fits(table.titles, table.text_rows()) else table.in_two_parts():
        print_table(part.titles, part.text_rows(), range(1, len(part.columns)), part.caption)
        print()


def runs(
    folders: Folders = None,
    where: Where = None,
    reference: Reference = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """List the runs, and the settings in which they differ."""
    found = find(folders or [], where or [], reference)
    found.warn_of_absent()
    listed = list_runs(found.runs)
    for run in found.runs:
        if run.damage:
            log.warning("%s", run.damage)
    if not listed:
        log.warning("No run matches." if where else no_runs("runs", "bnrepro train-mnist --bn"))
    if as_json:
        print_json(listed)
    elif listed:
        names = Counter(run["name"] for run in listed)
        rows = [
            [
                run["name" if names[run["name"]] == 1 else "folder"],
                run["status"],
                f"{run['steps_done']:,}",
                "" if run["best_accuracy"] is None else f"{run['best_accuracy']:.2%}",
                spell_all(differing),
            ]
            for run, differing in zip(listed, differences(found.runs), strict=True)
        ]
        print_table(["Run", "Status", "Steps", "Best", "Differs by"], rows, right=(2, 3))
