"""Section 4.1: the MNIST network, and the ways in which it can be varied."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from bnrepro.models.norms import NORM_TITLES, Norm
from bnrepro.models.settings import DigitSettings
from bnrepro.settings import EvalEvery, Seed, Steps, is_other_norm
from bnrepro.text import suggest

HIDDEN_LAYERS, HIDDEN_UNITS = 3, 100  # the paper's
DEEPEST, WIDEST, MOST_UNITS = 100, 4096, 20_000
POOLED_BATCHES, MOST_POOLED_VALUES = 500, 50_000_000

PRESETS: dict[str, dict[str, Any]] = {
    # A fit to the curves of Figure 1(a), by the sweep fig1-fit. The paper states neither number.
    "paper": {"lr": 0.12, "init_std": 0.05, "percentiles": "training"},
    "plain": {"lr": 0.1, "init_std": 0.1, "percentiles": "test"},
    # Each network's best rate on held-out images, by the sweep learning-rate-holdout.
    "tuned": {"lr": 3.0, "init_std": 0.1, "percentiles": "test"},
}
# The fused engine takes any value of these settings. Of the others it takes only the default, and BN.
_FUSED_TAKES = (
    *("steps", "seed", "lr", "init_std", "batch_size", "engine", "depth", "activation"),
    *("dropout", "noise", "noise_every", "train_size", "holdout", "classes_per_batch"),
    *("eval_every", "unit", "all_layers", "percentiles", "gradients"),
)
_USUAL_RATES = {"momentum": 0.01, "adagrad": 0.01, "adam": 0.001}


def _values_of(preset: str, optimizer: object) -> dict[str, Any]:
    """A preset's rate is for plain SGD alone."""
    return PRESETS[preset] | {"lr": _USUAL_RATES.get(str(optimizer), PRESETS[preset]["lr"])}


def _nearest_preset(values: dict[str, Any]) -> str:
    """A preset only fills in values, so the values say which it was. In a tie, the percentiles decide."""

    def distance(preset: str) -> tuple[int, bool]:
        differs = {key: values[key] != value for key, value in _values_of(preset, values.get("optimizer")).items()}
        return sum(differs.values()), differs["percentiles"]

    return min(PRESETS, key=distance)


