"""Measure how often `compare` fails a night, on nights drawn from the reference's seeds.

python -m scripts.gate_error_rates [FOLDER]

It takes each group that has ten seeds or more. Groups that differ only in BN make up one sweep.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from bnrepro.runs.choosing import families
from bnrepro.runs.compare import Change, judge
from bnrepro.runs.curves import chance
from bnrepro.runs.discovery import find
from bnrepro.runs.folder import METRICS
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.run import Run
from bnrepro.runs.worsening import RunScore, ScoresBySeed

NIGHTS, SEEDS, TOLERANCE = 1000, 5, 1.0
EARLY_STEP = 1000  # where accuracy still climbs steeply, and the seeds lie far apart

Fault = Callable[[Run], "pd.Series | np.ndarray | float"]  # gives a run's accuracy at each of its rows
FAULTS: dict[str, tuple[Fault, int]] = {  # and how many of a night's seeds have it
    "A fall of two points": (lambda run: (run.curve() - 0.02).clip(0), SEEDS),
    "One collapsed seed": (chance, 1),
    "Twice the steps": (lambda run: np.interp(run.curve().index / 2, run.curve().index, run.curve()), SEEDS),
}


def with_fault(run: Run, fault: Fault) -> RunScore:
    return with_log(run, run.metrics.assign(accuracy=np.asarray(fault(run))))


def with_log(run: Run, metrics: pd.DataFrame) -> RunScore:
    with tempfile.TemporaryDirectory() as folder:
        metrics.to_csv(Path(folder) / METRICS)
        return RunScore.of(replace(run, folder=Path(folder)))


def fails(old: ScoresBySeed, new: ScoresBySeed, groups: int) -> bool:
    judge(change := Change("", ""), old, new, TOLERANCE, groups)
    return change.failed


def draw_nights(sweep: list[Group]) -> list[tuple[list[int], list[int]]]:
    """The seeds of an old night and of a new one, which share none."""
    seeds = sorted(set.intersection(*({run.settings.seed for run in group.runs} for group in sweep)))
    draw = random.Random(0)
    return [(drawn[:SEEDS], drawn[SEEDS:]) for drawn in (draw.sample(seeds, 2 * SEEDS) for _ in range(NIGHTS))]


def false_alarms(sweep: list[Group], score: Callable[[Run], RunScore] = RunScore.of) -> float:
    """The share of unchanged nights on which any group fails."""
    groups = [{run.settings.seed: score(run) for run in group.runs} for group in sweep]
    return mean(
        any(fails(pick(scores, old), pick(scores, new), len(sweep)) for scores in groups)
        for old, new in draw_nights(sweep)
    )


def caught(sweep: list[Group], fault: Fault, faulty_seeds: int) -> float:
    """The share of nights on which the group with the fault fails. The groups take turns to have it."""
    clean = [{run.settings.seed: RunScore.of(run) for run in group.runs} for group in sweep]
    faulty = [{run.settings.seed: with_fault(run, fault) for run in group.runs} for group in sweep]
    return mean(
        fails(pick(scores, old), pick(scores, new) | pick(spoiled, new[:faulty_seeds]), len(sweep))
        for (old, new), (scores, spoiled) in zip(draw_nights(sweep), cycle(zip(clean, faulty, strict=True)))
    )


def pick(scores: ScoresBySeed, seeds: list[int]) -> dict[int, RunScore]:
    return {seed: scores[seed] for seed in seeds}


def main(folders: list[Path]) -> None:
    groups = group_runs(run for run in find(folders, reference=not folders).runs if not run.in_race)
    print("Groups", "Preset", "Seeds to draw from", "Unchanged", *FAULTS, "Unchanged, cut short", sep=" | ")
    for sweep in families([group for group in groups if len(group.runs) >= 2 * SEEDS], "norm"):
        shares = [false_alarms(sweep), *(caught(sweep, *fault) for fault in FAULTS.values())]
        shares.append(false_alarms(sweep, lambda run: with_log(run, run.metrics.loc[:EARLY_STEP])))
        labels = ", ".join(group.label for group in sweep)
        print(labels, sweep[0].settings.preset_name, len(sweep[0].runs), *map("{:.1%}".format, shares), sep=" | ")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
