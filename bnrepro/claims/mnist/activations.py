"""More views of the sigmoids' inputs, so that one chosen unit is not the only evidence."""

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
from bnrepro.runs.loop import train
from bnrepro.runs.placing import RunsDirectory
from bnrepro.runs.run import Run

log = logging.getLogger(__name__)


MOST_LAYERS = 10
_STARTS = (EARLY, 0.02, 0.03, 0.05, LATE, 0.2, 0.3, 0.5)
_HISTOGRAM_ROWS = 10


class TrackedPair:
    @property
    def id(self) -> Hashable:
        return "tracked pair"

    def remedy(self, found: Found) -> str:
        tracked = (run.folder for run in found.runs if run.facts.get("all_layers") and found.home in run.folder.parents)
        return found.command("track-activations", next((folder.parent for folder in tracked), found.home))


def train_pair(
    settings: MnistSettings, data: Path | None = None, out: Path | None = None, force: bool = False, **options: Any
) -> list[Path]:
    """Train both networks on the same weights and batches, logging every hidden layer. `out` is their parent."""
    normalized = settings.replace(all_layers=True, norm="batch" if settings.norm == "none" else settings.norm)
    fingerprint = KINDS[settings.command].check(normalized, data, {}).fingerprint
    parent = RunsDirectory(out or DEFAULT_RUNS)

    def pair(unit: int) -> dict[Path, MnistSettings]:
        both = normalized.without_norm().replace(unit=unit), normalized.replace(unit=unit)
        return {parent.folder_for(each, fingerprint): each for each in both}

    # The logs hold every unit, so a pair that was trained to show another one will do.
    units = (settings.unit, *range(settings.width))
    runs = next((each for each in map(pair, units) if any(map(Path.exists, each))), pair(settings.unit))
    if force:
        remove_runs([RunFolder(folder) for folder in runs if folder.exists()])
    return [train(each, data, folder, **options) for folder, each in runs.items()]


@figure("activations", "Every hidden layer, or the layers of a tracked model.", ("layer", "unit"), [TrackedPair()])
def activations_figure(found: Found, options: PlotOptions) -> Drawn:
    usable = [run for run in found.of(MnistSettings.command) if run.activations_file.exists()]
    tracked = [run for run in usable if run.facts["all_layers"]]
    other = sorted({run.settings.variant_name for run in tracked} - set(MNIST_PAIR))
    pair = ("no-bn", other[0]) if other and not any(run.facts["norm"] == "batch" for run in tracked) else MNIST_PAIR
    chosen = variants_to_draw(found, pair, having=set(tracked or usable).__contains__) if usable else {}
    runs = {variant: group.runs[0] for variant, group in chosen.items()}
    for run in runs.values():
        check_unit(run, options.layer, options.unit)
    layers = sorted({n for run in runs.values() for n in logged_layers(run) if options.layer in (None, n)})
    if not layers:
        raise NothingToDraw("logs of those activations")
    if not tracked:
        log.warning(
            "These runs logged only their last hidden layer. To see every layer:\n  %s", TrackedPair().remedy(found)
        )

    layers = spread_out(layers, MOST_LAYERS)
    chart = style.new_figure(options, 11, 2.3 * len(layers) + 1)
    grid = chart.subplots(len(layers), len(runs) + 1, sharex="col", squeeze=False)
    drifts = {variant: unit_drift(run) for variant, run in runs.items()}
    for layer, (*panels, spread) in zip(layers, grid, strict=True):
        for axes, (variant, run) in zip(panels, runs.items(), strict=True):
            if layer not in logged_layers(run):
                continue
            unit = typical_unit(run, layer) if options.unit is None else options.unit
            axes.set_title(f"{chosen[variant].title}, unit {unit}")
            draw_percentiles(axes, unit_percentiles(run, layer, unit), run)
            relative = drifts[variant].loc[layer, "relative"].dropna().sort_values()
            shares = [rank / len(relative) for rank in range(1, len(relative) + 1)]
            spread.step(relative, shares, where="post", label=chosen[variant].title, **style.variant_line(variant))
        panels[-1].sharey(panels[0])
        panels[0].set_ylabel(f"Layer {layer}: unit's input")
        spread.set(title="All units", ylabel="Cumulative share", ylim=(0, 1.02))
    for axes in grid[-1, :-1]:
        style.steps_axis(axes)
    grid[-1, -1].set(xlabel="Relative drift", xlim=(0, None))
    grid[0, -1].legend(loc="lower right")
    seeds = " and ".join(dict.fromkeys(str(run.settings.seed) for run in runs.values()))
    which = "the unit with its layer's median relative drift" if options.unit is None else "one unit"
    return style.add_caption(
        chart,
        options,
        describe_mnist(list(chosen.values())),
        f"Seed {seeds}. The curves are the 15th, 50th and 85th percentile of the input to {which}.",
        "Relative drift is how far those three move, over the distance between the outer two.",
    )


