"""Any column of metrics.csv against steps, a line for each group of runs."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found, known_key
from bnrepro.analysis.groups import Group, describe_data, differing_keys
from bnrepro.errors import BadInput
from bnrepro.figures import style
from bnrepro.figures.choice import NothingToDraw, logged
from bnrepro.settings.base import spell_all
from bnrepro.settings.plot import PlotOptions

MOST_LINES = 28  # as many as there are pairs of colour and dash


def groups_with(found: Found, column: str) -> tuple[list[Group], str]:
    groups = logged(found.runs)
    if not groups:
        raise NothingToDraw("runs", "bnrepro train-mnist --no-bn", "bnrepro train-mnist --bn")
    column = known_key(column, list(dict.fromkeys(name for group in groups for name in group.runs[0].metrics)))
    return [group for group in groups if column in group.runs[0].metrics], column


def check_line_count(count: int) -> None:
    if count > MOST_LINES:
        raise BadInput(
            f"That would be {count} lines, and {MOST_LINES} can be told apart. Choose with --where KEY=VALUE."
        )


def labels(groups: Sequence[Group]) -> list[str]:
    """Each group's variant, with the settings that tell it from the others."""
    changed = {key for group in groups for key in group.changes} | {"preset", "data", "fingerprint", "numerics_version"}
    keys = [key for key in differing_keys([group.facts for group in groups]) if key in changed]
    details = [spell_all({key: group.facts[key] for key in keys if key in group.facts}) for group in groups]
    return [f"{group.title}, {text}" if text else group.title for group, text in zip(groups, details, strict=True)]


def draw(found: Found, options: PlotOptions) -> Figure:
    groups, column = groups_with(found, options.column)
    check_line_count(len(groups))
    figure = style.new_figure(options, 9.5, max(4.5, 0.23 * len(groups) + 1))
    axes = figure.subplots()
    one_each = len({group.variant for group in groups}) == len(groups)
    for number, (group, label) in enumerate(zip(groups, labels(groups), strict=True)):
        line = style.variant_line(group.variant) if one_each else style.nth_line(number)
        style.draw_group(axes, group, line, label, column)
    rescaled = any(group.runs[0].step_size != 1 for group in groups)
    style.steps_axis(axes, "Steps (Inception's of 32 examples)" if rescaled else "Steps")
    axes.set_ylabel(column)
    figure.legend(loc="outside right upper")
    shared = {key: value for key, value in groups[0].changes.items() if all(g.facts.get(key) == value for g in groups)}
    shared.pop("data", None)
    about = ", ".join(filter(None, [describe_data(groups), spell_all(shared)]))
    return style.add_caption(figure, options, f"{about}.", style.describe_seeds(groups))
