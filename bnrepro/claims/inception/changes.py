"""Section 4.2.1: what each of BN-x5's seven changes is worth. Each is undone in turn, while the other six stay."""

import logging
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from bnrepro.claims.inception.sweeps import INCEPTION, UNDONE_CHANGES, UndoneChange
from bnrepro.claims.measures import gain
from bnrepro.figures.steps_table import choose_target
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, logged_groups
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.choosing import group_of_each_variant
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import NotRun, Undecided
from bnrepro.runs.groups import Group
from bnrepro.runs.intervals import FEWEST_SEEDS, t_interval
from bnrepro.runs.speed_up import SpeedUp, speed_up

log = logging.getLogger(__name__)

_COLUMNS = [
    Column("change", "Change"),
    Column("seeds", "Seeds"),
    Column("target", "Target", "{:.1%}"),
    Column("steps_without", "Steps\nwithout", "{:,.0f}"),
    Column("steps_with", "Steps\nwith", "{:,.0f}"),
    Column("speed_up", "Speed-up", "{:.2f}x"),
    Column("speed_up_low", "95%\nfrom", "{:.2f}x"),
    Column("speed_up_high", "95%\nto", "{:.2f}x"),
    Column("gain", "Points\ngained", "{:+z.1f}"),
    Column("gain_low", "95%\nfrom", "{:+z.1f}"),
    Column("gain_high", "95%\nto", "{:+z.1f}"),
]


class ChangeWorth(NamedTuple):
    """What one change is worth: BN-x5 against the same network with that change undone."""

    change: UndoneChange
    speed_up: SpeedUp
    gains: np.ndarray  # in points of best accuracy, for each seed

    @property
    def gain(self) -> tuple[float, float | None, float | None]:
        """The mean gain, and the ends of its interval if there are enough seeds."""
        mean = float(self.gains.mean())
        if len(self.gains) < FEWEST_SEEDS:
            return mean, None, None
        low, high = t_interval(self.gains)
        return mean, low, high


@figure(
    "changes",
    "BN-x5 with each of its seven changes undone.",
    takes=("target",),
    needs=[INCEPTION, *(change.sweep for change in UNDONE_CHANGES)],
)
def changes_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a row for each change, with the speed and the accuracy that it gains."""
    groups = logged_groups(found.runs_of(InceptionSettings.command))
    chosen = group_of_each_variant(groups, ["inception", "bn-x5"])
    target = choose_target(chosen, options.target)
    if "bn-x5" not in chosen or target is None:
        raise NothingToDraw("runs of BN-x5 and of Inception, which sets the target")
    bn_x5 = chosen["bn-x5"]
    worths = []
    for change in UNDONE_CHANGES:
        worth = _worth(change, bn_x5, groups, target.accuracy)
        if worth is not None:
            worths.append(worth)
    if not worths:
        raise NothingToDraw("runs of BN-x5 with a change undone")
    _warn_of_missing_changes(worths, found)

    chart = style.new_figure(options, 10, 2.2 + 0.35 * len(worths))
    by_steps, by_accuracy = chart.subplots(1, 2, sharey=True)
    for place, worth in enumerate(worths):
        _draw_estimate(by_steps, place, *worth.speed_up.estimate)
        _draw_estimate(by_accuracy, place, *worth.gain)
    by_steps.set_yticks(range(len(worths)), [worth.change.title for worth in worths])
    by_steps.set(xlabel="Steps without the change / steps with it", xlim=(0, None), ylim=(len(worths) - 0.5, -0.5))
    by_accuracy.set_xlabel("Points of best accuracy that the change gains")
    by_steps.axvline(1, color=style.BLACK, linewidth=0.8)
    by_accuracy.axvline(0, color=style.BLACK, linewidth=0.8)

    caption = _caption(worths, bn_x5, target.accuracy)
    chart.table = Table("BN-x5's changes", _COLUMNS, [_table_row(worth) for worth in worths], caption)
    chart.prints_table = True
    return style.add_caption(chart, options, caption)


def _worth(change: UndoneChange, bn_x5: Group, groups: list[Group], target: float) -> ChangeWorth | None:
    """Compare BN-x5 with the group that lacks only this change. Return None if there is none, or that fails."""
    undone = bn_x5.settings.replace(**{change.setting: change.undone_value(bn_x5.facts)})
    without = next((group for group in groups if group.has(undone, bn_x5.facts["fingerprint"])), None)
    if without is None or without is bn_x5:
        return None
    try:
        gains = 100 * gain([without, bn_x5], best_accuracy).values
        return ChangeWorth(change, speed_up(without, bn_x5, target), gains)
    except (Undecided, NotRun) as reason:
        log.warning("Left out: %s. %s", change.title, reason)
        return None


def _warn_of_missing_changes(worths: list[ChangeWorth], found: Found) -> None:
    drawn = [worth.change for worth in worths]
    missing = [change for change in UNDONE_CHANGES if change not in drawn]
    if missing:
        commands = "".join(f"\n  {change.sweep.remedy(found)}" for change in missing)
        log.warning("Drawn without %s of the changes. To add them:%s", len(missing), commands)


def _caption(worths: list[ChangeWorth], bn_x5: Group, target: float) -> str:
    sentences = [
        f"{describe_data([bn_x5])}. The target is {target:.1%}.",
        "Each row compares BN-x5 with itself, with that one change undone. Intervals are 95%, over the seeds.",
    ]
    for worth in worths:
        sentences += worth.speed_up.notes_on_misses
    if any(worth.change.setting == "lrn" for worth in worths):
        sentences.append("LRN is expected to do nothing after BN, whose outputs are too small for it to act on.")
    return " ".join(dict.fromkeys(sentences))  # each sentence once


def _draw_estimate(axes: style.Panel, place: int, estimate: float, low: float | None, high: float | None) -> None:
    """Draw a dot in the row `place`, on a bar for its interval if it has one."""
    if low is not None and high is not None:
        axes.plot([low, high], [place, place], color=style.BLUE, linewidth=1.2)
    axes.plot(estimate, place, "o", color=style.BLUE)


def _table_row(worth: ChangeWorth) -> list[str | float | None]:
    compared = worth.speed_up
    return [
        worth.change.title,
        len(compared.ratios),
        compared.target,
        geometric_mean(compared.baseline_steps),
        geometric_mean(compared.contender_steps),
        *compared.estimate,
        *worth.gain,
    ]
