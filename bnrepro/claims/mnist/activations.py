"""More views of the sigmoids' inputs, so that one chosen unit is not the only evidence."""

import itertools
import logging
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bnrepro.errors import BadInput
from bnrepro.figures.figure1 import check_unit, draw_percentiles
from bnrepro.models.kinds import KINDS
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import (
    DEFAULT_PAIR,
    MNIST_PAIR,
    NothingToDraw,
    describe_mnist,
    family_to_draw,
    logged_mnist,
    spread_out,
    variants_to_draw,
)
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import EARLY, LATE, logged_layers, median_drift, typical_unit, unit_drift, unit_percentiles
from bnrepro.runs.folder import DEFAULT_RUNS, QUANTILES, RunFolder, remove_runs
from bnrepro.runs.groups import Group
from bnrepro.runs.loop import train
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.run import Run

log = logging.getLogger(__name__)


MOST_LAYERS = 10
# The shares of training from which drift is measured, and those of them that get a tick.
_STARTS = (EARLY, 0.02, 0.03, 0.05, LATE, 0.2, 0.3, 0.5)
_LABELLED_STARTS = (EARLY, 0.02, 0.05, LATE, 0.2, 0.5)
_HISTOGRAM_ROWS = 10
_HISTOGRAM_COLUMNS = [Column(key, key, "{:g}") for key in ("network", "step", "from", "to", "share")]


class TrackedPair:
    """The need for runs without BN and with that logged every hidden layer."""

    @property
    def id(self) -> Hashable:
        return "tracked pair"

    def remedy(self, found: Found) -> str:
        tracked = [run for run in found.runs if run.facts.get("all_layers") and found.home in run.folder.parents]
        out = tracked[0].folder.parent if tracked else found.home
        return found.command("track-activations", out)


def train_pair(
    settings: MnistSettings, data: Path | None = None, out: Path | None = None, force: bool = False, **options: Any
) -> list[Path]:
    """Train both networks on the same weights and batches, logging every hidden layer.

    Return their folders, which lie in `out`. `force` first removes what those hold.
    """
    norm = "batch" if settings.norm == "none" else settings.norm
    normalized = settings.replace(all_layers=True, norm=norm)
    fingerprint = KINDS[settings.command].check(normalized, data, {}).fingerprint
    pair = _plan_pair(normalized, fingerprint, RunsDirectory(out or DEFAULT_RUNS))
    if force:
        remove_runs([RunFolder(folder) for folder in pair if folder.exists()])
    return [train(run_settings, data, folder, **options) for folder, run_settings in pair.items()]


def _plan_pair(normalized: MnistSettings, fingerprint: str, parent: RunsDirectory) -> dict[Path, MnistSettings]:
    """Return the settings of the runs without the normalization and with it, by their folders."""

    def pair_showing(unit: int) -> dict[Path, MnistSettings]:
        without_norm = normalized.without_norm().replace(unit=unit)
        translate_bn = normalized.replace(unit=unit)
        return {parent.folder_for(settings, fingerprint): settings for settings in (without_norm, translate_bn)}

    # The logs hold every unit, so a pair that was trained to show another one will do.
    for unit in (normalized.unit, *range(normalized.width)):
        pair = pair_showing(unit)
        if any(folder.exists() for folder in pair):
            return pair
    return pair_showing(normalized.unit)


