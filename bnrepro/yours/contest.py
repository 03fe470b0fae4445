"""Train a user's layer against no normalization, BN and LayerNorm on MNIST, each at the best of a few rates."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.torch_training import check_norm
from bnrepro.plotting import style
from bnrepro.plotting.drawing import render, save
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.progress import ProgressCallback
from bnrepro.runs.curves import last_value
from bnrepro.runs.execution import Execution
from bnrepro.runs.intervals import t_interval
from bnrepro.runs.run import Run
from bnrepro.sweeps.grid import Grid, Job
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan

log = logging.getLogger(__name__)

DEFAULT_FOLDER = Path("results/check-layer")  # beside results/runs, so that no other figure takes these short runs
RIVALS = {"none": ("None", "no-bn"), "batch": ("BN", "bn"), "layer": ("LayerNorm", "layer")}  # title and variant
DEPTHS = (3, 10)
RATES_BY_BATCH = {60: (0.03, 0.1, 0.3, 1.0), 2: (0.003, 0.01, 0.03, 0.1)}
STEPS = 1000
HELD_OUT = 5000
SEEDS = (1, 2, 3, 4, 5)  # the trials have seed 0, so that their luck does not count
_OPTIONS = PlotOptions()


class ContestResult(NamedTuple):
    """One entrant's mean test accuracy at its best rate, with the ends of its 95% interval."""

    norm: str
    depth: int
    batch_size: int
    lr: float
    accuracy: float
    low: float
    high: float
    seeds: int
    diverged: int


class Contest(NamedTuple):
    """Every entrant's result, the same as a table, and the path of their figure."""

    scores: list[ContestResult]
    table: Table
    figure: Path


def run_contest(norm: str, out: Path | None, jobs: int | None, progress: ProgressCallback) -> Contest | None:
    """Tune and train each entrant, and draw the results. Returns None if the network cannot hold the layer.

    Runs that the folder already has are not trained again.
    """
    if out is None:
        out = DEFAULT_FOLDER
    entrants = _entrants(norm)
    try:
        for entrant in entrants:
            check_norm(entrant, (entrant.batch_size, entrant.width))
    except BadInput as error:
        log.warning("There is no contest, since the MNIST network cannot hold this layer. %s", error)
        return None

    trials = []
    for entrant in entrants:
        rates = RATES_BY_BATCH[entrant.batch_size]
        trials.append([entrant.replace(lr=lr, holdout=HELD_OUT) for lr in rates])
    tried = _train(trials, out / "trials", jobs, progress)

    tuned = []
    repeats = []
    for entrant, runs in zip(entrants, tried, strict=True):
        best_run = max(runs, key=last_value)
        at_best_rate = entrant.replace(lr=best_run.facts["lr"])
        tuned.append(at_best_rate)
        repeats.append([at_best_rate.replace(seed=seed) for seed in SEEDS])
    finals = _train(repeats, out / "finals", jobs, progress)

    scores = [_result_of(settings, runs) for settings, runs in zip(tuned, finals, strict=True)]
    table = _table(scores, _describe_method())
    name = MnistSettings(norm=norm).folder_name().removesuffix("_seed-0")
    image = render(_draw(scores, table), ".png")
    return Contest(scores, table, save(out / f"{name}.png", image))


def _entrants(norm: str) -> list[MnistSettings]:
    """Return the settings of the rivals and of the user's layer, at each depth and batch size."""
    # With ten sigmoid layers, neither LayerNorm nor the plain network leaves chance in so few steps.
    shared = {"preset": "plain", "activation": "relu", "steps": STEPS, "eval_every": STEPS}
    entrants = []
    for depth, batch_size, name in itertools.product(DEPTHS, RATES_BY_BATCH, (*RIVALS, norm)):
        entrants.append(MnistSettings.from_user(shared | {"depth": depth, "batch_size": batch_size, "norm": name}))
    return entrants


