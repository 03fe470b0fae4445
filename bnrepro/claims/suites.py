"""The suites: make what their claims need, then draw and report."""

import itertools
import logging
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import median

from bnrepro.claims.catalogue import CLAIMS
from bnrepro.claims.inception.ensemble import FIGURE_4_IMAGES, Evaluated
from bnrepro.claims.inception.sweeps import FIG3, INCEPTION
from bnrepro.claims.mnist.activations import TrackedPair, train_pair
from bnrepro.claims.mnist.speed_and_drift import FIG1
from bnrepro.claims.needs import Experiment
from bnrepro.claims.report import Report, write_report
from bnrepro.claims.verdicts import Claim
from bnrepro.errors import BadInput
from bnrepro.figures.evaluations import best_comparison
from bnrepro.files import relative
from bnrepro.machine import default_jobs, usable_cores
from bnrepro.models.inception.settings import EvaluationSettings
from bnrepro.models.kinds import KINDS
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.choice import OneRun
from bnrepro.progress import ProgressCallback, duration, no_progress
from bnrepro.race.figures import RaceNeed
from bnrepro.runs.discovery import Found, Need, find
from bnrepro.runs.execution import AUTOMATIC
from bnrepro.runs.run import Result, Run
from bnrepro.settings import Settings, look_up
from bnrepro.sweeps.grid import Grid, Sweep
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan
from bnrepro.sweeps.sweep import run_grid

log = logging.getLogger(__name__)

# Rough costs on one core of a middling CPU, for the forecast alone.
_SECONDS_TO_REPORT = 10
_SECONDS_TO_MEASURE = 20
_SECONDS_TO_EVALUATE = 100
_TURNS_TIMED = 5
_STEPS_TIMED = 200


def _needs_of(claims: Iterable[Claim]) -> list[Need]:
    """List the claims' needs once each, in an order in which they can be made. The race is a command of its own."""
    by_id = {}
    for claim in claims:
        for need in claim.needs:
            if not isinstance(need, RaceNeed | OneRun):
                by_id[need.id] = need
    return list(by_id.values())


def _on_photographs(need: Need) -> bool:
    if isinstance(need, Sweep | Experiment):
        return need.on_photographs
    return isinstance(need, Evaluated)


_ALL = _needs_of(CLAIMS.values())
SUITES: dict[str, list[Need]] = {
    "fig1": [FIG1],
    "fig3": [FIG3],
    "mnist": [need for need in _ALL if not _on_photographs(need)],
    "inception": [need for need in _ALL if _on_photographs(need)],
    "all": _ALL,
}


@dataclass
class Reproduction:
    """What a suite had left to do, and what came of it."""

    missing: list[str]  # the commands of what was still to do
    seconds: float  # the forecast for those
    report: Report | None = None  # a dry run writes none
    failures: dict[Path, str] = field(default_factory=dict)