@figure(
    "activations",
    "Every hidden layer, or the layers of a tracked model.",
    takes=("layer", "unit"),
    needs=[TrackedPair()],
)
def activations_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a row for each hidden layer: one unit's percentiles in each network, and then the drift of all units."""
    with_activations = [run for run in found.runs_of(MnistSettings.command) if run.activations_file.exists()]
    tracked = [run for run in with_activations if run.facts["all_layers"]]
    groups = _groups_to_compare(found, tracked, with_activations)
    runs = {variant: group.runs[0] for variant, group in groups.items()}
    layers = _layers_to_draw(list(runs.values()), options)
    if not tracked:
        log.warning(
            "These runs logged only their last hidden layer. To see every layer:\n  %s", TrackedPair().remedy(found)
        )

    layers = spread_out(layers, MOST_LAYERS)
    chart = style.new_figure(options, 11, 2.3 * len(layers) + 1)
    grid = chart.subplots(len(layers), len(runs) + 1, sharex="col", squeeze=False)
    drifts = {variant: unit_drift(run) for variant, run in runs.items()}
    for layer, row in zip(layers, grid, strict=True):
        *unit_panels, drift_panel = row
        for axes, (variant, run) in zip(unit_panels, runs.items(), strict=True):
            if layer not in logged_layers(run):
                continue
            unit = typical_unit(run, layer) if options.unit is None else options.unit
            axes.set_title(f"{groups[variant].title}, unit {unit}")
            draw_percentiles(axes, unit_percentiles(run, layer, unit), run)
            _draw_cumulative_drift(drift_panel, drifts[variant].loc[layer, "relative"], groups[variant])
        unit_panels[-1].sharey(unit_panels[0])
        unit_panels[0].set_ylabel(f"Layer {layer}: unit's input")
        drift_panel.set(title="All units", ylabel="Cumulative share", ylim=(0, 1.02))
    *bottom_unit_panels, bottom_drift_panel = grid[-1]
    for axes in bottom_unit_panels:
        style.steps_axis(axes)
    bottom_drift_panel.set(xlabel="Relative drift", xlim=(0, None))
    grid[0, -1].legend(loc="lower right")

    seeds = " and ".join(dict.fromkeys(str(run.settings.seed) for run in runs.values()))
    which_unit = "the unit with its layer's median relative drift" if options.unit is None else "one unit"
    return style.add_caption(
        chart,
        options,
        describe_mnist(list(groups.values())),
        f"Seed {seeds}. The curves are the 15th, 50th and 85th percentile of the input to {which_unit}.",
        "Relative drift is how far those three move, over the distance between the outer two.",
    )


def _groups_to_compare(found: Found, tracked: list[Run], with_activations: list[Run]) -> dict[str, Group]:
    """Choose the groups without BN and with, by variant. Runs that logged every layer come first.

    Where only another normalization was tracked, it takes the place of BN.
    """
    if not with_activations:
        return {}
    other_variants = sorted({run.settings.variant_name for run in tracked} - set(MNIST_PAIR))
    bn_was_tracked = any(run.facts["norm"] == "batch" for run in tracked)
    pair = ("no-bn", other_variants[0]) if other_variants and not bn_was_tracked else MNIST_PAIR
    candidates = set(tracked) if tracked else set(with_activations)
    return variants_to_draw(found, pair, having=lambda run: run in candidates)


def _layers_to_draw(runs: list[Run], options: PlotOptions) -> list[int]:
    """Return the layers that any of the runs logged, or only the one that was asked for."""
    for run in runs:
        check_unit(run, options.layer, options.unit)
    layers: set[int] = set()
    for run in runs:
        layers.update(logged_layers(run))
    if options.layer is not None:
        layers &= {options.layer}
    if not layers:
        raise NothingToDraw("logs of those activations")
    return sorted(layers)


def _draw_cumulative_drift(axes: style.Panel, unit_drifts: pd.Series, group: Group) -> None:
    """Draw the share of a layer's units whose drift is at most each value."""
    ascending = unit_drifts.dropna().sort_values()
    shares = [rank / len(ascending) for rank in range(1, len(ascending) + 1)]
    axes.step(ascending, shares, where="post", label=group.title, **style.variant_line(group.variant))


@figure("drift", "Drift, against the step from which it is measured.")
def drift_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw each network's relative drift, and the ratio of the two."""
    chosen = variants_to_draw(found, MNIST_PAIR, having=lambda run: run.complete and run.activations_file.exists())
    groups = list(chosen.values())
    steps = groups[0].settings.steps
    first_steps = [start * steps for start in _STARTS]

    chart = style.new_figure(options, 9.5, 4.2)
    drift_panel, ratio_panel = chart.subplots(1, 2, sharex=True)
    drifts = {}
    for variant, group in chosen.items():
        by_seed = {}
        for run in group.runs:
            by_seed[run.settings.seed] = [median_drift(run, start=start) for start in _STARTS]
        drifts[variant] = pd.DataFrame(by_seed, index=first_steps)
        style.draw_band(drift_panel, drifts[variant], style.variant_line(variant), group.title)
    if len(drifts) == len(MNIST_PAIR):
        style.draw_band(ratio_panel, drifts["no-bn"] / drifts["bn"], {"color": style.BLACK}, "Without BN / with BN")
    ratio_panel.axhline(1, color=style.GREY, linewidth=0.8)

    ticks = [start * steps for start in _LABELLED_STARTS]
    for axes, title in ((drift_panel, "Relative drift"), (ratio_panel, "Relative drift without BN / with BN")):
        axes.set(title=title, xscale="log", xlabel="Measured from this step to the last", ylim=(0, None))
        axes.set_xticks(ticks, [style.short_count(tick) for tick in ticks])
        axes.minorticks_off()
    drift_panel.legend()
    about = (
        "Relative drift is how far a unit's input moves, in units of its spread: the median of the last hidden layer."
    )
    return style.add_caption(chart, options, about, style.describe_seeds(groups), describe_mnist(groups))


