"""The tuned race: try settings on held-out images, pick each entrant's winner, and run those on new seeds.

Every decision is made again from the logs on each call, which is how a race resumes.
"""

import hashlib
import logging
from collections.abc import Mapping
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
from bnrepro.race import BETA_CONTROL, ENTRANTS, FINALISTS, RaceSettings, tuning
from bnrepro.race.forecast import forecast, timed_pace
from bnrepro.race.planned import RaceRun
from bnrepro.race.record import RaceRecord
from bnrepro.race.tuning import Trial
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import AUTOMATIC, Execution
from bnrepro.runs.folder import DEFAULT_RUNS, FINALS, RACE, TRIALS
from bnrepro.runs.run import Run
from bnrepro.settings import spell_all
from bnrepro.sweeps.grid import Grid, Job
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import Task, plan
from bnrepro.text import counted

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 5000
_DEFAULTS = RaceSettings()


class RaceOutcome(NamedTuple):
    """Where a race is, and whether all its runs are done."""

    folder: Path
    finished: bool  # a shard's may not be


class _OtherShardsOwed(Exception):
    """This shard has done its part of a round, and the race cannot go on without the other parts."""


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
    """Train what the race lacks: first the trials, then the final runs. A dry run only says how long that takes."""
    launch = Launch.of(launcher, jobs, shard, dict(slurm or {}), dry_run)
    network = InceptionSettings(variant="bn-x5", image_size=settings.image_size)
    _, images = open_images(data, network, decoding_workers(execution.workers))
    if images.is_imagenette and settings.target is None:
        settings = settings.model_copy(update={"target": paper.TARGET_ACCURACY})
    # Left to each machine, the precision would differ between the shards of one race.
    precision = "fp32" if execution.precision == "auto" else execution.precision
    data_without_path = images.model_copy(update={"path": None})  # so that race.json can be shared
    record = RaceRecord(data=data_without_path, settings=settings, precision=precision, stopping="once-decided")
    out = _folder_for(record, out)
    execution = execution.model_copy(update={"threads": execution.threads or 1, "precision": precision})

    runner = _RaceRunner(record, images, out, launch, execution, progress)
    runner.say_how_long()
    if dry_run:
        return RaceOutcome(out, finished=False)
    try:
        winners = runner.tune()
        runner.run_finals(winners)
    except _OtherShardsOwed:
        log.warning("This shard's part of the round is done. Join the shards' folders, and call each one again.")
        return RaceOutcome(out, finished=False)
    return RaceOutcome(out, finished=True)


def _folder_for(record: RaceRecord, out: Path | None) -> Path:
    """Return the race's folder, which must not hold a race of another protocol.

    If the default folder does, this race goes beside it. If --out does, it is refused, unless that race is so old that
    no flag could continue it. This one then goes inside.
    """
    folder = out or DEFAULT_RUNS / f"race_data-{record.data.fingerprint[:6]}"
    stored = RaceRecord.read(folder / RACE) if (folder / RACE).exists() else record
    differing = {key: value for key, value in stored.protocol.items() if value != record.protocol[key]}
    if not differing:
        return folder
    tag = hashlib.sha256(spell_all(record.protocol).encode()).hexdigest()[:6]
    if not out:
        return folder.with_name(f"{folder.name}_{tag}")
    if "stopping" in differing:
        return out / f"race_{tag}"
    raise BadInput(f"{out} holds a race on {stored.data.name} with {spell_all(differing)}. Choose another --out.")


