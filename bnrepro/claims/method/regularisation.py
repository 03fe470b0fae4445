"""Section 3.4: BN as a regulariser."""

from typing import Any

import numpy as np

from bnrepro.claims.measures import accuracies, gain, require_learning
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, MOVING_AVERAGES, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.plotting.sweep import accuracy_figure
from bnrepro.runs.curves import final_accuracy, last_value, smoothed
from bnrepro.runs.evidence import Evidence, Sample, Undecided, measured_value, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

FEW_IMAGES = 5000
DROPOUT_SHARE = 0.2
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
dropout_figure = accuracy_figure("dropout", "dropout", DROPOUT)


def _dropouts_gain(evidence: Evidence) -> Sample:
    """Return the accuracy that dropout adds without BN, minus what it adds with BN."""
    sample = accuracies(evidence, "dropout", (0, DROPOUT_SHARE), train_size=FEW_IMAGES)
    without_dropout = sample.values[:, :, 0]
    with_dropout = sample.values[:, :, 1]
    without_bn, with_bn = (with_dropout - without_dropout).T
    sample.values = without_bn - with_bn
    sample.ours = (
        f"Dropout adds {100 * with_bn.mean():+z.2f} points with BN and {100 * without_bn.mean():+z.2f} without."
    )
    return sample


def _gain_on_few_images(evidence: Evidence) -> Sample:
    """Return BN's gain with Algorithm 2's statistics, so that the moving averages are not blamed on BN."""
    return gain(_pair_on_few_images(evidence), _population_accuracy, usable=lambda run: _population_accuracy(run) != 0)


def _population_accuracy(run: Run) -> float:
    """Return the final accuracy, with population statistics if the run has BN. It is 0 where that was not measured."""
    if run.facts["norm"] != "batch":
        return last_value(run)
    accuracy = measured_value(run, MOVING_AVERAGES.name, "accuracy", "stats=population")
    return 0 if accuracy is None else accuracy


def _pair_on_few_images(evidence: Evidence, **settings: Any) -> list[Group]:
    return evidence.mnist_pair(train_size=FEW_IMAGES, dropout=0, **settings)


def _gain_at_equal_loss(evidence: Evidence) -> Sample:
    """Return BN's gain in test accuracy at the lowest training loss that both networks reach."""
    groups = evidence.mnist_pair()
    seeds, notes = paired(groups)
    gains = []
    for without_bn, with_bn in seeds:
        losses = [without_bn.curve("train_loss"), with_bn.curve("train_loss")]
        if any(loss.empty for loss in losses):
            raise Undecided(f"On seed {without_bn.settings.seed}, a run ended before it logged a training loss.")
        shared_loss = max(loss.min() for loss in losses)
        gains.append(_accuracy_at_loss(with_bn, shared_loss) - _accuracy_at_loss(without_bn, shared_loss))
    require_learning(groups)
    return Sample(np.array(gains), groups, notes=notes)


def _accuracy_at_loss(run: Run, loss: float) -> float:
    """Return the smoothed test accuracy at the step where the training loss first falls to `loss`."""
    has_fallen = run.curve("train_loss") <= loss
    first_step = has_fallen.idxmax()
    return smoothed(run)[first_step]


def _gain_from_noise(evidence: Evidence) -> Sample:
    groups = evidence.groups_at(
        {"norm": "batch", "train_size": FEW_IMAGES}, {"norm": "ghost", "train_size": FEW_IMAGES}
    )
    return gain(groups, final_accuracy)


def _gain_from_removing_dropout(evidence: Evidence) -> Sample:
    groups = evidence.groups_at(
        {"bn": True, "train_size": FEW_IMAGES, "dropout": DROPOUT_SHARE},
        {"bn": True, "train_size": FEW_IMAGES, "dropout": 0},
    )
    return gain(groups, final_accuracy)


CLAIMS: list[Claim] = [
    Claim(
        id="regulariser",
        section="3.4",
        says="BN regularises, the paper says. If so, it should test higher after training on few images.",
        test=Test(
            f"Test accuracy from {FEW_IMAGES:,} training images, with BN and population statistics minus without BN",
            _gain_on_few_images,
            scale="points",
            effect=0,
            needs=MOVING_AVERAGES.on(DROPOUT),
        ),
        controls=[
            Test(
                "With moving averages instead",
                lambda evidence: gain(_pair_on_few_images(evidence), final_accuracy),
                id="moving-averages",
                scale="points",
                effect=0,
                needs=[DROPOUT],
            ),
            Test(
                f"With moving averages, from initial weights of {SMALLER_SCALE}",
                lambda evidence: gain(_pair_on_few_images(evidence, init_std=SMALLER_SCALE), final_accuracy),
                id="smaller-weights",
                scale="points",
                effect=0,
                needs=[FEW_IMAGES_SMALLER],
                is_alternative=True,
            ),
            Test(
                "From all the images, at equal training loss",
                _gain_at_equal_loss,
                id="equal-loss",
                scale="points",
                effect=0,
                needs=[FIG1_PLAIN],
                is_alternative=True,
            ),
            Test(
                "The noise alone: Ghost BN, on slices of 15, minus BN",
                _gain_from_noise,
                id="noise-alone",
                scale="points",
                effect=0,
                needs=[GHOST],
                is_alternative=True,
            ),
        ],
        figures=[dropout_figure],
    ),
    Claim(
        id="less-dropout",
        section="3.4",
        says="BN leaves dropout less to add.",
        test=Test(
            f"What {DROPOUT_SHARE:.0%} dropout adds on {FEW_IMAGES:,} training images, without BN minus with",
            _dropouts_gain,
            scale="points",
            effect=0,
            needs=[DROPOUT],
        ),
        controls=[
            Test(
                "The paper goes further, and removes it: with BN, accuracy without dropout minus with",
                _gain_from_removing_dropout,
                id="removable",
                scale="points",
                effect=-REMOVABLE,
                is_alternative=True,
            )
        ],
        figures=[dropout_figure],
    ),
]
