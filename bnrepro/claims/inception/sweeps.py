"""The shipped sweeps of Inception."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bnrepro import paper
from bnrepro.claims.needs import SEEDS
from bnrepro.models.inception.settings import PRESETS, RATE_MULTIPLES, VARIANTS, InceptionSettings, defaults_of
from bnrepro.sweeps.grid import Sweep

_THREE_SEEDS = {"seed": range(3)}


def _sweep(name: str, purpose: str, grid: Mapping[str, Sequence[Any]], **settings: Any) -> Sweep:
    """Declare a sweep of Inception in fp32, which every machine has."""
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

STALEST = 9  # the paper's 49 is too much for runs as short as ours
STALE_BASE_RATE = 0.0015  # which scripts/choose_stale_rates.py chose, at a staleness of 3 and of 9
_EVALUATIONS = 80  # a run, as in Figure 3
_PAIR = ("inception", "bn-x5")


def _late_gradient_case(variant: str) -> dict[str, Any]:
    """Return a variant's rate and schedule for late gradients. It trains twice as long as in Figure 3."""
    usual = defaults_of(variant, "small")
    steps = 2 * usual["steps"]
    return {
        "variant": variant,
        "lr": round(STALE_BASE_RATE * RATE_MULTIPLES.get(variant, 1), 6),
        "steps": steps,
        "decay_steps": 10_000 if usual["fast_decay"] else 60_000,
        "eval_every": steps // _EVALUATIONS,
    }


def _late_gradient_sweep(name: str, purpose: str, variants: Iterable[str], staleness: int) -> Sweep:
    sweep = _sweep(name, purpose, _THREE_SEEDS, staleness=staleness)
    return replace(sweep, cases=[_late_gradient_case(variant) for variant in variants])


STALE_3 = _late_gradient_sweep("stale-3", "Inception and BN-x5, with gradients 3 updates late.", _PAIR, staleness=3)
STALE_9 = _late_gradient_sweep(
    "stale-9", "Figure 3's five variants, with gradients 9 updates late.", paper.FIGURE_3, staleness=STALEST
)
STALE_CONTROL = _late_gradient_sweep(
    "stale-control", "Inception and BN-x5 as in stale-9, but with no gradient late.", _PAIR, staleness=0
)
STALE_X5 = _sweep(
    "stale-x5",
    "Inception at five times its rate, with gradients 9 updates late: does it diverge?",
    {"seed": range(6)},
    **_late_gradient_case("inception-x5") | {"staleness": STALEST, "steps": 10_000, "eval_every": 500},
)


class UndoneChange(NamedTuple):
    """One of the seven changes of section 4.2.1, and the sweep of BN-x5 without it."""

    title: str
    setting: str
    sweep: Sweep

    def undone_value(self, bn_x5: Mapping[str, Any]) -> Any:
        """Return the value that the setting has in Inception, beside a BN-x5 with these settings."""
        if self.setting == "lr":
            base_rate = bn_x5["lr"] / RATE_MULTIPLES["bn-x5"]
            return float(f"{base_rate:.12g}")  # without the division's rounding error, so that it equals a run's
        return VARIANTS["inception"][self.setting]


def _undone(title: str, setting: str, name: str) -> UndoneChange:
    """Declare a change with its sweep, `undo-NAME`, in which BN-x5 has Inception's value of the setting."""
    inception = VARIANTS["inception"] | PRESETS["small"]
    purpose = f"BN-x5 with Inception's {name.replace('-', ' ')}."
    sweep = _sweep(f"undo-{name}", purpose, _THREE_SEEDS, variant="bn-x5", **{setting: inception[setting]})
    return UndoneChange(title, setting, sweep)


UNDONE_CHANGES = [
    _undone("Five times the rate", setting="lr", name="rate"),
    _undone("No dropout", setting="dropout", name="dropout"),
    _undone("Less weight decay", setting="weight_decay", name="weight-decay"),
    _undone("Faster decay of the rate", setting="fast_decay", name="schedule"),
    _undone("No LRN", setting="lrn", name="lrn"),
    UndoneChange("Thorough shuffling", setting="thorough_shuffle", sweep=INCEPTION_SHUFFLING),
    _undone("Less distortion", setting="distortion", name="distortion"),
]
