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


def translate_bn(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values with `bn` translated into `norm`. Refuse a `bn` and a `norm` that disagree."""
    values = dict(given)
    bn = values.pop("bn", None)
    if bn is None:
        return values
    if not isinstance(bn, bool):
        raise ValueError(f"bn is {bn!r:.60}, but should be true or false")
    norm = values.setdefault("norm", NORM_OF_BN[bn])
    norm_is_bn = norm == "batch"
    if norm_is_bn != bn:
        raise ValueError(f"bn is {spell(bn)}, but norm is {norm}. Keep one")
    return values


class NormalizedSettings(Settings):
    """The settings of a network whose normalization --norm or --bn chooses."""

    takes_fixed_norm: ClassVar[bool] = False  # its trainer has to measure that norm's statistics

    # Training fills it in, so it is no flag. It is empty for a built-in norm, and where the code is not known.
    layer_digest: str = Field(default="", description="A digest of the source of your own layer.")

    if TYPE_CHECKING:  # a subclass declares these, in the places that its folders' names need
        norm: str = "none"
        batch_size: int = 0

    @model_validator(mode="before")
    @classmethod
    def _translate_bn(cls, given: dict[str, Any]) -> dict[str, Any]:
        return translate_bn(given)

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.norm in NORMS and NORMS[self.norm].uses_batch and self.batch_size < 2:
            raise ValueError("BN needs a batch-size of at least 2, to have a variance")
        return self

    @model_validator(mode="after")
    def _check_fixed_norm(self) -> Self:
        if self.norm == "fixed" and not self.takes_fixed_norm:
            raise ValueError("only train-mnist takes the norm fixed")
        return self

    @property
    def bn(self) -> bool:
        """Whether the norm is plain batch normalization."""
        return self.norm == "batch"

    @classmethod
    def user_fields(cls) -> dict[str, FieldInfo]:
        bn = FieldInfo(annotation=bool, description="With batch normalization, or with no normalization.")
        set_by_training = ("layer_digest", "processes")
        fields = {key: field for key, field in cls.model_fields.items() if key not in set_by_training}
        return {"bn": bn} | fields

    def listed(self) -> dict[str, Any]:
        return self.model_dump() | {"bn": self.bn}

    @classmethod
    def from_user(cls, values: Mapping[str, Any]) -> Self:
        """Parse the settings, and record the digest of a user's layer.

        This imports the layer, which reading a run never does.
        """
        settings = super().from_user(values)
        return settings.model_copy(update={"layer_digest": source_digest(settings.norm)})

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**translate_bn(changes))
        if changed.norm == self.norm:
            return changed
        return changed.model_copy(update={"layer_digest": ""})  # the digest was the former layer's

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return {key: value for key, value in super().changes(defaults).items() if key != "layer_digest"}

    def keys_that_follow(self, varied: Collection[str]) -> list[str]:
        return ["layer_digest"] if "norm" in varied else []

    def refuse_edited_layer(self) -> None:
        """Refuse to go on if the code of the user's layer is no longer what this run recorded."""
        if not self.layer_digest:
            return
        current_digest = source_digest(self.norm)
        if current_digest != self.layer_digest:
            raise BadInput(
                f"The code of {self.norm} has been edited: its digest is {current_digest}, and this run's is "
                f"{self.layer_digest}. Restore the code, or train a new run with it."
            )


class DigitSettings(NormalizedSettings):
    """The settings of a network that reads digits. Its variants are the normalizations."""

    variant_keys: ClassVar[tuple[str, ...]] = ("norm",)
    default_fingerprint: ClassVar[str] = MNIST_FINGERPRINT

    @property
    def variant_name(self) -> str:
        if is_other_norm(self.norm):
            return self.norm
        return "bn" if self.bn else "no-bn"

    @property
    def title(self) -> str:
        return NORM_TITLES.get(self.norm, self.norm)

    def base_command(self) -> str:
        (flag,) = spell_flags({"norm": self.norm})
        return f"{self.command} {flag}"
