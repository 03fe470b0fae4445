"""What `bnrepro.track` writes: the settings of a run that the user's own code trains."""

from typing import ClassVar

from pydantic import Field

from bnrepro.settings import EvalEvery, Seed, Settings, Steps


class TrackSettings(Settings):
    command: ClassVar[str] = "track"
    numerics_version: ClassVar[int] = 1
    variant_keys: ClassVar[tuple[str, ...]] = ("label", "model", "layers")

    label: str = Field(description="The folder's name. We know nothing of the training, so no two runs are averaged.")
    model: str = Field(description="Its class.")
    layers: tuple[str, ...] = Field(default=(), strict=False, description="The names of layers 1, 2 and so on.")
    steps: Steps = 1
    seed: Seed = 0
    eval_every: EvalEvery = 50

    @property
    def variant_name(self) -> str:
        return "track"

    @property
    def title(self) -> str:
        return f"{self.label} ({self.model})"
