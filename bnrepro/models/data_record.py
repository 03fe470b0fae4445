"""What a run records of its data."""

from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from bnrepro.text import printable

if TYPE_CHECKING:
    from bnrepro.data.digits.images import Digits


class DataRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str
    path: str | None = None
    classes: int = Field(gt=0)
    training_images: int
    evaluated_images: int
    skipped_images: int = 0
    skipped: list[str] = []  # the first hundred, relative to the path
    is_imagenette: bool = False  # it has Imagenette's ten classes, so the paper's target suits it

    @field_validator("name")
    @classmethod
    def _as_text(cls, name: str) -> str:
        """A folder's name need not be UTF-8, nor free of control codes."""
        return printable(name)

    @classmethod
    def of_digits(cls, digits: "Digits", training_images: int, evaluated_images: int) -> Self:
        return cls(
            name=digits.name,
            fingerprint=digits.fingerprint,
            path=str(digits.folder) if digits.folder else None,
            classes=digits.classes,
            training_images=training_images,
            evaluated_images=evaluated_images,
        )
