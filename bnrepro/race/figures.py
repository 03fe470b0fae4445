"""The tuned race's figures: its final runs, trials and table, and how its speed-up depends on the target."""

import logging
from collections.abc import Hashable, Iterator
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
import pandas as pd

from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.race import ENTRANTS, FINALISTS
from bnrepro.race.results import TunedRace, seconds_to_target, tuned_races
from bnrepro.runs.curves import best_accuracy, smoothed, steps_to_target
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Undecided
from bnrepro.runs.folder import DEFAULT_RUNS

log = logging.getLogger(__name__)

LINES = dict(zip(FINALISTS, map(style.variant_line, ("no-bn", "bn", "bn-x5-sigmoid", "bn-x5")), strict=True))
_COLUMNS = [
    Column("data", "Data"),
    Column("entrant", "Entrant"),
    Column("seeds", "Seeds"),
    Column("target", "Target", "{:.1%}"),
    Column("steps_to_target", "Steps", "{:,.0f}"),
    Column("seconds_to_target", "Seconds", "{:,.0f}"),
    Column("best_accuracy", "Best\naccuracy", "{:.1%}"),
    Column("speed_up", "Speed-up", "{:.2f}x"),
    Column("speed_up_low", "95%\nfrom", "{:.2f}x"),
    Column("speed_up_high", "95%\nto", "{:.2f}x"),
    Column("misses", "Misses"),
    Column("trials", "Trials"),
    Column("trials_at_target", "Trials at\ntarget"),
]
_BY_TARGET = [
    Column("data", "Data"),
    Column("entrant", "Entrant"),
    Column("target", "Target", "{:.1%}"),
    Column("speed_up", "Speed-up", "{:.2f}x"),
    Column("low", "95% from", "{:.2f}x"),
    Column("high", "95% to", "{:.2f}x"),
]
_SPACING = 0.005


class Race:
    @property
    def id(self) -> Hashable:
        return "race"

    def remedy(self, found: Found) -> str:
        folder = DEFAULT_RUNS if found.home == DEFAULT_RUNS else next(iter(found.races), found.home / "race")
        return found.command("race", folder, on_photographs=True)


@figure("race", "The tuned race: its final runs, every trial, and a table.", needs=[Race()])
def race_figure(found: Found, options: PlotOptions) -> Drawn:
    if not (races := tuned_races(found)):
        raise NothingToDraw("runs of a tuned race")
    chart = style.new_figure(options, 12, 3.9 * len(races) + 1)
    grid = chart.subplots(len(races), 1 + len(ENTRANTS), sharey="row", squeeze=False, width_ratios=(2, 1, 1, 1))
    for race, (finals, *trials) in zip(races, grid, strict=True):
        _draw_finals(finals, race)
        for axes, entrant in zip(trials, ENTRANTS, strict=True):
            _draw_trials(axes, race, entrant)
        for axes in (finals, *trials):
            if race.target:
                axes.axhline(race.target, color=style.GREY, linewidth=0.8, zorder=1)
            style.steps_axis(axes, "Steps of 32 examples")
            axes.set_xlim(right=1.03 * race.record.settings.steps)  # one scale, wherever the trials stopped
        finals.set_ylim(0, None)
    about = " ".join(sentence for race in races for sentence in _describe(race))
    rule = (
        "Steps and seconds are geometric means over the seeds. Without BN, a miss counts at the budget. After a miss "
        "with BN, that row takes the highest target that all its runs, and those without BN, reach. "
        "`bnrepro plot speed-up` shows other targets."
    )
    chart.table = Table("The tuned race", _COLUMNS, [row for race in races for row in _rows(race)], f"{about} {rule}")
    chart.prints_table = True
    marks = "Trials show the running median: the winner in bold, and a cross where one stopped. Grey is the target."
    return style.add_caption(chart, options, about, "Final runs show the seeds' mean and range.", marks)


def _draw_finals(axes: style.Panel, race: TunedRace) -> None:
    axes.set(title=f"{race.record.data.name}: the winners, on new seeds", ylabel="Accuracy")
    for entrant, group in race.finals.items():
        style.draw_group(axes, group, LINES[entrant], FINALISTS[entrant])
    if race.finals:
        axes.legend(loc="lower right")
    else:
        axes.text(0.5, 0.5, "not run yet", ha="center", color=style.GREY, transform=axes.transAxes)


def _draw_trials(axes: style.Panel, race: TunedRace, entrant: str) -> None:
    axes.set_title(f"Trials {ENTRANTS[entrant][0].lower()}{ENTRANTS[entrant][1:]}")
    for trial in race.trials(entrant):
        look: dict[str, Any] = (
            {"linewidth": 2.2} if trial is race.winner(entrant) else {"linewidth": 0.9, "alpha": 0.55}
        )
        if trial.last_step < race.record.settings.steps:
            look |= {"marker": "X" if trial.complete else ">", "markevery": [-1], "clip_on": False}
        axes.plot(smoothed(trial), color=LINES[entrant]["color"], gid=trial.name, **look)


def describe(race: TunedRace) -> str:
    runs = [
        *(trial for name in ENTRANTS for trial in race.trials(name)),
        *(run for group in race.finals.values() for run in group.runs),
    ]
    precisions = " and ".join(sorted({each for run in runs for each in run.record.precisions})) or "fp32"
    warmup = f"a warm-up of {race.record.settings.warmup:,} steps" if race.record.settings.warmup else "no warm-up"
    data = runs[0].settings.describe_data(race.record.data.name, race.record.data.classes)
    return f"{data}; {warmup}, in {precisions}."


