"""The tuned race's table of results, and the sentences that describe a race."""

import logging
from collections.abc import Sequence
from statistics import geometric_mean, mean
from typing import Any

from bnrepro.plotting.choice import runs_of
from bnrepro.plotting.table import Column, Table
from bnrepro.race import ENTRANTS, FINALISTS
from bnrepro.race.results import TunedRace, seconds_to_target
from bnrepro.runs.curves import best_accuracy, steps_to_target
from bnrepro.runs.evidence import Undecided

log = logging.getLogger(__name__)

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
_HOW_IT_IS_COUNTED = (
    "Steps and seconds are geometric means over the seeds. Without BN, a miss counts at the budget. After a miss "
    "with BN, that row takes the highest target that all its runs, and those without BN, reach. "
    "`bnrepro plot speed-up` shows other targets."
)


def race_table(races: Sequence[TunedRace], description: str) -> Table:
    """Return a table with a row for each entrant of each race. Its caption starts with the `description`."""
    rows = []
    for race in races:
        for entrant in ENTRANTS | race.finals:  # the control of beta has a row only where it ran
            cells = _cells(race, entrant)
            rows.append([cells.get(column.key) for column in _COLUMNS])
    return Table("The tuned race", _COLUMNS, rows, f"{description} {_HOW_IT_IS_COUNTED}")


def _cells(race: TunedRace, entrant: str) -> dict[str, Any]:
    """Return the cells of an entrant's row that are known by now, by their columns' keys."""
    finals = race.finals.get(entrant)
    runs = [run for run in finals.runs if run.complete] if finals else []
    cells: dict[str, Any] = {
        "data": race.record.data.name,
        "entrant": FINALISTS[entrant],
        "seeds": len(runs),
        "trials": len(race.trials(entrant)),
    }
    target = race.target
    if not target:
        return cells
    cells["target"] = target
    cells["trials_at_target"] = race.trials_at(target, entrant)
    if not runs:
        return cells

    crossings = [steps_to_target(run, target) for run in runs]
    cells["steps_to_target"] = _geometric_mean_if_known([crossing.steps for crossing in crossings])
    cells["seconds_to_target"] = _geometric_mean_if_known([seconds_to_target(run, target) for run in runs])
    cells["best_accuracy"] = mean(best_accuracy(run) for run in runs)
    cells["misses"] = sum(crossing.missed for crossing in crossings)
    if entrant != "no-bn" and not race.unfinished:
        cells |= _speed_up_cells(race, entrant)
    return cells


def _speed_up_cells(race: TunedRace, entrant: str) -> dict[str, float | None]:
    """Return the speed-up and its interval, with the target, steps and seconds that they rest on.

    After a miss, that target is lower than the race's.
    """
    try:
        compared = race.speed_up(entrant)
    except Undecided as reason:
        log.warning("%s has no speed-up. %s", FINALISTS[entrant], reason)
        return {}
    ratio, low, high = compared.estimate
    seconds = [seconds_to_target(run, compared.target) for run in compared.contender.runs]
    return {
        "target": compared.target,
        "steps_to_target": geometric_mean(compared.contender_steps),
        "seconds_to_target": _geometric_mean_if_known(seconds),
        "speed_up": ratio,
        "speed_up_low": low,
        "speed_up_high": high,
    }


def _geometric_mean_if_known(values: list[Any]) -> float | None:
    if None in values:
        return None
    if 0 in values:  # which `geometric_mean` refuses
        return 0.0
    return geometric_mean(values)


def describe_setup(race: TunedRace) -> str:
    """Return a sentence on a race's data, its warm-up and its precision."""
    runs = []
    for entrant in ENTRANTS:
        runs += race.trials(entrant)
    runs += runs_of(race.finals.values())
    precisions: set[str] = set()
    for run in runs:
        precisions.update(run.record.precisions)

    precision = " and ".join(sorted(precisions)) if precisions else "fp32"
    warmup_steps = race.record.settings.warmup
    warmup = f"a warm-up of {warmup_steps:,} steps" if warmup_steps else "no warm-up"
    data = runs[0].settings.describe_data(race.record.data.name, race.record.data.classes)
    return f"{data}; {warmup}, in {precision}."


def describe_race(race: TunedRace) -> str:
    """Return a caption's sentences on a race's setup, and on what limits its result. Warn if it is unfinished."""
    sentences = [describe_setup(race)]
    if race.unfinished or not race.record.finals:
        _warn_of_unfinished(race)
        sentences.append("This race is unfinished.")
    finals = runs_of(race.finals.values())
    if finals:
        hardware = " and ".join(sorted({str(run.record.execution.get("device_name")) for run in finals}))
        load = " and ".join(race.record.load)
        sentences.append(f"Seconds are of training alone, in runs made {load} on {hardware}.")
    for entrant, ladders in race.record.on_edge.items():
        ranges = " and ".join(ladders)
        sentences.append(f"{ENTRANTS[entrant]}, the winner is still on the edge of its range of {ranges}.")
    return " ".join(sentences)


def _warn_of_unfinished(race: TunedRace) -> None:
    if race.unfinished:
        lacking = f"{len(race.unfinished)} of its {len(race.record.finals)} final runs"
    else:
        lacking = "the rest of its trials, and its final runs"
    log.warning(
        "The race in %s gives no speed-up yet. It lacks %s. The same `bnrepro race` command resumes it.",
        race.folder,
        lacking,
    )
