"""What a tuned race's folder shows: its trials, and its winners' steps and seconds to the target."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bnrepro.race import ENTRANTS, FINALISTS
from bnrepro.race.record import RaceEntry, RaceRecord
from bnrepro.runs.curves import steps_to_target
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Undecided
from bnrepro.runs.folder import RACE
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.run import Run
from bnrepro.runs.speed_up import SpeedUp, speed_up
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

    def speed_up(self, entrant: str, target: float | None = None) -> SpeedUp:
        """Over the winner without BN, to the race's own target unless another is given."""
        if self.unfinished or not self.target:
            raise Undecided(f"The race in {self.folder} is incomplete: {first_few(self.unfinished)}.")
        return speed_up(self.finals["no-bn"], self.finals[entrant], target or self.target)


def tuned_races(found: Found) -> list[TunedRace]:
    runs = {run.folder: run for run in found.runs}
    races = [TunedRace(path, RaceRecord.read(path / RACE), runs) for path in found.races]
    races.sort(key=lambda race: (race.record.data.name, race.folder.resolve()))
    return [race for race in races if race.finals or any(map(race.trials, ENTRANTS))]


def seconds_to_target(run: Run, target: float) -> float | None:
    """Of training, without evaluation. None if it was not timed."""
    step = round(steps_to_target(run, target).steps / run.step_size)
    return float(run.timing["seconds"][step]) if step in run.timing.index else None
