"""Draw how far each BN's stored statistics are from those of the training and the evaluation data."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bnrepro.plotting import style
from bnrepro.plotting.chart import Chart

# By the prefix of their columns: the label, the colour, and the offset from the layer's row.
_DATA_SETS = {
    "": ("Training batches", style.BLUE, -0.15),
    "eval_": ("Evaluation data", style.VERMILION, 0.15),
}


def draw_gaps(layers: pd.DataFrame) -> Figure:
    """Draw a diagnosis's table of layers, with a panel for the means and one for the variances."""
    figure = Chart((8, 2 + 0.25 * len(layers)), layout="constrained")
    means, variances = figure.subplots(1, 2, sharey=True)
    _draw_panel(means, layers, "mean_gap", "Stored mean's error,\nin standard deviations", ideal=0)
    _draw_panel(variances, layers, "variance_ratio", "Stored variance\nover the data's", ideal=1)

    # A healthy model must not look sick because its small gaps fill the axes.
    _, widest_gap = means.get_xlim()
    widest_gap = max(1, widest_gap)
    means.set_xlim(-0.03 * widest_gap, widest_gap)
    variances.set_xscale("log", base=2)
    lowest_ratio, highest_ratio = variances.get_xlim()
    variances.set_xlim(min(0.45, lowest_ratio), max(2.2, highest_ratio))
    variances.xaxis.set_major_formatter("{x:.3g}")

    means.set_yticks(np.arange(len(layers)), _row_labels(layers), parse_math=False)
    means.set_ylim(len(layers), -1)
    figure.legend(*means.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _draw_panel(axes: Axes, layers: pd.DataFrame, column: str, title: str, ideal: float) -> None:
    """Draw one column for both sets of data, with a line at the value that right statistics would give."""
    rows = np.arange(len(layers))
    axes.axvline(ideal, color=style.GREY, linewidth=1)
    for prefix, (label, colour, offset) in _DATA_SETS.items():
        typical = layers[f"{prefix}{column}"]
        worst = layers[f"{prefix}worst_{column}"]
        axes.plot(typical, rows + offset, "o", color=colour, label=f"{label}: all features")
        axes.plot(worst, rows + offset, "x", color=colour, label=f"{label}: the worst feature")
    axes.set_xlabel(title)
    axes.grid(color="#E8E8E8")
    axes.spines[["top", "right"]].set_visible(False)


def _row_labels(layers: pd.DataFrame) -> list[str]:
    """Return the layers' names, with a note where a row has no points."""
    measured = layers["worst_feature"].notna()
    finite = np.isfinite(layers[["mean_gap", "variance_ratio"]].astype(float)).all(axis=1)
    labels = []
    for name, is_measured, is_finite in zip(layers["layer"], measured, finite, strict=True):
        if not is_measured:
            labels.append(f"{name} (not measured)")
        elif not is_finite:
            labels.append(f"{name} (not finite)")
        else:
            labels.append(name)
    return labels
