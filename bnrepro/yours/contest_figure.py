"""The table and the figure of `check-layer`."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bnrepro.plotting import style
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table

_RIVALS = {"none": ("None", "no-bn"), "batch": ("BN", "bn"), "layer": ("LayerNorm", "layer")}  # title and variant
_OPTIONS = PlotOptions()


class Score(NamedTuple):
    norm: str
    depth: int
    batch_size: int
    lr: float
    accuracy: float
    low: float
    high: float
    seeds: int
    diverged: int


def _title_and_variant(score: Score) -> tuple[str, str]:
    return _RIVALS.get(score.norm, (score.norm, score.norm))


def table(scores: Sequence[Score], method: str) -> Table:
    columns = [
        Column("norm", "Normalization"),
        Column("depth", "Depth"),
        Column("batch_size", "Batch"),
        Column("lr", "Rate", "{:g}"),
        Column("accuracy", "Accuracy", "{:.1%}"),
        Column("interval", "95% interval"),
    ]
    rows: list[list[str | float | None]] = [
        [_title_and_variant(s)[0], s.depth, s.batch_size, s.lr, s.accuracy, f"{s.low:.1%} to {s.high:.1%}"]
        for s in scores
    ]
    notes = [
        f"{_title_and_variant(s)[0]} diverged in {s.diverged} of its runs at depth {s.depth} and batch {s.batch_size}, "
        "which count as chance."
        for s in scores
        if s.diverged
    ]
    return Table("", columns, rows, " ".join([method, *notes]))


@style.styled(_OPTIONS)  # type: ignore[operator]
def draw(scores: Sequence[Score], numbers: Table) -> Figure:
    """A panel for each depth and batch size."""
    depths, batches = (list(dict.fromkeys(getattr(s, key) for s in scores)) for key in ("depth", "batch_size"))
    figure = style.new_figure(_OPTIONS, 10, 5.2)
    grid = figure.subplots(len(depths), len(batches), sharex="col", sharey=True, squeeze=False)
    for score in scores:
        axes = grid[depths.index(score.depth), batches.index(score.batch_size)]
        title, variant = _title_and_variant(score)
        errors = [[score.accuracy - score.low], [score.high - score.accuracy]]
        colour = style.variant_line(variant)["color"]
        axes.errorbar([score.accuracy], [title], xerr=errors, fmt="o", markersize=5, capsize=4, color=colour)
        label = f"{score.accuracy:.1%}"
        axes.annotate(label, (score.accuracy, title), xytext=(0, 6), textcoords="offset points", ha="center")
        axes.set_title(f"{score.depth} hidden layers, batch of {score.batch_size}")
    grid[0, 0].set_ylim(len(_RIVALS) + 0.5, -0.8)
    for axes in grid[-1]:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("Test accuracy")
    return style.add_caption(figure, _OPTIONS, numbers.caption)
