"""A run that the race asks for: where its folder is, and whether that already holds enough of it."""

from pathlib import Path
from typing import NamedTuple

from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.race.record import RaceEntry
from bnrepro.runs.folder import FINALS, RECORD, TRIALS
from bnrepro.runs.run import Run
from bnrepro.runs.target import rows_to_confirm


class RaceRun(NamedTuple):
    """A trial or a final run, as far as the race needs it by now. It may not have been trained yet."""

    entrant: str
    settings: InceptionSettings
    race_folder: Path
    until: float | None = None  # the accuracy at which it stops

    @property
    def name(self) -> str:
        """Its folder, inside the race's. Only a trial holds images out."""
        settings = self.settings
        name = f"{self.entrant}_lr-{settings.lr:g}_decay-{settings.decay_steps}_dropout-{settings.dropout:g}"
        if settings.holdout:
            return f"{TRIALS}/{name}"
        return f"{FINALS}/{name}_every-{settings.eval_every}_seed-{settings.seed}"

    @property
    def folder(self) -> Path:
        return self.race_folder / self.name

    def rows_that_count(self, run: Run) -> int:
        """Return how many rows of the run's log were asked for. A later round may have taken it further."""
        accuracy = run.columns["accuracy"][run.columns["step"] <= self.settings.steps]
        rows_to_target = rows_to_confirm(accuracy, self.until) if self.until else None
        return len(accuracy) if rows_to_target is None else rows_to_target

    def is_done(self) -> bool:
        """Return whether its folder has a whole log that diverged, reached the target or has all its steps."""
        if not (self.folder / RECORD).exists():
            return False
        run = Run.open(self.folder)
        if run.damage:
            return False
        if run.diverged:
            return True
        if not run.last_step:
            return False
        if self.until and rows_to_confirm(run.columns["accuracy"], self.until):
            return True
        if run.last_step == self.settings.steps:
            return run.complete
        return run.last_step > self.settings.steps

    def entry(self, hopeless: bool = False) -> RaceEntry:
        """Return it as race.json lists it."""
        return RaceEntry(entrant=self.entrant, run=self.name, hopeless=hopeless)