@figure("drift", "Drift, against the step from which it is measured.")
def drift_figure(found: Found, options: PlotOptions) -> Drawn:
    chosen = variants_to_draw(found, MNIST_PAIR, having=lambda run: run.complete and run.activations_file.exists())
    groups = list(chosen.values())
    chart = style.new_figure(options, 9.5, 4.2)
    each, quotient = chart.subplots(1, 2, sharex=True)
    first_steps = [start * groups[0].settings.steps for start in _STARTS]
    drifts = {}
    for variant, group in chosen.items():
        by_seed = {run.settings.seed: [median_drift(run, start=start) for start in _STARTS] for run in group.runs}
        drifts[variant] = pd.DataFrame(by_seed, first_steps)
        style.draw_band(each, drifts[variant], style.variant_line(variant), group.title)
    if len(drifts) == len(MNIST_PAIR):
        style.draw_band(quotient, drifts["no-bn"] / drifts["bn"], {"color": style.BLACK}, "Without BN / with BN")
    quotient.axhline(1, color=style.GREY, linewidth=0.8)
    for axes, title in ((each, "Relative drift"), (quotient, "Relative drift without BN / with BN")):
        axes.set(title=title, xscale="log", xlabel="Measured from this step to the last", ylim=(0, None))
        axes.set_xticks(ticks := [first_steps[n] for n in (0, 1, 3, 4, 5, 7)], map(style.short_count, ticks))
        axes.minorticks_off()
    each.legend()
    about = (
        "Relative drift is how far a unit's input moves, in units of its spread: the median of the last hidden layer."
    )
    return style.add_caption(chart, options, about, style.describe_seeds(groups), describe_mnist(groups))


@figure("histogram", "One unit's input as a distribution, at several steps.", ("layer", "unit"), DEFAULT_PAIR)
def histogram_figure(found: Found, options: PlotOptions) -> Drawn:
    candidates = logged_mnist(found, lambda run: (run.folder / QUANTILES).exists())
    if not (candidates := candidates or logged_mnist(found, lambda run: run.activations_file.exists())):
        raise NothingToDraw("runs")
    groups = family_to_draw(candidates, "norm")
    runs = [group.runs[0] for group in groups]
    layer = options.layer or runs[0].facts["depth"]
    unit = runs[0].facts["unit"] if options.unit is None else options.unit
    chart = style.new_figure(options, max(7, 4.7 * len(runs)), 5.2)
    panels = chart.subplots(1, len(runs), sharex=True, squeeze=False)[0]
    rows: list[list[str | float | None]] = []
    for axes, run, line in zip(panels, runs, style.lines_for(groups), strict=True):
        quantiles = _quantiles(run, layer, unit)
        # Most of the change comes early, so the steps are spaced by ratio.
        shown = quantiles.iloc[np.unique(np.geomspace(1, len(quantiles), _HISTOGRAM_ROWS).round().astype(int) - 1)]
        shares = np.diff([int(name[1:]) for name in shown.columns]) / 100
        for place, (step, edges) in enumerate(shown.iterrows()):
            density = shares / np.maximum(np.diff(edges), 1e-9)
            axes.stairs(
                0.85 * density / density.max() - place,
                edges.to_numpy(),
                baseline=-place,
                fill=True,
                facecolor=(line["color"], 0.5),
                edgecolor=line["color"],  # or a narrow one would vanish
                linewidth=0.8,
            )
            bins = zip(edges.iloc[:-1], edges.iloc[1:], shares.tolist(), strict=True)
            rows += [[run.settings.title, int(step), *each] for each in bins]
        axes.set_yticks(-np.arange(len(shown)), [f"{step:,}" for step in shown.index])
        axes.set(title=run.settings.title, xlabel=f"Input to one {run.facts['activation']}")
    panels[0].set_ylabel("Step")
    caption = (
        f"The input to unit {unit} of hidden layer {layer}, on seed {runs[0].settings.seed}. Each row is a histogram "
        f"from the percentile {shown.columns[0][1:]} to {shown.columns[-1][1:]}, scaled to its own peak. "
        + describe_mnist(groups)
    )
    columns = [Column(key, key, "{:g}") for key in ("network", "step", "from", "to", "share")]
    chart.table = Table("A unit's input", columns, rows, caption)
    return style.add_caption(chart, options, caption)


def _quantiles(run: Run, layer: int, unit: int) -> pd.DataFrame:
    check_unit(run, layer, unit)
    if (layer, unit) == (run.facts["depth"], run.facts["unit"]) and len(run.quantiles):
        return run.quantiles
    if layer not in logged_layers(run):
        raise BadInput(f"{run.folder} did not log that layer. `bnrepro track-activations` logs them all.")
    log.warning(
        "%s has only three percentiles of that unit, which make two bins. A run logs more of its --unit.", run.name
    )
    return unit_percentiles(run, layer, unit)
