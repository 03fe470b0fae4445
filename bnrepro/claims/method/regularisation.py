"""Section 3.4: BN as a regulariser."""

from typing import Any

import numpy as np

from bnrepro.claims.measures import accuracies, gain
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, MOVING_AVERAGES, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.plotting.sweep import against
from bnrepro.runs.curves import final_accuracy, last_value, smoothed
from bnrepro.runs.evidence import Evidence, Sample, Undecided, finding, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

FEW_IMAGES, DROPOUT_SHARE = 5000, 0.2
DROPOUT = plain_sweep(
    "dropout",
    "MNIST with and without BN and dropout, on few enough images to overfit.",
    {"bn": BOTH, "dropout": [0, DROPOUT_SHARE]},
    train_size=FEW_IMAGES,
)
SMALLER_SCALE = PRESETS["paper"]["init_std"]
FEW_IMAGES_SMALLER = plain_sweep(
    "few-images",
    "The same few images, from smaller weights.",
    {"bn": BOTH},
    train_size=FEW_IMAGES,
    init_std=SMALLER_SCALE,
)
GHOST = plain_sweep(
    "ghost", "BN, and Ghost BN's noisier statistics.", {"norm": ["batch", "ghost"]}, train_size=FEW_IMAGES, steps=10_000
)
REMOVABLE = 0.005  # dropout that adds less than this can be left out
dropout_figure = against("dropout", "dropout", DROPOUT)


def _dropouts_gain(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "dropout", (0, DROPOUT_SHARE), train_size=FEW_IMAGES)
    plain, bn = np.diff(sample.values, axis=2)[..., 0].T
    sample.values = plain - bn
    sample.ours = f"Dropout adds {100 * bn.mean():+z.2f} points with BN and {100 * plain.mean():+z.2f} without."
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


def _few_images(evidence: Evidence, **settings: Any) -> list[Group]:
    return evidence.mnist_pair(train_size=FEW_IMAGES, dropout=0, **settings)


def _gain_at_equal_loss(evidence: Evidence) -> Sample:
    """Each network's test accuracy where its training loss first falls to the higher of their two lowest."""
    seeds, notes = paired(groups := evidence.mnist_pair())
    gains = []
    for runs in seeds:
        losses = [run.curve("train_loss") for run in runs]
        if any(loss.empty for loss in losses):
            raise Undecided(f"On seed {runs[0].settings.seed}, a run ended before it logged a training loss.")
        shared = max(loss.min() for loss in losses)
        plain, bn = (smoothed(run)[(loss <= shared).idxmax()] for run, loss in zip(runs, losses, strict=True))
        gains.append(bn - plain)
    return Sample(np.array(gains), groups, notes=notes)


def _gain_from_noise(evidence: Evidence) -> Sample:
    return gain(
        evidence.groups_at(*({"norm": norm, "train_size": FEW_IMAGES} for norm in ("batch", "ghost"))), final_accuracy
    )


def _without_dropout(evidence: Evidence) -> Sample:
    wanted = ({"bn": True, "train_size": FEW_IMAGES, "dropout": share} for share in (DROPOUT_SHARE, 0))
    return gain(evidence.groups_at(*wanted), final_accuracy)


CLAIMS: list[Claim] = [
    Claim(
        "regulariser",
        "3.4",
        "BN regularises, so that a network learns more from few images.",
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
            ),
            Test(
                f"With moving averages, from initial weights of {SMALLER_SCALE}",
                lambda found: gain(_few_images(found, init_std=SMALLER_SCALE), final_accuracy),
                "points",
                0,
                [FEW_IMAGES_SMALLER],
                short_name="smaller weights",
            ),
            Test(
                "From all the images, at equal training loss",
                _gain_at_equal_loss,
                "points",
                0,
                [FIG1_PLAIN],
                short_name="at equal loss",
            ),
            Test(
                "The noise alone: Ghost BN, on slices of 15, minus BN",
                _gain_from_noise,
                "points",
                0,
                [GHOST],
                short_name="noise alone",
            ),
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
        controls=[
            Test(
                "The paper goes further, and removes it: with BN, accuracy without dropout minus with",
                _without_dropout,
                "points",
                -REMOVABLE,
                short_name="can be removed",
            )
        ],
        figures=[dropout_figure],
    ),
]
