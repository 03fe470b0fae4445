"""Section 3.4: BN as a regulariser."""

import numpy as np

from bnrepro.claims.measures import accuracies, gain
from bnrepro.claims.needs import BOTH, MOVING_AVERAGES, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting.sweep import against
from bnrepro.runs.curves import final_accuracy, last_value
from bnrepro.runs.evidence import Evidence, Sample, finding
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

FEW_IMAGES, DROPOUT_SHARE = 5000, 0.2
DROPOUT = plain_sweep(
    "dropout",
    "MNIST with and without BN and dropout, on few enough images to overfit.",
    {"bn": BOTH, "dropout": [0, DROPOUT_SHARE]},
    train_size=FEW_IMAGES,
)
dropout_figure = against("dropout", "dropout", DROPOUT)


def _dropouts_gain(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "dropout", (0, DROPOUT_SHARE), train_size=FEW_IMAGES)
    plain, bn = np.diff(sample.values, axis=2)[..., 0].T
    sample.values = plain - bn
    sample.ours = f"Dropout adds {100 * bn.mean():+.2f} points with BN and {100 * plain.mean():+.2f} without."
    return sample


def _gain_on_few_images(evidence: Evidence) -> Sample:
    """With Algorithm 2's statistics, so that the moving averages are not blamed on BN."""

    def accuracy(run: Run) -> float | None:
        return (
            finding(run, "moving-average", "accuracy", "stats=population")
            if run.facts["norm"] == "batch"
            else last_value(run)
        )

    return gain(_few_images(evidence), lambda run: accuracy(run) or 0, usable=accuracy)


def _few_images(evidence: Evidence) -> list[Group]:
    return evidence.mnist_pair(train_size=FEW_IMAGES, dropout=0)


CLAIMS = [
    Claim(
        "regulariser",
        "3.4",
        "BN regularises.",
        Test(
            f"Test accuracy from {FEW_IMAGES:,} training images, with BN and population statistics minus without BN",
            _gain_on_few_images,
            "points",
            0,
            MOVING_AVERAGES.on(DROPOUT),
        ),
        controls=[
            Test(
                "With moving averages instead",
                lambda found: gain(_few_images(found), final_accuracy),
                "points",
                0,
                [DROPOUT],
            )
        ],
        figures=[dropout_figure],
    ),
    Claim(
        "less-dropout",
        "3.4",
        "BN leaves dropout less to add.",
        Test(
            f"What {DROPOUT_SHARE:.0%} dropout adds on {FEW_IMAGES:,} training images, without BN minus with",
            _dropouts_gain,
            "points",
            0,
            [DROPOUT],
        ),
        figures=[dropout_figure],
    ),
]