def _train(
    groups: list[list[MnistSettings]], out: Path, jobs: int | None, progress: ProgressCallback
) -> list[list[Run]]:
    """Train all the settings in one sweep, and return their runs in the same groups."""
    grid_jobs = [Job(settings, None, Execution()) for settings in itertools.chain.from_iterable(groups)]
    tasks = plan(Grid(out.name, grid_jobs, varying=[], slurm={}), out)
    launch = Launch.of("local", jobs, shard=None, slurm_table={})
    failures = launch.train(out.name, tasks, out, progress).failures
    if failures:
        raise RunFailed(f"{len(failures)} of the contest's runs failed. The same command tries them again.")
    runs = {task.job.settings: Run.open(task.folder) for task in tasks}
    grouped_runs = []
    for group in groups:
        grouped_runs.append([runs[settings] for settings in group])
    return grouped_runs


def _result_of(settings: MnistSettings, runs: list[Run]) -> ContestResult:
    """Sum up one entrant's runs, which differ only in their seeds."""
    accuracies = np.array([last_value(run) for run in runs])
    low, high = t_interval(accuracies)
    return ContestResult(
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


def _describe_method() -> str:
    """Return the caption's sentences on how the entrants were tuned and scored."""
    ranges = " and ".join(
        f"{len(rates)} from {rates[0]:g} to {rates[-1]:g} at a batch of {batch_size}"
        for batch_size, rates in RATES_BY_BATCH.items()
    )
    return (
        f"Test accuracy on MNIST after {STEPS:,} steps, with ReLU and the plain preset: the mean of "
        f"{len(SEEDS)} seeds and its 95% interval. Each rate is the best on {HELD_OUT:,} held-out training images, "
        f"of {ranges}. Where it is the first or the last of those, one beyond them may do better."
    )


def _title_and_variant(score: ContestResult) -> tuple[str, str]:
    """Return the entrant's name for the reader, and the variant whose colour it takes."""
    return RIVALS.get(score.norm, (score.norm, score.norm))


def _table(scores: Sequence[ContestResult], method: str) -> Table:
    """Return a row for each entrant. The caption gives the method, and any runs that diverged."""
    columns = [
        Column("norm", "Normalization"),
        Column("depth", "Depth"),
        Column("batch_size", "Batch"),
        Column("lr", "Rate", "{:g}"),
        Column("accuracy", "Accuracy", "{:.1%}"),
        Column("interval", "95% interval"),
    ]
    rows: list[list[str | float | None]] = []
    notes = []
    for score in scores:
        title, _ = _title_and_variant(score)
        interval = f"{score.low:.1%} to {score.high:.1%}"
        rows.append([title, score.depth, score.batch_size, score.lr, score.accuracy, interval])
        if score.diverged:
            notes.append(
                f"{title} diverged in {score.diverged} of its runs at depth {score.depth} "
                f"and batch {score.batch_size}, which count as chance."
            )
    return Table("", columns, rows, " ".join([method, *notes]))


@style.styled(_OPTIONS)  # type: ignore[operator]
def _draw(scores: Sequence[ContestResult], table: Table) -> Figure:
    """Draw the accuracies with their intervals, in a panel for each depth and batch size."""
    depths = list(dict.fromkeys(score.depth for score in scores))
    batch_sizes = list(dict.fromkeys(score.batch_size for score in scores))
    figure = style.new_figure(_OPTIONS, 10, 5.2)
    grid = figure.subplots(len(depths), len(batch_sizes), sharex="col", sharey=True, squeeze=False)
    for score in scores:
        axes = grid[depths.index(score.depth), batch_sizes.index(score.batch_size)]
        title, variant = _title_and_variant(score)
        errors = [[score.accuracy - score.low], [score.high - score.accuracy]]
        colour = style.variant_line(variant)["color"]
        axes.errorbar([score.accuracy], [title], xerr=errors, fmt="o", markersize=5, capsize=4, color=colour)
        label = f"{score.accuracy:.1%}"
        axes.annotate(label, (score.accuracy, title), xytext=(0, 6), textcoords="offset points", ha="center")
        axes.set_title(f"{score.depth} hidden layers, batch of {score.batch_size}")
    grid[0, 0].set_ylim(len(RIVALS) + 0.5, -0.8)
    for axes in grid[-1]:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("Test accuracy")
    return style.add_caption(figure, _OPTIONS, table.caption)
