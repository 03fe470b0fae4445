"""Figures 2 and 3: the variants' curves, and their steps to the target beside the paper's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bnrepro import paper
from bnrepro.paper import papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, choose_variants
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.curves import across_seeds, beats_guessing
from bnrepro.runs.discovery import Found
from bnrepro.runs.groups import Group, describe_data
from bnrepro.runs.intervals import FEWEST_SEEDS
from bnrepro.runs.target import first_reached

_RESAMPLES = 2000
_ACCURACY = "Top-1 validation accuracy, one crop"
_CREDIT = "on ImageNet, read from Figure 2 of Ioffe and Szegedy (2015)"
_MODEL = Column("model", "Model")
_PAPERS = [
    Column("paper_steps_to_target", f"Paper: steps\nto {paper.TARGET_ACCURACY:.1%}", "{:,.0f}"),
    Column("paper_speed_up", "Paper:\nspeed-up", "{:.1f}x"),
    Column("paper_best_accuracy", "Paper:\nbest", "{:.1%}"),
]


@dataclass(frozen=True)
class Entry:
    """One variant. Several seeds count as their mean curve, the line that Figure 2 draws."""

    group: Group
    curves: pd.DataFrame  # a column for each seed
    target: float | None

    @property
    def curve(self) -> pd.Series:
        return self.curves.mean(axis=1)

    @property
    def steps(self) -> float | None:
        return self._steps_of(self.curve.to_numpy())

    def _steps_of(self, curve: np.ndarray) -> float | None:
        return None if self.target is None else first_reached(self.curves.index.to_numpy(), curve, self.target)

    def resampled_steps(self, random: np.random.Generator) -> np.ndarray:
        """With the seeds drawn again and again. A miss is infinite."""
        seeds = self.curves.shape[1]
        curves = self.curves.to_numpy()[:, random.integers(seeds, size=(_RESAMPLES, seeds))].mean(axis=2)
        return np.array([np.inf if (steps := self._steps_of(curve)) is None else steps for curve in curves.T])

    @property
    def outcome(self) -> float | str:
        if self.steps is not None:
            return self.steps
        if all(run.diverged for run in self.group.runs):
            return "diverged"
        return f"not within {self.curve.index.max() if len(self.curve) else 0:,.0f} steps"


def _curves(group: Group) -> pd.DataFrame:
    """Of the finished seeds, or as far as the others have all come if there is none."""
    return across_seeds([run for run in group.runs if run.status == "finished"] or group.runs)


def steps_by_variant(groups: Mapping[str, Group], given: float | None) -> tuple[float | None, str, dict[str, Entry]]:
    """The target, where it comes from, and how each variant fares against it."""
    curves = {variant: _curves(group) for variant, group in groups.items()}
    target, origin = given, "the one that was asked for"
    if given is None and all(_takes_papers_target(group) for group in groups.values()):
        target, origin = paper.TARGET_ACCURACY, "the paper's"
    elif given is None and len(curves.get("inception", ())):
        target, origin = float(curves["inception"].mean(axis=1).max()), "Inception's own best"
    return target, origin, {variant: Entry(groups[variant], each, target) for variant, each in curves.items()}


def _takes_papers_target(group: Group) -> bool:
    return group.runs[0].record.data.is_imagenette and not group.has_former_defaults


def speed_up_interval(baseline: Entry, entry: Entry) -> tuple[float | None, float | None]:
    """A 95% bootstrap interval over the seeds. An end that rests on a miss is unknown."""
    if min(baseline.curves.shape[1], entry.curves.shape[1]) < FEWEST_SEEDS or entry is baseline:
        return None, None
    random = np.random.default_rng(0)
    theirs, ours = baseline.resampled_steps(random), entry.resampled_steps(random)
    with np.errstate(all="ignore"):
        ratios = np.where(np.isinf(ours), 0, theirs / ours)
    low, high = (
        float(end) if 0 < end < np.inf else None for end in np.quantile(ratios, (0.025, 0.975), method="nearest")
    )
    return low, high


@figure("fig2", "The variants' validation accuracy.", ("target", "paper", "overlay"))
def fig2_figure(found: Found, options: PlotOptions) -> Drawn:
    if options.paper:
        chart = style.new_figure(options, 10, 5.2)
        _draw_papers(chart.subplots(), alone=True)
        chart.legend(loc="outside right upper")
        return style.add_caption(chart, options, f"The paper's own curves, {_CREDIT}. Nothing here is ours.")
    chosen = choose_variants(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    target, origin, entries = steps_by_variant(chosen, options.target)
    chart = style.new_figure(options, 13 if options.overlay else 10, 5.2)
    axes, *papers = chart.subplots(1, 1 + options.overlay, sharey=True, squeeze=False)[0]
    for variant, entry in entries.items():
        line = style.variant_line(variant)
        style.draw_group(axes, entry.group, line, entry.group.label)
        if entry.steps is not None and target is not None:
            axes.plot(entry.steps, target, "D", color=line["color"], markeredgecolor="white", markersize=8, zorder=5)
    if target is not None:
        axes.axhline(target, color=style.GREY, linewidth=0.8, zorder=1, label=f"Target, {target:.1%}")
    held_out = any(group.facts["holdout"] for group in chosen.values())
    axes.set(ylabel=_ACCURACY.replace("validation", "held-out") if held_out else _ACCURACY, ylim=(0, None))
    style.steps_axis(axes, "Steps of 32 examples")
    chart.legend(loc="outside right upper")
    if options.overlay:  # on axes of their own, since the paper trained a thousand times as long
        axes.set_title("Ours")
        _draw_papers(papers[0], alone=False)
        papers[0].legend(loc="lower right")
        axes.set_ylim(0, max(0.8, axes.get_ylim()[1]))
    groups = list(chosen.values())
    marks = f"A diamond marks where a line first reaches the target, which is {origin}." if target is not None else ""
    grey = f"Grey: the paper's own curves, {_CREDIT}." * options.overlay
    return style.add_caption(chart, options, f"{describe_data(groups)}.", style.describe_seeds(groups), marks, grey)


def _draw_papers(axes: style.Panel, alone: bool) -> None:
    for variant, grey in zip(paper.FIGURE_3, ("0.15", "0.6", "0.7", "0.35", "0.5"), strict=True):
        line: dict[str, Any] = style.variant_line(variant) | ({} if alone else {"color": grey})
        axes.plot(
            papers_curve("fig2", variant)["accuracy"], label=f"The paper, {paper.VARIANT_TITLES[variant]}", **line
        )
    axes.set_title("The paper, on ImageNet")
    if alone:
        axes.set_ylabel(_ACCURACY)
    style.steps_axis(axes, "Steps of 32 examples")


@figure("fig3", "The table of steps to 72.2%.", ("target", "paper"))
def fig3_figure(found: Found, options: PlotOptions) -> Table:
    if options.paper:
        rows = [[paper.VARIANT_TITLES[variant], *_published(variant)] for variant in paper.FIGURE_3]
        caption = "The paper's published values, on ImageNet. Nothing here was measured by bnrepro."
        return Table("Figure 3, as published", [_MODEL, *_PAPERS], rows, caption)
    try:
        chosen = choose_variants(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    except NothingToDraw as error:
        raise NothingToDraw(f"{error.what} (for the published table alone, add --paper)", *error.commands) from None
    target, origin, entries = steps_by_variant(chosen, options.target)
    baseline = entries.get("inception")
    no_ratio = ""
    if (
        baseline
        and baseline.steps is not None
        and target is not None
        and not beats_guessing(target, chosen["inception"].runs[0])
    ):
        baseline, no_ratio = None, " There is no speed-up, because the target is no better than chance."
    data = describe_data(chosen.values())
    columns = [
        _MODEL,
        Column("seeds", "Seeds"),
        Column("steps_to_target", "Steps to\ntarget" if target is None else f"Steps to\n{target:.1%}", "{:,.0f}"),
        Column("speed_up", "Speed-up", "{:.1f}x"),
        Column("speed_up_low", "95%\nfrom", "{:.1f}x"),
        Column("speed_up_high", "95%\nto", "{:.1f}x"),
        Column("best_accuracy", "Best\naccuracy", "{:.1%}"),
        Column("best_step", "At step", "{:,.0f}"),
    ]
    rows = [[*_measured(entry, target, baseline), *_published(variant)] for variant, entry in entries.items()]
    rule = f"The target is {origin}."
    caption = (
        f"Ours: {data}. {rule if target is not None else 'There is no target without Inception or --target.'} "
        "Steps are of 32 examples, read off the mean curve of the seeds. "
        "An interval is a bootstrap over the seeds, and an end that would rest on a miss is left blank. "
        "The paper's columns are on ImageNet."
    ) + no_ratio
    return Table("Figure 3", columns + _PAPERS, rows, caption, (("target", target or ""), ("data", data)))


def _measured(entry: Entry, target: float | None, baseline: Entry | None) -> list[str | float | None]:
    runs, curve = entry.group.runs, entry.curve
    label = entry.group.label
    if any(run.status != "finished" for run in runs) and entry.outcome != "diverged":
        label += f" ({style.describe_unfinished(runs)})"
    outcome = entry.outcome if target is not None or entry.outcome == "diverged" else "no target"
    speed_up: list[float | None] = [None] * 3
    if baseline and baseline.steps and entry.steps:
        speed_up = [baseline.steps / entry.steps, *speed_up_interval(baseline, entry)]
    best = [float(curve.max()), float(curve.idxmax())] if len(curve) else [None, None]
    return [label, entry.curves.shape[1], outcome, *speed_up, *best]


def _published(variant: str) -> list[str | float | None]:
    if variant in paper.CONTROLS:
        return [paper.CONTROLS[variant], None, None]
    row = paper.FIGURE_3[variant]
    return [row.steps_to_target or "never", paper.speed_up(variant), row.best_accuracy]
