"""The fit behind the default preset: how near each rate and initial scale brings our Figure 1(a) to the paper's.

Its rule: one setting for both networks, whose mean curves have the smallest RMS distance from the paper's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.paper import PAPERS_STEPS, papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR, NothingToDraw, logged_mnist
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.choosing import families
from bnrepro.runs.curves import across_seeds
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import drift_of, unit_drift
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


def gaps_to_paper(runs: Sequence[Run]) -> np.ndarray:
    """The runs' mean accuracy minus the paper's, in points, at each compared step."""
    curves = across_seeds(runs).mean(axis=1), papers_curve("fig1a", runs[0].settings.variant_name)["accuracy"]
    ours, theirs = (np.interp(COMPARED_STEPS, curve.index, curve) for curve in curves)
    return 100 * (ours - theirs)


def rms(gaps: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(gaps))))


def papers_relative_drift(variant: str) -> float:
    curve = papers_curve("fig1bc", variant).reset_index().assign(layer=0, unit=0)
    return float(drift_of(curve, PAPERS_STEPS / 100)["relative"].iloc[0])


def rank_of_papers_unit(runs: Sequence[Run]) -> float:
    """The share of the runs' last hidden units whose relative drift is below that of the unit that the paper drew."""
    ours = pd.concat([unit_drift(run).loc[run.facts["depth"], "relative"] for run in runs])
    return float((ours < papers_relative_drift(runs[0].settings.variant_name)).mean())


class Fit(NamedTuple):
    lr: float
    init_std: float
    seeds: int
    rms_without_bn: float
    rms_with_bn: float
    rms: float


def fits(found: Found) -> list[Fit]:
    """Best first. They come from the runs of the paper's network that try the most pairs of rate and scale."""
    free = {"lr", "init_std", "steps", "eval_every", "percentiles"}
    groups = logged_mnist(found, lambda run: run.status == "finished" and run.last_step >= COMPARED_STEPS[-1])
    groups = [group for group in groups if group.variant in MNIST_PAIR and group.changes.keys() <= free]
    grid = max(families(groups, "norm", "lr", "init_std"), key=len, default=[])
    rows = []
    for pair in (each for each in families(grid, "norm") if len(each) == len(MNIST_PAIR)):
        gaps, facts = np.array([gaps_to_paper(group.runs) for group in pair]), pair[0].facts
        rows.append(
            Fit(facts["lr"], facts["init_std"], min(len(g.runs) for g in pair), rms(gaps[0]), rms(gaps[1]), rms(gaps))
        )
    return sorted(rows, key=lambda fit: fit.rms)


@figure("fit", "How near each rate and initial scale comes to the paper's curves.", needs=[FIG1_FIT])
def fit_figure(found: Found, options: PlotOptions) -> Drawn:
    if len(rows := fits(found)) < 2:
        raise NothingToDraw("pairs of runs at several rates or initial scales")
    chart = style.new_figure(options, 9.5, 4.2)
    panels = chart.subplots(1, 2, sharey=True)
    table, best = pd.DataFrame(rows).sort_values("lr").set_index("lr"), rows[0]
    for axes, column, title in zip(panels, ("rms_without_bn", "rms_with_bn"), ("Without BN", "With BN"), strict=True):
        for number, (scale, tried) in enumerate(table.groupby("init_std")):
            axes.plot(tried[column], marker="o", markersize=4, label=f"{scale:g}", **style.nth_line(number))
        axes.plot(best.lr, getattr(best, column), "o", markersize=13, markerfacecolor="none", color=style.BLACK)
        axes.set(title=title, xlabel="Learning rate")
        style.log_y_axis(axes)
    panels[0].set_ylabel("RMS distance from the paper's curve, in points")
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", title="Initial scale")
    caption = (
        f"A fit to the paper's Figure 1(a), on MNIST, starting from the plain preset. The mean of {best.seeds} "
        "seeds is compared with it at the steps 4,100, 8,100 ... 44,100."
    )
    titles = ("Rate", "Initial scale", "Seeds", "RMS without BN", "RMS with BN", "RMS of both")
    columns = [
        Column(key, title, "{:.2f}" if "rms" in key else "{:g}") for key, title in zip(Fit._fields, titles, strict=True)
    ]
    chart.table = Table("The fit", columns, [list(row) for row in rows], caption)
    return style.add_caption(chart, options, caption, "The ring marks the setting that is nearest over both networks.")
