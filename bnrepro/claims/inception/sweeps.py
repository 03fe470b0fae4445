"""The shipped sweeps of Inception."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bnrepro import paper
from bnrepro.claims.needs import SEEDS
from bnrepro.models.inception.settings import PRESETS, RATE_MULTIPLES, VARIANTS, InceptionSettings
from bnrepro.sweeps.grid import Sweep

_THREE_SEEDS = {"seed": range(3)}


def _sweep(name: str, purpose: str, grid: Mapping[str, Sequence[Any]], **settings: Any) -> Sweep:
    """In fp32, which every machine has."""
    return Sweep(name, purpose, settings | {"precision": "fp32"}, grid, InceptionSettings.command)


FIG3 = _sweep("fig3", "Figure 3's five variants, on one seed.", {"variant": list(paper.FIGURE_3)})
INCEPTION = _sweep(
    "inception",
    "The paper's five variants, and Inception with sigmoids.",
    {"seed": SEEDS, "variant": [*paper.FIGURE_3, "inception-sigmoid"]},
)
INCEPTION_X5 = _sweep(
    "inception-x5",
    "Inception at five times its rate, for as long as Inception trains: does it diverge?",
    {"seed": range(6)},
    variant="inception-x5",
)
INCEPTION_SHUFFLING = _sweep(
    "inception-shuffling",
    "BN-x5 with batches that keep their members.",
    _THREE_SEEDS,
    variant="bn-x5",
    thorough_shuffle=False,
)
INCEPTION_LOW_RATE = _sweep(
    "inception-low-rate",
    "Inception at a base rate of 0.005, a third of the preset's.",
    _THREE_SEEDS,
    variant="inception",
    lr=0.005,
)
INCEPTION_LOW_RATE_X5 = _sweep(
    "inception-low-rate-x5", "BN-x5 at five times a base rate of 0.005.", _THREE_SEEDS, variant="bn-x5", lr=0.025
)


class UndoneChange(NamedTuple):
    """One of the seven changes of section 4.2.1, and the sweep of BN-x5 without it."""

    title: str
    setting: str
    sweep: Sweep

    def undone_value(self, bn_x5: Mapping[str, Any]) -> Any:
        """Inception's value of the setting, beside a BN-x5 with these settings."""
        if self.setting == "lr":
            return float(f"{bn_x5['lr'] / RATE_MULTIPLES['bn-x5']:.12g}")
        return VARIANTS["inception"][self.setting]


def _undone(title: str, setting: str, name: str) -> UndoneChange:
    inception = VARIANTS["inception"] | PRESETS["small"]
    purpose = f"BN-x5 with Inception's {name.replace('-', ' ')}."
    sweep = _sweep(f"undo-{name}", purpose, _THREE_SEEDS, variant="bn-x5", **{setting: inception[setting]})
    return UndoneChange(title, setting, sweep)


UNDONE_CHANGES = [
    _undone("Five times the rate", "lr", "rate"),
    _undone("No dropout", "dropout", "dropout"),
    _undone("Less weight decay", "weight_decay", "weight-decay"),
    _undone("Faster decay of the rate", "fast_decay", "schedule"),
    _undone("No LRN", "lrn", "lrn"),
    UndoneChange("Thorough shuffling", "thorough_shuffle", INCEPTION_SHUFFLING),
    _undone("Less distortion", "distortion", "distortion"),
]
