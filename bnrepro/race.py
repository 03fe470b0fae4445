"""The tuned race: try settings on held-out images, pick each entrant's winner, and run those on new seeds.

Every decision is made again from the logs on each call, which is how a race resumes.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bnrepro import paper
from bnrepro.analysis import tuning
from bnrepro.analysis.curves import steps_to_target
from bnrepro.analysis.discovery import find
from bnrepro.analysis.run import Run
from bnrepro.errors import BadInput, RunFailed
from bnrepro.forecast import duration
from bnrepro.inception.dataset import decoding_workers, open_images
from bnrepro.inception.kind import KIND
from bnrepro.machine import usable_cores
from bnrepro.runs.folder import DEFAULT_RUNS, RECORD, RunFolder
from bnrepro.runs.manifest import RACE, RaceEntry, RaceRecord
from bnrepro.runs.record import DataRecord
from bnrepro.runs.trainer import ProgressCallback, no_progress
from bnrepro.settings import Execution, InceptionSettings, Settings
from bnrepro.settings.base import spell_all
from bnrepro.settings.race import ENTRANTS, RaceSettings
from bnrepro.sweeps.grid import SHIPPED, Grid, Job, read_grid
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.plan import plan

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 5000
_DEFAULTS, _AUTOMATIC = RaceSettings(), Execution()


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
    execution: Execution = _AUTOMATIC,
    dry_run: bool = False,
    progress: ProgressCallback = no_progress,
) -> tuple[Path, bool]:
    """Train what the race lacks. Return its folder, and whether it is finished, which a shard's may not be.

    Workers are spawned, so a script calls this under `if __name__ == "__main__"`.
    """
    launch = Launch.of(launcher, jobs, shard, dict(slurm or {}), dry_run)
    if data is None and settings.target is None:
        settings = settings.model_copy(update={"target": paper.TARGET_ACCURACY})
    network = InceptionSettings(variant="bn-x5", image_size=settings.image_size)
    _, images = open_images(data, network, decoding_workers(execution))
    out = out or DEFAULT_RUNS / f"race_data-{images.fingerprint[:6]}"
    one_thread = execution.model_copy(update={"threads": execution.threads or 1})
    state = _Race(settings, images, out, launch, one_thread, progress)
    log.info("%s", state.forecast())
    if dry_run:
        return out, False
    try:
        state.run_finals(state.tune())
    except _OtherShardsOwed:
        log.warning("This shard's part of the round is done. Join the shards' folders, and call each one again.")
        return out, False
    return out, True


class _Planned(NamedTuple):
    entrant: str
    settings: Settings
    out: Path

    @property
    def name(self) -> str:
        values = self.settings.model_dump()
        name = "{}_lr-{lr:g}_decay-{decay_steps}_dropout-{dropout:g}".format(self.entrant, **values)
        return (
            f"trials/{name}" if values["holdout"] else "finals/{}_every-{eval_every}_seed-{seed}".format(name, **values)
        )

    def until(self, step: int) -> "_Planned":
        return self._replace(settings=self.settings.replace(steps=step))

    def run(self) -> Run:
        return Run(self.out / self.name, RunFolder(self.out / self.name).read_record())

    def is_done(self) -> bool:
        """A trial that has gone on past its review is done with that, even if it was then interrupted."""
        if not (self.out / self.name / RECORD).exists():
            return False
        run, steps = self.run(), self.settings.steps
        return run.diverged or run.settings.steps > steps or (run.complete and run.last_step == steps)

    def entry(self) -> RaceEntry:
        return RaceEntry(entrant=self.entrant, run=self.name)


@dataclass
class _Race:
    settings: RaceSettings
    images: DataRecord
    out: Path
    launch: Launch
    execution: Execution
    progress: ProgressCallback

    def __post_init__(self) -> None:
        self.record = RaceRecord(data=self.images.model_copy(update={"path": None}), settings=self.settings)
        self.earlier = RaceRecord.read(self.out / RACE) if (self.out / RACE).exists() else self.record
        theirs, ours = (each.settings.model_dump(exclude={"trials", "seeds"}) for each in (self.earlier, self.record))
        if differing := {key: value for key, value in theirs.items() if value != ours[key]}:
            raise BadInput(f"{self.out} holds a race with {spell_all(differing)}. Choose another --out.")
        if self.earlier.data.fingerprint != self.images.fingerprint:
            raise BadInput(f"{self.out} holds a race on other images, {self.earlier.data.name}. Choose another --out.")

    def forecast(self) -> str:
        """From the median pace of the runs so far, if there are any. A suspended run's clock keeps counting."""
        settings, entrants = self.settings, len(ENTRANTS)
        runs = find([self.out]).runs if self.out.is_dir() else []
        paces = [run.record.timings.seconds / run.record.steps_done for run in runs if run.record.steps_done]
        size = max(0.2, settings.width / 0.25 * (settings.image_size / 64) ** 2 * settings.batch_size / 32)
        pace = median(paces) if paces else KIND.seconds_a_step * size
        fewest, most = settings.trials, settings.most_trials
        if self.earlier.settings.trials == settings.trials:
            fewest = max(fewest, len(self.earlier.trials) // entrants)
            if self.earlier.winners:
                most = fewest
        over = sum(run.diverged or run.last_step == settings.steps for run in runs)
        over += sum(trial.hopeless for trial in self.earlier.trials)
        counts = [max(0, entrants * (count + settings.seeds) - over) for count in (fewest, most)]
        if not counts[1]:
            return "Every run of this race is done."
        at_a_time = entrants if self.launch.slurm else min(self.launch.jobs or usable_cores(), usable_cores())
        times = [duration(count * settings.steps * pace / at_a_time) for count in counts]
        how_many, how_long = (" to ".join(dict.fromkeys(map(str, each))) for each in (counts, times))
        return (
            f"The race has {how_many} runs of {settings.steps:,} steps to go. That should take about {how_long}, "
            f"with {at_a_time} at a time. The same command resumes it."
        )

    def tune(self) -> dict[str, Run]:
        """Each entrant's winning trial."""
        budget, trials = self.settings.steps, {entrant: list[Run]() for entrant in ENTRANTS}
        new = [trial for entrant in ENTRANTS for trial in self._first_trials(entrant)]
        while True:
            self._try(new, trials)
            target = self.settings.target or tuning.target_from(trials["no-bn"])
            edges = {entrant: tuning.past_the_edge(runs, target, budget) for entrant, runs in trials.items()}
            if len(trials["no-bn"]) >= (self.settings.most_trials if any(edges.values()) else self.settings.trials):
                break
            points = {entrant: tuning.next_trial(runs, target, budget) for entrant, runs in trials.items()}
            new = [
                self._plan(entrant, trials[entrant][0], **point.settings(budget)) for entrant, point in points.items()
            ]
        winners = {entrant: tuning.ranked(runs, target)[0] for entrant, runs in trials.items()}
        self.record.target = target
        self.record.winners = [self._plan(entrant, run).entry() for entrant, run in winners.items()]
        self.record.on_edge = {name: sorted({ladder for ladder, _ in each}) for name, each in edges.items() if each}
        return winners

    def run_finals(self, winners: Mapping[str, Run]) -> None:
        """On all the training images. The entrants take turns, so that they meet the same load."""
        quickest = min(steps_to_target(run, self.record.target or 0).steps / run.step_size for run in winners.values())
        eval_every = max(1, self.settings.steps // 400, int(0.04 * quickest))
        finals = [
            self._plan(entrant, winner, holdout=0, eval_every=eval_every, seed=seed)
            for seed in range(1, self.settings.seeds + 1)
            for entrant, winner in winners.items()
        ]
        self.record.finals = [final.entry() for final in finals]
        self.record.load = self.earlier.load if self.record.finals[0] in self.earlier.finals else []
        if not all(final.is_done() for final in finals):
            load = "as Slurm jobs" if self.launch.slurm else f"{self.launch.jobs or usable_cores()} at a time"
            self.record.load = list(dict.fromkeys([*self.record.load, load]))
        if self.record != self.earlier:
            self._save()
        self._train("final runs", finals)

    def _plan(self, entrant: str, like: Run, **changes: Any) -> _Planned:
        return _Planned(entrant, like.settings.replace(steps=self.settings.steps, **changes), self.out)

    def _first_trials(self, entrant: str) -> list[_Planned]:
        classes = self.images.classes
        scale = self.settings.model_dump(include={"steps", "width", "image_size", "batch_size"}) | {
            "decay_steps": self.settings.steps,
            "eval_every": self.settings.trial_eval_every,
            "holdout": classes * max(1, min(self.images.training_images // 10, _MOST_HELD_OUT) // classes),
        }
        jobs = read_grid(SHIPPED[f"race-{entrant}"]).jobs[: self.settings.trials]
        return [_Planned(entrant, job.settings.replace(**scale), self.out) for job in jobs]

    def _try(self, new: list[_Planned], trials: dict[str, list[Run]]) -> None:
        """Train the new trials up to the review, and those that are not hopeless to the end. Add them to `trials`."""
        review, entries = self.settings.review_step, [trial.entry() for trial in new]
        self.record.trials += entries
        name = f"up to trial {len(self.record.trials) // len(ENTRANTS)}"
        self._train(f"{name}, first quarter", [trial.until(review) for trial in new])
        for trial, entry in zip(new, entries, strict=True):
            rivals = trials[trial.entrant] + [each.run() for each in new if each.entrant == trial.entrant]
            entry.hopeless = tuning.is_hopeless(trial.run(), rivals, review)
        self._train(name, [trial for trial, entry in zip(new, entries, strict=True) if not entry.hopeless])
        for trial in new:
            trials[trial.entrant].append(trial.run())

    def _train(self, name: str, planned: list[_Planned]) -> None:
        if all(each.is_done() for each in planned):
            return
        owed = [each for each in planned[self.launch.part] if not each.is_done()]
        jobs = [Job(each.settings, Path(str(self.images.path)), self.execution) for each in owed]
        checked = plan(Grid(name, jobs, [], {}), self.out, trains_here=not self.launch.slurm)
        tasks = [replace(task, folder=self.out / each.name) for task, each in zip(checked, owed, strict=True)]
        self._save()
        if failures := replace(self.launch, part=slice(None)).train(name, tasks, self.out, self.progress).failures:
            raise RunFailed(f"{len(failures)} runs of the race failed. The same command tries them again.")
        if not all(each.is_done() for each in owed):
            raise RunFailed(f"A run in {self.out} lacks rows of its log. Remove its folder, and call this again.")
        if not all(each.is_done() for each in planned):
            raise _OtherShardsOwed

    def _save(self) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.record.write(self.out / RACE)
        except OSError as error:
            raise BadInput(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from None
