"""What the loop needs from a trainer: its data's record, its measurements, and the steps that get a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from bnrepro.settings import Settings
from bnrepro.text import printable

if TYPE_CHECKING:
    from bnrepro.data.digits.images import Digits

T = TypeVar("T")
State = dict[str, np.ndarray]
# Arrays whose names start so hold what a trainer has gathered for its next row, and vary in shape.
POOLED = "pooled_"

MOST_SKIPPED_NAMED = 100
_EARLY_ROWS = (50, 100, 200)
PERCENTILES = (15, 50, 85)
PERCENTILE_COLUMNS = [f"p{percent}" for percent in PERCENTILES]
QUANTILE_PERCENTS = (1, *range(5, 100, 5), 99)
QUANTILE_COLUMNS = [f"p{percent}" for percent in QUANTILE_PERCENTS]


class DataRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str
    path: str | None = None
    classes: int = Field(gt=0)
    training_images: int
    evaluated_images: int
    skipped_images: int = 0
    skipped: list[str] = []  # the first of them, relative to the path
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
            skipped_images=len(digits.skipped),
            skipped=list(digits.skipped[:MOST_SKIPPED_NAMED]),
        )


@dataclass(frozen=True)
class Measurement:
    """A network on the held-out images."""

    accuracy: float
    loss: float
    columns: dict[str, float] = field(default_factory=dict)  # the rest of the row in metrics.csv
    percentiles: dict[int, np.ndarray] = field(default_factory=dict)  # for each layer, [unit, percentile]
    quantiles: np.ndarray | None = None  # of one unit's input, at QUANTILE_PERCENTS
    gradients: np.ndarray | None = None  # [hidden layer, (gradient norm, saturated share)]


class Trainer(Protocol):
    stride: int  # steps that take well under a second: signals wait for them
    execution: dict[str, str | int]

    def advance(self, step: int, count: int) -> np.ndarray:
        """Take `count` steps, after `step` earlier ones, and return each one's training loss."""

    def measure(self, step: int) -> Measurement:
        """Changes nothing that training depends on."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...

    def close(self) -> None: ...


class ProcessGroup:
    """The processes that train one run. This one is alone."""

    rank = 0
    size = 1
    gradient_group: Any = None  # torch's group for what lies on the device. None is its default one

    def as_leader(self, action: Callable[[], T]) -> T:
        """Have the first process act, and give its result or its error to all."""
        return action()

    def maximum(self, value: int) -> int:
        return value

    def total(self, values: np.ndarray) -> np.ndarray:
        return values


class Training(NamedTuple):
    """A run that has been checked, and can start."""

    data: DataRecord
    make_trainer: Callable[[], Trainer]
    processes: ProcessGroup = ProcessGroup()


def percentiles_of(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """As `np.percentile` along the last axis, whose selection takes several times as long as NumPy's sort."""
    ordered, places = np.sort(values), (values.shape[-1] - 1) * np.array(percents) / 100
    below, above = (ordered[..., rounded(places).astype(int)].astype(float) for rounded in (np.floor, np.ceil))
    finite = np.isfinite(ordered[..., [0, -1]]).all(axis=-1, keepdims=True)
    return np.where(finite, below + places % 1 * (above - below), np.nan)


def next_row(step: int, settings: Settings) -> int:
    """The first step after this one that gets a row."""
    regular = (step // settings.eval_every + 1) * settings.eval_every
    return min(regular, settings.steps, *(early for early in _EARLY_ROWS if early > step))


def latest_row(step: int, settings: Settings) -> int:
    """The last step up to this one that gets a row, however long the run is."""
    return max([step - step % settings.eval_every, *(early for early in _EARLY_ROWS if early <= step)])


def rows_until(step: int, settings: Settings, early: bool = True) -> set[int]:
    """The steps up to this one that get a row, however long the run is."""
    return {*range(0, step + 1, settings.eval_every), *(row for row in _EARLY_ROWS if early and row <= step)}
