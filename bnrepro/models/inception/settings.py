"""Section 4.2: the Inception variants, each a named set of settings, at two scales."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from bnrepro.models.norms import Norm
from bnrepro.models.settings import NormalizedSettings, translate_bn
from bnrepro.settings import Checked, EvalEvery, Seed, Steps
from bnrepro.text import suggest

PAPER_BATCH = 32
CAFFE_LRN_ALPHA = 1e-4  # which goes with pixels from 0 to 255
_LEAST_PIXEL_UNIT = 1e-3
_MOST_PIXEL_UNIT = 1e4

_INCEPTION: dict[str, Any] = {
    "norm": "none",
    "activation": "relu",
    "dropout": 0.4,
    "weight_decay": 2e-4,
    "fast_decay": False,
    "lrn": True,
    "thorough_shuffle": False,
    "distortion": 1.0,
}
_SIX_CHANGES = {  # of section 4.2.1; the seventh is the rate
    "dropout": 0.0,
    "weight_decay": 4e-5,
    "fast_decay": True,
    "lrn": False,
    "thorough_shuffle": True,
    "distortion": 0.5,
}
_BN_X5 = _INCEPTION | {"norm": "batch"} | _SIX_CHANGES

VARIANTS: dict[str, dict[str, Any]] = {
    "inception": _INCEPTION,
    "bn-baseline": _INCEPTION | {"norm": "batch"},
    "bn-x5": _BN_X5,
    "bn-x30": _BN_X5,
    "bn-x5-sigmoid": _BN_X5 | {"activation": "sigmoid"},
    "inception-x5": _INCEPTION,
    "inception-sigmoid": _INCEPTION | {"activation": "sigmoid"},
}
RATE_MULTIPLES = {"bn-x5": 5, "bn-x30": 30, "bn-x5-sigmoid": 5, "inception-x5": 5}

# The rate is Inception's, of which the variants take their multiples. He's weights expect an input of about unit
# variance, which photographs have in units of 63.75. Xavier's, at the paper's rate, go with Caffe's unscaled pixels.
PRESETS: dict[str, dict[str, Any]] = {
    "small": {"width": 0.25, "image_size": 64, "lr": 0.015, "init": "he", "warmup": 300, "pixel_unit": 63.75},
    "paper": {"width": 1.0, "image_size": 224, "lr": 0.0015, "init": "xavier", "warmup": 0, "pixel_unit": 1.0},
}
# Steps, and steps between evaluations; None stands for the other variants.
# The small runs are long enough to level off, and have about 80 evaluations each, which puts a speed-up within 5%.
# The paper gives only the steps at which things happened: Inception's best, BN-Baseline's match, and BN-x30's best.
_LENGTHS: dict[str, dict[str | None, tuple[int, int]]] = {
    "small": {
        "inception": (30_000, 400),
        "inception-x5": (30_000, 400),
        "bn-baseline": (20_000, 250),
        None: (10_000, 125),
    },
    "paper": {"inception": (31_000_000, 50_000), "bn-baseline": (13_300_000, 50_000), None: (6_000_000, 50_000)},
}


def defaults_of(variant: str, preset: str) -> dict[str, Any]:
    """Return the settings that a variant has at a preset."""
    lengths = _LENGTHS[preset]
    steps, eval_every = lengths.get(variant, lengths[None])
    lr = round(PRESETS[preset]["lr"] * RATE_MULTIPLES.get(variant, 1), 6)
    return VARIANTS[variant] | PRESETS[preset] | {"lr": lr, "steps": steps, "eval_every": eval_every}


def default_lrn_alpha(norm: str, pixel_unit: float) -> float:
    """Return the alpha with which LRN acts as Caffe's does.

    LRN sums squares, so alpha follows the square of the pixels' unit. A normalization undoes the pixels' scale.
    """
    if norm != "none":
        return CAFFE_LRN_ALPHA
    return float(f"{CAFFE_LRN_ALPHA * pixel_unit**2:.12g}")


class InceptionSettings(NormalizedSettings):
    """The settings of an Inception run. One that is not given takes the value of the variant or the preset."""

    command: ClassVar[str] = "imagenet-variant"
    numerics_version: ClassVar[int] = 1
    variant_keys: ClassVar[tuple[str, ...]] = ("variant", "preset")

    variant: str = Field(description=f"One of: {', '.join(VARIANTS)}.")
    preset: Literal["small", "paper"] = Field(default="small", description="For a laptop, or at the paper's full size.")
    steps: Steps
    seed: Seed = 0
    eval_every: EvalEvery
    batch_size: int = Field(default=PAPER_BATCH, gt=0, le=4096, description="Examples a step, in each process.")
    processes: int = Field(default=1, gt=0, description="Set by torchrun. The global batch is this times batch-size.")
    norm: Norm
    activation: Literal["relu", "sigmoid"] = Field(description="The nonlinearity.")

    lr: float = Field(gt=0, le=1e30, description="Change 1: the initial learning rate.")
    dropout: float = Field(ge=0, lt=1, description="Change 2: the share dropped before the classifier.")
    weight_decay: float = Field(ge=0, le=1e30, description="Change 3: the L2 weight.")
    fast_decay: bool = Field(description="Change 4: the rate decays six times faster.")
    lrn: bool = Field(description="Change 5: local response normalization.")
    thorough_shuffle: bool = Field(description="Change 6: batches get new members every epoch.")
    distortion: float = Field(ge=0, le=2, description="Change 7: the strength of photometric distortion.")

    init: Literal["xavier", "he"] = Field(description="The variance of the initial weights.")
    init_gain: float = Field(default=1.0, gt=0, le=1e6, description="Multiplies the convolutions' initial weights.")
    warmup: int = Field(ge=0, le=10**9, description="The rate rises linearly over the first N steps.")
    initial_beta: float = Field(default=0.0, ge=-100, le=100, description="The value at which BN's beta starts.")
    per_activation_bn: bool = Field(default=False, description="Non-convolutional BN in the last hidden layers.")
    width: float = Field(gt=0, le=4, description="Channels, as a fraction of the paper's.")
    image_size: int = Field(ge=16, le=512, description="The side of the network's input, in pixels.")

    holdout: int = Field(
        default=0, ge=0, description="Keep N training images out, evenly from the classes, and evaluate on those."
    )
    decay_steps: int = Field(
        default=0, ge=0, description="Steps for a tenfold decay, in place of the preset's schedule and fast-decay."
    )
    staleness: int = Field(
        default=0,
        ge=0,
        le=1000,
        description="Apply each gradient N updates late, as asynchronous SGD does. The paper's was about 49.",
    )

    side_tower: bool = Field(default=True, description="The auxiliary classifier on module 4c, for training only.")
    pixel_unit: float = Field(
        ge=_LEAST_PIXEL_UNIT, le=_MOST_PIXEL_UNIT, description="What the centred pixels are divided by."
    )
    lrn_alpha: float = Field(
        default=CAFFE_LRN_ALPHA,
        ge=0,
        le=1e6,
        description="LRN's constant. Without a normalization, the default is multiplied by the square of pixel-unit.",
    )

    def __init__(self, **values: Any) -> None:  # tells type checkers that the variant fills in the rest
        super().__init__(**values)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults of the variant and the preset to the given settings."""
        variant = str(given.get("variant", ""))
        preset = str(given.get("preset", "small"))
        if variant not in VARIANTS:
            raise ValueError(f"There is no variant '{variant}'. {suggest(variant, VARIANTS).rstrip('.')}")
        if preset not in PRESETS:
            raise ValueError(f"There is no preset '{preset}'. {suggest(preset, PRESETS).rstrip('.')}")
        values = defaults_of(variant, preset) | translate_bn(given)
        pixel_unit = values["pixel_unit"]
        if isinstance(pixel_unit, int | float) and _LEAST_PIXEL_UNIT <= pixel_unit <= _MOST_PIXEL_UNIT:
            values.setdefault("lrn_alpha", default_lrn_alpha(values["norm"], pixel_unit))
        return values

    @model_validator(mode="after")
    def _check_bn(self) -> Self:
        if self.per_activation_bn and not self.bn:
            raise ValueError("per-activation-bn needs a variant with BN")
        if self.initial_beta and not self.bn:
            raise ValueError("initial-beta needs a variant with BN")
        return self

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"lrn_alpha": default_lrn_alpha(self.norm, self.pixel_unit)}

    def keys_that_follow(self, varied: Collection[str]) -> list[str]:
        keys = super().keys_that_follow(varied)
        has_usual_alpha = self.lrn_alpha in (CAFFE_LRN_ALPHA, default_lrn_alpha(self.norm, self.pixel_unit))
        if has_usual_alpha and ("norm" in varied or "pixel_unit" in varied):
            keys.append("lrn_alpha")
        return keys

    @property
    def variant_name(self) -> str:
        return self.variant

    @property
    def base_name(self) -> str:
        return f"{self.variant}_{self.preset}"

    def base_command(self) -> str:
        if self.preset == "paper":
            return f"{self.command} {self.variant} --preset paper"
        return f"{self.command} {self.variant}"

    @property
    def global_batch(self) -> int:
        """The examples in a step, over all processes."""
        return self.batch_size * self.processes

    @property
    def step_size(self) -> float:
        """How many of the paper's steps of 32 examples one step counts as, so that more GPUs never look faster."""
        return self.global_batch / PAPER_BATCH

    @property
    def relative_cost(self) -> float:
        return max(0.2, self.width / 0.25 * (self.image_size / 64) ** 2 * self.batch_size / 32)

    @property
    def is_light(self) -> bool:
        return self.preset == "small"

    @property
    def preset_name(self) -> str:
        return self.preset

    def describe_data(self, name: str, classes: int) -> str:
        """Describe the data and the network's scale, since a scaled-down run must never pass for ImageNet."""
        note = " (Imagenette re-encoded at 128 pixels)" if name == "imagenette-128" else ""
        return f"{name}{note}, {self.preset} preset: width {self.width:g}, {self.image_size} pixels, {classes} classes"

    def learning_rate(self, step: int, training_images: int) -> float:
        """Return the rate after `step` updates. A preset's schedule follows the examples seen, whatever the batch."""
        lr = self.lr * (step + 1) / self.warmup if step < self.warmup else self.lr
        if self.decay_steps:
            return lr * 0.1 ** (step / self.decay_steps)
        decay_speed = 6 if self.fast_decay else 1
        examples = step * self.global_batch * decay_speed
        if self.preset == "paper":
            return lr * 0.96 ** (examples // (8 * training_images))  # GoogLeNet's schedule
        return lr * 0.1 ** (examples / (30_000 * PAPER_BATCH))


class EvaluationSettings(Checked):
    """How `evaluate` looks at the validation images."""

    crops: Literal[1, 10, 144] = Field(default=1, description="Crops of each image, whose probabilities are averaged.")
    stats: Literal["population", "moving"] = Field(
        default="population", description="Algorithm 2's population statistics, or the moving averages from training."
    )
    limit: int | None = Field(default=None, gt=0, description="Take a seeded sample of this many images.")
