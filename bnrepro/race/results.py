"""What a tuned race's folder shows: its trials, and its winners' steps and seconds to the target."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bnrepro.race import ENTRANTS, FINALISTS
from bnrepro.race.record import RaceEntry, RaceRecord
from bnrepro.runs.curves import beats_guessing, steps_to_target
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Sample, Undecided, paired
from bnrepro.runs.folder import RACE
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.run import Run
from bnrepro.text import first_few


@dataclass(frozen=True)
class TunedRace:
    folder: Path
    record: RaceRecord
    runs: dict[Path, Run]

    def _found(self, entries: list[RaceEntry], entrant: str) -> list[Run]:
        folders = [self.folder / entry.run for entry in entries if entry.entrant == entrant]
        return [self.runs[folder] for folder in folders if folder in self.runs and len(self.runs[folder].metrics)]

    def trials(self, entrant: str) -> list[Run]:
        return self._found(self.record.trials, entrant)

    def trials_at(self, target: float, entrant: str) -> int:
        return sum(not steps_to_target(trial, target).missed for trial in self.trials(entrant))

    def winner(self, entrant: str) -> Run | None:
        return next(iter(self._found(self.record.winners, entrant)), None)

    @cached_property
    def finals(self) -> dict[str, Group]:
        return {name: group for name in FINALISTS for group in group_runs(self._found(self.record.finals, name))}

    @property
    def target(self) -> float | None:
        return self.record.target or self.record.settings.target

    @property
    def unfinished(self) -> list[str]:
        """The final runs that are planned, but not complete."""
        runs = {entry.run: self.runs.get(self.folder / entry.run) for entry in self.record.finals}
        return [name for name, run in runs.items() if not (run and run.complete)]

    def speed_up(self, entrant: str, target: float | None = None) -> Sample:
        """Steps without BN divided by the entrant's, seed by seed. A miss counts at the budget."""
        if self.unfinished or not self.target:
            raise Undecided(f"The race in {self.folder} is incomplete: {first_few(self.unfinished)}.")
        target, groups = target or self.target, [self.finals["no-bn"], self.finals[entrant]]
        seeds, notes = paired(groups)
        crossings = np.array([[steps_to_target(run, target) for run in runs] for runs in seeds])
        steps, missed = crossings[..., 0], crossings[..., 1].astype(bool)
        if not (steps.all() and beats_guessing(target, seeds[0][0])):
            raise Undecided("The target is no better than guessing.")
        if missed.all():
            raise Undecided("No run of either side reaches the target.")
        for name, count in zip(("no-bn", entrant), missed.sum(axis=0), strict=True):
            if count:
                notes.append(
                    f"{FINALISTS[name]}, {count} of {len(seeds)} runs miss the target, and count at the budget."
                )
        plain, other = np.exp(np.log(steps).mean(axis=0))
        ours = f"Steps to {target:.1%} (geometric mean): {plain:,.0f} without BN, and {other:,.0f} with."
        return Sample(steps[:, 0] / steps[:, 1], groups, ours, notes, counts_a_miss=bool(missed[:, 1].any()))


def tuned_races(found: Found) -> list[TunedRace]:
    runs = {run.folder: run for run in found.runs}
    races = [TunedRace(path, RaceRecord.read(path / RACE), runs) for path in found.races]
    races.sort(key=lambda race: (race.record.data.name, race.folder.resolve()))
    return [race for race in races if race.finals or any(map(race.trials, ENTRANTS))]


def seconds_to_target(run: Run, target: float) -> float | None:
    """Of training, without evaluation. None if it was not timed."""
    step = round(steps_to_target(run, target).steps / run.step_size)
    return float(run.timing["seconds"][step]) if step in run.timing.index else None
