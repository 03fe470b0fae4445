"""Section 4.1: the MNIST network, and the ways in which it can be varied."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from bnrepro.models.norms import NORMS, Norm
from bnrepro.models.settings import DigitSettings
from bnrepro.settings import EvalEvery, Seed, Steps
from bnrepro.text import suggest

# The paper's network.
HIDDEN_LAYERS = 3
HIDDEN_UNITS = 100

# The largest network that can be asked for.
DEEPEST = 100
WIDEST = 4096
MOST_UNITS = 20_000

# With percentiles="training", the nonlinearities' inputs on the latest batches are kept in a pool of at most this size.
POOLED_BATCHES = 500
MOST_POOLED_VALUES = 50_000_000

PRESETS: dict[str, dict[str, Any]] = {
    # A fit to the curves of Figure 1(a), by the sweep fig1-fit. The paper states neither number.
    "paper": {"lr": 0.12, "init_std": 0.05, "percentiles": "training"},
    "plain": {"lr": 0.1, "init_std": 0.1, "percentiles": "test"},
    # Each network's best rate on held-out images, by the sweep learning-rate-holdout.
    "tuned": {"lr": 3.0, "init_std": 0.1, "percentiles": "test"},
}
# What the fused engine's kernels implement. A norm or a setting that you add goes to torch until it is listed here.
_FUSED_NORMS = ("none", "batch", "layer", "group", "renorm", "ghost", "centre", "scale", "fixed")
_FUSED_SETTINGS = (
    *("steps", "seed", "lr", "init_std", "init", "batch_size", "engine", "optimizer", "weight_decay"),
    *("depth", "width", "activation", "placement", "affine", "dropout", "noise", "noise_every"),
    *("train_size", "holdout", "classes_per_batch"),
    *("eval_every", "unit", "all_layers", "percentiles", "gradients"),
)
# For forecasts, as multiples of a default step in the fused engine.
_STEPS_AN_EVALUATION = 110
_TORCHS_COST = 8
_USUAL_RATES = {"momentum": 0.01, "adagrad": 0.01, "adam": 0.001}


def _preset_values(preset: str, optimizer: object) -> dict[str, Any]:
    """Return the values that a preset fills in. Its rate is for plain SGD: other optimizers get their usual one."""
    values = dict(PRESETS[preset])
    if str(optimizer) in _USUAL_RATES:
        values["lr"] = _USUAL_RATES[str(optimizer)]
    return values


def _nearest_preset(values: dict[str, Any]) -> str:
    """Return the preset from which the fewest of these values differ. In a tie, the percentiles decide.

    A preset only fills in values and is not stored, so the values have to say which it was.
    """

    def distance(preset: str) -> tuple[int, bool]:
        filled_in = _preset_values(preset, values.get("optimizer"))
        differing = [key for key, value in filled_in.items() if values[key] != value]
        return len(differing), "percentiles" in differing

    return min(PRESETS, key=distance)


class MnistSettings(DigitSettings):
    """Everything that decides what a run of `train-mnist` computes."""

    command: ClassVar[str] = "train-mnist"
    numerics_version: ClassVar[int] = 1
    incidental_keys: ClassVar[tuple[str, ...]] = ("all_layers", "engine", "gradients")
    takes_fixed_norm: ClassVar[bool] = True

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
        default="fused", description="Compiled kernels, or plain PyTorch. Your own layer always gets PyTorch."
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
    init: Literal["gaussian", "data"] = Field(
        default="gaussian",
        description="data shifts and scales the drawn weights, so that each hidden unit's input starts standardized.",
    )
    weight_decay: float = Field(
        default=0.0, ge=0, le=1e30, description="So many times each weight is added to its gradient."
    )

    def __init__(self, **values: Any) -> None:  # tells type checkers that the preset fills in the rest
        super().__init__(**values)

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        preset = str(given.get("preset", "paper"))
        if preset not in PRESETS:
            raise ValueError(f"There is no preset '{preset}'. {suggest(preset, PRESETS).rstrip('.')}")
        values = _preset_values(preset, given.get("optimizer")) | given
        values["preset"] = _nearest_preset(values)
        return values

    @model_validator(mode="after")
    def _refuse_bad_combinations(self) -> Self:
        if self.noise and not self.bn:
            raise ValueError("noise is added after BN, so it needs --bn")
        if self.noise_every > 1 and not self.noise:
            raise ValueError("noise-every needs some noise")
        if self.noise and self.placement == "after":
            raise ValueError("noise goes between BN and the nonlinearity, so it needs placement before")
        if self.norm == "none" and (self.placement == "after" or not self.affine):
            raise ValueError("placement and affine need a normalization: add --bn or --norm")
        if self.norm != "none" and self.init == "data":
            raise ValueError("init data takes the place of a normalization, so leave out --bn or --norm")
        if self.norm not in NORMS and not self.affine:
            raise ValueError("your own layer decides whether it has a gamma and beta, so leave out no-affine")
        if self.unit >= self.width:
            raise ValueError(f"unit is {self.unit}, but should be less than the width, {self.width}")
        if self.depth * self.width > MOST_UNITS:
            raise ValueError(f"depth times width should be at most {MOST_UNITS:,}")
        if self.classes_per_batch > self.batch_size:
            raise ValueError("classes-per-batch should be at most the batch-size")
        return self

    def defaults(self) -> dict[str, Any]:
        # A tuned run counts as a plain one at another rate, so that it keeps its place in a sweep of rates.
        preset = "paper" if self.is_fitted else "plain"
        return super().defaults() | _preset_values(preset, self.optimizer)

    @property
    def is_fitted(self) -> bool:
        """Whether the preset is the one that was fitted to the paper's Figure 1."""
        return self.preset == "paper"

    def has_preset(self, name: str) -> bool:
        if name == "plain" and self.percentiles == "test":  # at any rate, and so also when tuned
            return True
        return name == self.preset

    def base_command(self) -> str:
        command = super().base_command()
        return command if self.is_fitted else f"{command} --preset plain"

    def without_norm(self) -> Self:
        """Return the same settings with no normalization, and with none of those that need one."""
        return self.replace(norm="none", noise=0.0, placement="before", affine=True)

    @property
    def base_name(self) -> str:
        name = f"mnist-{self.variant_name}"
        return name if self.is_fitted else f"{name}_plain"

    @property
    def preset_name(self) -> str:
        return self.preset

    @property
    def relative_cost(self) -> float:
        relative_width = self.width / HIDDEN_UNITS
        first_layer = 0.4 * relative_width
        later_layers = 0.3 * (self.depth - 1) * relative_width**2
        network = first_layer + later_layers  # which is 1 at the defaults
        step = network * (0.15 + 0.85 * self.batch_size / 60)
        if self.dropout:
            step *= 1.9
        if self.optimizer != "sgd" or self.weight_decay or self.noise:
            step *= 1.3
        evaluations = (2 if self.noise else 1) * _STEPS_AN_EVALUATION * network / self.eval_every
        return (step + evaluations) * (_TORCHS_COST if self.needs_torch else 1)

    @property
    def needs_torch(self) -> bool:
        """Whether the run asks for the torch engine, or for something that the fused one lacks."""
        is_covered = self.norm in _FUSED_NORMS and all(key in _FUSED_SETTINGS for key in self.changes())
        return self.engine == "torch" or not is_covered

    @property
    def logged_layers(self) -> range:
        """The hidden layers whose percentiles are logged, counted from 1."""
        first = 1 if self.all_layers else self.depth
        return range(first, self.depth + 1)

    @property
    def pooled_batches(self) -> int:
        """How many of the latest training batches a row's percentiles are taken over. 0 means the test images."""
        if self.percentiles != "training":
            return 0
        values_a_batch = self.batch_size * self.width * len(self.logged_layers)
        batches_that_fit = max(1, MOST_POOLED_VALUES // values_a_batch)
        return min(POOLED_BATCHES, self.eval_every, batches_that_fit)

    @property
    def has_bias(self) -> bool:
        """Whether the hidden layers have a bias. BN cancels one that comes just before it (section 3.2)."""
        is_bn_or_a_part = self.norm in ("batch", "centre", "scale", "fixed")
        return not (is_bn_or_a_part and self.placement == "before")

    def norm_name(self, layer: int) -> str:
        """Return the name of a hidden layer's norm in the torch network. Layers are counted from 1."""
        follows = "linear" if self.placement == "before" else "nonlinearity"
        suffix = "bn" if self.bn else "norm"
        return f"{follows}{layer}_{suffix}"


def papers_name(name: str) -> str:
    """Return a checkpoint's name for one of the torch network's tensors. BN's go by the paper's names."""
    return name.replace("_bn.weight", "_bn.gamma").replace("_bn.bias", "_bn.beta")
