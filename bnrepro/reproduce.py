"""The suites: train what is missing, then draw and report."""

import logging
from dataclasses import replace
from pathlib import Path

from bnrepro.analysis.discovery import Found, find
from bnrepro.analysis.evaluations import best_comparison
from bnrepro.errors import BadInput
from bnrepro.experiments.run import run_experiment
from bnrepro.figures.report import Report, write_report
from bnrepro.forecast import duration
from bnrepro.machine import default_jobs, usable_cores
from bnrepro.mnist import track_activations
from bnrepro.runs.trainer import ProgressCallback, no_progress
from bnrepro.settings import MnistSettings, Settings
from bnrepro.settings.base import suggest
from bnrepro.settings.inception import Protocol
from bnrepro.sweeps.grid import SHIPPED, Grid, read_grid
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan
from bnrepro.sweeps.sweep import run_grid

log = logging.getLogger(__name__)

_MNIST_SWEEPS = (
    *("fig1", "fig1-plain", "fig1-high-rate", "fig1-fit", "noise", "dropout"),
    *("learning-rate", "learning-rate-holdout", "tuned-rates", "initialisation", "batch-size", "moving-average"),
    *("depth", "saturation", "gradient-growth", "placement", "scale-and-shift", "adagrad"),
    *("batch-dependence", "norms", "recurrent", "recurrent-shared"),
)
_INCEPTION_SWEEPS = ("inception", "inception-shuffling", "inception-x5", "inception-low-rate", "inception-low-rate-x5")
SUITES = {
    "fig1": ("fig1",),
    "fig3": ("fig3",),
    "mnist": _MNIST_SWEEPS,
    "inception": _INCEPTION_SWEEPS,
    "all": _MNIST_SWEEPS + _INCEPTION_SWEEPS,
}
_STANDALONE_EXPERIMENTS = ("bias-growth", "gradient-shift")
# Each other experiment, and the sweeps whose networks it measures.
_EXPERIMENTS = {
    "algebra": ["fig1-plain"],
    "jacobian": ["fig1-plain"],
    "adaptation": ["fig1-plain"],
    "moving-average": ["fig1-plain", "batch-size", "moving-average", "dropout"],
    "own-batch": ["batch-dependence"],
}
_FIGURE_4_IMAGES = 1000

# Rough costs on one core, for the forecast alone.
_SECONDS_TO_REPORT, _SECONDS_TO_MEASURE, _SECONDS_TO_EVALUATE = 10, 120, 300


def reproduce(
    suite: str = "fig1",
    out: Path = Path("results"),
    jobs: int | None = None,
    data: Path | None = None,
    progress: ProgressCallback = no_progress,
    rehearse: int | None = None,
) -> tuple[Report, dict[Path, str]]:
    """Fill `out` with runs/, figures/ and report.html. Return the report, and why any runs failed.

    `data` is the photographs, if not Imagenette. `rehearse` cuts every sweep to one seed of that many steps, to try
    the whole path.
    """
    if suite not in SUITES:
        raise BadInput(f"There is no suite '{suite}'. {suggest(suite, SUITES)}")
    sweeps = {name: data if name in (*_INCEPTION_SWEEPS, "fig3") else None for name in SUITES[suite]}
    if data and not any(sweeps.values()):
        raise BadInput(f"--data is for the photographs of Inception. The {suite} suite needs none.")
    runs, cores = out / "runs", min(jobs or default_jobs(), usable_cores())
    seconds = forecast(sweeps, runs, cores, rehearse)
    log.info("The %s suite should take about %s, at %s runs at a time.", suite, duration(seconds), cores)

    failures: dict[Path, str] = {}
    for name, photographs in sweeps.items():
        grid = _grid(name, photographs, rehearse)
        failures |= run_grid(grid, runs / name, Launch.of("local", jobs, None, {}), progress).failures
    if "batch-size" in sweeps:
        _measure_mnist(runs, progress, rehearse)
    if "inception" in sweeps:
        _evaluate_ensemble(runs / "inception", data, progress, rehearse)

    return write_report([runs], out / "report.html", figures=out / "figures"), failures


def _grid(name: str, data: Path | None, rehearse: int | None) -> Grid:
    grid = read_grid(SHIPPED[name], data)
    if not rehearse:
        return grid
    first = [job for job in grid.jobs if job.settings.seed == grid.jobs[0].settings.seed]
    return replace(grid, jobs=[replace(job, settings=job.settings.replace(steps=rehearse)) for job in first])


def forecast(sweeps: dict[str, Path | None], runs: Path, cores: int, rehearse: int | None = None) -> float:
    """Seconds for what is still to do. It downloads nothing, so it knows Inception's runs by their settings."""
    found = find([runs]) if runs.is_dir() else Found()
    measured = {finding.experiment for run in found.runs for finding in run.findings}
    measured |= {result.record.experiment for result in found.results if result.findings}
    unmeasured = {*_STANDALONE_EXPERIMENTS, *_EXPERIMENTS} - measured
    seconds = _SECONDS_TO_REPORT + _SECONDS_TO_MEASURE * ("batch-size" in sweeps and bool(unmeasured))
    seconds += _SECONDS_TO_EVALUATE * ("inception" in sweeps and "evaluate" not in measured)
    core_seconds = 0.0
    for name in sweeps:
        earlier = [run for run in found.runs if run.folder.parent == runs / name]
        done: dict[Settings, int] = {
            r.settings: r.settings.steps if r.diverged else r.record.steps_done for r in earlier
        }
        for job in _grid(name, None, rehearse).jobs:
            core_seconds += (
                (job.settings.steps - done.get(job.settings, 0)) * job.kind.seconds_a_step * job.settings.relative_cost
            )
    return seconds + core_seconds / cores


def _measure_mnist(runs: Path, progress: ProgressCallback, rehearse: int | None) -> None:
    track_activations(
        MnistSettings(steps=rehearse) if rehearse else MnistSettings(), out=runs / "activations", progress=progress
    )
    for name in _STANDALONE_EXPERIMENTS:
        run_experiment(name, [runs], progress=progress)
    for name, sweeps in _EXPERIMENTS.items():
        run_experiment(name, [runs / sweep for sweep in sweeps], progress=progress)


def _evaluate_ensemble(sweep: Path, data: Path | None, progress: ProgressCallback, rehearse: int | None) -> None:
    from bnrepro.inception.evaluate import evaluate

    planned = {task.folder for task in plan(_grid("inception", data, rehearse), sweep)}
    found = find([sweep], ["variant=bn-x30", "status=finished"])
    members = [run for run in found.runs if run.folder in planned]
    earlier = best_comparison(Found(members, found.results))
    for crops in (1, 10, 144):
        if members and not (earlier and crops in earlier.ensemble):
            evaluate(
                [run.folder for run in members],
                Protocol.parse({"crops": crops, "limit": _FIGURE_4_IMAGES}),
                data,
                progress=progress,
            )
