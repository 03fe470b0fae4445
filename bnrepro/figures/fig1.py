"""Figure 1: accuracy with and without BN, and the input to one typical sigmoid in each network."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found
from bnrepro.analysis.drift import logged_layers, typical_unit, unit_percentiles
from bnrepro.analysis.groups import Group, describe_data
from bnrepro.analysis.run import Run
from bnrepro.errors import BadInput
from bnrepro.figures import style
from bnrepro.figures.choice import MNIST_PAIR, choose_variants
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs.logs import PERCENTILE_COLUMNS
from bnrepro.settings.base import spell_all
from bnrepro.settings.mnist import HIDDEN_LAYERS
from bnrepro.settings.plot import PlotOptions

_PAPERS_FLOOR = 0.7


def draw(found: Found, options: PlotOptions) -> Figure:
    chosen = choose_variants(found.runs, MNIST_PAIR)
    groups = list(chosen.values())
    figure = style.new_figure(options, 11, 3.9)
    accuracy, *panels = figure.subplots(1, 3, sharex=True)
    panels[1].sharey(panels[0])

    for variant, group in chosen.items():
        style.draw_group(accuracy, group, style.variant_line(variant), group.title)
    evaluated = "Held-out" if any(group.facts["holdout"] for group in groups) else "Test"
    accuracy.set(title=f"(a) {evaluated} accuracy", ylim=(accuracy_floor(groups), 1))
    accuracy.legend(loc="lower right")

    layer, shown = options.layer or HIDDEN_LAYERS, []
    for axes, letter, variant in zip(panels, "bc", MNIST_PAIR, strict=True):
        axes.set_title(f"({letter}) {VARIANT_TITLES[variant]}")
        if variant not in chosen:
            axes.text(0.5, 0.5, "not run", ha="center", color=style.GREY, transform=axes.transAxes)
            continue
        run = chosen[variant].runs[0]
        percentiles, which = _one_unit(run, layer, options.unit)
        draw_percentiles(axes, percentiles, run)
        shown.append(f"({letter}) seed {run.settings.seed}, {which}")
    panels[0].set_ylabel("Input to one sigmoid")
    for axes in (accuracy, *panels):
        style.steps_axis(axes)

    return style.add_caption(
        figure,
        options,
        describe_mnist(groups),
        f"(a) {style.describe_seeds(groups)}",
        f"(b, c) The 15th, 50th and 85th percentile, over the {evaluated.lower()} images, of the input to one",
        f"sigmoid of hidden layer {layer}: {'; '.join(shown)}.",
    )


def accuracy_floor(groups: Sequence[Group]) -> float:
    """The paper's axis, unless a run would be lost under it."""
    lowest = min(run.metrics["accuracy"].max() for group in groups for run in group.runs)
    return _PAPERS_FLOOR if lowest > _PAPERS_FLOOR + 0.05 else 0


def _one_unit(run: Run, layer: int, unit: int | None) -> tuple[pd.DataFrame, str]:
    if layer in logged_layers(run):
        number = typical_unit(run, layer) if unit is None else unit
        rule = ", which has the median relative drift" if unit is None else ""
        return unit_percentiles(run, layer, number), f"unit {number}{rule}"
    only = run.facts["unit"]
    if layer != HIDDEN_LAYERS or unit not in (None, only):
        raise BadInput(f"{run.folder} did not log that unit. `bnrepro track-activations` logs them all.")
    return run.metrics.reindex(columns=PERCENTILE_COLUMNS), f"unit {only}, the only one logged"


def draw_percentiles(axes: Axes, percentiles: pd.DataFrame, run: Run) -> None:
    colour = style.variant_line(run.settings.variant_name)["color"]
    axes.fill_between(percentiles.index, percentiles["p15"], percentiles["p85"], color=colour, alpha=0.1, linewidth=0)
    for column in PERCENTILE_COLUMNS:
        axes.plot(percentiles[column], color=colour, linewidth=1.6 if column == "p50" else 0.9)
    if run.status != "finished":
        axes.set_title(f"{axes.get_title('left')} ({style.describe_unfinished([run])})")


def describe_mnist(groups: Sequence[Group], varied: Sequence[str] = ()) -> str:
    """The data and the settings: always those that the paper leaves open, and any other that was changed."""

    def settings_of(group: Group) -> str:
        keys = dict.fromkeys(["steps", "batch_size", "lr", "init_std", *group.changes])
        return spell_all({key: group.facts[key] for key in keys if key not in ("data", *varied)})

    described = {group.title: settings_of(group) for group in groups}
    if len(set(described.values())) == 1:
        return f"{describe_data(groups)}, plain SGD, {settings_of(groups[0])}."
    return f"{describe_data(groups)}, plain SGD. " + " ".join(f"{title}: {text}." for title, text in described.items())
