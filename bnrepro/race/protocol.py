"""The tuned race: try settings on held-out images, pick each entrant's winner, and run those on new seeds.

Every decision is made again from the logs on each call, which is how a race resumes.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bnrepro import paper
from bnrepro.errors import BadInput, RunFailed
from bnrepro.machine import default_jobs, usable_cores
from bnrepro.models.inception.dataset import decoding_workers, open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.kinds import KINDS
from bnrepro.models.trainer import DataRecord, next_row
from bnrepro.progress import ProgressCallback, no_progress
from bnrepro.race import BETA_CONTROL, ENTRANTS, RaceSettings, tuning
from bnrepro.race.forecast import forecast, timed_pace
from bnrepro.race.record import RaceEntry, RaceRecord
from bnrepro.race.tuning import Trial
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import AUTOMATIC, Execution
from bnrepro.runs.folder import DEFAULT_RUNS, FINALS, RACE, RECORD, TRIALS
from bnrepro.runs.run import Run
from bnrepro.runs.target import rows_to_show
from bnrepro.settings import spell_all
from bnrepro.sweeps.grid import Grid, Job
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan
from bnrepro.text import counted

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 5000
_DEFAULTS = RaceSettings()


class RaceOutcome(NamedTuple):
    folder: Path
    finished: bool  # a shard's may not be


class _OtherShardsOwed(Exception):
    pass


def race(
    settings: RaceSettings = _DEFAULTS,
    data: Path | None = None,
    out: Path | None = None,
    jobs: int | None = None,
    shard: str | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    execution: Execution = AUTOMATIC,
    dry_run: bool = False,
    progress: ProgressCallback = no_progress,
) -> RaceOutcome:
    """Train what the race lacks."""
    launch = Launch.of(launcher, jobs, shard, dict(slurm or {}), dry_run)
    network = InceptionSettings(variant="bn-x5", image_size=settings.image_size)
    _, images = open_images(data, network, decoding_workers(execution.workers))
    if images.is_imagenette and settings.target is None:
        settings = settings.model_copy(update={"target": paper.TARGET_ACCURACY})
    # Left to each machine, the precision would differ between the shards of one race.
    precision = "fp32" if execution.precision == "auto" else execution.precision
    shareable = images.model_copy(update={"path": None})
    record = RaceRecord(data=shareable, settings=settings, precision=precision, stopping="once-decided")
    out = _folder_for(record, out)
    alike = execution.model_copy(update={"threads": execution.threads or 1, "precision": precision})
    state = _Race(record, images, out, launch, alike, progress)
    state.say_how_long()
    if dry_run:
        return RaceOutcome(out, False)
    try:
        state.run_finals(state.tune())
    except _OtherShardsOwed:
        log.warning("This shard's part of the round is done. Join the shards' folders, and call each one again.")
        return RaceOutcome(out, False)
    return RaceOutcome(out, True)


def _folder_for(record: RaceRecord, out: Path | None) -> Path:
    """Beside a race that has the derived name. One in --out is refused, unless no flag could continue it."""
    folder = out or DEFAULT_RUNS / f"race_data-{record.data.fingerprint[:6]}"
    stored = RaceRecord.read(folder / RACE) if (folder / RACE).exists() else record
    differing = {key: value for key, value in stored.protocol.items() if value != record.protocol[key]}
    if not differing:
        return folder
    tag = hashlib.sha256(spell_all(record.protocol).encode()).hexdigest()[:6]
    if out and "stopping" not in differing:
        raise BadInput(f"{out} holds a race on {stored.data.name} with {spell_all(differing)}. Choose another --out.")
    return out / f"race_{tag}" if out else folder.with_name(f"{folder.name}_{tag}")


class _Planned(NamedTuple):
    entrant: str
    settings: InceptionSettings
    out: Path
    until: float | None = None  # the accuracy at which it stops

    @property
    def name(self) -> str:
        settings = self.settings
        name = f"{self.entrant}_lr-{settings.lr:g}_decay-{settings.decay_steps}_dropout-{settings.dropout:g}"
        if settings.holdout:
            return f"{TRIALS}/{name}"
        return f"{FINALS}/{name}_every-{settings.eval_every}_seed-{settings.seed}"

    def run(self) -> Run:
        return Run.open(self.out / self.name)

    def rows(self, run: Run) -> int:
        """Of the run's log, which a later round may have taken further."""
        accuracy = run.columns["accuracy"][run.columns["step"] <= self.settings.steps]
        return (self.until and rows_to_show(accuracy, self.until)) or len(accuracy)

    def is_done(self) -> bool:
        if not (self.out / self.name / RECORD).exists():
            return False
        run = self.run()
        if run.damage or not run.last_step:
            return run.diverged and not run.damage
        at_target = self.until and rows_to_show(run.columns["accuracy"], self.until)
        at_its_end = run.last_step > self.settings.steps or (run.complete and run.last_step == self.settings.steps)
        return bool(run.diverged or at_target or at_its_end)

    def entry(self, hopeless: bool = False) -> RaceEntry:
        return RaceEntry(entrant=self.entrant, run=self.name, hopeless=hopeless)


