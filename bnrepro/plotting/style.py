"""The one style, and the pieces that figures share. No pyplot, so no display is ever needed."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from bnrepro.errors import BadInput
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Series, Table
from bnrepro.runs.curves import across_seeds
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    from bnrepro.plotting.chart import Chart

Panel: TypeAlias = "Axes"

# Okabe and Ito's colours, which stay distinct with any colour blindness. Dashes back them up in greyscale.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222"),
)
GREY, PAPERS_GREY = "#666666", "#9A9A9A"
# The first two lines are those of the networks without and with BN, which come in that order.
_COLOURS = (VERMILION, BLUE, GREEN, PURPLE, ORANGE, SKY, BLACK)
_DASHES = ("--", "-", "-.", ":")
_VARIANT_LINES = {
    "no-bn": (VERMILION, "--"),
    "bn": (BLUE, "-"),
    "layer": (GREEN, "-."),
    "group": (PURPLE, ":"),
    "renorm": (ORANGE, (0, (4, 1))),
    "ghost": (SKY, "-."),
    "inception": (BLACK, "--"),
    "bn-baseline": (VERMILION, "-."),
    "bn-x5": (GREEN, "-"),
    "bn-x30": (BLUE, "-"),
    "bn-x5-sigmoid": (PURPLE, (0, (4, 1))),
    "inception-x5": (ORANGE, ":"),
    "inception-sigmoid": (SKY, ":"),
}
_LARGEST_INCHES = 50


def variant_line(variant: str) -> dict[str, Any]:
    return dict(zip(("color", "linestyle"), _VARIANT_LINES.get(variant, (BLACK, "-")), strict=True))


def lines_for(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Each group has its variant's colour. Where several share that, they differ in shade and dashes."""
    norms = {"none": "no-bn", "batch": "bn"}
    names = [g.variant if g.variant in _VARIANT_LINES else norms.get(n := g.facts.get("norm", ""), n) for g in groups]
    names = [name if name in _VARIANT_LINES else "" for name in names]
    lines = {name: shades(variant_line(name), names.count(name)) for name in names}
    return [lines[name].pop(0) for name in names]


