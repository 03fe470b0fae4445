"""Section 3.3: BN bears higher rates, and depends less on the initial weights."""

import numpy as np

from bnrepro.claims.measures import TRAINS, accuracies
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting.sweep import accuracy_figure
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
learning_rate_figure = accuracy_figure("lr", "learning-rate", LEARNING_RATE)
initialisation_figure = accuracy_figure("init_std", "initialisation", INITIALISATION)


def _more_rates_that_train(evidence: Evidence) -> Sample:
    """Return how many more of the rates train with BN than without."""
    sample = accuracies(evidence, "lr", RATES, holdout=0)
    trains = sample.values >= TRAINS
    without_bn, with_bn = trains.sum(axis=2).T
    sample.values = (with_bn - without_bn).astype(float)
    sample.ours = f"Of {len(RATES)} rates, {with_bn.mean():g} train with BN and {without_bn.mean():g} without."
    return sample


def _highest_rate_ratio(evidence: Evidence) -> Sample:
    """Return the highest rate that trains with BN, divided by that without."""
    sample = accuracies(evidence, "lr", RATES, holdout=0)
    rates_that_train = np.where(sample.values >= TRAINS, RATES, 0)
    without_bn, with_bn = rates_that_train.max(axis=2).T
    with np.errstate(all="ignore"):
        sample.values = with_bn / without_bn
    sample.ours = f"The median is {np.median(with_bn):g} with BN and {np.median(without_bn):g} without."
    return sample


def _spread_over_scales(evidence: Evidence) -> Sample:
    """Return the range of final accuracy over the initial scales without BN, minus that with BN."""
    sample = accuracies(evidence, "init_std", SCALES)
    without_bn, with_bn = np.ptp(sample.values, axis=2).T
    sample.values = without_bn - with_bn
    sample.ours = f"The range is {100 * with_bn.mean():.1f} points with BN and {100 * without_bn.mean():.1f} without."
    return sample


CLAIMS: list[Claim] = [
    Claim(
        id="learning-rate",
        section="3.3",
        says="A wider range of learning rates trains, higher ones above all.",
        test=Test(
            f"How many more of the rates from 0.03 to 30 end above {TRAINS:.0%} with BN",
            _more_rates_that_train,
            scale="number",
            effect=0,
            needs=[LEARNING_RATE],
        ),
        controls=[
            Test(
                "The highest rate that does, with BN / without",
                _highest_rate_ratio,
                id="highest-rate",
                scale="ratio",
                effect=1,
            )
        ],
        figures=[learning_rate_figure],
    ),
    Claim(
        id="initialisation",
        section="1, 3.3",
        says="The result depends less on the scale of the initial weights.",
        test=Test(
            "The range of final accuracy over scales from 0.001 to 10, without BN minus with",
            _spread_over_scales,
            scale="points",
            effect=0,
            needs=[INITIALISATION],
        ),
        figures=[initialisation_figure],
    ),
]
