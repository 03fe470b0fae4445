"""Figure 1: accuracy with and without BN, and the input to one typical sigmoid in each network."""

import logging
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

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CREDIT = "read from Figure 1 of Ioffe and Szegedy (2015)"


@figure(
    "fig1",
    "Accuracy with and without BN, and the input to one sigmoid.",
    ("layer", "unit", "paper", "overlay", "panel"),
)
def fig1_figure(found: Found, options: PlotOptions) -> Drawn:
    chosen = {} if options.paper else variants_to_draw(found, MNIST_PAIR)
    groups = list(chosen.values())
    if groups:
        _name_other_norms(found, groups[0])
    chart = style.new_figure(options, *((7, 5) if options.panel else (11, 4.1)))
    accuracy, *panels = chart.subplots(1, 3, sharex=True)
    panels[1].sharey(panels[0])

    for variant, group in chosen.items():
        style.draw_group(accuracy, group, style.variant_line(variant), group.title)
    shown = []
    for axes, letter, variant in zip(panels, "bc", MNIST_PAIR, strict=True):
        axes.set_title(f"({letter}) {VARIANT_TITLES[variant]}")
        if options.paper or options.overlay:
            _draw_papers(accuracy, axes, variant, alone=options.paper)
        if variant in chosen:
            run = chosen[variant].runs[0]
            percentiles, which = _one_unit(run, options.layer or run.facts["depth"], options.unit)
            draw_percentiles(axes, percentiles, run)
            shown += [f"({letter}) seed {run.settings.seed}, {which}"] * (options.panel in (None, letter))
        elif not options.paper:
            axes.text(0.5, 0.5, "not run", ha="center", color=style.GREY, transform=axes.transAxes)

    evaluated = "Held-out" if any(group.facts["holdout"] for group in groups) else "Test"
    accuracy.set(title=f"(a) {evaluated} accuracy", ylim=(accuracy_floor(groups), 1))
    panels[0].set_ylabel(f"Input to one {groups[0].facts['activation'] if groups else 'sigmoid'}")
    for axes in (accuracy, *panels):
        style.steps_axis(axes)
    if options.panel:
        _keep_only(chart, options.panel)
    else:
        accuracy.legend(loc="lower right")
    if options.paper:
        about = "(b, c) The 15th, 50th and 85th percentile of one sigmoid's input, taken to span all of training."
        return style.add_caption(chart, options, f"The paper's own curves, {_CREDIT}.", about, "Nothing here is ours.")
    return style.add_caption(chart, options, *_caption(groups, options, evaluated.lower(), shown))


def _name_other_norms(found: Found, drawn: Group) -> None:
    """A user's own, and any that was trained like the networks that are drawn."""
    alike = identity(drawn.runs[0], "norm")
    runs = [run for run in found.of(MnistSettings.command) if is_other_norm(run.facts["norm"])]
    runs = [run for run in runs if run.facts["norm"] not in NORMS or identity(run, "norm") == alike]
    name_left_out(group_runs(runs), "since only `bnrepro plot curves` draws other normalizations")


def _keep_only(chart: "Figure", letter: str) -> None:
    """It keeps the limits that it shared, so that slides of (b) and (c) can be compared."""
    panels = dict(zip("abc", chart.axes, strict=True))
    kept, label = panels.pop(letter), chart.axes[letter != "a"].get_ylabel()
    limits = {"xlim": kept.get_xlim(), "ylim": kept.get_ylim()}
    for axes in panels.values():
        axes.remove()
    kept.set(ylabel=label, **limits)
    kept.set_subplotspec(chart.add_gridspec()[0])
    if letter == "a":
        chart.legend(loc="outside upper center", ncols=2)


def _draw_papers(accuracy: style.Panel, panel: style.Panel, variant: str, alone: bool) -> None:
    line: dict[str, Any] = style.variant_line(variant) | ({} if alone else {"color": style.PAPERS_GREY, "zorder": 1})
    label = f"The paper, {'with' if variant == 'bn' else 'without'} BN"
    accuracy.plot(papers_curve("fig1a", variant)["accuracy"], label=label, linewidth=1.6 if alone else 2.6, **line)
    for column, curve in papers_curve("fig1bc", variant).items():
        panel.plot(
            curve, color=line["color"], linewidth=1.6 if column == "p50" else 0.9, zorder=1, gid=f"The paper, {column}"
        )


def _caption(groups: Sequence[Group], options: PlotOptions, evaluated: str, shown: Sequence[str]) -> list[str]:
    facts = groups[0].facts
    over = "recent training batches" if facts["percentiles"] == "training" else f"the {evaluated} images"
    of_accuracy = f"(a) The share of unseen images that it gets right. {style.describe_seeds(groups)}"
    of_inputs = (
        f"({options.panel or 'b, c'}) How the input to one unit of hidden layer {options.layer or facts['depth']} "
        f"moves: its 15th, 50th and 85th percentile over {over}; {'; '.join(shown)}."
    )
    return [
        "The same small network learns to classify images, with batch normalization (BN) and without.",
        of_accuracy * (options.panel in (None, "a")),
        of_inputs * (options.panel != "a"),
        f"Grey: the paper's own curves, {_CREDIT}." * options.overlay,
        describe_mnist(groups),
    ]


def check_unit(run: Run, layer: int | None, unit: int | None) -> None:
    depth, width = run.facts["depth"], run.facts["width"]
    if (layer or 1) > depth or (unit or 0) >= width:
        raise BadInput(f"{run.folder} has hidden layers 1 to {depth}, and units 0 to {width - 1}. Choose among those.")


def _one_unit(run: Run, layer: int, unit: int | None) -> tuple[pd.DataFrame, str]:
    check_unit(run, layer, unit)
    if layer in logged_layers(run):
        number = typical_unit(run, layer) if unit is None else unit
        rule = ", which has the median relative drift" if unit is None else ""
        return unit_percentiles(run, layer, number), f"unit {number}{rule}"
    only = run.facts["unit"]
    if layer != run.facts["depth"] or unit not in (None, only):
        raise BadInput(f"{run.folder} did not log that unit. `bnrepro track-activations` logs them all.")
    return run.metrics.reindex(columns=PERCENTILE_COLUMNS), f"unit {only}, the only one logged"


def draw_percentiles(axes: style.Panel, percentiles: pd.DataFrame, run: Run) -> None:
    colour = style.variant_line(run.settings.variant_name)["color"]
    axes.fill_between(percentiles.index, percentiles["p15"], percentiles["p85"], color=colour, alpha=0.1, linewidth=0)
    for column in PERCENTILE_COLUMNS:
        axes.plot(percentiles[column], color=colour, linewidth=1.6 if column == "p50" else 0.9, gid=column)
    if run.status != "finished":
        axes.set_title(f"{axes.get_title('left')} ({style.describe_unfinished([run])})")
