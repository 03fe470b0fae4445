"""Any column of metrics.csv against steps or seconds, a line for each group of runs."""

import logging
from collections.abc import Sequence

from bnrepro.errors import BadInput
from bnrepro.plotting import style
from bnrepro.plotting.choice import DEFAULT_PAIR, NothingToDraw, logged_groups, runs_of
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.descriptions import describe_data, presets_of
from bnrepro.runs.discovery import Found, known_key
from bnrepro.runs.groups import Group, differing_keys
from bnrepro.runs.upgrade import TELLING_SETTINGS
from bnrepro.settings import spell_all
from bnrepro.text import first_few

log = logging.getLogger(__name__)

MOST_LINES = 28  # as many as there are pairs of colour and dash


def groups_with(found: Found, column: str) -> tuple[list[Group], str]:
    """Return the groups that logged a column, and the column's name as the logs spell it."""
    groups = logged_groups(found.runs)
    if not groups:
        raise NothingToDraw("runs")
    columns: list[str] = []
    for group in groups:
        columns += [name for name in group.runs[0].metrics if name not in columns]
    if not columns:
        raise BadInput("These runs logged no values. `bnrepro plot activations` draws their layers.")
    if column not in columns:
        column = known_key(column, columns)
    lacking = [group.label for group in groups if column not in group.runs[0].metrics]
    if lacking:
        log.warning("Left out, for lack of the column %s: %s.", column, first_few(lacking))
    return [group for group in groups if column in group.runs[0].metrics], column


def check_line_count(count: int) -> None:
    """Refuse more lines than a reader can tell apart."""
    if count > MOST_LINES:
        raise BadInput(
            f"That would be {count} lines, and {MOST_LINES} can be told apart. Choose with --where KEY=VALUE."
        )


def _legend_labels(groups: Sequence[Group]) -> list[str]:
    """Label each group with its variant, and with the settings that tell it from the others."""
    keys = _distinguishing_keys(groups)
    several_presets = len(presets_of(groups)) > 1
    labels = []
    for group in groups:
        details = {}
        presets = presets_of([group])
        if several_presets and presets:
            details["preset"] = presets[0]
        details |= {key: group.facts[key] for key in keys if group.facts.get(key, "") != ""}
        text = spell_all(details)
        labels.append(f"{group.title}, {text}" if text else group.title)
    return labels


def _distinguishing_keys(groups: Sequence[Group]) -> list[str]:
    """Return the facts in which the groups differ, without those that only follow from a variant."""
    changed: set[str] = set()
    for group in groups:
        changed.update(group.changes)
    worth_naming = changed | {"preset", "data", "fingerprint", "numerics_version", "layer_digest"}
    if len({group.former_release for group in groups}) > 1:
        worth_naming.update(TELLING_SETTINGS)
    if "norm" not in changed:  # the title names it
        worth_naming.discard("norm")
    return [key for key in differing_keys([group.facts for group in groups]) if key in worth_naming]


def _timed_groups(groups: Sequence[Group]) -> list[Group]:
    """Return the groups without the runs that have no timing.csv."""
    runs = runs_of(groups)
    untimed = [run.name for run in runs if not len(run.timing)]
    if len(untimed) == len(runs):
        raise BadInput("None of these runs has a timing.csv. Train them again with --force, or leave out --x.")
    if untimed:
        log.warning("Left out, for lack of a timing.csv: %s.", first_few(untimed))
    return logged_groups(run for run in runs if len(run.timing))


@figure("curves", "Any column of metrics.csv, against steps or seconds.", ("column", "x"), DEFAULT_PAIR)
def curves_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a column of metrics.csv, with a line for each group of runs."""
    groups, column = groups_with(found, options.column)
    if options.x not in (None, "step", "steps", "seconds"):
        raise BadInput(f"curves takes --x step or --x seconds, not '{options.x}'. For a setting, use `plot sweep`.")
    seconds = options.x == "seconds"
    if seconds:
        groups = _timed_groups(groups)
    check_line_count(len(groups))

    chart = style.new_figure(options, 9.5, max(4.5, 0.23 * len(groups) + 1))
    axes = chart.subplots()
    for group, line, label in zip(groups, style.lines_for(groups), _legend_labels(groups), strict=True):
        style.draw_group(axes, group, line, label, column, seconds)
    rescaled = any(group.runs[0].step_size != 1 for group in groups)
    if seconds:
        axes.set(xlabel="Seconds of training, without evaluation", xlim=(0, None))
    else:
        style.steps_axis(axes, "Steps (Inception's of 32 examples)" if rescaled else "Steps")
    axes.set_ylabel(column)
    chart.legend(loc="outside right upper")
    return style.add_caption(chart, options, _describe_shared(groups), style.describe_seeds(groups))


def _describe_shared(groups: Sequence[Group]) -> str:
    """Return a sentence on what the groups have in common: the data, the preset and any changed settings."""
    shared = {}
    presets = presets_of(groups)
    if len(presets) == 1:
        shared["preset"] = presets[0]
    for key, value in groups[0].changes.items():
        if key != "data" and all(group.facts.get(key) == value for group in groups):
            shared[key] = value
    parts = [describe_data(groups), spell_all(shared)]
    return ", ".join(part for part in parts if part) + "."