@figure(
    "histogram", "One unit's input as a distribution, at several steps.", takes=("layer", "unit"), needs=DEFAULT_PAIR
)
def histogram_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a panel for each network, with one unit's histograms from the first step at the top to the last."""
    candidates = logged_mnist(found, lambda run: (run.folder / QUANTILES).exists())
    if not candidates:
        candidates = logged_mnist(found, lambda run: run.activations_file.exists())
    if not candidates:
        raise NothingToDraw("runs")
    groups = family_to_draw(candidates, "norm")
    runs = [group.runs[0] for group in groups]
    layer = options.layer if options.layer else runs[0].facts["depth"]
    unit = runs[0].facts["unit"] if options.unit is None else options.unit

    chart = style.new_figure(options, max(7, 4.7 * len(runs)), 5.2)
    (panels,) = chart.subplots(1, len(runs), sharex=True, squeeze=False)
    rows: list[list[str | float | None]] = []
    for axes, run, line in zip(panels, runs, style.lines_for(groups), strict=True):
        quantiles = _at_a_few_steps(_quantiles(run, layer, unit))
        percentiles = [int(column.removeprefix("p")) for column in quantiles.columns]
        shares = np.diff(percentiles) / 100
        for place, (step, edges) in enumerate(quantiles.iterrows()):
            _draw_histogram(axes, edges.to_numpy(), shares, baseline=-place, colour=line["color"])
            for (low, high), share in zip(itertools.pairwise(edges), shares.tolist(), strict=True):
                rows.append([run.settings.title, int(step), low, high, share])
        axes.set_yticks(-np.arange(len(quantiles)), [f"{step:,}" for step in quantiles.index])
        axes.set(title=run.settings.title, xlabel=f"Input to one {run.facts['activation']}")
    panels[0].set_ylabel("Step")

    caption = (
        f"The input to unit {unit} of hidden layer {layer}, on seed {runs[0].settings.seed}. Each row is a histogram "
        f"from the percentile {percentiles[0]} to {percentiles[-1]}, scaled to its own peak. {describe_mnist(groups)}"
    )
    chart.table = Table("A unit's input", _HISTOGRAM_COLUMNS, rows, caption)
    return style.add_caption(chart, options, caption)


def _at_a_few_steps(quantiles: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows to draw. Most of the change comes early, so they are spaced by ratio."""
    row_numbers = np.geomspace(1, len(quantiles), _HISTOGRAM_ROWS).round().astype(int)
    return quantiles.iloc[np.unique(row_numbers - 1)]


def _draw_histogram(axes: style.Panel, edges: np.ndarray, shares: np.ndarray, baseline: int, colour: str) -> None:
    """Draw the density that has these shares between these edges, scaled to fit under the row above."""
    density = shares / np.maximum(np.diff(edges), 1e-9)
    axes.stairs(
        baseline + 0.85 * density / density.max(),
        edges,
        baseline=baseline,
        fill=True,
        facecolor=(colour, 0.5),
        edgecolor=colour,  # or a narrow one would vanish
        linewidth=0.8,
    )


def _quantiles(run: Run, layer: int, unit: int) -> pd.DataFrame:
    """Return as many percentiles of a unit's input as the run logged: a row a step, and columns such as p15."""
    check_unit(run, layer, unit)
    if (layer, unit) == (run.facts["depth"], run.facts["unit"]) and len(run.quantiles):
        return run.quantiles
    if layer not in logged_layers(run):
        raise BadInput(f"{run.folder} did not log that layer. `bnrepro track-activations` logs them all.")
    log.warning(
        "%s has only three percentiles of that unit, which make two bins. A run logs more of its --unit.", run.name
    )
    return unit_percentiles(run, layer, unit)
