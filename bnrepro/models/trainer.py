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
_EARLY_ROWS = (50, 100, 200)  # steps that get a row in metrics.csv, whatever `eval_every` is
PERCENTILES = (15, 50, 85)
PERCENTILE_COLUMNS = [f"p{percent}" for percent in PERCENTILES]
QUANTILE_PERCENTS = (1, *range(5, 100, 5), 99)
QUANTILE_COLUMNS = [f"p{percent}" for percent in QUANTILE_PERCENTS]


class DataRecord(BaseModel):
    """What a run records of the data that it was trained on."""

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
    def _make_printable(cls, name: str) -> str:
        return printable(name)  # a folder's name need not be UTF-8, nor free of control codes

    @classmethod
    def of_digits(cls, digits: "Digits", training_images: int, evaluated_images: int) -> Self:
        """Return the record of a run that trains on so many of these digits, and evaluates on so many."""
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
    """What one evaluation on the held-out images found."""

    accuracy: float
    loss: float
    columns: dict[str, float] = field(default_factory=dict)  # the rest of the row in metrics.csv
    percentiles: dict[int, np.ndarray] = field(default_factory=dict)  # for each layer, [unit, percentile]
    quantiles: np.ndarray | None = None  # of one unit's input, at QUANTILE_PERCENTS
    gradients: np.ndarray | None = None  # [hidden layer, (gradient norm, saturated share)]


class Trainer(Protocol):
    """A network with its data and its optimizer, as the loop drives it."""

    stride: int  # the most steps to ask for at once. They take well under a second, since signals wait for them
    execution: dict[str, str | int]  # how it computes: the device, the precision and so on

    def advance(self, step: int, count: int) -> np.ndarray:
        """Take `count` steps, after `step` earlier ones, and return each one's training loss."""

    def measure(self, step: int) -> Measurement:
        """Evaluate the network, without changing anything that training depends on."""

    def state(self) -> State:
        """Return the arrays that a checkpoint must hold for training to go on exactly."""

    def restore(self, state: State) -> None:
        """Load the arrays that `state` returned."""

    def close(self) -> None:
        """Give back what the trainer holds, such as threads and workers."""


class ProcessGroup:
    """The processes that train one run. This base class is a single process."""

    rank = 0
    size = 1
    gradient_group: Any = None  # torch's group for what lies on the device. None is its default one

    def as_leader(self, action: Callable[[], T]) -> T:
        """Have the first process act, and give its result or its error to all."""
        return action()

    def maximum(self, value: int) -> int:
        """Return the largest of the processes' values."""
        return value

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the processes' arrays."""
        return values


class Training(NamedTuple):
    """A run that has been checked, and can start."""

    data: DataRecord
    make_trainer: Callable[[], Trainer]
    processes: ProcessGroup = ProcessGroup()


def percentiles_of(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """Return the percentiles along the last axis, or NaN where any value is not finite.

    They are those of `np.percentile`, whose selection takes several times as long as NumPy's sort.
    """
    ordered = np.sort(values)
    ranks = (values.shape[-1] - 1) * np.array(percents) / 100
    below = ordered[..., np.floor(ranks).astype(int)].astype(float)
    above = ordered[..., np.ceil(ranks).astype(int)].astype(float)
    interpolated = below + (ranks % 1) * (above - below)
    extremes = ordered[..., [0, -1]]  # infinities and NaN sort to the ends
    all_finite = np.isfinite(extremes).all(axis=-1, keepdims=True)
    return np.where(all_finite, interpolated, np.nan)


def next_row(step: int, settings: Settings) -> int:
    """Return the first step after this one that gets a row."""
    next_regular = (step // settings.eval_every + 1) * settings.eval_every
    early_ahead = [row for row in _EARLY_ROWS if row > step]
    return min(next_regular, settings.steps, *early_ahead)


def latest_row(step: int, settings: Settings) -> int:
    """Return the last step up to this one that gets a row, however long the run is."""
    latest_regular = step - step % settings.eval_every
    early_behind = [row for row in _EARLY_ROWS if row <= step]
    return max([latest_regular, *early_behind])


def rows_until(step: int, settings: Settings, early: bool = True) -> set[int]:
    """Return the steps up to this one that get a row, however long the run is. `early` includes the early rows."""
    rows = set(range(0, step + 1, settings.eval_every))
    if early:
        rows.update(row for row in _EARLY_ROWS if row <= step)
    return rows
