"""The tuned race's figures: its final runs and its trials, and how its speed-up depends on the target."""

import logging
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.race import BETA_CONTROL, ENTRANTS, FINALISTS, title_in_a_sentence
from bnrepro.race.results import TunedRace, tuned_races
from bnrepro.race.table import describe_race, describe_setup, race_table
from bnrepro.runs.curves import best_accuracy, smoothed
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Undecided
from bnrepro.runs.folder import DEFAULT_RUNS

log = logging.getLogger(__name__)

_LINES = {
    "no-bn": style.variant_line("no-bn"),
    "bn": style.variant_line("bn"),
    "bn-sigmoid": style.variant_line("bn-x5-sigmoid"),
    BETA_CONTROL: style.variant_line("bn-x5"),
}
_SPEED_UP_COLUMNS = [
    Column("data", "Data"),
    Column("entrant", "Entrant"),
    Column("target", "Target", "{:.1%}"),
    Column("speed_up", "Speed-up", "{:.2f}x"),
    Column("low", "95% from", "{:.2f}x"),
    Column("high", "95% to", "{:.2f}x"),
]
_TARGET_SPACING = 0.005  # between the points of a speed-up's line


class RaceNeed:
    """A figure's or a claim's need for the runs of a tuned race."""

    @property
    def id(self) -> Hashable:
        return "race"

    def remedy(self, found: Found) -> str:
        if found.home == DEFAULT_RUNS:
            folder = DEFAULT_RUNS
        elif found.races:
            folder = found.races[0]
        else:
            folder = found.home / "race"
        return found.command("race", folder, on_photographs=True)


@figure("race", "The tuned race: its final runs, every trial, and a table.", needs=[RaceNeed()])
def race_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a row of panels for each race: its final runs, and then each entrant's trials."""
    races = tuned_races(found)
    if not races:
        raise NothingToDraw("runs of a tuned race")
    chart = style.new_figure(options, 12, 3.9 * len(races) + 1)
    grid = chart.subplots(len(races), 1 + len(ENTRANTS), sharey="row", squeeze=False, width_ratios=(2, 1, 1, 1))
    for race, panels in zip(races, grid, strict=True):
        _draw_race(list(panels), race)

    description = " ".join(describe_race(race) for race in races)
    chart.table = race_table(races, description)
    chart.prints_table = True
    marks = "Trials show the running median: the winner in bold, and a cross where one stopped. Grey is the target."
    return style.add_caption(chart, options, description, "Final runs show the seeds' mean and range.", marks)


def _draw_race(panels: list[style.Panel], race: TunedRace) -> None:
    finals_panel, *trial_panels = panels
    _draw_finals(finals_panel, race)
    for axes, entrant in zip(trial_panels, ENTRANTS, strict=True):
        _draw_trials(axes, race, entrant)
    for axes in panels:
        if race.target:
            axes.axhline(race.target, color=style.GREY, linewidth=0.8, zorder=1)
        style.steps_axis(axes, "Steps of 32 examples")
        axes.set_xlim(right=1.03 * race.record.settings.steps)  # one scale, wherever the trials stopped
    finals_panel.set_ylim(0, None)


def _draw_finals(axes: style.Panel, race: TunedRace) -> None:
    axes.set(title=f"{race.record.data.name}: the winners, on new seeds", ylabel="Accuracy")
    for entrant, group in race.finals.items():
        style.draw_group(axes, group, _LINES[entrant], FINALISTS[entrant])
    if race.finals:
        axes.legend(loc="lower right")
    else:
        axes.text(0.5, 0.5, "not run yet", ha="center", color=style.GREY, transform=axes.transAxes)


