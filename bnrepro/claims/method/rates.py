"""Section 3.3: BN bears higher rates, and depends less on the initial weights."""

import numpy as np

from bnrepro.claims.measures import TRAINS, accuracies
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting.sweep import against
from bnrepro.runs.evidence import Evidence, Sample

RATES = (0.03, 0.1, 0.3, 1, 3, 10, 30)
SCALES = (0.001, 0.01, 0.1, 1, 10)
LEARNING_RATE = plain_sweep(
    "learning-rate", "MNIST with and without BN, over the learning rate.", {"bn": BOTH, "lr": RATES}
)
INITIALISATION = plain_sweep(
    "initialisation",
    "MNIST with and without BN, over the scale of the initial weights.",
    {"bn": BOTH, "init_std": SCALES},
)
learning_rate_figure = against("lr", "learning-rate", LEARNING_RATE)
initialisation_figure = against("init_std", "initialisation", INITIALISATION)


def _rates_that_train(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "lr", RATES, holdout=0)
    plain, bn = (sample.values >= TRAINS).sum(axis=2).T
    sample.values = (bn - plain).astype(float)
    sample.ours = f"Of {len(RATES)} rates, {bn.mean():g} train with BN and {plain.mean():g} without."
    return sample


def _highest_rate(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "lr", RATES, holdout=0)
    plain, bn = ((sample.values >= TRAINS) * RATES).max(axis=2).T
    with np.errstate(all="ignore"):
        sample.values = bn / plain
    sample.ours = f"The median is {np.median(bn):g} with BN and {np.median(plain):g} without."
    return sample


def _spread_over_scales(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "init_std", SCALES)
    plain, bn = np.ptp(sample.values, axis=2).T
    sample.values = plain - bn
    sample.ours = f"The range is {100 * bn.mean():.1f} points with BN and {100 * plain.mean():.1f} without."
    return sample


CLAIMS: list[Claim] = [
    Claim(
        "learning-rate",
        "3.3",
        "A wider range of learning rates trains, higher ones above all.",
        Test(
            f"How many more of the rates from 0.03 to 30 end above {TRAINS:.0%} with BN",
            _rates_that_train,
            "number",
            0,
            [LEARNING_RATE],
        ),
        controls=[Test("The highest rate that does, with BN / without", _highest_rate, "ratio", 1)],
        figures=[learning_rate_figure],
    ),
    Claim(
        "initialisation",
        "1, 3.3",
        "The result depends less on the scale of the initial weights.",
        Test(
            "The range of final accuracy over scales from 0.001 to 10, without BN minus with",
            _spread_over_scales,
            "points",
            0,
            [INITIALISATION],
        ),
        figures=[initialisation_figure],
    ),
]
