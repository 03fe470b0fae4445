"""Figure 1(b, c) for the layers of a user's own model, from the runs that `bnrepro.track` wrote."""

import math
from typing import TYPE_CHECKING

from bnrepro.errors import BadInput
from bnrepro.models.trainer import PERCENTILE_COLUMNS
from bnrepro.plotting import style
from bnrepro.plotting.choice import spread_out
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import logged_layers, typical_unit, unit_percentiles
from bnrepro.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.lines import Line2D


MOST_PANELS, MOST_RUNS, _COLUMNS = 20, 4, 4


@figure("activations", "Each layer of a tracked model.", ("layer", "unit"))
def tracked_figure(found: Found, options: PlotOptions) -> Drawn:
    runs = [run for run in found.of("track") if len(run.activations)]
    if not 0 < len(runs) <= MOST_RUNS:
        raise BadInput(
            f"This draws 1 to {MOST_RUNS} tracked runs, and {len(runs)} have logged a layer. Give their folders."
        )
    every = sorted({layer for run in runs for layer in logged_layers(run)})
    if not (layers := [layer for layer in every if options.layer in (None, layer)]):
        raise BadInput(f"These runs have layers 1 to {every[-1]}. Choose among those.")
    layers = spread_out(layers, MOST_PANELS)
    columns = min(_COLUMNS, len(layers))
    rows = math.ceil(len(layers) / columns)
    chart = style.new_figure(options, max(6, 2.9 * columns), 2.1 * rows + 1.4)
    legend = {}
    for place, layer in enumerate(layers, start=1):
        axes = chart.add_subplot(rows, columns, place)
        having = [run for run in runs if layer in logged_layers(run)]
        for run in having:
            legend[run] = _draw_unit(axes, run, layer, options.unit, style.nth_line(runs.index(run) + 1)["color"])
        axes.set_title(f"{layer}: " + ", ".join(dict.fromkeys(run.facts["layers"][layer - 1] for run in having)))
        style.steps_axis(axes, "Steps" if place > len(layers) - columns else "")
        axes.set_xlim(right=1.04 * max(run.activations["step"].max() for run in runs))
    chart.legend(
        legend.values(), [style.legend_label(run.name) for run in legend], loc="outside upper left", ncols=len(runs)
    )
    which = (
        "the unit or channel with its layer's median relative drift" if options.unit is None else f"unit {options.unit}"
    )
    return style.add_caption(
        chart, options, f"The 15th, 50th and 85th percentile, over a training batch, of the input to {which}."
    )


def _draw_unit(axes: style.Panel, run: Run, layer: int, unit: int | None, colour: str) -> "Line2D":
    """Returns the line of the median."""
    unit = typical_unit(run, layer) if unit is None else unit
    percentiles = unit_percentiles(run, layer, unit)
    if percentiles.empty:
        raise BadInput(f"Layer {layer} of {run.folder} has no unit {unit}. Choose a lower one.")
    has_gaps = len(percentiles) < max(2, run.activations["step"].nunique())
    lines = {
        column: axes.plot(
            percentiles[column],
            color=colour,
            marker="." if has_gaps else "",
            linewidth=1.6 if column == "p50" else 0.8,
            gid=f"{run.name} {column}",
        )[0]
        for column in PERCENTILE_COLUMNS
    }
    return lines["p50"]