@dataclass
class _Race:
    record: RaceRecord
    images: DataRecord
    out: Path
    launch: Launch
    execution: Execution
    progress: ProgressCallback
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.settings, self.budget = self.record.settings, self.record.settings.steps
        self.earlier = RaceRecord.read(self.out / RACE) if (self.out / RACE).exists() else self.record
        self.target = self.settings.target or 0.0  # until the trials without BN have set it

    def say_how_long(self) -> None:
        runs = [run for part in (TRIALS, FINALS) if (self.out / part).is_dir() for run in find([self.out / part]).runs]
        at_a_time = self.launch.jobs or default_jobs()
        at_a_time = len(ENTRANTS) * self.settings.seeds if self.launch.slurm else min(at_a_time, usable_cores())
        finalists = len(ENTRANTS) + self.images.is_imagenette
        log.info("%s", forecast(self.record, self.earlier, runs, finalists, at_a_time, self._first_pace))

    def _first_pace(self) -> float:
        trial = self._first_trials("bn")[0].settings
        if self.launch.slurm:  # a login node is no place to train, and says nothing of the others
            return KINDS[trial.command].seconds_a_step * trial.relative_cost
        return timed_pace(trial, Path(str(self.images.path)), self.execution)

    def tune(self) -> dict[str, Trial]:
        """Each entrant's winning trial."""
        self._play_round([trial for entrant in ENTRANTS for trial in self._first_trials(entrant)])
        while True:
            tried = {entrant: self._trials_of(entrant) for entrant in ENTRANTS}
            edges = {name: tuning.past_the_edge(trials, self.target, self.budget) for name, trials in tried.items()}
            if len(tried["no-bn"]) >= (self.settings.most_trials if any(edges.values()) else self.settings.trials):
                break
            self._play_round([self._next_trial(trials) for trials in tried.values()])
        winners = {entrant: tuning.ranked(trials, self.target)[0] for entrant, trials in tried.items()}
        self.record.target = self.target
        self.record.winners = [self._plan(trial).entry() for trial in winners.values()]
        self.record.on_edge = {name: sorted({ladder for ladder, _ in each}) for name, each in edges.items() if each}
        return winners

    def run_finals(self, winners: Mapping[str, Trial]) -> None:
        """On all the training images. The entrants take turns, so that they meet the same load."""
        quickest = min(self.budget, *(trial.crossing(self.target) for trial in winners.values()))
        eval_every = max(1, self.budget // 400, int(0.04 * quickest))
        finalists = {entrant: trial.settings for entrant, trial in winners.items()}
        if self.images.is_imagenette:
            finalists[BETA_CONTROL] = finalists["bn"].replace(initial_beta=1.0)
        finals = [
            _Planned(entrant, settings.replace(holdout=0, eval_every=eval_every, seed=seed), self.out)
            for seed in range(1, self.settings.seeds + 1)
            for entrant, settings in finalists.items()
        ]
        self.record.finals = [final.entry() for final in finals]
        self.record.load = self.earlier.load if self.record.finals[0] in self.earlier.finals else []
        if not all(final.is_done() for final in finals):
            load = "as Slurm jobs" if self.launch.slurm else f"{self.launch.jobs or default_jobs()} at a time"
            self.record.load = list(dict.fromkeys([*self.record.load, load]))
        self._list_trials()
        if self.record != self.earlier:
            self._save()
        self._train("final runs", finals)

    def _trials_of(self, entrant: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.entrant == entrant]

    def _first_trials(self, entrant: str) -> list[Trial]:
        classes = self.images.classes
        scale = self.settings.model_dump(include={"steps", "width", "image_size", "batch_size", "warmup"}) | {
            "decay_steps": self.budget,
            "eval_every": self.settings.trial_eval_every,
            "holdout": classes * max(1, min(self.images.training_images // 10, _MOST_HELD_OUT) // classes),
        }
        jobs = tuning.FIRST_TRIALS[entrant].expanded().jobs[: self.settings.trials]
        return [Trial(entrant, InceptionSettings.parse(job.settings.model_dump() | scale), 0) for job in jobs]

    def _next_trial(self, tried: Sequence[Trial]) -> Trial:
        point, last = tuning.next_trial(tried, self.target, self.budget), tried[-1]
        return Trial(last.entrant, last.settings.replace(**point.settings(self.budget)), last.round + 1)

    def _sets_target(self, trial: Trial) -> bool:
        return trial.entrant == "no-bn" and not self.settings.target

    def _play_round(self, new: list[Trial]) -> None:
        self.trials += new
        if whole := list(filter(self._sets_target, new)):
            self._advance(whole, self.budget)
            self.target = tuning.target_from(self._trials_of("no-bn"))
        # If the target has risen, trials that had stopped go on. Each round sets the next one's steps to beat.
        for number in range(new[0].round):
            self._advance([trial for trial in self.trials if trial.round == number and not trial.hopeless], self.budget)
        reviewed, review = [trial for trial in new if trial not in whole], self.settings.review_step
        self._advance(reviewed, review)
        for trial in reviewed:
            rivals = self._trials_of(trial.entrant)
            trial.hopeless = tuning.is_hopeless(trial, rivals, self.target, review, 1 / self.images.classes)
        self._advance([trial for trial in reviewed if not trial.hopeless], self.budget)

    def _plan(self, trial: Trial, steps: int | None = None) -> _Planned:
        if steps is None or self._sets_target(trial):
            return _Planned(trial.entrant, trial.settings, self.out)
        to_beat = tuning.steps_to_beat(trial, self._trials_of(trial.entrant), self.target)
        if to_beat < steps:  # the running median at a step needs the evaluation after it
            steps = min(steps, next_row(int(to_beat), trial.settings))
        return _Planned(trial.entrant, trial.settings.replace(steps=steps), self.out, self.target)

    def _advance(self, trials: list[Trial], steps: int) -> None:
        """Train them for at most so many steps, and take their logs that far."""
        planned = [self._plan(trial, steps) for trial in trials]
        self._train(f"up to trial {len(self.trials) // len(ENTRANTS)}, step {steps:,}", planned)
        for trial, each in zip(trials, planned, strict=True):
            run = each.run()
            trial.diverged = run.diverged and run.steps_done <= each.settings.steps
            if len(run.columns["step"]):
                trial.steps, trial.accuracy = (run.columns[name][: each.rows(run)] for name in ("step", "accuracy"))

    def _train(self, name: str, planned: list[_Planned]) -> None:
        if all(each.is_done() for each in planned):
            return
        owed = [each for each in planned[self.launch.part] if not each.is_done()]
        jobs = [Job(each.settings, Path(str(self.images.path)), self.execution) for each in owed]
        checked = plan(Grid(name, jobs, [], {}), self.out, trains_here=not self.launch.slurm)
        tasks = [
            replace(task, folder=self.out / each.name, until=each.until)
            for task, each in zip(checked, owed, strict=True)
        ]
        self._list_trials()
        self._save()
        if failures := replace(self.launch, part=slice(None)).train(name, tasks, self.out, self.progress).failures:
            raise RunFailed(f"{counted(len(failures), 'run')} of the race failed. The same command tries them again.")
        if not all(each.is_done() for each in owed):
            raise RunFailed(f"A run in {self.out} lacks rows of its log. Remove its folder, and call this again.")
        if not all(each.is_done() for each in planned):
            raise _OtherShardsOwed

    def _list_trials(self) -> None:
        self.record.trials = [self._plan(trial).entry(trial.hopeless) for trial in self.trials]

    def _save(self) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.record.write(self.out / RACE)
        except OSError as error:
            raise BadInput(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from None
