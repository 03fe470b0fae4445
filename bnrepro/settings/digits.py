"""What the networks that read digits share: their variants are the normalizations."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from bnrepro.settings.base import spell_flags
from bnrepro.settings.normalized import NormalizedSettings
from bnrepro.settings.norms import NORM_TITLES, is_other_norm, with_norm

MNIST_FINGERPRINT = "866f1af0cdc4e73c"  # of the official data, which is the default


class DigitSettings(NormalizedSettings):
    variant_keys: ClassVar[tuple[str, ...]] = ("bn", "norm")
    default_fingerprint: ClassVar[str] = MNIST_FINGERPRINT

    if TYPE_CHECKING:  # a subclass declares them, in the place that its folders' names need
        bn: bool = False
        norm: str = "none"

    @model_validator(mode="before")
    @classmethod
    def _settle_norm(cls, given: dict[str, Any]) -> dict[str, Any]:
        return with_norm(given)

    @property
    def variant_name(self) -> str:
        return self.norm if is_other_norm(self.norm) else "bn" if self.bn else "no-bn"

    @property
    def title(self) -> str:
        return NORM_TITLES.get(self.norm, self.norm)

    def base_command(self) -> str:
        (flag,) = spell_flags({"norm": self.norm} if is_other_norm(self.norm) else {"bn": self.bn})
        return f"{self.command} {flag}"
