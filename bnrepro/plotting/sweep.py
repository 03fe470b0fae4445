"""A result against one setting, with a line for each value of another and a band over seeds."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Any

import pandas as pd

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.plotting import style
from bnrepro.plotting.choice import DEFAULT_PAIR, NothingToDraw, describe_mnist, logged_mnist, name_left_out, runs_of
from bnrepro.plotting.curves import check_line_count, groups_with
from bnrepro.plotting.drawing import Drawing, Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.choosing import ask_to_choose, choose, families, plain_preset_first
from bnrepro.runs.curves import chance
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found, Need, known_key, known_keys
from bnrepro.runs.groups import Group, differing_keys, numbers_before_text
from bnrepro.runs.run import Run
from bnrepro.settings import dashed, spell, spell_all

_AXIS_TITLES = {
    "lr": "Learning rate",
    "init_std": "Standard deviation of the initial weights",
    "batch_size": "Batch size",
    "dropout": "Dropout",
    "depth": "Hidden layers",
}
_NETWORK_KEYS = ("norm", "variant")  # the settings whose values are different networks


@figure(
    "sweep",
    "A result against one setting, with a line for each value of another.",
    ("column", "x", "by", "best"),
    DEFAULT_PAIR,
)
def sweep_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw any runs against the setting that --x names, or else against the one that varies most."""
    groups, column = groups_with(found, options.column)
    x, by = _choose_axes(groups, options)
    varied = _varied_settings(groups, x, by)
    candidates = families([group for group in groups if x in group.facts], *varied)
    if not candidates:
        raise BadInput(f"These runs have no setting '{dashed(x)}'. Choose another --x.")
    with_several_points = [family for family in candidates if _count_values(family, x) > 1]
    if with_several_points:
        candidates = with_several_points
    if len(candidates) > 1:
        raise ask_to_choose("this sweep", [family[0] for family in candidates], varied)
    family = candidates[0]
    name_left_out([group for group in groups if group not in family], "as they differ in other settings or data")
    return draw_against(family, x, by, column, options)


def accuracy_figure(setting: str, name: str, sweep: Need) -> Drawing:
    """Return the figure of a shipped MNIST sweep: accuracy against one setting, a line for each normalization."""

    def draw(found: Found, options: PlotOptions) -> Drawn:
        groups = [group for group in logged_mnist(found) if not group.facts["holdout"]]
        candidates = families(groups, "norm", setting)
        most_values = max((_count_values(family, setting) for family in candidates), default=0)
        if most_values < 2:
            raise NothingToDraw(f"runs at several values of {dashed(setting)}")
        fullest = [family for family in candidates if _count_values(family, setting) == most_values]
        chosen = choose(fullest, "this comparison", ("norm", setting), plain_preset_first)

        points_by_norm = Counter(group.facts["norm"] for group in chosen)
        drawn = [group for group in chosen if points_by_norm[group.facts["norm"]] > 1]
        if not drawn:
            drawn = chosen
        name_left_out([group for group in chosen if group not in drawn], f"with only one {dashed(setting)}")
        return draw_against(drawn, setting, "norm", "accuracy", options)

    return Drawing(name, f"Final accuracy against --{dashed(setting)}.", draw, ("best",), [sweep])


def _count_values(groups: Sequence[Group], setting: str) -> int:
    return len({group.facts.get(setting) for group in groups})


def _choose_axes(groups: Sequence[Group], options: PlotOptions) -> tuple[str, str | None]:
    """Return the setting along the x axis, and the one that gets a line for each value, if there is one."""
    x = _setting_named(options.x, groups)
    by = _setting_named(options.by, groups)
    if "seed" in (x, by):
        raise BadInput("Seeds make the band, so --x and --by take other settings.")

    set_by_user: set[str] = set()
    for group in groups:
        set_by_user.update(group.changes, group.settings.variant_keys)
    differing = differing_keys([group.facts for group in groups])
    free = [key for key in differing if key in set_by_user and key not in (x, by)]
    # The setting with the most values suits the axis best, and the kind of network suits the lines.
    free.sort(key=lambda key: (key in _NETWORK_KEYS, -_count_values(groups, key)))
    if not x:
        if not free:
            raise BadInput("These runs differ only by seed, so there is no setting to plot against. Try `plot curves`.")
        x = free.pop(0)
    if not by and free:
        by = free[-1]
    return x, by


def _setting_named(written: str | None, groups: Sequence[Group]) -> str | None:
    """Return the setting that --x or --by means, or None if the flag was not given."""
    if not written:
        return None
    key = known_key(written, known_keys(runs_of(groups)))
    is_short_for_norm = key == "bn" and not any(key in group.facts for group in groups)
    return "norm" if is_short_for_norm else key


def _varied_settings(groups: Sequence[Group], x: str, by: str | None) -> list[str]:
    """Return the settings in which the groups of one figure may differ: `x`, `by`, and what follows from those."""
    varied = [x, by] if by else [x]
    if "variant" in varied:  # a variant brings settings of its own, which vary with it
        for key in groups[0].settings.model_dump():
            set_by_user = any(key in group.changes for group in groups)
            if not set_by_user and key != "preset":
                varied.append(key)
    if "data" in varied:
        varied.append("fingerprint")
    return varied