@dataclass
class _RaceRunner:
    """A race in progress. It trains the runs that each decision needs, and keeps race.json up to date."""

    record: RaceRecord
    images: DataRecord
    out: Path
    launch: Launch
    execution: Execution
    progress: ProgressCallback
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.settings = self.record.settings
        self.budget = self.settings.steps
        self.earlier = RaceRecord.read(self.out / RACE) if (self.out / RACE).exists() else self.record
        self.target = self.settings.target or 0.0  # until the trials without BN have set it

    def say_how_long(self) -> None:
        """Log a forecast of the runs and the time that are left."""
        runs = []
        for folder in (self.out / TRIALS, self.out / FINALS):
            if folder.is_dir():
                runs += find([folder]).runs
        if self.launch.slurm:
            at_a_time = len(ENTRANTS) * self.settings.seeds
        else:
            at_a_time = min(self.launch.jobs or default_jobs(), usable_cores())
        finalists = len(FINALISTS) if self.images.is_imagenette else len(ENTRANTS)
        log.info("%s", forecast(self.record, self.earlier, runs, finalists, at_a_time, self._first_pace))

    def _first_pace(self) -> float:
        """Return the seconds a step, for a race that has no run to tell from."""
        settings = self._first_trials("bn")[0].settings
        if self.launch.slurm:  # a login node is no place to train, and says nothing of the others
            return KINDS[settings.command].seconds_a_step * settings.relative_cost
        return timed_pace(settings, Path(str(self.images.path)), self.execution)

    def tune(self) -> dict[str, Trial]:
        """Play rounds of trials, and return each entrant's winner.

        While any winner is on the edge of a range, every entrant gets more trials, up to the limit.
        """
        first_round = []
        for entrant in ENTRANTS:
            first_round += self._first_trials(entrant)
        self._play_round(first_round)
        while True:
            on_edge = self._ranges_too_narrow()
            trials_wanted = self.settings.most_trials if on_edge else self.settings.trials
            if len(self._trials_of("no-bn")) >= trials_wanted:  # every entrant has as many
                break
            self._play_round([self._next_trial(entrant) for entrant in ENTRANTS])

        winners = {entrant: tuning.ranked(self._trials_of(entrant), self.target)[0] for entrant in ENTRANTS}
        self.record.target = self.target
        self.record.winners = [self._whole_run(trial).entry() for trial in winners.values()]
        self.record.on_edge = on_edge
        return winners

    def _ranges_too_narrow(self) -> dict[str, list[str]]:
        """Return the ladders on whose edge an entrant's best trial stands, for the entrants that have any."""
        on_edge = {}
        for entrant in ENTRANTS:
            outside = tuning.past_the_edge(self._trials_of(entrant), self.target, self.budget)
            if outside:
                on_edge[entrant] = sorted({ladder for ladder, _ in outside})
        return on_edge

    def run_finals(self, winners: Mapping[str, Trial]) -> None:
        """Train each winner's settings on new seeds, and on all the training images."""
        finals = self._plan_finals(winners)
        self.record.finals = [final.entry() for final in finals]
        same_finals_as_earlier = self.record.finals[0] in self.earlier.finals
        self.record.load = self.earlier.load if same_finals_as_earlier else []
        if not all(final.is_done() for final in finals):
            load = "as Slurm jobs" if self.launch.slurm else f"{self.launch.jobs or default_jobs()} at a time"
            self.record.load = list(dict.fromkeys([*self.record.load, load]))
        self._record_trials()
        if self.record != self.earlier:
            self._save()
        self._train("final runs", finals)

    def _plan_finals(self, winners: Mapping[str, Trial]) -> list[RaceRun]:
        """Return the final runs. The finalists take turns, so that they meet the same load."""
        fewest_steps = min(self.budget, *(trial.crossing(self.target) for trial in winners.values()))
        # About 25 evaluations before the quickest winner reaches the target, but no more than 400 in all.
        eval_every = max(1, self.budget // 400, int(0.04 * fewest_steps))
        finalists = {entrant: trial.settings for entrant, trial in winners.items()}
        if self.images.is_imagenette:
            finalists[BETA_CONTROL] = finalists["bn"].replace(initial_beta=1.0)
        finals = []
        for seed in range(1, self.settings.seeds + 1):  # the trials had seed 0
            for finalist, settings in finalists.items():
                finals.append(
                    RaceRun(finalist, settings.replace(holdout=0, eval_every=eval_every, seed=seed), self.out)
                )
        return finals

    def _trials_of(self, entrant: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.entrant == entrant]

    def _first_trials(self, entrant: str) -> list[Trial]:
        """Return an entrant's trials of round 0, at this race's size and length."""
        classes = self.images.classes
        most_held_out = min(self.images.training_images // 10, _MOST_HELD_OUT)
        held_out_a_class = max(1, most_held_out // classes)
        scale = self.settings.model_dump(include={"steps", "width", "image_size", "batch_size", "warmup"})
        scale["decay_steps"] = self.budget
        scale["eval_every"] = self.settings.trial_eval_every
        scale["holdout"] = classes * held_out_a_class
        jobs = tuning.FIRST_TRIALS[entrant].expanded().jobs[: self.settings.trials]
        return [Trial(entrant, InceptionSettings.parse(job.settings.model_dump() | scale), round=0) for job in jobs]

    def _next_trial(self, entrant: str) -> Trial:
        tried = self._trials_of(entrant)
        point = tuning.next_trial(tried, self.target, self.budget)
        last = tried[-1]
        return Trial(entrant, last.settings.replace(**point.settings(self.budget)), round=last.round + 1)

    def _sets_target(self, trial: Trial) -> bool:
        """Return whether the target depends on this trial, which must then run to the budget."""
        return trial.entrant == "no-bn" and not self.settings.target

    def _play_round(self, new: list[Trial]) -> None:
        """Train a round's trials: first any that set the target, then the rest to the review, then the hopeful ones."""
        self.trials += new
        target_setters = [trial for trial in new if self._sets_target(trial)]
        others = [trial for trial in new if not self._sets_target(trial)]
        if target_setters:
            self._advance(target_setters, self.budget)
            self.target = tuning.target_from(self._trials_of("no-bn"))

        # If the target has risen, trials that had stopped go on. Each round sets the next one's steps to beat.
        for earlier_round in range(new[0].round):
            hopeful = [trial for trial in self.trials if trial.round == earlier_round and not trial.hopeless]
            self._advance(hopeful, self.budget)

        review_step = self.settings.review_step
        chance = 1 / self.images.classes
        self._advance(others, review_step)
        for trial in others:
            rivals = self._trials_of(trial.entrant)
            trial.hopeless = tuning.is_hopeless(trial, rivals, self.target, review_step, chance)
        self._advance([trial for trial in others if not trial.hopeless], self.budget)

    def _whole_run(self, trial: Trial) -> RaceRun:
        return RaceRun(trial.entrant, trial.settings, self.out)

    def _run_until_decided(self, trial: Trial, steps: int) -> RaceRun:
        """Return a trial's run of at most so many steps. It stops at the target, or once a rival has beaten it."""
        if self._sets_target(trial):
            return self._whole_run(trial)
        to_beat = tuning.steps_to_beat(trial, self._trials_of(trial.entrant), self.target)
        if to_beat < steps:  # the running median at a step needs the evaluation after it
            steps = min(steps, next_row(int(to_beat), trial.settings))
        return RaceRun(trial.entrant, trial.settings.replace(steps=steps), self.out, until=self.target)

    def _advance(self, trials: list[Trial], steps: int) -> None:
        """Train the trials for at most so many steps, and take their logs that far."""
        race_runs = [self._run_until_decided(trial, steps) for trial in trials]
        self._train(f"up to trial {len(self.trials) // len(ENTRANTS)}, step {steps:,}", race_runs)
        for trial, race_run in zip(trials, race_runs, strict=True):
            run = Run.open(race_run.folder)
            trial.diverged = run.diverged and run.steps_done <= race_run.settings.steps
            if len(run.columns["step"]):
                rows = race_run.rows_that_count(run)
                trial.steps = run.columns["step"][:rows]
                trial.accuracy = run.columns["accuracy"][:rows]

    def _train(self, label: str, race_runs: list[RaceRun]) -> None:
        """Train this shard's part of the runs that are not done. Raise _OtherShardsOwed if others are still not."""
        if all(race_run.is_done() for race_run in race_runs):
            return
        owed = [race_run for race_run in race_runs[self.launch.part] if not race_run.is_done()]
        tasks = self._tasks_for(label, owed)
        self._record_trials()
        self._save()

        unsharded = replace(self.launch, part=slice(None))  # the tasks are this shard's part already
        failures = unsharded.train(label, tasks, self.out, self.progress).failures
        if failures:
            raise RunFailed(f"{counted(len(failures), 'run')} of the race failed. The same command tries them again.")
        if not all(race_run.is_done() for race_run in owed):
            raise RunFailed(f"A run in {self.out} lacks rows of its log. Remove its folder, and call this again.")
        if not all(race_run.is_done() for race_run in race_runs):
            raise _OtherShardsOwed

    def _tasks_for(self, label: str, race_runs: list[RaceRun]) -> list[Task]:
        """Check the runs as a sweep would, but give them the race's own folders and its target."""
        jobs = [Job(race_run.settings, Path(str(self.images.path)), self.execution) for race_run in race_runs]
        tasks = plan(Grid(label, jobs, varying=[], slurm={}), self.out, trains_here=not self.launch.slurm)
        return [
            replace(task, folder=race_run.folder, until=race_run.until)
            for task, race_run in zip(tasks, race_runs, strict=True)
        ]

    def _record_trials(self) -> None:
        self.record.trials = [self._whole_run(trial).entry(trial.hopeless) for trial in self.trials]

    def _save(self) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.record.write(self.out / RACE)
        except OSError as error:
            raise BadInput(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from None
