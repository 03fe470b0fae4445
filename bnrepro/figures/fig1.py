"""Figure 1: accuracy with and without BN, and the input to one typical sigmoid in each network."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found
from bnrepro.analysis.drift import logged_layers, typical_unit, unit_percentiles
from bnrepro.analysis.groups import Group, describe_data, presets_of
from bnrepro.analysis.paper_match import papers_curve
from bnrepro.analysis.run import Run
from bnrepro.errors import BadInput
from bnrepro.figures import style
from bnrepro.figures.choice import MNIST_PAIR, choose_variants
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs.logs import PERCENTILE_COLUMNS
from bnrepro.settings.base import spell_all
from bnrepro.settings.plot import PlotOptions

_PAPERS_FLOOR = 0.7
_OPTIMIZERS = {"sgd": "SGD", "momentum": "SGD with momentum", "adagrad": "Adagrad", "adam": "Adam"}
_PRESETS = {
    "paper": "the paper preset (a fit to the paper's Figure 1)",
    "plain": "the plain preset",
    "tuned": "the tuned preset",
}
_CREDIT = "read from Figure 1 of Ioffe and Szegedy (2015)"


def draw(found: Found, options: PlotOptions) -> Figure:
    chosen = {} if options.paper else choose_variants(found, MNIST_PAIR)
    groups = list(chosen.values())
    figure = style.new_figure(options, 11, 4.1)
    accuracy, *panels = figure.subplots(1, 3, sharex=True)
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
            shown.append(f"({letter}) seed {run.settings.seed}, {which}")
        elif not options.paper:
            axes.text(0.5, 0.5, "not run", ha="center", color=style.GREY, transform=axes.transAxes)

    evaluated = "Held-out" if any(group.facts["holdout"] for group in groups) else "Test"
    accuracy.set(title=f"(a) {evaluated} accuracy", ylim=(accuracy_floor(groups), 1))
    accuracy.legend(loc="lower right")
    panels[0].set_ylabel(f"Input to one {groups[0].facts['activation'] if groups else 'sigmoid'}")
    for axes in (accuracy, *panels):
        style.steps_axis(axes)
    if options.paper:
        about = "(b, c) The 15th, 50th and 85th percentile of one sigmoid's input, taken to span all of training."
        return style.add_caption(figure, options, f"The paper's own curves, {_CREDIT}.", about, "Nothing here is ours.")
    return style.add_caption(figure, options, *_caption(groups, options, evaluated.lower(), shown))


def _draw_papers(accuracy: Axes, panel: Axes, variant: str, alone: bool) -> None:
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
    return [
        "The same small network learns to classify images, with batch normalization (BN) and without.",
        f"(a) The share of unseen images that it gets right. {style.describe_seeds(groups)}",
        f"(b, c) How the input to one unit of hidden layer {options.layer or facts['depth']} moves: its 15th, 50th and",
        f"85th percentile over {over}; {'; '.join(shown)}.",
        f"Grey: the paper's own curves, {_CREDIT}." * options.overlay,
        describe_mnist(groups),
    ]


def accuracy_floor(groups: Sequence[Group]) -> float:
    """The paper's axis, unless a run would be lost under it."""
    lowest = min(run.metrics["accuracy"].max() for group in groups for run in group.runs) if groups else 1
    return _PAPERS_FLOOR if lowest > _PAPERS_FLOOR + 0.05 else 0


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


def draw_percentiles(axes: Axes, percentiles: pd.DataFrame, run: Run) -> None:
    colour = style.variant_line(run.settings.variant_name)["color"]
    axes.fill_between(percentiles.index, percentiles["p15"], percentiles["p85"], color=colour, alpha=0.1, linewidth=0)
    for column in PERCENTILE_COLUMNS:
        axes.plot(percentiles[column], color=colour, linewidth=1.6 if column == "p50" else 0.9, gid=column)
    if run.status != "finished":
        axes.set_title(f"{axes.get_title('left')} ({style.describe_unfinished([run])})")


def describe_mnist(groups: Sequence[Group], varied: Sequence[str] = ()) -> str:
    """The data and the settings: always those that the paper leaves open, and any other that was changed."""

    def settings_of(group: Group) -> str:
        keys = dict.fromkeys(["steps", "batch_size", "lr", "init_std", *group.changes])
        return spell_all({key: group.facts[key] for key in keys if key not in ("data", "optimizer", *varied)})

    described = {group.title: settings_of(group) for group in groups}
    optimizers = dict.fromkeys(_OPTIMIZERS[group.facts["optimizer"]] for group in groups)
    data = ", ".join([describe_data(groups), *(_PRESETS[name] for name in presets_of(groups)), *optimizers])
    if len(set(described.values())) == 1:
        return f"{data}, {settings_of(groups[0])}."
    return f"{data}. " + " ".join(f"{title}: {text}." for title, text in described.items())