def _describe(race: TunedRace) -> Iterator[str]:
    finals = [run for group in race.finals.values() for run in group.runs]
    yield describe(race)
    if not race.record.finals or race.unfinished:
        owed = f"{len(race.unfinished)} of its {len(race.record.finals)} final runs"
        log.warning(
            "The race in %s gives no speed-up yet. It lacks %s. The same `bnrepro race` command resumes it.",
            race.folder,
            owed if race.unfinished else "the rest of its trials, and its final runs",
        )
        yield "This race is unfinished."
    if finals:
        hardware = " and ".join(sorted({str(run.record.execution.get("device_name")) for run in finals}))
        yield f"Seconds are of training alone, in runs made {' and '.join(race.record.load)} on {hardware}."
    for entrant, ladders in race.record.on_edge.items():
        yield f"{ENTRANTS[entrant]}, the winner is still on the edge of its range of {' and '.join(ladders)}."


def _rows(race: TunedRace) -> Iterator[list[str | float | None]]:
    for entrant in ENTRANTS | race.finals:
        trials, group = race.trials(entrant), race.finals.get(entrant)
        runs = [run for run in group.runs if run.complete] if group else []
        row: dict[str, Any] = {
            "data": race.record.data.name,
            "entrant": FINALISTS[entrant],
            "seeds": len(runs),
            "trials": len(trials),
        }
        if target := race.target:
            row["target"], row["trials_at_target"] = target, race.trials_at(target, entrant)
        if target and runs:
            crossings = [steps_to_target(run, target) for run in runs]
            row["steps_to_target"] = _typical([crossing.steps for crossing in crossings])
            row["seconds_to_target"] = _typical([seconds_to_target(run, target) for run in runs])
            row["best_accuracy"], row["misses"] = mean(map(best_accuracy, runs)), sum(c.missed for c in crossings)
            if entrant != "no-bn" and not race.unfinished:
                row |= _speed_up_cells(race, entrant)
        yield [row.get(column.key) for column in _COLUMNS]


def _typical(values: list[Any]) -> float | None:
    return None if None in values else geometric_mean(values) if all(values) else 0.0


def _speed_up_cells(race: TunedRace, entrant: str) -> dict[str, float | None]:
    """After a miss they include the lower target, and the steps and seconds to that."""
    try:
        compared = race.speed_up(entrant)
    except Undecided as reason:
        log.warning("%s has no speed-up. %s", FINALISTS[entrant], reason)
        return {}
    ratio, low, high = compared.estimate
    return {
        "target": compared.target,
        "steps_to_target": geometric_mean(compared.contender_steps),
        "seconds_to_target": _typical([seconds_to_target(run, compared.target) for run in compared.contender.runs]),
        "speed_up": ratio,
        "speed_up_low": low,
        "speed_up_high": high,
    }


def speed_ups(race: TunedRace, entrant: str) -> pd.DataFrame:
    """Indexed by target, from halfway to the race's own. A target that one of the entrant's runs misses is left out."""
    assert race.target
    lowest = (race.target + 1 / race.record.data.classes) / 2
    highest = min(map(best_accuracy, race.finals["no-bn"].runs))
    grid = np.arange(np.ceil(lowest / _SPACING), max(highest, race.target) / _SPACING) * _SPACING
    rows = {}
    for target in sorted({*grid.round(6).tolist(), race.target}):
        try:
            compared = race.speed_up(entrant, target)
        except Undecided:
            continue
        if not compared.contender_misses:
            rows[target] = compared.estimate
    if not rows:
        log.warning("%s has no line: for every target, one of its runs misses.", FINALISTS[entrant])
    return pd.DataFrame(rows.values(), pd.Index(list(rows), float), ["speed_up", "low", "high"], dtype=float)


@figure("speed-up", "The tuned race's speed-up, against the target.", needs=[Race()])
def speed_up_figure(found: Found, options: PlotOptions) -> Drawn:
    races = [race for race in tuned_races(found) if race.finals and not race.unfinished]
    if not races:
        raise NothingToDraw("finished race")
    chart = style.new_figure(options, max(8, 5.5 * len(races)), 4.6)
    rows: list[list[str | float | None]] = []
    for race, axes in zip(races, chart.subplots(1, len(races), sharey=True, squeeze=False)[0], strict=True):
        for entrant in (name for name in race.finals if name != "no-bn"):
            curve, line = speed_ups(race, entrant), LINES[entrant]
            axes.plot(curve["speed_up"], label=FINALISTS[entrant], **line)
            axes.fill_between(curve.index, curve["low"], curve["high"], color=line["color"], alpha=0.18, linewidth=0)
            for values in curve.itertuples():
                cells = [None if np.isnan(value) else value for value in values]
                rows.append([race.record.data.name, FINALISTS[entrant], *cells])
        axes.axhline(1, color=style.BLACK, linewidth=0.8)
        axes.axvline(race.target, color=style.GREY, linewidth=0.8, linestyle=":")
        axes.set(title=race.record.data.name, xlabel="Target accuracy")
        axes.xaxis.set_major_formatter(style.percent)
    chart.legend(*chart.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(FINALISTS))
    chart.axes[0].set(ylabel="Steps without BN / steps with BN", ylim=(0, None))
    caption = (
        f"{' '.join(describe(race) for race in races)} Lines are geometric means over the final runs, and bands their "
        "95% intervals. The winners were chosen for the dotted target alone. A run without BN that misses a target "
        "counts at the budget."
    )
    chart.table = Table("The speed-up, by target", _BY_TARGET, rows, caption)
    return style.add_caption(chart, options, caption)
