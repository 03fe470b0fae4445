"""How near each rate and initial scale brings our Figure 1(a) to the paper's."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found
from bnrepro.analysis.groups import families
from bnrepro.analysis.paper_match import COMPARED_STEPS, gaps_to_paper, rms
from bnrepro.figures import style
from bnrepro.figures.choice import MNIST_PAIR, logged_mnist, nothing_to_draw
from bnrepro.figures.table import Column, Table
from bnrepro.settings.plot import PlotOptions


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
    grid = max(families(groups, "bn", "lr", "init_std"), key=len, default=[])
    rows = []
    for pair in (each for each in families(grid, "bn") if len(each) == len(MNIST_PAIR)):
        gaps, facts = np.array([gaps_to_paper(group.runs) for group in pair]), pair[0].facts
        rows.append(
            Fit(facts["lr"], facts["init_std"], min(len(g.runs) for g in pair), rms(gaps[0]), rms(gaps[1]), rms(gaps))
        )
    return sorted(rows, key=lambda fit: fit.rms)


def draw(found: Found, options: PlotOptions) -> Figure:
    if len(rows := fits(found)) < 2:
        raise nothing_to_draw(found, "pairs of runs at several rates or initial scales", "bnrepro sweep fig1-fit")
    figure = style.new_figure(options, 9.5, 4.2)
    panels = figure.subplots(1, 2, sharey=True)
    table, best = pd.DataFrame(rows).sort_values("lr").set_index("lr"), rows[0]
    for axes, column, title in zip(panels, ("rms_without_bn", "rms_with_bn"), ("Without BN", "With BN"), strict=True):
        for number, (scale, tried) in enumerate(table.groupby("init_std")):
            axes.plot(tried[column], marker="o", markersize=4, label=f"{scale:g}", **style.nth_line(number))
        axes.plot(best.lr, getattr(best, column), "o", markersize=13, markerfacecolor="none", color=style.BLACK)
        axes.set(title=title, xlabel="Learning rate")
        style.log_y_axis(axes)
    panels[0].set_ylabel("RMS distance from the paper's curve, in points")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", title="Initial scale")
    caption = (
        f"A fit to the paper's Figure 1(a), on MNIST, starting from the plain preset. The mean of {best.seeds} "
        "seeds is compared with it at the steps 4,100, 8,100 ... 44,100."
    )
    titles = ("Rate", "Initial scale", "Seeds", "RMS without BN", "RMS with BN", "RMS of both")
    columns = [
        Column(key, title, "{:.2f}" if "rms" in key else "{:g}") for key, title in zip(Fit._fields, titles, strict=True)
    ]
    figure.table = Table("The fit", columns, [list(row) for row in rows], caption)
    return style.add_caption(figure, options, caption, "The ring marks the setting that is nearest over both networks.")
