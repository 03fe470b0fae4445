"""The one style, and the pieces that figures share. No pyplot, so no display is ever needed."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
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
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
ORANGE = "#E69F00"
SKY = "#56B4E9"
BLACK = "#222222"
GREY = "#666666"
PAPERS_GREY = "#9A9A9A"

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
_VARIANT_OF_NORM = {"none": "no-bn", "batch": "bn"}
_LARGEST_INCHES = 50
_POINTS_AN_INCH = 72
_LETTER_WIDTH = 0.55  # on average, as a share of the font's size


def variant_line(variant: str) -> dict[str, Any]:
    """Return the colour and the dashes that a variant has in every figure, as keywords for `Axes.plot`."""
    colour, dashes = _VARIANT_LINES.get(variant, (BLACK, "-"))
    return {"color": colour, "linestyle": dashes}


def lines_for(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Return a line for each group, in its variant's colour. Groups that share that differ in shade and dashes."""
    names = [_line_name(group) for group in groups]
    unused_shades = {name: shades(variant_line(name), names.count(name)) for name in names}
    return [unused_shades[name].pop(0) for name in names]


def _line_name(group: Group) -> str:
    """Return the name of the group's line: its variant, or else its norm. It is "" if neither has a line."""
    if group.variant in _VARIANT_LINES:
        return group.variant
    norm = group.facts.get("norm", "")
    name = _VARIANT_OF_NORM.get(norm, norm)
    return name if name in _VARIANT_LINES else ""


