"""Section 3: the reasons that the paper gives for building BN as it does."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from bnrepro.claims.measures import (
    HELD_OUT,
    TRAINS,
    alone,
    at_best_rates,
    drift_ratio,
    gain,
    has_activations,
    ratio,
)
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.runs.curves import final_accuracy, last_value
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

SCALE_AND_SHIFT = plain_sweep(
    "scale-and-shift", "BN with gamma and beta, and without.", {"affine": [True, False]}, steps=10_000, bn=True
)
ADAGRAD = plain_sweep(
    "adagrad", "MNIST with and without BN, trained by Adagrad.", {"bn": BOTH}, steps=10_000, optimizer="adagrad"
)
PLACEMENT = plain_sweep(
    "placement", "BN before the nonlinearity, and after it.", {"placement": ["before", "after"]}, steps=10_000, bn=True
)

PLACEMENT_RATES = (0.03, 0.1, 0.3, 1, 3, 10)
_BOTH_SIDES: dict[str, Sequence[Any]] = {"placement": ["before", "after"]}
PLACEMENT_HOLDOUT = plain_sweep(
    "placement-holdout",
    "Both placements over the rate, judged on held-out training images.",
    _BOTH_SIDES | {"lr": PLACEMENT_RATES, "seed": range(3)},
    bn=True,
    steps=10_000,
    holdout=HELD_OUT,
)
PLACEMENT_TUNED = plain_sweep(
    "placement-tuned",
    "The same rates, judged on the test images.",
    _BOTH_SIDES | {"lr": PLACEMENT_RATES},
    bn=True,
    steps=10_000,
)


def _bn_with(setting: str, values: tuple[object, object], evidence: Evidence) -> list[Group]:
    return evidence.groups_at(*({"bn": True, setting: value} for value in values))


_after_and_before = partial(_bn_with, "placement", ("after", "before"))
_fixed_and_learned = partial(_bn_with, "affine", (False, True))


def _at_own_best_rates(evidence: Evidence) -> list[Group]:
    sides = [{"bn": True, "placement": side} for side in ("after", "before")]
    return at_best_rates(evidence, sides, PLACEMENT_RATES)


def _final_spread(run: Run) -> float:
    last = run.activations[run.activations["step"] == run.last_step]
    return float((last["p85"] - last["p15"]).median())


def _with_adagrad(evidence: Evidence) -> Sample:
    return alone(evidence.groups_at({"bn": True, "optimizer": "adagrad"}), final_accuracy)


CLAIMS: list[Claim] = [
    Claim(
        "scale-and-shift",
        "3",
        "Without gamma and beta, a sigmoid is held near its linear part, and the network can represent less.",
        Test(
            "Final training loss without gamma and beta / with them",
            lambda evidence: ratio(_fixed_and_learned(evidence), partial(last_value, column="train_loss")),
            "ratio",
            1,
            [SCALE_AND_SHIFT],
        ),
        controls=[
            Test(
                "The spread of a sigmoid's input, p85 - p15, with them / without",
                lambda evidence: ratio(_fixed_and_learned(evidence)[::-1], _final_spread, has_activations),
                "ratio",
                1,
            ),
            Test(
                "Final accuracy with them minus without",
                lambda evidence: gain(_fixed_and_learned(evidence), final_accuracy),
                "points",
                0,
            ),
        ],
    ),
    Claim(
        "adagrad",
        "3.1",
        "A network with BN trains with SGD's variants too, such as Adagrad.",
        Test("Final accuracy with BN and Adagrad", _with_adagrad, "percent", TRAINS, [ADAGRAD]),
        controls=[
            Test(
                "That minus Adagrad's without BN",
                lambda evidence: gain(evidence.mnist_pair(optimizer="adagrad"), final_accuracy),
                "points",
                0,
            )
        ],
    ),
    Claim(
        "placement",
        "3.2",
        "Normalizing Wu + b, before the nonlinearity, gives a stabler distribution than normalizing the input u.",
        Test(
            "Relative drift of a sigmoid's input with BN after the nonlinearity / before it",
            lambda evidence: drift_ratio(_after_and_before(evidence)),
            "ratio",
            1,
            [PLACEMENT],
        ),
        controls=[
            Test(
                "Final accuracy with BN before minus after, each at its own best rate",
                lambda evidence: gain(_at_own_best_rates(evidence), final_accuracy),
                "points",
                None,
                [PLACEMENT_HOLDOUT, PLACEMENT_TUNED],
            )
        ],
    ),
]
