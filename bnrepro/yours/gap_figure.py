"""Draw how far each BN's stored statistics are from those of the training and the evaluation data."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bnrepro.plotting import style
from bnrepro.plotting.chart import Chart

_DATA = {"": ("Training batches", style.BLUE, -0.15), "eval_": ("Evaluation data", style.VERMILION, 0.15)}
_PANELS = {
    "mean_gap": ("Stored mean's error,\nin standard deviations", 0),
    "variance_ratio": ("Stored variance\nover the data's", 1),
}


def draw_gaps(layers: pd.DataFrame) -> Figure:
    """Draw a diagnosis's table of layers, with a panel for the means and one for the variances."""
    figure = Chart((8, 2 + 0.25 * len(layers)), layout="constrained")
    means, variances = figure.subplots(1, 2, sharey=True)
    rows = np.arange(len(layers))
    for axes, (column, (title, right)) in zip((means, variances), _PANELS.items(), strict=True):
        axes.axvline(right, color=style.GREY, linewidth=1)
        for prefix, (label, colour, offset) in _DATA.items():
            typical, worst = layers[prefix + column], layers[f"{prefix}worst_{column}"]
            axes.plot(typical, rows + offset, "o", color=colour, label=f"{label}: all features")
            axes.plot(worst, rows + offset, "x", color=colour, label=f"{label}: the worst feature")
        axes.set_xlabel(title)
        axes.grid(color="#E8E8E8")
        axes.spines[["top", "right"]].set_visible(False)
    # A healthy model must not look sick because its small gaps fill the axes.
    widest_gap = max(1, means.get_xlim()[1])
    means.set_xlim(-0.03 * widest_gap, widest_gap)
    variances.set_xscale("log", base=2)
    variances.set_xlim(min(0.45, variances.get_xlim()[0]), max(2.2, variances.get_xlim()[1]))
    variances.xaxis.set_major_formatter("{x:.3g}")
    finite = np.isfinite(layers[["mean_gap", "variance_ratio"]].astype(float)).all(axis=1)
    notes = np.where(layers["worst_feature"].isna(), " (not measured)", np.where(finite, "", " (not finite)"))
    names = [name + note for name, note in zip(layers["layer"], notes, strict=True)]
    means.set_yticks(rows, names, parse_math=False)
    means.set_ylim(len(layers), -1)
    figure.legend(*means.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