def shades(line: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Return so many lines in shades of this line's colour, from light to dark. A single one is the line itself."""
    from matplotlib.colors import to_hex, to_rgb

    if count == 1:
        return [line]
    colour = np.array(to_rgb(line["color"]))
    darkest = 0 if count == 2 else -0.5
    lines = []
    for number, lightness in enumerate(np.linspace(0.55, darkest, count)):
        room = 1 - colour if lightness > 0 else colour  # towards white, or towards black
        shade = colour + room * lightness
        dashes = _DASHES[(count - number) % len(_DASHES)]
        lines.append({"color": to_hex(tuple(shade)), "linestyle": dashes})
    return lines


def nth_line(number: int) -> dict[str, Any]:
    """Return a colour and dashes by number, for lines that stand for no variant."""
    return {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def styled(options: PlotOptions) -> AbstractContextManager[None]:
    """Return a context within which matplotlib draws in our style."""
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
    """Return an empty figure of this size in inches, which grows with --font-scale. --size overrules both."""
    from bnrepro.plotting.chart import Chart

    if options.size:
        size = _parse_size(options.size)
    else:
        growth = _growth_for_text(options)
        size = (width * growth, height * growth)
    return Chart(size, layout="constrained")


def _growth_for_text(options: PlotOptions) -> float:
    """Return the factor by which a figure's sides grow, to make room for larger text."""
    return max(1, options.font_scale) ** 0.5


def _parse_size(text: str) -> tuple[float, float]:
    """Return the width and the height in a --size, such as 10x4."""
    with suppress(ValueError):
        width, height = map(float, text.lower().replace(",", "x").split("x"))
        if 1 <= width <= _LARGEST_INCHES and 1 <= height <= _LARGEST_INCHES:
            return width, height
    raise BadInput(f"--size takes inches from 1 to {_LARGEST_INCHES}, such as 10x4, not '{text}'.")


def add_caption(figure: "Figure", options: PlotOptions, *sentences: str) -> "Figure":
    """Write the sentences under the figure, unless --no-caption was given, and return the figure."""
    if options.caption:
        font_size = 8.5 * options.font_scale
        letters_a_line = int(figure.get_figwidth() * _POINTS_AN_INCH / (_LETTER_WIDTH * font_size))
        caption = " ".join(sentence for sentence in sentences if sentence)
        wrapped = textwrap.fill(caption, letters_a_line, break_on_hyphens=False)
        figure.supxlabel(wrapped, x=0.008, ha="left", fontsize=font_size, color=GREY)
    return figure


def short_count(value: float, _position: object = None) -> str:
    """Format a tick such as 50000 as "50K"."""
    for size, suffix in ((1e6, "M"), (1e3, "K")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def percent(share: float, _position: object = None) -> str:
    """Format a tick such as 0.722 as "72.2%"."""
    return f"{100 * share:.4g}%"


def steps_axis(axes: Panel, label: str = "Steps") -> None:
    """Make the x axis one of training steps, from 0 and with round ticks."""
    axes.locator_params("x", steps=[1, 2, 5, 10], integer=True)
    axes.xaxis.set_major_formatter(short_count)
    axes.set_xlabel(label)
    axes.set_xlim(left=0)


def log_y_axis(axes: Panel) -> None:
    """Make the y axis logarithmic, with plain numbers as its ticks."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the default needs mathtext, which the style turns off
    axes.yaxis.set_minor_formatter("")


def legend_label(name: str) -> str:
    """Return a label that the legend will show.

    matplotlib leaves out a label that starts with an underscore, so that gets an unseen first letter.
    """
    return f"\N{ZERO WIDTH SPACE}{name}" if name.startswith("_") else name


def attach_series(drawn: "Line2D", series: Series) -> None:
    """Give a line the numbers that an export is to show, where its coordinates and its label are not those."""
    drawn.series = series  # type: ignore[attr-defined]


def draw_band(axes: Panel, seeds: pd.DataFrame, line: dict[str, Any], label: str, x_names: Sequence[str] = ()) -> None:
    """Draw the mean over seeds as a line, and their range as a band.

    `seeds` has a column for each seed. `x_names` are the words that its index's places stand for, if any.
    """
    middle = seeds.mean(axis=1)
    low = seeds.min(axis=1)
    high = seeds.max(axis=1)
    (drawn,) = axes.plot(middle, label=legend_label(label), **line)
    x = [x_names[place] for place in seeds.index] if x_names else seeds.index
    attach_series(drawn, Series(label, list(zip(x, middle, low, high, strict=True))))
    axes.fill_between(seeds.index, low, high, color=line["color"], alpha=0.18, linewidth=0)


def draw_group(
    axes: Panel, group: Group, line: dict[str, Any], label: str, column: str = "accuracy", seconds: bool = False
) -> None:
    """Draw a group's finished seeds as a mean and a band. Any other is drawn alone, with a mark where it ends.

    With `seconds`, the x axis is the time of training instead of the steps.
    """
    finished = [run for run in group.runs if run.status == "finished"]
    unfinished = [run for run in group.runs if run.status != "finished"]
    if unfinished:
        label += f" ({describe_unfinished(group.runs)})"
    if finished:
        draw_band(axes, _curves(finished, column, seconds), line, label)
    for run in unfinished:
        curve = _curves([run], column, seconds) if column in run.metrics else pd.Series()
        look: dict[str, Any] = line | {"linewidth": 1}
        if len(curve):
            look |= {"marker": "X" if run.diverged else ">", "markevery": [-1]}
        stands_for_group = not finished and run is unfinished[0]
        axes.plot(curve, label=legend_label(label) if stands_for_group else None, gid=run.name, **look)


def _curves(runs: Sequence[Run], column: str, seconds: bool) -> pd.DataFrame:
    """Return a column of values for each run, indexed by step or by the runs' mean seconds of training."""
    values = across_seeds(runs, column)
    if not seconds:
        return values
    clocks = [run.timing["seconds"].set_axis(run.timing.index * run.step_size) for run in runs]
    mean_clock = pd.concat(clocks, axis=1, join="inner").mean(axis=1)
    timed_steps = values.index.intersection(mean_clock.index)
    return values.loc[timed_steps].set_axis(mean_clock[timed_steps].to_numpy())


def describe_unfinished(runs: Sequence[Run]) -> str:
    """Say how the unfinished runs ended, such as "diverged at step 300" or "2 of 5 interrupted"."""
    statuses = [run.status for run in runs if run.status != "finished"]
    if len(runs) == 1:
        run = runs[0]
        step = run.steps_done if run.diverged else run.last_step
        return f"{statuses[0]} at step {step:,}"
    return ", ".join(f"{count} of {len(runs)} {status}" for status, count in Counter(statuses).items())


def describe_seeds(groups: Sequence[Group]) -> str:
    """Return a caption's sentence on how many seeds the lines stand for."""
    counts = sorted({len(group.runs) for group in groups})
    if counts == [1]:
        return "One seed."
    number = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return f"Lines are means of {number} seeds, and bands their range."


def draw_table(table: Table, options: PlotOptions) -> "Figure":
    """Draw a table as a picture. Along x the unit is a letter, and along y it is a row."""
    rows = [table.titles, *table.text_rows()]
    widths = [_longest_line(cells) + 3 for cells in zip(*rows, strict=True)]
    scale = options.font_scale / _growth_for_text(options)  # new_figure adds the rest
    figure = new_figure(options, max(6, 0.083 * sum(widths)) * scale, (0.3 * len(rows) + 1.2) * scale)
    axes = figure.subplots()
    axes.set(xlim=(0, sum(widths)), ylim=(len(rows) - 0.4, -1.4), title=table.title)
    axes.set_axis_off()

    for number, row in enumerate(rows):
        y = -0.4 if number == 0 else number  # a title may take two lines
        for place, text in enumerate(row):
            colour = GREY if table.columns[place].is_papers else BLACK
            if place == 0:
                axes.text(0, y, text, ha="left", va="center", color=colour)
            else:
                right_edge = sum(widths[: place + 1])
                axes.text(right_edge, y, text, ha="right", va="center", color=colour)

    axes.axhline(-1.25, color=BLACK, linewidth=1.2)  # over the titles
    axes.axhline(0.45, color=BLACK, linewidth=0.6)  # under them
    axes.axhline(len(rows) - 0.5, color=BLACK, linewidth=1.2)  # under the last row
    return add_caption(figure, options, table.caption)


def _longest_line(cells: Sequence[str]) -> int:
    lines = "\n".join(cells).split("\n")
    return max(map(len, lines))
