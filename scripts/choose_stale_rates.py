"""Choose Inception's base rate at each staleness, on held-out images: python -m scripts.choose_stale_rates OUT

Each trial trains seed 0. One that is hopeless by the race's rule stops at a quarter of its steps.
Every decision is made again from the logs, so the same command resumes.
"""

import argparse
import logging
from pathlib import Path

from bnrepro.errors import RunFailed
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.progress import ProgressCallback
from bnrepro.race.tuning import Trial, is_hopeless
from bnrepro.runs.curves import TARGET_MARGIN
from bnrepro.runs.execution import Execution
from bnrepro.runs.run import Run
from bnrepro.sweeps.grid import Grid, Job
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan
from bnrepro.terminal import MessageHandler, progress_display

STALENESSES = (3, 9)
PAPERS_RATE = 0.0015
RATE_FACTOR = 3
FIRST_RUNGS = (-1, 0, 1)  # the rate of rung k is PAPERS_RATE * RATE_FACTOR**k
CHANCE = 0.1
TRIAL = InceptionSettings(variant="inception", steps=60_000, decay_steps=60_000, eval_every=750, holdout=940)
_ONE_THREAD_IN_FP32 = Execution(threads=1, precision="fp32")


def next_rungs(trials: dict[int, Trial]) -> list[int]:
    """The first rungs, then the one past a winner that lies at an edge, and at last none."""
    if not trials:
        return list(FIRST_RUNGS)
    best = winning_rung(trials)
    return [rung for rung in (best - 1, best + 1) if rung not in trials]


def winning_rung(trials: dict[int, Trial]) -> int:
    return max(sorted(trials), key=lambda rung: trials[rung].best_accuracy)


def advance(trials: list[Trial], steps: int, out: Path, data: Path | None, progress: ProgressCallback) -> None:
    """Train the trials to so many steps, and give each its log that far."""
    jobs = [Job(trial.settings.replace(steps=steps), data, _ONE_THREAD_IN_FP32) for trial in trials]
    tasks = plan(Grid("trials", jobs, [], {}), out)
    owed = [task for task in tasks if not task.folder.exists() or Run.open(task.folder).steps_done <= steps]
    if Launch.of("local", None, None, {}).train(f"trials to step {steps:,}", owed, out, progress).failures:
        raise RunFailed("Some trials failed. The same command tries them again.")
    for trial, task in zip(trials, tasks, strict=True):
        run = Run.open(task.folder)
        so_far = run.columns["step"] <= steps
        trial.steps = run.columns["step"][so_far]
        trial.accuracy = run.columns["accuracy"][so_far]
        trial.diverged = run.diverged and run.steps_done <= steps


def choose_rates(out: Path, data: Path | None, progress: ProgressCallback) -> dict[int, Trial]:
    """The winning trial at each staleness."""
    review_step = TRIAL.steps // 4
    tried: dict[int, dict[int, Trial]] = {staleness: {} for staleness in STALENESSES}
    while True:
        new = []
        for staleness, trials in tried.items():
            for rung in next_rungs(trials):
                lr = float(f"{PAPERS_RATE * RATE_FACTOR**rung:.3g}")
                trials[rung] = Trial("inception", TRIAL.replace(staleness=staleness, lr=lr), round=0)
                new.append(trials[rung])
        if not new:
            return {staleness: trials[winning_rung(trials)] for staleness, trials in tried.items()}
        advance(new, review_step, out, data, progress)
        for trial in new:
            rivals = list(tried[trial.settings.staleness].values())
            trial.hopeless = is_hopeless(trial, rivals, target=1.0, review_step=review_step, chance=CHANCE)
        advance([trial for trial in new if not trial.hopeless], TRIAL.steps, out, data, progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the trials")
    parser.add_argument("--data", type=Path, help="Imagenette; without it, that is downloaded")
    given = parser.parse_args()
    with progress_display() as progress:
        winners = choose_rates(given.out, given.data, progress)
    for staleness, winner in winners.items():
        print(f"Staleness {staleness}: the rate {winner.settings.lr:g} wins, with {winner.best_accuracy:.2%}.")
    print(f"The target is {min(winner.best_accuracy for winner in winners.values()) - TARGET_MARGIN:.2%}.")


if __name__ == "__main__":
    logging.basicConfig(handlers=[MessageHandler()])
    main()