@dataclass
class Suite:
    """One of SUITES, to be made in the folder `out`."""

    name: str
    out: Path
    jobs: int | None = None
    data: Path | None = None  # the photographs, if not Imagenette
    rehearse: int | None = None  # cuts every sweep to one seed of that many steps, to try the whole path

    def __post_init__(self) -> None:
        self.needs = look_up("suite", self.name, SUITES)
        self.runs = self.out / "runs"
        if self.data and not any(map(_on_photographs, self.needs)):
            raise BadInput(f"--data is for the photographs of Inception. The {self.name} suite needs none.")

    def forecast(self) -> Reproduction:
        """Say what is missing, and how long it should take.

        It downloads nothing, so it knows Inception's runs by their settings alone.
        """
        found = find([self.runs]) if self.runs.is_dir() else Found(home=self.runs)
        found.photographs = self.data
        cores = min(self.jobs or default_jobs(), usable_cores())
        seconds_left = {need.id: self._seconds_left(need, found, cores) for need in self.needs}
        missing = [need.remedy(found) for need in self.needs if seconds_left[need.id]]
        seconds = _SECONDS_TO_REPORT + sum(seconds_left.values()) * (_slowness() if missing else 1)
        log.info("The %s suite should take about %s, with %s at a time.", self.name, duration(seconds), cores)
        return Reproduction(missing, seconds)

    def reproduce(self, progress: ProgressCallback = no_progress) -> Reproduction:
        """Fill `out` with runs/, figures/ and report.html."""
        outcome = self.forecast()
        for need in self.needs:
            outcome.failures |= self._make(need, progress)
        outcome.report = write_report(find([relative(self.runs)]), self.out / "report.html", self.out / "figures")
        return outcome

    def _grid(self, sweep: Sweep) -> Grid:
        """Return the sweep's jobs. A rehearsal has only the first seed's, cut short."""
        grid = sweep.expanded(self.data if sweep.on_photographs else None)
        if not self.rehearse:
            return grid
        first = [job for job in grid.jobs if job.settings.seed == grid.jobs[0].settings.seed]
        shortened = [replace(job, settings=job.settings.replace(steps=self.rehearse)) for job in first]
        return replace(grid, jobs=shortened)

    def _seconds_left(self, need: Need, found: Found, cores: int) -> float:
        sources: list[Run | Result] = [*found.runs, *found.results]
        match need:
            case Sweep():
                return self._seconds_to_train(need, found, cores)
            case Experiment():
                is_measured = any(need.has_measured(source) for source in sources)
                return 0 if is_measured else _SECONDS_TO_MEASURE
            case Evaluated():
                findings = itertools.chain.from_iterable(source.findings for source in sources)
                is_evaluated = any(f"crops={need.crops} " in finding.condition for finding in findings)
                return 0 if is_evaluated else _SECONDS_TO_EVALUATE
            case _:  # the tracked pair
                is_tracked = any(run.facts.get("all_layers") for run in found.runs)
                return 0 if is_tracked else 2 * _cost(MnistSettings(), steps_done=0)

    def _seconds_to_train(self, sweep: Sweep, found: Found, cores: int) -> float:
        """Estimate what is left of a sweep. It is never less than its longest run."""
        steps_done = {}
        for run in found.runs:
            if run.folder.parent == self.runs / sweep.name:
                steps_done[run.settings] = run.settings.steps if run.diverged else run.record.steps_done
        costs = [_cost(job.settings, steps_done.get(job.settings, 0)) for job in self._grid(sweep).jobs]
        return max(*costs, sum(costs) / cores)

    def _make(self, need: Need, progress: ProgressCallback) -> dict[Path, str]:
        """Train or measure what the need asks for, and return why any runs failed."""
        match need:
            case Sweep():
                launch = Launch.of("local", self.jobs, None, {})
                return run_grid(self._grid(need), self.runs / need.name, launch, progress).failures
            case Experiment():
                from bnrepro.claims.experiments import run_experiment

                folders = [self.runs / sweep.name for sweep in need.sweeps] if need.sweeps else [self.runs]
                data = self.data if need.on_photographs else None
                run_experiment(need, folders, data=data, progress=progress, rehearse=self.rehearse)
            case Evaluated():
                self._evaluate(need.crops, progress)
            case TrackedPair():
                settings = MnistSettings(steps=self.rehearse) if self.rehearse else MnistSettings()
                train_pair(settings, out=self.runs / "activations", progress=progress)
        return {}

    def _evaluate(self, crops: int, progress: ProgressCallback) -> None:
        """Evaluate BN-x30's seeds at so many crops, unless their ensemble has been already."""
        from bnrepro.figures.evaluate import evaluate

        planned = {task.folder for task in plan(self._grid(INCEPTION), self.runs / INCEPTION.name)}
        found = find([self.runs / INCEPTION.name], ["variant=bn-x30", "status=finished"])
        members = [run for run in found.runs if run.folder in planned]
        earlier = best_comparison(Found(members, found.results))
        if members and not (earlier and crops in earlier.ensemble):
            how = EvaluationSettings.parse({"crops": crops, "limit": FIGURE_4_IMAGES})
            evaluate([run.folder for run in members], how, self.data, progress=progress)


@cache
def _slowness() -> float:
    """Time a few of Figure 1's steps, and return how many times longer this machine takes than a middling one."""
    kind = KINDS[MnistSettings.command]
    with (
        kind.prepared(MnistSettings(bn=True), None, AUTOMATIC) as training,
        closing(training.make_trainer()) as trainer,
    ):
        seconds = []
        for turn in range(_TURNS_TIMED):
            began = time.perf_counter()
            trainer.advance(turn * _STEPS_TIMED, _STEPS_TIMED)
            seconds.append(time.perf_counter() - began)
    return median(seconds) / _STEPS_TIMED / kind.seconds_a_step


def _cost(settings: Settings, steps_done: int) -> float:
    """Estimate the seconds that the rest of a run takes on one core."""
    return (settings.steps - steps_done) * KINDS[settings.command].seconds_a_step * settings.relative_cost
