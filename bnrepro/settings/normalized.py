"""What the settings of every network that takes --norm share: the code of a user's layer is one of them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from bnrepro.errors import BadInput
from bnrepro.settings.base import Settings
from bnrepro.settings.own_layer import source_digest


class NormalizedSettings(Settings):
    # Training fills it in, so it is no flag. It is empty for a built-in norm, and where the code is not known.
    layer_digest: str = Field(default="", description="A digest of the source of your own layer.")

    if TYPE_CHECKING:  # a subclass declares it, in the place that its folders' names need
        norm: str = "none"

    @classmethod
    def from_user(cls, values: Mapping[str, Any]) -> Self:
        """This imports a user's layer, which reading a run never does."""
        settings = super().from_user(values)
        return settings.model_copy(update={"layer_digest": source_digest(settings.norm)})

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        return changed if changed.norm == self.norm else changed.model_copy(update={"layer_digest": ""})

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return {key: value for key, value in super().changes(defaults).items() if key != "layer_digest"}

    def refuse_edited_layer(self) -> None:
        if self.layer_digest and self.layer_digest != (now := source_digest(self.norm)):
            raise BadInput(
                f"The code of {self.norm} has been edited: its digest is {now}, and this run's is "
                f"{self.layer_digest}. Restore the code, or train a new run with it."
            )
