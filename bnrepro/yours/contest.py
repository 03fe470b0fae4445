"""A user's layer against no normalization, BN and LayerNorm on MNIST, each at the best of a few rates."""

import itertools
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.inception.settings import Execution
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.torch_training import check_norm
from bnrepro.plotting.drawing import render, save
from bnrepro.plotting.table import Table
from bnrepro.progress import ProgressCallback
from bnrepro.runs.curves import last_value
from bnrepro.runs.intervals import t_interval
from bnrepro.runs.run import Run
from bnrepro.sweeps.grid import Grid, Job
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan
from bnrepro.yours import contest_figure as drawing
from bnrepro.yours.contest_figure import Score

log = logging.getLogger(__name__)

DEFAULT_FOLDER = Path("results/check-layer")  # beside results/runs, so that no other figure takes these short runs
RIVALS = ("none", "batch", "layer")
DEPTHS = (3, 10)
RATES_BY_BATCH = {60: (0.03, 0.1, 0.3, 1.0), 2: (0.003, 0.01, 0.03, 0.1)}
STEPS, HELD_OUT = 1000, 5000
SEEDS = (1, 2, 3, 4, 5)  # the trials have seed 0, so that their luck does not count


class Contest(NamedTuple):
    scores: list[Score]
    table: Table
    figure: Path


def run_contest(norm: str, out: Path | None, jobs: int | None, progress: ProgressCallback) -> Contest | None:
    """None if the network cannot hold the layer. Runs that the folder already has are not trained again."""
    out = out or DEFAULT_FOLDER
    # With ten sigmoid layers, neither LayerNorm nor the plain network leaves chance in so few steps.
    shared = {"preset": "plain", "activation": "relu", "steps": STEPS, "eval_every": STEPS}
    entrants = [
        MnistSettings.from_user(shared | {"depth": depth, "batch_size": batch_size, "norm": each})
        for depth, batch_size, each in itertools.product(DEPTHS, RATES_BY_BATCH, (*RIVALS, norm))
    ]
    entrants = [each.replace(engine="torch") if each.beyond_the_fused_engine else each for each in entrants]
    try:
        for entrant in entrants:
            check_norm(entrant, (entrant.batch_size, entrant.width))
    except BadInput as error:
        log.warning("There is no contest, since the MNIST network cannot hold this layer. %s", error)
        return None

    trials = [[each.replace(lr=lr, holdout=HELD_OUT) for lr in RATES_BY_BATCH[each.batch_size]] for each in entrants]
    tried = _train(trials, out / "trials", jobs, progress)
    tuned = [each.replace(lr=max(runs, key=last_value).facts["lr"]) for each, runs in zip(entrants, tried, strict=True)]
    finals = _train([[each.replace(seed=seed) for seed in SEEDS] for each in tuned], out / "finals", jobs, progress)

    scores = list(map(_score, tuned, finals))
    table = drawing.table(scores, _method())
    name = MnistSettings(norm=norm).folder_name().removesuffix("_seed-0")
    return Contest(scores, table, save(out / f"{name}.png", render(drawing.draw(scores, table), ".png")))


def _train(
    groups: list[list[MnistSettings]], out: Path, jobs: int | None, progress: ProgressCallback
) -> list[list[Run]]:
    grid = Grid(out.name, [Job(each, None, Execution()) for group in groups for each in group], [], {})
    tasks = plan(grid, out)
    if failures := Launch.of("local", jobs, None, {}).train(out.name, tasks, out, progress).failures:
        raise RunFailed(f"{len(failures)} of the contest's runs failed. The same command tries them again.")
    runs = {task.job.settings: Run.open(task.folder) for task in tasks}
    return [[runs[each] for each in group] for group in groups]


def _score(settings: MnistSettings, runs: list[Run]) -> Score:
    accuracies = np.array([last_value(run) for run in runs])
    low, high = t_interval(accuracies)
    return Score(
        norm=settings.norm,
        depth=settings.depth,
        batch_size=settings.batch_size,
        lr=settings.lr,
        accuracy=float(accuracies.mean()),
        low=max(0.0, low),
        high=min(1.0, high),
        seeds=len(runs),
        diverged=sum(run.diverged for run in runs),
    )


def _method() -> str:
    ranges = " and ".join(
        f"{len(rates)} from {rates[0]:g} to {rates[-1]:g} at a batch of {batch_size}"
        for batch_size, rates in RATES_BY_BATCH.items()
    )
    return (
        f"Test accuracy on MNIST after {STEPS:,} steps, with ReLU and the plain preset: the mean of "
        f"{len(SEEDS)} seeds and its 95% interval. Each rate is the best on {HELD_OUT:,} held-out training images, "
        f"of {ranges}. Where it is the first or the last of those, one beyond them may do better."
    )
