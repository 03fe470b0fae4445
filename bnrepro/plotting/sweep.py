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
from bnrepro.plotting.choice import DEFAULT_PAIR, NothingToDraw, describe_mnist, logged_mnist, name_left_out
from bnrepro.plotting.curves import check_line_count, groups_with
from bnrepro.plotting.drawing import Drawing, Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.choosing import ask_to_choose, choose, families, plain_preset_first
from bnrepro.runs.curves import chance
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import WHERE_KEYS, Found, Need, known_key
from bnrepro.runs.groups import Group, differing_keys
from bnrepro.runs.run import Run
from bnrepro.settings import dashed, spell, spell_all

_AXIS_TITLES = {
    "lr": "Learning rate",
    "init_std": "Standard deviation of the initial weights",
    "batch_size": "Batch size",
    "dropout": "Dropout",
    "depth": "Hidden layers",
}


@figure(
    "sweep",
    "A result against one setting, with a line for each value of another.",
    ("column", "x", "by", "best"),
    DEFAULT_PAIR,
)
def sweep_figure(found: Found, options: PlotOptions) -> Drawn:
    groups, column = groups_with(found, options.column)
    x, by = _choose_axes(groups, options)
    # A variant brings settings of its own, which vary with it.
    implied = [key for key in groups[0].settings.model_dump() if not any(key in g.changes for g in groups)]
    varied = [x, *([by] if by else []), *([k for k in implied if k != "preset"] if "variant" in (x, by) else [])]
    varied += ["fingerprint"] if "data" in varied else []
    candidates = families([group for group in groups if x in group.facts], *varied)
    several = [family for family in candidates if len({group.facts[x] for group in family}) > 1]
    if not candidates:
        raise BadInput(f"These runs have no setting '{dashed(x)}'. Choose another --x.")
    if len(several or candidates) > 1:
        raise ask_to_choose("this sweep", [family[0] for family in several or candidates], varied)
    family = (several or candidates)[0]
    name_left_out([group for group in groups if group not in family], "as they differ in other settings or data")
    return draw_against(family, x, by, column, options)


def against(setting: str, name: str, sweep: Need) -> Drawing:
    """The figure of a shipped MNIST sweep: accuracy against one setting, a line for each normalization."""

    def draw_one(found: Found, options: PlotOptions) -> Drawn:
        groups = [group for group in logged_mnist(found) if not group.facts["holdout"]]
        counted = [(len({group.facts[setting] for group in each}), each) for each in families(groups, "norm", setting)]
        most = max((count for count, _ in counted), default=0)
        if most < 2:
            raise NothingToDraw(f"runs at several values of {dashed(setting)}")
        family = choose(
            [each for count, each in counted if count == most], "this comparison", ("norm", setting), plain_preset_first
        )
        points = Counter(group.facts["norm"] for group in family)
        lines = [group for group in family if points[group.facts["norm"]] > 1] or family
        name_left_out([group for group in family if group not in lines], f"with only one {dashed(setting)}")
        return draw_against(lines, setting, "norm", "accuracy", options)

    return Drawing(name, f"Final accuracy against --{dashed(setting)}.", draw_one, ("best",), [sweep])


def _choose_axes(groups: Sequence[Group], options: PlotOptions) -> tuple[str, str | None]:
    x, by = (known_key(key, WHERE_KEYS) if key else None for key in (options.x, options.by))
    x, by = ("norm" if key == "bn" else key for key in (x, by))
    if "seed" in (x, by):
        raise BadInput("Seeds make the band, so --x and --by take other settings.")
    chosen_by_hand = {key for group in groups for key in (*group.changes, *group.settings.variant_keys)}
    free = [key for key in differing_keys([g.facts for g in groups]) if key in chosen_by_hand - {x, by}]
    free.sort(key=lambda key: (key in ("norm", "variant"), -len({group.facts.get(key) for group in groups})))
    if not (x or free):
        raise BadInput("These runs differ only by seed, so there is no setting to plot against. Try `plot curves`.")
    x = x or free.pop(0)
    return x, by or (free[-1] if free else None)


def _result(run: Run, column: str, best: bool) -> float | None:
    values = run.metrics[column].dropna()
    if run.diverged and not (best and len(values)):
        return chance(run) if column == "accuracy" else None
    if not len(values):
        return None
    return float(values.iloc[-1] if not best else values.min() if "loss" in column else values.max())


def draw_against(groups: list[Group], x: str, by: str | None, column: str, options: PlotOptions) -> Drawn:
    values = list(dict.fromkeys(group.facts[x] for group in groups))
    numeric = not isinstance(values[0], bool | str)
    values = sorted(values) if numeric else values
    places = {value: value if numeric else place for place, value in enumerate(values)}
    lines: dict[Any, list[Group]] = {}
    for group in sorted(groups, key=lambda group: places[group.facts[x]]):
        lines.setdefault(group.facts.get(by) if by else None, []).append(group)
    check_line_count(len(lines))

    chart = style.new_figure(options, 8, 4.6)
    axes = chart.subplots()
    named = by in ("norm", "variant")
    order = list(dict.fromkeys(group.facts.get(by) for group in groups)) if by and named else sorted(lines)
    firsts = [lines[value][0] for value in order]
    looks = style.lines_for(firsts) if x not in ("norm", "variant") else list(map(style.nth_line, range(len(order))))
    x_names = [] if numeric else [spell(value) for value in values]
    for value, line in zip(order, looks, strict=True):
        members = lines[value]
        label = members[0].title if not by or by in members[0].settings.variant_keys else spell_all({by: value})
        label = NORM_TITLES.get(str(value), str(value)) if by in ("norm", "preset") else label
        if not by and len({group.title for group in members}) > 1:  # the line runs through several networks
            label = f"{'Best' if options.best else 'Final'} {column}"
        by_place = {places[group.facts[x]]: group for group in members}
        _draw_line(axes, by_place, column, options.best, line, label, x_names)

    if numeric and values[0] > 0 and values[-1] / values[0] >= 10:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticked = values[:: 1 + len(values) // 13]
    axes.set_xticks([places[value] for value in ticked], list(map(spell, ticked)), rotation=0 if numeric else 15)
    axes.set(xlabel=_AXIS_TITLES.get(x, dashed(x)), ylabel=f"{'Best' if options.best else 'Final'} {column}")
    if by:
        chart.legend(loc="outside right upper")
    runs = [run for group in groups for run in group.runs]
    mnist = all(group.facts["command"] == MnistSettings.command for group in groups)
    return style.add_caption(
        chart,
        options,
        describe_mnist(groups, [x, by or x]) if mnist else f"{describe_data(groups)}.",
        style.describe_seeds(groups),
        "A cross marks a setting where a run diverged; its accuracy counts as chance." * any(r.diverged for r in runs),
        "A triangle marks one with a run that is not finished." * any(not run.complete for run in runs),
    )


def _draw_line(
    axes: style.Panel,
    groups: dict[Any, Group],
    column: str,
    best: bool,
    line: dict[str, Any],
    label: str,
    x_names: list[str],
) -> None:
    results = {}
    for place, group in groups.items():
        counted = [run for run in group.runs if run.complete] or group.runs
        if not (values := [value for run in counted if (value := _result(run, column, best)) is not None]):
            continue
        results[place] = pd.Series(values)
        if any(run.status != "finished" for run in group.runs):
            marker = "X" if any(run.diverged for run in group.runs) else ">"
            axes.plot(place, mean(values), marker, color=line["color"], markersize=10)
    style.draw_band(axes, pd.DataFrame(results).T, line | {"marker": "o", "markersize": 4}, label, x_names)
