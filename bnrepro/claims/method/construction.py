"""Section 3: the reasons that the paper gives for building BN as it does."""

from functools import partial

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
_AFTER_AND_BEFORE = [{"bn": True, "placement": "after"}, {"bn": True, "placement": "before"}]
PLACEMENT_HOLDOUT = plain_sweep(
    "placement-holdout",
    "Both placements over the rate, judged on held-out training images.",
    {"placement": ["before", "after"], "lr": PLACEMENT_RATES, "seed": range(3)},
    bn=True,
    steps=10_000,
    holdout=HELD_OUT,
)
PLACEMENT_TUNED = plain_sweep(
    "placement-tuned",
    "The same rates, judged on the test images.",
    {"placement": ["before", "after"], "lr": PLACEMENT_RATES},
    bn=True,
    steps=10_000,
)


def _learned_and_fixed(evidence: Evidence) -> tuple[Group, Group]:
    """Return BN's groups with gamma and beta, and without."""
    fixed, learned = evidence.groups_at({"bn": True, "affine": False}, {"bn": True, "affine": True})
    return learned, fixed


def _loss_ratio(evidence: Evidence) -> Sample:
    """Return the final training loss without gamma and beta, divided by that with them."""
    learned, fixed = _learned_and_fixed(evidence)
    return ratio([fixed, learned], partial(last_value, column="train_loss"))


def _spread_ratio(evidence: Evidence) -> Sample:
    """Return the spread of a sigmoid's input with gamma and beta, divided by that without them."""
    learned, fixed = _learned_and_fixed(evidence)
    return ratio([learned, fixed], _final_spread, has_activations)


def _gain_from_gamma_and_beta(evidence: Evidence) -> Sample:
    learned, fixed = _learned_and_fixed(evidence)
    return gain([fixed, learned], final_accuracy)


def _final_spread(run: Run) -> float:
    """Return p85 - p15 of a sigmoid's input at the last step, as the median over the units."""
    last = run.activations[run.activations["step"] == run.last_step]
    return float((last["p85"] - last["p15"]).median())


def _accuracy_with_adagrad(evidence: Evidence) -> Sample:
    return alone(evidence.groups_at({"bn": True, "optimizer": "adagrad"}), final_accuracy)


CLAIMS: list[Claim] = [
    Claim(
        id="scale-and-shift",
        section="3",
        says="Without gamma and beta, a sigmoid is held near its linear part, and the network can represent less.",
        test=Test(
            "Final training loss without gamma and beta / with them",
            _loss_ratio,
            scale="ratio",
            effect=1,
            needs=[SCALE_AND_SHIFT],
        ),
        controls=[
            Test(
                "The spread of a sigmoid's input, p85 - p15, with them / without",
                _spread_ratio,
                id="spread",
                scale="ratio",
                effect=1,
            ),
            Test(
                "Final accuracy with them minus without",
                _gain_from_gamma_and_beta,
                id="accuracy",
                scale="points",
                effect=0,
            ),
        ],
    ),
    Claim(
        id="adagrad",
        section="3.1",
        says="A network with BN trains with SGD's variants too, such as Adagrad.",
        test=Test(
            "Final accuracy with BN and Adagrad",
            _accuracy_with_adagrad,
            scale="percent",
            effect=TRAINS,
            needs=[ADAGRAD],
        ),
        controls=[
            Test(
                "That minus Adagrad's without BN",
                lambda evidence: gain(evidence.mnist_pair(optimizer="adagrad"), final_accuracy),
                id="gain",
                scale="points",
                effect=0,
            )
        ],
    ),
    Claim(
        id="placement",
        section="3.2",
        says="Normalizing Wu + b, before the nonlinearity, gives a stabler distribution than normalizing the input u.",
        test=Test(
            "Relative drift of a sigmoid's input with BN after the nonlinearity / before it",
            lambda evidence: drift_ratio(evidence.groups_at(*_AFTER_AND_BEFORE)),
            scale="ratio",
            effect=1,
            needs=[PLACEMENT],
        ),
        controls=[
            Test(
                "Final accuracy with BN before minus after, each at its own best rate",
                lambda evidence: gain(at_best_rates(evidence, _AFTER_AND_BEFORE, PLACEMENT_RATES), final_accuracy),
                id="tuned-accuracy",
                scale="points",
                effect=None,
                needs=[PLACEMENT_HOLDOUT, PLACEMENT_TUNED],
            )
        ],
    ),
]