class MnistSettings(DigitSettings):
    command: ClassVar[str] = "train-mnist"
    numerics_version: ClassVar[int] = 1
    incidental_keys: ClassVar[tuple[str, ...]] = ("all_layers", "engine", "gradients")

    preset: Literal["paper", "plain", "tuned"] = Field(
        default="paper",
        exclude=True,
        description="Fills in lr, init-std and percentiles. paper is fitted to the paper's Figure 1. "
        "plain is 0.1, 0.1 and test. tuned is plain at the best rate, 3.",
    )
    norm: Norm = "none"
    steps: Steps = 50_000
    seed: Seed = 0
    lr: float = Field(
        gt=0,
        le=1e30,
        description="The learning rate. Default: the preset's for SGD, 0.01 for momentum and Adagrad, 0.001 for Adam.",
    )
    init_std: float = Field(ge=0, le=1e30, description="The standard deviation of the initial weights.")
    batch_size: int = Field(default=60, gt=0, le=60_000, description="Examples a step.")
    eval_every: EvalEvery = 500
    engine: Literal["fused", "torch"] = Field(
        default="fused", description="Compiled kernels where they cover the settings, or always plain PyTorch."
    )
    unit: int = Field(default=0, ge=0, description="The unit whose percentiles go into metrics.csv.")
    all_layers: bool = Field(default=False, description="Log the percentiles of every hidden layer, not only the last.")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="The share of hidden units dropped while training.")
    noise: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="The size of noise after BN, which changes each unit's mean and variance.",
    )
    noise_every: int = Field(
        default=1, gt=0, description="Steps between two draws of the noise. It glides from one to the next."
    )
    train_size: int = Field(default=0, ge=0, description="Train on N images only. 0 takes them all.")
    holdout: int = Field(default=0, ge=0, description="Keep N training images out, and evaluate on them instead.")
    depth: int = Field(default=HIDDEN_LAYERS, ge=1, le=DEEPEST, description="Hidden layers.")
    width: int = Field(default=HIDDEN_UNITS, ge=1, le=WIDEST, description="Units in each hidden layer.")
    activation: Literal["sigmoid", "tanh", "relu"] = Field(default="sigmoid", description="The nonlinearity.")
    optimizer: Literal["sgd", "momentum", "adagrad", "adam"] = Field(
        default="sgd", description="Plain SGD, SGD with a momentum of 0.9, Adagrad or Adam."
    )
    placement: Literal["before", "after"] = Field(
        default="before", description="The normalization's side of the nonlinearity."
    )
    affine: bool = Field(default=True, description="The normalization learns gamma and beta.")
    classes_per_batch: int = Field(default=0, ge=0, description="Draw each batch from N classes only. 0 is any.")
    percentiles: Literal["test", "training"] = Field(
        description=f"Over the test images, or the training batches since the last row ({POOLED_BATCHES} at most).",
    )
    gradients: bool = Field(default=False, description="Log each layer's gradient norm and saturation.")

    def __init__(self, **values: Any) -> None:  # tells type checkers that the preset fills in the rest
        super().__init__(**values)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        if (preset := str(given.get("preset", "paper"))) not in PRESETS:
            raise ValueError(f"There is no preset '{preset}'. {suggest(preset, PRESETS).rstrip('.')}")
        values = _values_of(preset, given.get("optimizer")) | given
        return values | {"preset": _nearest_preset(values)}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        faults = {
            "noise is added after BN, so it needs --bn": self.noise and not self.bn,
            "noise-every needs some noise": self.noise_every > 1 and not self.noise,
            "noise goes between BN and the nonlinearity, so it needs placement before": (
                self.noise and self.placement == "after"
            ),
            "placement and affine need a normalization: add --bn or --norm": (
                self.norm == "none" and (self.placement == "after" or not self.affine)
            ),
            "your own layer decides whether it has a gamma and beta, so leave out no-affine": (
                self.norm not in NORM_TITLES and not self.affine
            ),
            f"unit is {self.unit}, but should be less than the width, {self.width}": self.unit >= self.width,
            f"depth times width should be at most {MOST_UNITS:,}": self.depth * self.width > MOST_UNITS,
            "classes-per-batch should be at most the batch-size": self.classes_per_batch > self.batch_size,
        }
        for fault, found in faults.items():
            if found:
                raise ValueError(fault)
        return self

    def defaults(self) -> dict[str, Any]:
        """A tuned run counts as a plain one at another rate, so that it keeps its place in a sweep of rates."""
        return super().defaults() | _values_of("paper" if self.is_fitted else "plain", self.optimizer)

    @property
    def is_fitted(self) -> bool:
        return self.preset == "paper"

    def has_preset(self, name: str) -> bool:
        return name == self.preset or (name == "plain" and self.percentiles == "test")

    def base_command(self) -> str:
        return super().base_command() + ("" if self.is_fitted else " --preset plain")

    def without_norm(self) -> Self:
        return self.replace(norm="none", noise=0.0, placement="before", affine=True)

    @property
    def base_name(self) -> str:
        return f"mnist-{self.variant_name}" + ("" if self.is_fitted else "_plain")

    @property
    def preset_name(self) -> str:
        return self.preset

    @property
    def relative_cost(self) -> float:
        in_torch = self.engine == "torch" or self.beyond_the_fused_engine
        return self.depth / HIDDEN_LAYERS * (8 if in_torch else 0.25 + self.batch_size / 80)

    @property
    def beyond_the_fused_engine(self) -> dict[str, Any]:
        """The settings that its kernels do not cover."""
        uncovered = {key: value for key, value in self.changes().items() if key not in _FUSED_TAKES}
        return ({"norm": self.norm} if is_other_norm(self.norm) else {}) | uncovered

    @property
    def logged_layers(self) -> range:
        """Counted from 1."""
        return range(1 if self.all_layers else self.depth, self.depth + 1)

    @property
    def pooled_batches(self) -> int:
        """The latest training batches that a row's percentiles are taken over. Of large ones, as many as fit."""
        fitting = max(1, MOST_POOLED_VALUES // (self.batch_size * self.width * len(self.logged_layers)))
        return min(POOLED_BATCHES, self.eval_every, fitting) if self.percentiles == "training" else 0

    @property
    def has_bias(self) -> bool:
        """Whether the hidden layers do. BN cancels a bias that comes just before it (section 3.2)."""
        return not (self.bn and self.placement == "before")
