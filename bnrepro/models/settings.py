"""What the settings of every network share: its normalization, and the code of a user's layer."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator
from pydantic.fields import FieldInfo

from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.errors import BadInput
from bnrepro.models.norms import NORM_TITLES, NORMS
from bnrepro.models.norms.own_layer import source_digest
from bnrepro.settings import NORM_OF_BN, Settings, is_other_norm, spell, spell_flags


def with_norm(given: Mapping[str, Any]) -> dict[str, Any]:
    """With `bn` translated."""
    values = {key: value for key, value in given.items() if key != "bn"}
    if (bn := given.get("bn")) is None:
        return values
    if not isinstance(bn, bool):
        raise ValueError(f"bn is {bn!r:.60}, but should be true or false")
    if (values.setdefault("norm", NORM_OF_BN[bn]) == "batch") != bn:
        raise ValueError(f"bn is {spell(bn)}, but norm is {values['norm']}. Keep one")
    return values


class NormalizedSettings(Settings):
    # Training fills it in, so it is no flag. It is empty for a built-in norm, and where the code is not known.
    layer_digest: str = Field(default="", description="A digest of the source of your own layer.")

    if TYPE_CHECKING:  # a subclass declares these, in the places that its folders' names need
        norm: str = "none"
        batch_size: int = 0

    @model_validator(mode="before")
    @classmethod
    def _translate_bn(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_norm(given)

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.norm in NORMS and NORMS[self.norm].uses_batch and self.batch_size < 2:
            raise ValueError("BN needs a batch-size of at least 2, to have a variance")
        return self

    @property
    def bn(self) -> bool:
        return self.norm == "batch"

    @classmethod
    def user_fields(cls) -> dict[str, FieldInfo]:
        bn = FieldInfo(annotation=bool, description="With batch normalization, or with no normalization.")
        filled_in = ("layer_digest", "processes")
        return {"bn": bn} | {key: field for key, field in cls.model_fields.items() if key not in filled_in}

    def listed(self) -> dict[str, Any]:
        return self.model_dump() | {"bn": self.bn}

    @classmethod
    def from_user(cls, values: Mapping[str, Any]) -> Self:
        """This imports a user's layer, which reading a run never does."""
        settings = super().from_user(values)
        return settings.model_copy(update={"layer_digest": source_digest(settings.norm)})

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**with_norm(changes))
        return changed if changed.norm == self.norm else changed.model_copy(update={"layer_digest": ""})

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return {key: value for key, value in super().changes(defaults).items() if key != "layer_digest"}

    def keys_that_follow(self, varied: Collection[str]) -> list[str]:
        return ["layer_digest"] if "norm" in varied else []

    def refuse_edited_layer(self) -> None:
        if self.layer_digest and self.layer_digest != (now := source_digest(self.norm)):
            raise BadInput(
                f"The code of {self.norm} has been edited: its digest is {now}, and this run's is "
                f"{self.layer_digest}. Restore the code, or train a new run with it."
            )


class DigitSettings(NormalizedSettings):
    """Of the networks that read digits, whose variants are the normalizations."""

    variant_keys: ClassVar[tuple[str, ...]] = ("norm",)
    default_fingerprint: ClassVar[str] = MNIST_FINGERPRINT

    @property
    def variant_name(self) -> str:
        return self.norm if is_other_norm(self.norm) else "bn" if self.bn else "no-bn"

    @property
    def title(self) -> str:
        return NORM_TITLES.get(self.norm, self.norm)

    def base_command(self) -> str:
        (flag,) = spell_flags({"norm": self.norm})
        return f"{self.command} {flag}"
