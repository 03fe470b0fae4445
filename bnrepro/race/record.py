"""What a race can be asked for, and race.json: what it is, and what it has decided so far."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from bnrepro.models.trainer import DataRecord
from bnrepro.runs.record import JsonFile
from bnrepro.settings import Checked

ENTRANTS = {"no-bn": "Without BN", "bn": "With BN", "bn-sigmoid": "With BN and sigmoids"}
# On Imagenette, the winner with BN runs once more, with its betas starting at 1.
BETA_CONTROL = "bn-beta-1"
FINALISTS = ENTRANTS | {BETA_CONTROL: "With BN, beta from 1"}


class RaceSettings(Checked):
    target: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The accuracy to reach, as a fraction. "
        "Default: 0.722 on Imagenette, and otherwise a point under the best trial without BN.",
    )
    steps: int = Field(default=20_000, gt=0, le=10**9, description="The budget of every trial and final run.")
    trials: int = Field(
        default=8, gt=0, le=100, description="Trials for each entrant. Widening a range adds up to half as many again."
    )
    seeds: int = Field(default=5, gt=0, le=100, description="Final runs of each winner.")
    warmup: int = Field(default=300, ge=0, le=10**9, description="Every rate rises linearly over the first N steps.")
    width: float = Field(default=0.25, gt=0, le=4, description="Channels, as a fraction of the paper's.")
    image_size: int = Field(default=64, ge=16, le=512, description="The side of the network's input, in pixels.")
    batch_size: int = Field(default=32, ge=2, le=4096, description="Examples a step.")

    @property
    def most_trials(self) -> int:
        return self.trials + self.trials // 2

    @property
    def trial_eval_every(self) -> int:
        return max(1, self.steps // 40)

    @property
    def review_step(self) -> int:
        """Where a hopeless trial stops: the last evaluation within a quarter of the budget."""
        return self.trial_eval_every * max(1, self.steps // 4 // self.trial_eval_every)


class RaceEntry(BaseModel):
    entrant: str
    run: str  # its folder, inside the race's
    hopeless: bool = False


class RaceRecord(JsonFile):
    """The target and the winners are written before any final run starts."""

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