def shades(line: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """From light to dark, if there are several."""
    from matplotlib.colors import to_hex, to_rgb

    if count == 1:
        return [line]
    colour, darkest = np.array(to_rgb(line["color"])), 0 if count == 2 else -0.5
    mixed = [colour + (1 - colour if white > 0 else colour) * white for white in np.linspace(0.55, darkest, count)]
    return [
        {"color": to_hex(tuple(each)), "linestyle": _DASHES[(count - n) % len(_DASHES)]} for n, each in enumerate(mixed)
    ]


def nth_line(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def styled(options: PlotOptions) -> AbstractContextManager[None]:
    import matplotlib

    style: dict[Any, Any] = {
        "font.size": 10 * options.font_scale,
        "axes.titlesize": "medium",
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.color": "#E8E8E8",
        "axes.axisbelow": True,
        "legend.frameon": False,
        "lines.linewidth": 1.6,
        "text.parse_math": False,  # a $ in a user's name stays a $
        "text.usetex": False,
        "savefig.dpi": 150,
        "pdf.fonttype": 42,
        "svg.hashsalt": "bnrepro",
    }
    return matplotlib.rc_context(style)


def new_figure(options: PlotOptions, width: float, height: float) -> "Chart":
    from bnrepro.plotting.chart import Chart

    if options.size:
        try:
            width, height = map(float, options.size.lower().replace(",", "x").split("x"))
        except ValueError:
            width = math.nan
        if not (1 <= width <= _LARGEST_INCHES and 1 <= height <= _LARGEST_INCHES):
            raise BadInput(f"--size takes inches from 1 to {_LARGEST_INCHES}, such as 10x4, not '{options.size}'.")
    else:
        width, height = (side * max(1, options.font_scale) ** 0.5 for side in (width, height))
    return Chart((width, height), layout="constrained")


def add_caption(figure: "Figure", options: PlotOptions, *sentences: str) -> "Figure":
    if options.caption:
        size = 8.5 * options.font_scale
        letters = int(figure.get_figwidth() * 72 / (0.55 * size))
        text = textwrap.fill(" ".join(filter(None, sentences)), letters, break_on_hyphens=False)
        figure.supxlabel(text, x=0.008, ha="left", fontsize=size, color=GREY)
    return figure


def short_count(value: float, _position: object = None) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "K")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def percent(share: float, _position: object = None) -> str:
    return f"{100 * share:.4g}%"


def steps_axis(axes: Panel, label: str = "Steps") -> None:
    axes.locator_params("x", steps=[1, 2, 5, 10], integer=True)
    axes.xaxis.set_major_formatter(short_count)
    axes.set_xlabel(label)
    axes.set_xlim(left=0)


def log_y_axis(axes: Panel) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the default needs mathtext, which the style turns off
    axes.yaxis.set_minor_formatter("")


def legend_label(name: str) -> str:
    """matplotlib leaves a label that starts with an underscore out of the legend, so that gets an unseen start."""
    return f"\N{ZERO WIDTH SPACE}{name}" if name.startswith("_") else name


def record(drawn: "Line2D", series: Series) -> None:
    """Give a line the numbers that an export is to show, where its coordinates and its label are not those."""
    drawn.series = series  # type: ignore[attr-defined]


def draw_band(axes: Panel, seeds: pd.DataFrame, line: dict[str, Any], label: str, x_names: Sequence[str] = ()) -> None:
    """The mean and the range of the columns. `x_names` are the words that the index's places stand for, if any."""
    middle, low, high = seeds.mean(axis=1), seeds.min(axis=1), seeds.max(axis=1)
    (drawn,) = axes.plot(middle, label=legend_label(label), **line)
    x = [x_names[place] for place in seeds.index] if x_names else seeds.index
    record(drawn, Series(label, list(zip(x, middle, low, high, strict=True))))
    axes.fill_between(seeds.index, low, high, color=line["color"], alpha=0.18, linewidth=0)


def draw_group(
    axes: Panel, group: Group, line: dict[str, Any], label: str, column: str = "accuracy", seconds: bool = False
) -> None:
    """The finished seeds as a mean and a band. Any other is drawn alone, with a mark where it ends."""

    def curves(runs: Sequence[Run]) -> pd.DataFrame:
        values = across_seeds(runs, column)
        if not seconds:
            return values
        clocks = [run.timing["seconds"].set_axis(run.timing.index * run.step_size) for run in runs]
        clock = pd.concat(clocks, axis=1, join="inner").mean(axis=1)
        timed = values.index.intersection(clock.index)
        return values.loc[timed].set_axis(clock[timed].to_numpy())

    finished = [run for run in group.runs if run.status == "finished"]
    if unfinished := [run for run in group.runs if run not in finished]:
        label += f" ({describe_unfinished(group.runs)})"
    if finished:
        draw_band(axes, curves(finished), line, label)
    for run in unfinished:
        first = not finished and run is unfinished[0]
        mark: dict[str, Any] = {"marker": "X" if run.diverged else ">", "markevery": [-1]}
        curve = curves([run]) if column in run.metrics else pd.Series()
        axes.plot(
            curve,
            label=legend_label(label) if first else None,
            gid=run.name,
            linewidth=1,
            **(mark if len(curve) else {}),
            **line,
        )


def describe_unfinished(runs: Sequence[Run]) -> str:
    statuses = [run.status for run in runs if run.status != "finished"]
    if len(runs) == 1:
        return f"{statuses[0]} at step {runs[0].steps_done if runs[0].diverged else runs[0].last_step:,}"
    return ", ".join(f"{statuses.count(status)} of {len(runs)} {status}" for status in dict.fromkeys(statuses))


def describe_seeds(groups: Sequence[Group]) -> str:
    counts = sorted({len(group.runs) for group in groups})
    if counts == [1]:
        return "One seed."
    number = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return f"Lines are means of {number} seeds, and bands their range."


def draw_table(table: Table, options: PlotOptions) -> "Figure":
    rows = [table.titles, *table.text_rows()]
    widths = [max(len(line) for row in rows for line in row[c].split("\n")) + 3 for c in range(len(table.columns))]
    scale = options.font_scale / max(1, options.font_scale) ** 0.5
    figure = new_figure(options, max(6, 0.083 * sum(widths)) * scale, (0.3 * len(rows) + 1.2) * scale)
    axes = figure.subplots()
    axes.set(xlim=(0, sum(widths)), ylim=(len(rows) - 0.4, -1.4), title=table.title)
    axes.set_axis_off()
    for line, row in enumerate(rows):
        for place, text in enumerate(row):
            axes.text(
                sum(widths[: place + 1]) if place else 0,
                line or -0.4,
                text,
                ha="right" if place else "left",
                va="center",
                color=GREY if table.columns[place].is_papers else BLACK,
            )
    for height, weight in ((-1.25, 1.2), (0.45, 0.6), (len(rows) - 0.5, 1.2)):
        axes.axhline(height, color=BLACK, linewidth=weight)
    return add_caption(figure, options, table.caption)
