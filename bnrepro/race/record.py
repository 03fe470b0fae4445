"""race.json: what a race is, and what it has decided so far."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from bnrepro.models.trainer import DataRecord
from bnrepro.race import RaceSettings
from bnrepro.runs.record import JsonFile


class RaceEntry(BaseModel):
    """A trial or a final run, as race.json lists it."""

    entrant: str
    run: str  # its folder, inside the race's
    hopeless: bool = False


class RaceRecord(JsonFile):
    """The content of race.json. The target and the winners are written before any final run starts."""

    data: DataRecord
    settings: RaceSettings
    precision: Literal["fp32", "bf16", "auto"]  # auto left it to each machine
    stopping: Literal["once-decided", "at-the-budget"]  # of a trial that is not hopeless
    trials: list[RaceEntry] = Field(default_factory=list)
    target: float | None = None
    winners: list[RaceEntry] = Field(default_factory=list)
    # For each entrant, the ranges that the limit on trials left too narrow.
    on_edge: dict[str, list[str]] = Field(default_factory=dict)
    finals: list[RaceEntry] = Field(default_factory=list)
    load: list[str] = Field(default_factory=list)  # how the final runs were started, which their seconds depend on

    @property
    def protocol(self) -> dict[str, Any]:
        """All that makes it this race. More trials or seeds only continue one."""
        about = {"precision": self.precision, "stopping": self.stopping, "fingerprint": self.data.fingerprint}
        return self.settings.model_dump(exclude={"trials", "seeds"}) | about
