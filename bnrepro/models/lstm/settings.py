"""The LSTM's settings."""

from typing import ClassVar, Literal

from pydantic import Field

from bnrepro.models.norms import NORMS, Norm
from bnrepro.models.settings import DigitSettings
from bnrepro.settings import EvalEvery, Seed, Steps


class LstmSettings(DigitSettings):
    """Everything that decides what a run of `train-lstm` computes."""

    command: ClassVar[str] = "train-lstm"
    numerics_version: ClassVar[int] = 2

    norm: Norm = "none"
    statistics: Literal["per-step", "shared"] = Field(
        default="per-step", description="Moving averages for each time step, or one set for all."
    )
    steps: Steps = 1000
    seed: Seed = 0
    lr: float = Field(default=0.002, gt=0, le=1e30, description="Adam's learning rate.")
    batch_size: int = Field(default=60, gt=0, le=60_000, description="Examples a step.")
    eval_every: EvalEvery = 250
    width: int = Field(default=64, ge=1, le=2048, description="The LSTM's units.")

    @property
    def has_statistics(self) -> bool:
        """Whether the norm keeps moving averages. A user's layer is taken to keep some."""
        return self.norm not in NORMS or NORMS[self.norm].uses_batch

    @property
    def relative_cost(self) -> float:
        return 1 if self.norm == "none" else 4  # only then does one kernel of torch's take all the time steps

    @property
    def base_name(self) -> str:
        return self.variant_name

    @property
    def variant_name(self) -> str:
        return f"lstm-{super().variant_name}"

    @property
    def title(self) -> str:
        title = super().title
        if title.startswith("With"):  # "With BN" or "Without BN"
            return f"LSTM with{title.removeprefix('With')}"
        return f"LSTM with {title}"

    def describe_data(self, name: str, classes: int) -> str:
        return f"{name}, row by row"
