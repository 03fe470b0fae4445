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

import numpy as np
import pandas as pd

from bnrepro.analysis.compare import Change, judge
from bnrepro.analysis.curves import chance
from bnrepro.analysis.discovery import find
from bnrepro.analysis.groups import Group, families, group_runs
from bnrepro.analysis.run import Run
from bnrepro.analysis.worsening import Night, Score
from bnrepro.runs.folder import METRICS

NIGHTS, SEEDS, TOLERANCE = 1000, 5, 1.0

Fault = Callable[[Run], "pd.Series | np.ndarray | float"]  # gives a run's accuracy at each of its rows
FAULTS: dict[str, tuple[Fault, int]] = {  # and how many of a night's seeds have it
    "A fall of two points": (lambda run: (run.curve() - 0.02).clip(0), SEEDS),
    "One collapsed seed": (chance, 1),
    "Twice the steps": (lambda run: np.interp(run.curve().index / 2, run.curve().index, run.curve()), SEEDS),
}


def with_fault(run: Run, fault: Fault) -> Score:
    with tempfile.TemporaryDirectory() as folder:
        run.metrics.assign(accuracy=np.asarray(fault(run))).to_csv(Path(folder) / METRICS)
        return Score.of(replace(run, folder=Path(folder)))


def fails(old: Night, new: Night, groups: int) -> bool:
    judge(change := Change("", ""), old, new, TOLERANCE, groups)
    return change.failed


def shares_failed(sweep: list[Group]) -> list[float]:
    """Of unchanged nights, then of nights with each fault in one of the sweep's groups. Two nights share no seed."""
    clean = [{run.settings.seed: Score.of(run) for run in group.runs} for group in sweep]
    faulty = [
        [{run.settings.seed: with_fault(run, fault) for run in group.runs} for group in sweep]
        for fault, _ in FAULTS.values()
    ]
    seeds, draw, failed = sorted(set.intersection(*map(set, clean))), random.Random(0), []
    for _ in range(NIGHTS):
        drawn, hit = draw.sample(seeds, 2 * SEEDS), draw.randrange(len(sweep))
        old_seeds, new_seeds = drawn[:SEEDS], drawn[SEEDS:]
        old = [{seed: scores[seed] for seed in old_seeds} for scores in clean]
        new = [{seed: scores[seed] for seed in new_seeds} for scores in clean]
        outcomes = [any(fails(*pair, len(sweep)) for pair in zip(old, new, strict=True))]
        for scores, (_, count) in zip(faulty, FAULTS.values(), strict=True):
            changed = {seed: scores[hit][seed] for seed in new_seeds[:count]}
            outcomes.append(fails(old[hit], new[hit] | changed, len(sweep)))
        failed.append(outcomes)
    return np.mean(failed, axis=0).tolist()


def main(folders: list[Path]) -> None:
    groups = group_runs(run for run in find(folders, reference=not folders).runs if not run.in_race)
    print("Groups", "Preset", "Seeds to draw from", "Unchanged", *FAULTS, sep=" | ")
    for sweep in families([group for group in groups if len(group.runs) >= 2 * SEEDS], "bn"):
        shares = [f"{share:.1%}" for share in shares_failed(sweep)]
        labels = ", ".join(group.label for group in sweep)
        print(labels, sweep[0].settings.preset_name, len(sweep[0].runs), *shares, sep=" | ")


if __name__ == "__main__":
    main([Path(folder) for folder in sys.argv[1:]])
