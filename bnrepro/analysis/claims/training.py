"""Sections 3.3 and 3.4: what BN is said to do for training, tested on MNIST."""

from typing import Any

import numpy as np

from bnrepro.analysis.claims.measures import FIG1_PLAIN, gain, measured, per_seed
from bnrepro.analysis.curves import final_accuracy, last_value
from bnrepro.analysis.evidence import Evidence, Sample, finding
from bnrepro.analysis.groups import Group
from bnrepro.analysis.run import Run
from bnrepro.analysis.verdicts import Claim, Test

RATES = (0.03, 0.1, 0.3, 1, 3, 10, 30)
SCALES = (0.001, 0.01, 0.1, 1, 10)
TRAINS = 0.95  # the final accuracy from which a run counts as having trained
FEW_IMAGES, DROPOUT = 5000, 0.2


def accuracies(evidence: Evidence, setting: str, values: tuple[float, ...], **fixed: Any) -> Sample:
    """Final accuracy as [seed, without and with BN, value of the setting]."""
    wanted = [{"bn": bn, setting: value, **fixed} for bn in (False, True) for value in values]
    sample = per_seed(evidence.groups_at(*wanted), final_accuracy)
    sample.values = sample.values.reshape(-1, 2, len(values))
    return sample


def _jacobian(evidence: Evidence) -> Sample:
    sample = measured(evidence.mnist_pair(), "jacobian", "mean-abs-log", ("layer=2", "layer=3"))
    plain, bn = sample.values.mean(axis=2).T
    sample.values, sample.ours = plain / bn, f"Mean |ln s|: {bn.mean():.2f} with BN, {plain.mean():.2f} without."
    return sample


def _share_near_one(evidence: Evidence) -> Sample:
    def share(run: Run) -> float:
        values = np.array([each.value for each in run.findings if each.quantity == "singular-value"])
        return float(np.mean((values >= 0.5) & (values <= 2)))

    sample = per_seed(evidence.mnist_pair(), share, lambda run: finding(run, "jacobian", "mean-abs-log", "layer=2"))
    plain, bn = sample.values.T
    sample.values, sample.ours = bn, f"Without BN it is {plain.mean():.1%}."
    return sample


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


def _dropouts_gain(evidence: Evidence) -> Sample:
    sample = accuracies(evidence, "dropout", (0, DROPOUT), train_size=FEW_IMAGES)
    plain, bn = np.diff(sample.values, axis=2)[..., 0].T
    sample.values = plain - bn
    sample.ours = f"Dropout adds {100 * bn.mean():+.2f} points with BN and {100 * plain.mean():+.2f} without."
    return sample


def _gain_on_few_images(evidence: Evidence) -> Sample:
    """With Algorithm 2's statistics, so that the moving averages are not blamed on BN."""

    def accuracy(run: Run) -> float | None:
        return finding(run, "moving-average", "accuracy", "stats=population") if run.facts["bn"] else last_value(run)

    return gain(_few_images(evidence), lambda run: accuracy(run) or 0, usable=accuracy)


def _few_images(evidence: Evidence) -> list[Group]:
    return evidence.mnist_pair(train_size=FEW_IMAGES, dropout=0)


_RATE_SWEEP, _DROPOUT_SWEEP = ["bnrepro sweep learning-rate"], ["bnrepro sweep dropout"]
_JACOBIAN = [FIG1_PLAIN, "bnrepro experiment jacobian results/runs/fig1-plain"]

CLAIMS = [
    Claim(
        "jacobian",
        "3.3",
        "With BN, the singular values of the layers' Jacobians are less far from 1. The paper conjectures close to 1.",
        Test(
            "The mean |ln s| of the singular values s, without BN / with BN",
            _jacobian,
            "ratio",
            1,
            _JACOBIAN,
        ),
        controls=[
            Test(
                "With BN, the share of them between 0.5 and 2",
                _share_near_one,
                "percent",
                None,
                _JACOBIAN,
                short_name="from 0.5 to 2",
            )
        ],
        figure="jacobian",
    ),
    Claim(
        "learning-rate",
        "3.3",
        "A wider range of learning rates trains, higher ones above all.",
        Test(
            f"How many more of the rates from 0.03 to 30 end above {TRAINS:.0%} with BN",
            _rates_that_train,
            "number",
            0,
            _RATE_SWEEP,
        ),
        controls=[Test("The highest rate that does, with BN / without", _highest_rate, "ratio", 1, _RATE_SWEEP)],
        figure="learning-rate",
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
            ["bnrepro sweep initialisation"],
        ),
        figure="initialisation",
    ),
    Claim(
        "regulariser",
        "3.4",
        "BN regularises.",
        Test(
            f"Test accuracy from {FEW_IMAGES:,} training images, with BN and population statistics minus without BN",
            _gain_on_few_images,
            "points",
            0,
            [*_DROPOUT_SWEEP, "bnrepro experiment moving-average results/runs/dropout"],
        ),
        controls=[
            Test(
                "With moving averages instead",
                lambda found: gain(_few_images(found), final_accuracy),
                "points",
                0,
                _DROPOUT_SWEEP,
            )
        ],
        figure="dropout",
    ),
    Claim(
        "less-dropout",
        "3.4",
        "BN leaves dropout less to add.",
        Test(
            f"What {DROPOUT:.0%} dropout adds on {FEW_IMAGES:,} training images, without BN minus with",
            _dropouts_gain,
            "points",
            0,
            _DROPOUT_SWEEP,
        ),
        figure="dropout",
    ),
]
