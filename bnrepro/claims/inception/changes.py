"""Section 4.2.1: what each of BN-x5's seven changes is worth. Each is undone in turn, while the other six stay."""

import logging
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from bnrepro.claims.inception.sweeps import INCEPTION, UNDONE_CHANGES, UndoneChange
from bnrepro.claims.measures import per_seed
from bnrepro.figures.steps_table import choose_target
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, logged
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


class Worth(NamedTuple):
    """Of one change: BN-x5 against the same network with that change undone."""

    change: UndoneChange
    speed_up: SpeedUp
    gains: np.ndarray  # in points of best accuracy, for each seed

    @property
    def gain(self) -> tuple[float, float | None, float | None]:
        """The mean, and its interval if there are enough seeds."""
        low, high = t_interval(self.gains) if len(self.gains) >= FEWEST_SEEDS else (None, None)
        return float(self.gains.mean()), low, high


@figure(
    "changes",
    "BN-x5 with each of its seven changes undone.",
    takes=("target",),
    needs=[INCEPTION, *(change.sweep for change in UNDONE_CHANGES)],
)
def changes_figure(found: Found, options: PlotOptions) -> Drawn:
    groups = logged(found.of(InceptionSettings.command))
    chosen = group_of_each_variant(groups, ["inception", "bn-x5"])
    target = choose_target(chosen, options.target)
    if "bn-x5" not in chosen or target is None:
        raise NothingToDraw("runs of BN-x5 and of Inception, which sets the target")
    worths = [worth for change in UNDONE_CHANGES if (worth := _worth(change, chosen["bn-x5"], groups, target.accuracy))]
    if not worths:
        raise NothingToDraw("runs of BN-x5 with a change undone")
    drawn = [worth.change for worth in worths]
    if missing := [change for change in UNDONE_CHANGES if change not in drawn]:
        commands = "".join(f"\n  {change.sweep.remedy(found)}" for change in missing)
        log.warning("Drawn without %s of the changes. To add them:%s", len(missing), commands)

    chart = style.new_figure(options, 10, 2.2 + 0.35 * len(worths))
    by_steps, by_accuracy = chart.subplots(1, 2, sharey=True)
    for place, worth in enumerate(worths):
        _draw_estimate(by_steps, place, *worth.speed_up.estimate)
        _draw_estimate(by_accuracy, place, *worth.gain)
    by_steps.set_yticks(range(len(worths)), [change.title for change in drawn])
    by_steps.set(xlabel="Steps without the change / steps with it", xlim=(0, None), ylim=(len(worths) - 0.5, -0.5))
    by_accuracy.set_xlabel("Points of best accuracy that the change gains")
    by_steps.axvline(1, color=style.BLACK, linewidth=0.8)
    by_accuracy.axvline(0, color=style.BLACK, linewidth=0.8)

    sentences = [
        f"{describe_data([chosen['bn-x5']])}. The target is {target.accuracy:.1%}.",
        "Each row compares BN-x5 with itself, with that one change undone. Intervals are 95%, over the seeds.",
        *(note for worth in worths for note in worth.speed_up.notes_on_misses),
    ]
    if any(change.setting == "lrn" for change in drawn):
        sentences.append("LRN is expected to do nothing after BN, whose outputs are too small for it to act on.")
    caption = " ".join(dict.fromkeys(sentences))
    chart.table = Table("BN-x5's changes", _COLUMNS, [_table_row(worth) for worth in worths], caption)
    chart.prints_table = True
    return style.add_caption(chart, options, caption)


def _worth(change: UndoneChange, bn_x5: Group, groups: list[Group], target: float) -> Worth | None:
    """None if no group differs from BN-x5 in this change alone, or if the two cannot be compared."""
    undone = bn_x5.settings.replace(**{change.setting: change.undone_value(bn_x5.facts)})
    without = next((group for group in groups if group.has(undone, bn_x5.facts["fingerprint"])), None)
    if without is None or without is bn_x5:
        return None
    try:
        accuracies = per_seed([without, bn_x5], best_accuracy).values
        return Worth(change, speed_up(without, bn_x5, target), 100 * (accuracies[:, 1] - accuracies[:, 0]))
    except (Undecided, NotRun) as reason:
        log.warning("Left out: %s. %s", change.title, reason)
        return None


def _draw_estimate(axes: style.Panel, place: int, estimate: float, low: float | None, high: float | None) -> None:
    if low is not None and high is not None:
        axes.plot([low, high], [place, place], color=style.BLUE, linewidth=1.2)
    axes.plot(estimate, place, "o", color=style.BLUE)


def _table_row(worth: Worth) -> list[str | float | None]:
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
