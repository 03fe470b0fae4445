"""The fit behind the default preset: how near each rate and initial scale brings our Figure 1(a) to the paper's.

Its rule: one setting for both networks, whose mean curves have the smallest RMS distance from the paper's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.paper import papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR, NothingToDraw, logged_mnist
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.choosing import families
from bnrepro.runs.curves import across_seeds
from bnrepro.runs.discovery import Found
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

FIG1_FIT = plain_sweep(
    "fig1-fit",
    "The rates and initial scales from which the default preset was fitted.",
    {"bn": BOTH, "lr": [0.1, 0.12, 0.15, 0.2], "init_std": [0.03, 0.04, 0.05, 0.06], "seed": range(100, 103)},
    steps=45000,
    eval_every=1000,
)
# Where the paper measured. Its lines between those steps are straight.
COMPARED_STEPS = np.arange(4_100, 44_101, 4_000)
_COLUMNS = [
    Column("lr", "Rate", "{:g}"),
    Column("init_std", "Initial scale", "{:g}"),
    Column("seeds", "Seeds", "{:g}"),
    Column("rms_without_bn", "RMS without BN", "{:.2f}"),
    Column("rms_with_bn", "RMS with BN", "{:.2f}"),
    Column("rms", "RMS of both", "{:.2f}"),
]


def gaps_to_paper(runs: Sequence[Run]) -> np.ndarray:
    """Return the runs' mean accuracy minus the paper's, in points, at each compared step."""
    ours = across_seeds(runs).mean(axis=1)
    theirs = papers_curve("fig1a", runs[0].settings.variant_name)["accuracy"]
    return 100 * (_at_compared_steps(ours) - _at_compared_steps(theirs))


def _at_compared_steps(curve: pd.Series) -> np.ndarray:
    return np.interp(COMPARED_STEPS, curve.index, curve)


def rms(gaps: np.ndarray) -> float:
    """Return the root of the mean square."""
    return float(np.sqrt(np.mean(np.square(gaps))))


class Fit(NamedTuple):
    """How far the curves at one rate and initial scale lie from the paper's, in points."""

    lr: float
    init_std: float
    seeds: int
    rms_without_bn: float
    rms_with_bn: float
    rms: float


def fits(found: Found) -> list[Fit]:
    """Return a fit for each rate and initial scale that both networks were trained at, with the best first."""
    pairs = [family for family in families(_largest_grid(found), "norm") if len(family) == len(MNIST_PAIR)]
    return sorted((_fit_of(*pair) for pair in pairs), key=lambda fit: fit.rms)


def _largest_grid(found: Found) -> list[Group]:
    """Return the groups of the paper's network that try the most pairs of rate and initial scale."""
    may_differ = {"lr", "init_std", "steps", "eval_every", "percentiles"}
    long_enough = logged_mnist(found, lambda run: run.status == "finished" and run.last_step >= COMPARED_STEPS[-1])
    groups = [group for group in long_enough if group.variant in MNIST_PAIR and group.changes.keys() <= may_differ]
    return max(families(groups, "norm", "lr", "init_std"), key=len, default=[])


def _fit_of(without_bn: Group, with_bn: Group) -> Fit:
    gaps_without_bn = gaps_to_paper(without_bn.runs)
    gaps_with_bn = gaps_to_paper(with_bn.runs)
    return Fit(
        lr=without_bn.facts["lr"],
        init_std=without_bn.facts["init_std"],
        seeds=min(len(without_bn.runs), len(with_bn.runs)),
        rms_without_bn=rms(gaps_without_bn),
        rms_with_bn=rms(gaps_with_bn),
        rms=rms(np.array([gaps_without_bn, gaps_with_bn])),
    )


@figure("fit", "How near each rate and initial scale comes to the paper's curves.", needs=[FIG1_FIT])
def fit_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw each network's distance from the paper's curve against the rate, with a line for each initial scale."""
    best_first = fits(found)
    if len(best_first) < 2:
        raise NothingToDraw("pairs of runs at several rates or initial scales")
    best = best_first[0]
    by_rate = pd.DataFrame(best_first).sort_values("lr").set_index("lr")

    chart = style.new_figure(options, 9.5, 4.2)
    without_bn, with_bn = chart.subplots(1, 2, sharey=True)
    for axes, title, column, best_rms in (
        (without_bn, "Without BN", "rms_without_bn", best.rms_without_bn),
        (with_bn, "With BN", "rms_with_bn", best.rms_with_bn),
    ):
        for number, (scale, at_scale) in enumerate(by_rate.groupby("init_std")):
            axes.plot(at_scale[column], marker="o", markersize=4, label=f"{scale:g}", **style.nth_line(number))
        axes.plot(best.lr, best_rms, "o", markersize=13, markerfacecolor="none", color=style.BLACK)
        axes.set(title=title, xlabel="Learning rate")
        style.log_y_axis(axes)
    without_bn.set_ylabel("RMS distance from the paper's curve, in points")
    chart.legend(*without_bn.get_legend_handles_labels(), loc="outside right upper", title="Initial scale")

    caption = (
        f"A fit to the paper's Figure 1(a), on MNIST, starting from the plain preset. The mean of {best.seeds} "
        "seeds is compared with it at the steps 4,100, 8,100 ... 44,100."
    )
    chart.table = Table("The fit", _COLUMNS, [list(fit) for fit in best_first], caption)
    return style.add_caption(chart, options, caption, "The ring marks the setting that is nearest over both networks.")
