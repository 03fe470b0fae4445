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
    """A race's record, with the runs that were found for it."""

    folder: Path
    record: RaceRecord
    runs: dict[Path, Run]

    def _logged_runs(self, entries: list[RaceEntry], entrant: str) -> list[Run]:
        """Return the entrant's runs among these entries that were found, and have logged something."""
        runs = [self.runs.get(self.folder / entry.run) for entry in entries if entry.entrant == entrant]
        return [run for run in runs if run and len(run.metrics)]

    def trials(self, entrant: str) -> list[Run]:
        """Return the entrant's trials, in the order in which they were tried."""
        return self._logged_runs(self.record.trials, entrant)

    def trials_at(self, target: float, entrant: str) -> int:
        """Count the entrant's trials that reach the target."""
        return sum(not steps_to_target(trial, target).missed for trial in self.trials(entrant))

    def winner(self, entrant: str) -> Run | None:
        """Return the entrant's winning trial, or None while there is none."""
        winners = self._logged_runs(self.record.winners, entrant)
        return winners[0] if winners else None

    @cached_property
    def finals(self) -> dict[str, Group]:
        """The final runs of each finalist that has any."""
        finals = {}
        for finalist in FINALISTS:
            for group in group_runs(self._logged_runs(self.record.finals, finalist)):
                finals[finalist] = group
        return finals

    @property
    def target(self) -> float | None:
        """The accuracy to reach. It is None until the trials set it, unless the settings did."""
        return self.record.target or self.record.settings.target

    @property
    def unfinished(self) -> list[str]:
        """The final runs that are planned, but not complete."""
        runs = {entry.run: self.runs.get(self.folder / entry.run) for entry in self.record.finals}
        return [name for name, run in runs.items() if not (run and run.complete)]

    def speed_up(self, entrant: str, target: float | None = None) -> SpeedUp:
        """Return a finalist's speed-up over the winner without BN, to the race's target unless another is given."""
        if self.unfinished or not self.target:
            raise Undecided(f"The race in {self.folder} is incomplete: {first_few(self.unfinished)}.")
        return speed_up(self.finals["no-bn"], self.finals[entrant], target or self.target)


def tuned_races(found: Found) -> list[TunedRace]:
    """Return the races that were found and have a run to show, in the order of their data's names."""
    runs = {run.folder: run for run in found.runs}
    races = [TunedRace(path, RaceRecord.read(path / RACE), runs) for path in found.races]
    races.sort(key=lambda race: (race.record.data.name, race.folder.resolve()))
    return [race for race in races if race.finals or any(map(race.trials, ENTRANTS))]


def seconds_to_target(run: Run, target: float) -> float | None:
    """Return a run's seconds of training to the target, without evaluation. None if it was not timed."""
    step = round(steps_to_target(run, target).steps / run.step_size)
    return float(run.timing["seconds"][step]) if step in run.timing.index else None