def draw_against(groups: list[Group], x: str, by: str | None, column: str, options: PlotOptions) -> Drawn:
    """Draw each group's last or best value of `column` against the setting `x`, with a line for each value of `by`."""
    x_axis = _SettingAxis(x, groups)
    groups_by_line = _split_into_lines(groups, x_axis, by)
    y_title = f"Best {column}" if options.best else f"Final {column}"
    if x in _NETWORK_KEYS:  # a line then runs through several networks, so it has the colour of none
        lines = [style.nth_line(number) for number in range(len(groups_by_line))]
    else:
        lines = style.lines_for([members[0] for members in groups_by_line])

    chart = style.new_figure(options, 8, 4.6)
    axes = chart.subplots()
    for members, line in zip(groups_by_line, lines, strict=True):
        label = _line_label(members, by, y_title)
        _draw_line(axes, members, x_axis, column, options.best, line, label)
    x_axis.draw(axes)
    axes.set_ylabel(y_title)
    if by:
        chart.legend(loc="outside right upper")
    return style.add_caption(chart, options, *_caption(groups, x, by))


class _SettingAxis:
    """An x axis for the values of one setting. Numbers stand at their own value, and words at 0, 1, 2 and so on."""

    def __init__(self, setting: str, groups: Sequence[Group]) -> None:
        self.setting = setting
        self.values = list(dict.fromkeys(group.facts[setting] for group in groups))
        self.is_numeric = not any(isinstance(value, bool | str) for value in self.values)
        if self.is_numeric:
            self.values.sort()
            self.places = {value: value for value in self.values}
            self.words = []
        else:
            self.places = {value: place for place, value in enumerate(self.values)}
            self.words = [spell(value) for value in self.values]

    def place_of(self, group: Group) -> float:
        return self.places[group.facts[self.setting]]

    def draw(self, axes: style.Panel) -> None:
        """Set the scale, the title and at most 13 ticks."""
        if self.is_numeric and self.values[0] > 0 and self.values[-1] / self.values[0] >= 10:
            axes.set_xscale("log")
            axes.minorticks_off()
        stride = 1 + len(self.values) // 13
        ticked = self.values[::stride]
        places = [self.places[value] for value in ticked]
        labels = [spell(value) for value in ticked]
        axes.set_xticks(places, labels, rotation=0 if self.is_numeric else 15)
        axes.set_xlabel(_AXIS_TITLES.get(self.setting, dashed(self.setting)))


def _split_into_lines(groups: Sequence[Group], x_axis: _SettingAxis, by: str | None) -> list[list[Group]]:
    """Return each line's groups from left to right. The lines are in the order of the legend."""
    left_to_right = sorted(groups, key=x_axis.place_of)
    if not by:
        return [left_to_right]
    values = list(dict.fromkeys(group.facts.get(by) for group in groups))
    check_line_count(len(values))
    groups_by_value: dict[Any, list[Group]] = {value: [] for value in values}
    for group in left_to_right:
        groups_by_value[group.facts.get(by)].append(group)
    if by in _NETWORK_KEYS:  # networks keep their usual order
        return list(groups_by_value.values())
    return [groups_by_value[value] for value in sorted(groups_by_value, key=numbers_before_text)]


def _line_label(members: Sequence[Group], by: str | None, y_title: str) -> str:
    first = members[0]
    if not by:
        several_networks = len({group.title for group in members}) > 1
        return y_title if several_networks else first.title
    value = first.facts.get(by)
    if by in ("norm", "preset"):
        return NORM_TITLES.get(str(value), str(value))
    if by in first.settings.variant_keys and by not in first.changes:
        return first.title
    return spell_all({by: value})


def _draw_line(
    axes: style.Panel,
    groups: Sequence[Group],
    x_axis: _SettingAxis,
    column: str,
    best: bool,
    line: dict[str, Any],
    label: str,
) -> None:
    """Draw a point for each group with a band over its seeds. Mark those that have a run which did not finish."""
    group_at = {x_axis.place_of(group): group for group in groups}
    results = {}
    for place, group in group_at.items():
        values = _seed_results(group, column, best)
        if not values:
            continue
        results[place] = pd.Series(values)
        if any(run.status != "finished" for run in group.runs):
            marker = "X" if any(run.diverged for run in group.runs) else ">"
            axes.plot(place, mean(values), marker, color=line["color"], markersize=10)
    style.draw_band(axes, pd.DataFrame(results).T, line | {"marker": "o", "markersize": 4}, label, x_axis.words)


def _seed_results(group: Group, column: str, best: bool) -> list[float]:
    """Return the results of a group's complete runs, or those of all its runs if none is complete."""
    complete = [run for run in group.runs if run.complete]
    results = [_result(run, column, best) for run in complete or group.runs]
    return [result for result in results if result is not None]


def _result(run: Run, column: str, best: bool) -> float | None:
    """Return a run's last or best value of the column. The last accuracy of a diverged run counts as chance."""
    values = run.metrics[column].dropna()
    if best and len(values):
        return float(values.min() if "loss" in column else values.max())
    if run.diverged:
        return chance(run) if column == "accuracy" else None
    return float(values.iloc[-1]) if len(values) else None


def _caption(groups: Sequence[Group], x: str, by: str | None) -> list[str]:
    """Return the caption's sentences: on the data and the settings, the seeds, and any marks."""
    if all(group.facts["command"] == MnistSettings.command for group in groups):
        sentences = [describe_mnist(groups, varied=[x, by] if by else [x])]
    else:
        sentences = [f"{describe_data(groups)}."]
    sentences.append(style.describe_seeds(groups))
    runs = runs_of(groups)
    if any(run.diverged for run in runs):
        sentences.append("A cross marks a setting where a run diverged; its accuracy counts as chance.")
    if not all(run.complete for run in runs):
        sentences.append("A triangle marks one with a run that is not finished.")
    return sentences
