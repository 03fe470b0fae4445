"""Figure 1: accuracy with and without BN, and the input to one typical sigmoid in each network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORMS
from bnrepro.models.trainer import PERCENTILE_COLUMNS
from bnrepro.paper import VARIANT_TITLES, papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR, accuracy_floor, describe_mnist, name_left_out, variants_to_draw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import logged_layers, typical_unit, unit_percentiles
from bnrepro.runs.groups import Group, group_runs, identity
from bnrepro.runs.run import Run
from bnrepro.settings import is_other_norm

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CREDIT = "read from Figure 1 of Ioffe and Szegedy (2015)"
_PAPERS_CAPTION = (
    f"The paper's own curves, {_CREDIT}.",
    "(b, c) The 15th, 50th and 85th percentile of one sigmoid's input, taken to span all of training.",
    "Nothing here is ours.",
)


@figure(
    "fig1",
    "Accuracy with and without BN, and the input to one sigmoid.",
    ("layer", "unit", "paper", "overlay", "panel"),
)
def fig1_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw (a) the accuracy of both networks, and the input to one unit (b) without BN and (c) with it."""
    chosen = {} if options.paper else variants_to_draw(found, MNIST_PAIR)
    groups = list(chosen.values())
    if groups:
        _name_other_norms(found, groups[0])
    width, height = (7, 5) if options.panel else (11, 4.1)
    chart = style.new_figure(options, width, height)
    accuracy_axes, no_bn_axes, bn_axes = chart.subplots(1, 3, sharex=True)
    bn_axes.sharey(no_bn_axes)

    for variant, group in chosen.items():
        style.draw_group(accuracy_axes, group, style.variant_line(variant), group.title)
    units_shown = []
    for axes, letter, variant in zip((no_bn_axes, bn_axes), "bc", MNIST_PAIR, strict=True):
        axes.set_title(f"({letter}) {VARIANT_TITLES[variant]}")
        if options.paper or options.overlay:
            _draw_papers_curves(accuracy_axes, axes, variant, alone=options.paper)
        if variant in chosen:
            run = chosen[variant].runs[0]
            percentiles, which_unit = _one_unit(run, _layer_to_show(run, options), options.unit)
            draw_percentiles(axes, percentiles, run)
            if options.panel in (None, letter):
                units_shown.append(f"({letter}) seed {run.settings.seed}, {which_unit}")
        elif not options.paper:
            axes.text(0.5, 0.5, "not run", ha="center", color=style.GREY, transform=axes.transAxes)

    evaluated = "Held-out" if any(group.facts["holdout"] for group in groups) else "Test"
    activation = groups[0].facts["activation"] if groups else "sigmoid"
    accuracy_axes.set(title=f"(a) {evaluated} accuracy", ylim=(accuracy_floor(groups), 1))
    no_bn_axes.set_ylabel(f"Input to one {activation}")
    for axes in (accuracy_axes, no_bn_axes, bn_axes):
        style.steps_axis(axes)
    if options.panel:
        _keep_only_panel(chart, options.panel)
    else:
        accuracy_axes.legend(loc="lower right")

    if options.paper:
        return style.add_caption(chart, options, *_PAPERS_CAPTION)
    return style.add_caption(chart, options, *_caption(groups, options, evaluated.lower(), units_shown))


def _layer_to_show(run: Run, options: PlotOptions) -> int:
    """Return the hidden layer that was asked for, or else the last one, as in the paper."""
    if options.layer:
        return options.layer
    return run.facts["depth"]


def _name_other_norms(found: Found, drawn: Group) -> None:
    """Tell the user of runs with another norm that are left out: their own layers, and any trained like `drawn`."""
    drawn_identity = identity(drawn.runs[0], "norm")
    left_out = []
    for run in found.runs_of(MnistSettings.command):
        norm = run.facts["norm"]
        if not is_other_norm(norm):
            continue
        is_users_own = norm not in NORMS
        if is_users_own or identity(run, "norm") == drawn_identity:
            left_out.append(run)
    name_left_out(group_runs(left_out), "since only `bnrepro plot curves` draws other normalizations")


