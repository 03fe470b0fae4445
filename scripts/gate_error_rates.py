"""Measure how often `compare` fails a night, on nights drawn from the reference's seeds.

python -m scripts.gate_error_rates [FOLDER]

It takes each group that has ten seeds or more. Groups that differ only in BN make up one sweep.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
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

NIGHTS = 1000
SEEDS = 5  # of each group, in a night
TOLERANCE = 1.0
EARLY_STEP = 1000  # where accuracy still climbs steeply, and the seeds lie far apart

Fault = Callable[[Run], "pd.Series | np.ndarray | float"]  # gives a run's accuracy at each of its rows


def two_points_lower(run: Run) -> pd.Series:
    """Return the run's accuracy, less two points."""
    return (run.curve() - 0.02).clip(0)


def half_as_fast(run: Run) -> np.ndarray:
    """Return, for each of the run's steps, the accuracy that it had after half as many."""
    curve = run.curve()
    return np.interp(curve.index / 2, curve.index, curve)


FAULTS: dict[str, tuple[Fault, int]] = {  # and how many of a night's seeds have it
    "A fall of two points": (two_points_lower, SEEDS),
    "One collapsed seed": (chance, 1),
    "Twice the steps": (half_as_fast, SEEDS),
}


def score_with_fault(run: Run, fault: Fault) -> RunScore:
    """Score the run as if it had the fault."""
    return score_with_log(run, run.metrics.assign(accuracy=np.asarray(fault(run))))


def score_cut_short(run: Run) -> RunScore:
    """Score the run as if it had ended at EARLY_STEP."""
    return score_with_log(run, run.metrics.loc[:EARLY_STEP])


def score_with_log(run: Run, metrics: pd.DataFrame) -> RunScore:
    """Score the run as if this table were its metrics.csv."""
    with tempfile.TemporaryDirectory() as folder:
        metrics.to_csv(Path(folder) / METRICS)
        return RunScore.of(replace(run, folder=Path(folder)))


def scores_of(group: Group, score: Callable[[Run], RunScore]) -> ScoresBySeed:
    """Score each of the group's seeds in that way."""
    return {run.settings.seed: score(run) for run in group.runs}


def fails(old: ScoresBySeed, new: ScoresBySeed, groups: int) -> bool:
    """Return whether `compare` fails the new scores, in a sweep of that many groups."""
    change = Change(group="", data="")
    judge(change, old, new, TOLERANCE, groups)
    return change.failed


def draw_nights(sweep: list[Group]) -> list[tuple[list[int], list[int]]]:
    """Draw NIGHTS pairs of an old night's seeds and a new one's, which share none."""
    seeds_of_groups = []
    for group in sweep:
        seeds_of_groups.append({run.settings.seed for run in group.runs})
    shared_seeds = sorted(set.intersection(*seeds_of_groups))
    generator = random.Random(0)
    nights = []
    for _ in range(NIGHTS):
        drawn = generator.sample(shared_seeds, 2 * SEEDS)
        nights.append((drawn[:SEEDS], drawn[SEEDS:]))
    return nights


def false_alarms(sweep: list[Group], score: Callable[[Run], RunScore] = RunScore.of) -> float:
    """Return the share of unchanged nights on which any group fails."""
    groups = [scores_of(group, score) for group in sweep]
    alarms = []
    for old_seeds, new_seeds in draw_nights(sweep):
        alarms.append(any(fails(pick(scores, old_seeds), pick(scores, new_seeds), len(sweep)) for scores in groups))
    return mean(alarms)


def caught(sweep: list[Group], fault: Fault, faulty_seeds: int) -> float:
    """Return the share of nights on which the group with the fault fails. The groups take turns to have it."""
    clean = [scores_of(group, RunScore.of) for group in sweep]
    faulty = [scores_of(group, lambda run: score_with_fault(run, fault)) for group in sweep]
    alarms = []
    for night, (old_seeds, new_seeds) in enumerate(draw_nights(sweep)):
        turn = night % len(sweep)
        old = pick(clean[turn], old_seeds)
        new = pick(clean[turn], new_seeds) | pick(faulty[turn], new_seeds[:faulty_seeds])
        alarms.append(fails(old, new, len(sweep)))
    return mean(alarms)


def pick(scores: ScoresBySeed, seeds: list[int]) -> dict[int, RunScore]:
    """Return the scores of these seeds alone."""
    return {seed: scores[seed] for seed in seeds}


def main(folders: list[Path]) -> None:
    """Print a row of error rates for each sweep in the folders, or in the reference."""
    found = find(folders, reference=not folders)
    groups = group_runs(run for run in found.runs if not run.in_race)
    with_enough_seeds = [group for group in groups if len(group.runs) >= 2 * SEEDS]
    print("Groups", "Preset", "Seeds to draw from", "Unchanged", *FAULTS, "Unchanged, cut short", sep=" | ")
    for sweep in families(with_enough_seeds, "norm"):
        shares = [false_alarms(sweep)]
        for fault, faulty_seeds in FAULTS.values():
            shares.append(caught(sweep, fault, faulty_seeds))
        shares.append(false_alarms(sweep, score_cut_short))
        labels = ", ".join(group.label for group in sweep)
        percentages = [f"{share:.1%}" for share in shares]
        print(labels, sweep[0].settings.preset_name, len(sweep[0].runs), *percentages, sep=" | ")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
