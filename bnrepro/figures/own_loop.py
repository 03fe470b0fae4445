"""Figures 2 and 3 for a user's own training loop, from the runs that `bnrepro.track` wrote."""

import shlex
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

from bnrepro.errors import BadInput
from bnrepro.figures.figure2 import draw_curves
from bnrepro.figures.figure3 import MODEL_COLUMN, our_cells, our_columns
from bnrepro.figures.steps_table import Target, VariantRow, counted_runs, rows_for
from bnrepro.plotting import style
from bnrepro.plotting.choice import logged_groups
from bnrepro.plotting.curves import check_line_count
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Table
from bnrepro.runs.curves import accuracy_unit, fair_target, steps_to_target
from bnrepro.runs.discovery import Found, has_value
from bnrepro.runs.groups import Group
from bnrepro.runs.record import TrackSettings
from bnrepro.settings import dashed, spell
from bnrepro.text import first_few


class _Comparison(NamedTuple):
    """What both figures show."""

    rows: dict[str, VariantRow]  # by label, from the baseline's on
    target: Target
    baseline: str  # its label


@figure("fig2", "The accuracy of tracked runs.", ("target", "baseline"))
def own_curves(found: Found, options: PlotOptions) -> Drawn:
    """Draw each group's accuracy, with a diamond where it reaches the target."""
    rows, target, _ = _compare(found, options)
    check_line_count(len(rows))
    chart = style.new_figure(options, 10, 5.2)
    axes = chart.subplots()
    lines = {label: style.nth_line(number) for number, label in enumerate(rows)}
    draw_curves(axes, rows, lines, target)
    axes.set(ylabel="Accuracy", ylim=(0, None))
    style.steps_axis(axes)
    chart.legend(loc="outside right upper")
    seeds = style.describe_seeds([row.group for row in rows.values()])
    diamonds = f"A diamond marks the steps to the target, which is {target.origin}."
    return style.add_caption(chart, options, "Your own runs.", seeds, diamonds)


@figure("fig3", "The steps that tracked runs take to a target.", ("target", "baseline"))
def own_table(found: Found, options: PlotOptions) -> Table:
    """Return the table with a row for each group: its steps, its speed-up and its best accuracy."""
    rows, target, baseline = _compare(found, options)
    sentences = [
        f"Your own runs, against the baseline {baseline}.",
        f"The target is {target.origin}.",
        "Steps are geometric means over the seeds, by a running median of three.",
        *(row.note for row in rows.values() if row.note),
    ]
    cells = [our_cells(row, target) for row in rows.values()]
    about = (("target", target.accuracy), ("baseline", baseline))
    return Table("Steps to the target", [MODEL_COLUMN, *our_columns(target)], cells, " ".join(sentences), about)


def _compare(found: Found, options: PlotOptions) -> _Comparison:
    groups = _labelled(_groups_with_accuracy(found))
    baseline = _choose_baseline(groups, options)
    if options.target is None:
        target = Target(fair_target(counted_runs(groups[baseline])), "a point under the baseline's median best")
    else:
        target = Target(options.target, "the one that was asked for")
    baseline_first = {baseline: groups[baseline]} | groups
    return _Comparison(rows_for(baseline_first, target, baseline), target, baseline)


def _groups_with_accuracy(found: Found) -> list[Group]:
    """Group the tracked runs that logged an accuracy, which is then a fraction."""
    runs = []
    for run in found.runs_of(TrackSettings.command):
        if len(run.curve()):
            runs.append(run)
        else:
            run.warn_once(f"Left out, since it logs no accuracy: {run.name}.")
    if not runs:
        raise BadInput("These tracked runs log no accuracy. Give it to the tracker: tracker.step(accuracy=...).")
    unit = accuracy_unit(runs)
    return logged_groups(replace(run, accuracy_unit=unit) for run in runs)


def _labelled(groups: list[Group]) -> dict[str, Group]:
    """Label each group with the settings that tell it from the others, or else with its first folder."""
    labelled = {}
    for group in groups:
        terms = []
        for key, value in group.changes.items():
            if any(key not in other.facts or other.facts[key] != value for other in groups):
                terms.append(f"{dashed(key)}={spell(value)}")
        stands_alone = group.settings.listed()["training"] is None
        label = group.title if stands_alone or not terms else " ".join(terms)
        if label in labelled:
            label = str(group.runs[0].folder)
        labelled[label] = replace(group, given_label=label)
    return labelled


def _choose_baseline(groups: dict[str, Group], options: PlotOptions) -> str:
    """Return the label of the group that --baseline names, or else of norm=none, or else of the slowest."""
    asked = options.baseline or "norm=none"
    matching = [label for label, group in groups.items() if _has_all(group, asked)]
    if len(matching) == 1:
        return matching[0]
    if matching or options.baseline:
        choices = first_few([shlex.quote(label) for label in matching or groups], most=8)
        raise BadInput(f"{len(matching)} groups have {asked}, and the baseline is one. Give --baseline: {choices}.")

    target = options.target
    if target is None:  # one that every group reaches
        target = min(fair_target(counted_runs(group)) for group in groups.values())

    def typical_steps(label: str) -> float:
        return geometric_mean(steps_to_target(run, target).steps for run in counted_runs(groups[label]))

    return max(groups, key=typical_steps)


def _has_all(group: Group, conditions: str) -> bool:
    """Return whether the group has every KEY=VALUE of these, which spaces separate."""
    for condition in conditions.split():
        key, equals, value = condition.partition("=")
        if not equals:
            raise BadInput(f"--baseline takes KEY=VALUE, such as norm=none, not '{condition}'.")
        if not has_value(group.runs[0], key.replace("-", "_"), [value]):
            return False
    return True