def _keep_only_panel(chart: "Figure", letter: str) -> None:
    """Have one panel fill the chart. It keeps the limits that it shared, so that (b) and (c) can be compared."""
    panels = dict(zip("abc", chart.axes, strict=True))
    labelled = panels["a"] if letter == "a" else panels["b"]  # (c) shares the label of (b)
    label = labelled.get_ylabel()
    kept = panels.pop(letter)
    limits = {"xlim": kept.get_xlim(), "ylim": kept.get_ylim()}
    for axes in panels.values():
        axes.remove()
    kept.set(ylabel=label, **limits)
    kept.set_subplotspec(chart.add_gridspec()[0])
    if letter == "a":
        chart.legend(loc="outside upper center", ncols=2)


def _draw_papers_curves(accuracy_axes: style.Panel, input_axes: style.Panel, variant: str, alone: bool) -> None:
    """Draw one network's published curves: in colour if they are `alone`, and otherwise in grey behind ours."""
    line: dict[str, Any] = dict(style.variant_line(variant))
    if not alone:
        line |= {"color": style.PAPERS_GREY, "zorder": 1}
    label = "The paper, with BN" if variant == "bn" else "The paper, without BN"
    accuracy = papers_curve("fig1a", variant)["accuracy"]
    accuracy_axes.plot(accuracy, label=label, linewidth=1.6 if alone else 2.6, **line)
    for column, curve in papers_curve("fig1bc", variant).items():
        width = _line_width(str(column))
        input_axes.plot(curve, color=line["color"], linewidth=width, zorder=1, gid=f"The paper, {column}")


def _line_width(percentile_column: str) -> float:
    return 1.6 if percentile_column == "p50" else 0.9


def _caption(groups: Sequence[Group], options: PlotOptions, evaluated: str, units_shown: Sequence[str]) -> list[str]:
    """Return the sentences that explain the panels which are shown. `evaluated` is "test" or "held-out"."""
    sentences = ["The same small network learns to classify images, with batch normalization (BN) and without."]
    if options.panel in (None, "a"):
        sentences.append(f"(a) The share of unseen images that it gets right. {style.describe_seeds(groups)}")
    if options.panel != "a":
        run = groups[0].runs[0]
        letters = options.panel or "b, c"
        layer = _layer_to_show(run, options)
        images = "recent training batches" if run.facts["percentiles"] == "training" else f"the {evaluated} images"
        sentences.append(
            f"({letters}) How the input to one unit of hidden layer {layer} moves: "
            f"its 15th, 50th and 85th percentile over {images}; {'; '.join(units_shown)}."
        )
    if options.overlay:
        sentences.append(f"Grey: the paper's own curves, {_CREDIT}.")
    sentences.append(describe_mnist(groups))
    return sentences


def check_unit(run: Run, layer: int | None, unit: int | None) -> None:
    """Raise BadInput if the run's network has no such hidden layer or unit."""
    depth = run.facts["depth"]
    width = run.facts["width"]
    lacks_layer = layer is not None and layer > depth
    lacks_unit = unit is not None and unit >= width
    if lacks_layer or lacks_unit:
        raise BadInput(f"{run.folder} has hidden layers 1 to {depth}, and units 0 to {width - 1}. Choose among those.")


def _one_unit(run: Run, layer: int, unit: int | None) -> tuple[pd.DataFrame, str]:
    """Return a unit's percentiles by step, and words that say which it is. By default it is the typical one."""
    check_unit(run, layer, unit)
    if layer in logged_layers(run):
        if unit is not None:
            return unit_percentiles(run, layer, unit), f"unit {unit}"
        typical = typical_unit(run, layer)
        return unit_percentiles(run, layer, typical), f"unit {typical}, which has the median relative drift"
    # metrics.csv has the percentiles of one unit, in the last hidden layer.
    logged_unit = run.facts["unit"]
    if layer != run.facts["depth"] or unit not in (None, logged_unit):
        raise BadInput(f"{run.folder} did not log that unit. `bnrepro track-activations` logs them all.")
    return run.metrics.reindex(columns=PERCENTILE_COLUMNS), f"unit {logged_unit}, the only one logged"


def draw_percentiles(axes: style.Panel, percentiles: pd.DataFrame, run: Run) -> None:
    """Draw one unit's three percentiles over a shaded band. The title says so if the run is unfinished."""
    colour = style.variant_line(run.settings.variant_name)["color"]
    axes.fill_between(percentiles.index, percentiles["p15"], percentiles["p85"], color=colour, alpha=0.1, linewidth=0)
    for column in PERCENTILE_COLUMNS:
        axes.plot(percentiles[column], color=colour, linewidth=_line_width(column), gid=column)
    if run.status != "finished":
        axes.set_title(f"{axes.get_title('left')} ({style.describe_unfinished([run])})")