def _draw_trials(axes: style.Panel, race: TunedRace, entrant: str) -> None:
    axes.set_title(f"Trials {title_in_a_sentence(entrant)}")
    for trial in race.trials(entrant):
        look: dict[str, Any] = {"linewidth": 0.9, "alpha": 0.55}
        if trial is race.winner(entrant):
            look = {"linewidth": 2.2}
        if trial.last_step < race.record.settings.steps:
            look |= {"marker": "X" if trial.complete else ">", "markevery": [-1], "clip_on": False}
        axes.plot(smoothed(trial), color=_LINES[entrant]["color"], gid=trial.name, **look)


@figure("speed-up", "The tuned race's speed-up, against the target.", needs=[RaceNeed()])
def speed_up_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a panel for each finished race, with each finalist's speed-up at every target."""
    races = [race for race in tuned_races(found) if race.finals and not race.unfinished]
    if not races:
        raise NothingToDraw("finished race")
    chart = style.new_figure(options, max(8, 5.5 * len(races)), 4.6)
    (panels,) = chart.subplots(1, len(races), sharey=True, squeeze=False)
    rows = []
    for race, axes in zip(races, panels, strict=True):
        rows += _draw_speed_ups(axes, race)
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(FINALISTS))
    panels[0].set(ylabel="Steps without BN / steps with BN", ylim=(0, None))

    setups = " ".join(describe_setup(race) for race in races)
    caption = (
        f"{setups} Lines are geometric means over the final runs, and bands their 95% intervals. "
        "The winners were chosen for the dotted target alone. A run without BN that misses a target "
        "counts at the budget."
    )
    chart.table = Table("The speed-up, by target", _SPEED_UP_COLUMNS, rows, caption)
    return style.add_caption(chart, options, caption)


def _draw_speed_ups(axes: style.Panel, race: TunedRace) -> list[list[str | float | None]]:
    """Draw a line for each finalist with BN, and return the points as rows of a table."""
    assert race.target
    rows: list[list[str | float | None]] = []
    for entrant in race.finals:
        if entrant == "no-bn":
            continue
        curve = _speed_up_by_target(race, entrant)
        line = _LINES[entrant]
        axes.plot(curve["speed_up"], label=FINALISTS[entrant], **line)
        axes.fill_between(curve.index, curve["low"], curve["high"], color=line["color"], alpha=0.18, linewidth=0)
        for point in curve.itertuples():
            cells = [None if np.isnan(value) else value for value in point]
            rows.append([race.record.data.name, FINALISTS[entrant], *cells])
    axes.axhline(1, color=style.BLACK, linewidth=0.8)
    axes.axvline(race.target, color=style.GREY, linewidth=0.8, linestyle=":")
    axes.set(title=race.record.data.name, xlabel="Target accuracy")
    axes.xaxis.set_major_formatter(style.percent)
    return rows


def _speed_up_by_target(race: TunedRace, entrant: str) -> pd.DataFrame:
    """Return the speed-up and its interval, indexed by target. A target that one of its runs misses is left out."""
    estimates = {}
    for target in _targets(race):
        try:
            compared = race.speed_up(entrant, target)
        except Undecided:
            continue
        if not compared.contender_misses:
            estimates[target] = compared.estimate
    if not estimates:
        log.warning("%s has no line: for every target, one of its runs misses.", FINALISTS[entrant])
    index = pd.Index(list(estimates), dtype=float)
    return pd.DataFrame(estimates.values(), index=index, columns=["speed_up", "low", "high"], dtype=float)


def _targets(race: TunedRace) -> list[float]:
    """Return evenly spaced targets, and the race's own among them.

    They start halfway from chance to the race's target. They end there, or at what every run without BN reaches.
    """
    assert race.target
    chance = 1 / race.record.data.classes
    lowest = (race.target + chance) / 2
    reached_without_bn = min(best_accuracy(run) for run in race.finals["no-bn"].runs)
    highest = max(reached_without_bn, race.target)
    grid = np.arange(np.ceil(lowest / _TARGET_SPACING), highest / _TARGET_SPACING) * _TARGET_SPACING
    return sorted({*grid.round(6).tolist(), race.target})
