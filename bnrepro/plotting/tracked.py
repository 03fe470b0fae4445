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

MOST_PANELS = 20
MOST_RUNS = 4
_PANELS_A_ROW = 4


@figure("activations", "Each layer of a tracked model.", ("layer", "unit"))
def tracked_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a panel for each layer, with the percentiles of one unit's input in each run."""
    runs = [run for run in found.runs_of("track") if len(run.activations)]
    if not 0 < len(runs) <= MOST_RUNS:
        raise BadInput(
            f"This draws 1 to {MOST_RUNS} tracked runs, and {len(runs)} have logged a layer. Give their folders."
        )
    layers = _layers_to_draw(runs, options.layer)
    columns = min(_PANELS_A_ROW, len(layers))
    rows = math.ceil(len(layers) / columns)
    last_step = max(run.activations["step"].max() for run in runs)

    chart = style.new_figure(options, max(6, 2.9 * columns), 2.1 * rows + 1.4)
    median_lines = {}
    for place, layer in enumerate(layers, start=1):
        axes = chart.add_subplot(rows, columns, place)
        runs_with_layer = [run for run in runs if layer in logged_layers(run)]
        for run in runs_with_layer:
            colour = style.nth_line(runs.index(run) + 1)["color"]
            median_lines[run] = _draw_unit(axes, run, layer, options.unit, colour)
        layer_names = dict.fromkeys(run.settings.listed()["layers"][layer - 1] for run in runs_with_layer)
        axes.set_title(f"{layer}: {', '.join(layer_names)}")
        is_at_bottom = place > len(layers) - columns
        style.steps_axis(axes, "Steps" if is_at_bottom else "")
        axes.set_xlim(right=1.04 * last_step)

    labels = [style.legend_label(run.name) for run in median_lines]
    chart.legend(median_lines.values(), labels, loc="outside upper left", ncols=len(runs))
    if options.unit is None:
        unit = "the unit or channel with its layer's median relative drift"
    else:
        unit = f"unit {options.unit}"
    caption = f"The 15th, 50th and 85th percentile, over a training batch, of the input to {unit}."
    return style.add_caption(chart, options, caption)


def _layers_to_draw(runs: list[Run], asked: int | None) -> list[int]:
    """Return the layer that was asked for, or else as many of the logged ones as there is room for."""
    logged: set[int] = set()
    for run in runs:
        logged.update(logged_layers(run))
    if asked is None:
        return spread_out(sorted(logged), MOST_PANELS)
    if asked not in logged:
        raise BadInput(f"These runs have layers 1 to {max(logged)}. Choose among those.")
    return [asked]


def _draw_unit(axes: style.Panel, run: Run, layer: int, unit: int | None, colour: str) -> "Line2D":
    """Draw the percentiles of a unit, or of the layer's typical one, and return the line of the median."""
    if unit is None:
        unit = typical_unit(run, layer)
    percentiles = unit_percentiles(run, layer, unit)
    if percentiles.empty:
        raise BadInput(f"Layer {layer} of {run.folder} has no unit {unit}. Choose a lower one.")
    has_gaps = len(percentiles) < max(2, run.activations["step"].nunique())
    marker = "." if has_gaps else ""  # a point between two gaps would not show as a line
    lines = {}
    for column in PERCENTILE_COLUMNS:
        width = 1.6 if column == "p50" else 0.8
        name = f"{run.name} {column}"
        (lines[column],) = axes.plot(percentiles[column], color=colour, marker=marker, linewidth=width, gid=name)
    return lines["p50"]
