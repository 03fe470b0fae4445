"""Any column of metrics.csv against steps or seconds, a line for each group of runs."""

import logging
from collections.abc import Sequence

from bnrepro.errors import BadInput
from bnrepro.plotting import style
from bnrepro.plotting.choice import DEFAULT_PAIR, NothingToDraw, logged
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
    groups = logged(found.runs)
    if not groups:
        raise NothingToDraw("runs")
    columns = list(dict.fromkeys(name for group in groups for name in group.runs[0].metrics))
    if not columns:
        raise BadInput("These runs logged no values. `bnrepro plot activations` draws their layers.")
    column = column if column in columns else known_key(column, columns)
    if lacking := [group.label for group in groups if column not in group.runs[0].metrics]:
        log.warning("Left out, for lack of the column %s: %s.", column, first_few(lacking))
    return [group for group in groups if column in group.runs[0].metrics], column


def check_line_count(count: int) -> None:
    if count > MOST_LINES:
        raise BadInput(
            f"That would be {count} lines, and {MOST_LINES} can be told apart. Choose with --where KEY=VALUE."
        )


def labels(groups: Sequence[Group]) -> list[str]:
    """Each group's variant, with the settings that tell it from the others."""
    changed = {key for group in groups for key in group.changes} | {"preset", "data", "fingerprint", "numerics_version"}
    if len({group.former_release for group in groups}) > 1:
        changed.update(TELLING_SETTINGS)
    keys = [key for key in differing_keys([group.facts for group in groups]) if key in {*changed, "layer_digest"}]
    keys = [key for key in keys if key != "norm" or any(key in group.changes for group in groups)]
    several = len(presets_of(groups)) > 1
    presets = [{"preset": presets_of([group])[0]} if several and presets_of([group]) else {} for group in groups]
    details = [
        spell_all(preset | {key: group.facts[key] for key in keys if group.facts.get(key, "") != ""})
        for group, preset in zip(groups, presets, strict=True)
    ]
    return [f"{group.title}, {text}" if text else group.title for group, text in zip(groups, details, strict=True)]


def _timed(groups: Sequence[Group]) -> list[Group]:
    runs = [run for group in groups for run in group.runs]
    untimed = [run.name for run in runs if not len(run.timing)]
    if len(untimed) == len(runs):
        raise BadInput("None of these runs has a timing.csv. Train them again with --force, or leave out --x.")
    if untimed:
        log.warning("Left out, for lack of a timing.csv: %s.", first_few(untimed))
    return logged(run for run in runs if len(run.timing))


@figure("curves", "Any column of metrics.csv, against steps or seconds.", ("column", "x"), DEFAULT_PAIR)
def curves_figure(found: Found, options: PlotOptions) -> Drawn:
    groups, column = groups_with(found, options.column)
    if options.x not in (None, "step", "steps", "seconds"):
        raise BadInput(f"curves takes --x step or --x seconds, not '{options.x}'. For a setting, use `plot sweep`.")
    if seconds := options.x == "seconds":
        groups = _timed(groups)
    check_line_count(len(groups))
    chart = style.new_figure(options, 9.5, max(4.5, 0.23 * len(groups) + 1))
    axes = chart.subplots()
    for group, line, label in zip(groups, style.lines_for(groups), labels(groups), strict=True):
        style.draw_group(axes, group, line, label, column, seconds)
    rescaled = any(group.runs[0].step_size != 1 for group in groups)
    if seconds:
        axes.set(xlabel="Seconds of training, without evaluation", xlim=(0, None))
    else:
        style.steps_axis(axes, "Steps (Inception's of 32 examples)" if rescaled else "Steps")
    axes.set_ylabel(column)
    chart.legend(loc="outside right upper")
    shared = {key: value for key, value in groups[0].changes.items() if all(g.facts.get(key) == value for g in groups)}
    shared.pop("data", None)
    shared = ({"preset": presets[0]} if len(presets := presets_of(groups)) == 1 else {}) | shared
    about = ", ".join(filter(None, [describe_data(groups), spell_all(shared)]))
    return style.add_caption(chart, options, f"{about}.", style.describe_seeds(groups))
