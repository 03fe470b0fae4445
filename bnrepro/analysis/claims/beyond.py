"""Not the paper's results: what it posed as future work, and limits of BN that were found later."""

from functools import partial

import numpy as np

from bnrepro.analysis.claims.measures import FIG1, measured
from bnrepro.analysis.claims.training import accuracies
from bnrepro.analysis.evidence import Evidence, Sample
from bnrepro.analysis.verdicts import Claim, Test

_ADAPTATION = [FIG1, "bnrepro experiment adaptation results/runs/fig1"]
_BATCH_SWEEP = ["bnrepro sweep batch-size"]
_MOVING = [*_BATCH_SWEEP, "bnrepro experiment moving-average"]


def _better_statistics(evidence: Evidence, experiment: str, before: str, after: str, **settings: int) -> Sample:
    sample = measured(evidence.cells({"bn": True, **settings}), experiment, "accuracy", (before, after))
    first, second = sample.values[:, 0].T
    sample.values, sample.ours = second - first, f"From {first.mean():.2%} to {second.mean():.2%}."
    return sample


def _adapted(shift: str, evidence: Evidence) -> Sample:
    return _better_statistics(evidence, "adaptation", f"{shift} stats=original", f"{shift} stats=recomputed")


def _population(batch_size: int, evidence: Evidence) -> Sample:
    return _better_statistics(evidence, "moving-average", "stats=moving", "stats=population", batch_size=batch_size)


def _cost_of_small_batch(evidence: Evidence) -> Sample:
    """A smaller batch also sees fewer examples, so the same drop without BN is taken off."""
    sample = accuracies(evidence, "batch_size", (2, 60))
    plain, bn = np.diff(sample.values, axis=2)[..., 0].T
    sample.values = bn - plain
    sample.ours = f"The drop is {100 * bn.mean():.2f} points with BN and {100 * plain.mean():.2f} without."
    return sample


CLAIMS = [
    Claim(
        "adaptation",
        "5",
        "Recomputing the population statistics alone adapts a network to shifted data (posed as future work).",
        Test(
            "The accuracy that this gains on digits with thickened strokes",
            partial(_adapted, "thickened"),
            "points",
            0,
            _ADAPTATION,
        ),
        controls=[
            Test(
                "On digits with a tenth of their pixels flipped",
                partial(_adapted, "speckled"),
                "points",
                0,
                _ADAPTATION,
            )
        ],
        is_papers_result=False,
    ),
    Claim(
        "small-batch",
        "known limit",
        "With BN, accuracy falls as the batch gets small.",
        Test(
            "The drop in final accuracy from a batch of 60 to 2, with BN minus without",
            _cost_of_small_batch,
            "points",
            0,
            _BATCH_SWEEP,
        ),
        figure="batch-size",
        is_papers_result=False,
    ),
    Claim(
        "moving-average",
        "known limit",
        "Moving averages can differ from the population statistics, at a cost in accuracy.",
        Test(
            "Accuracy with population statistics minus with moving averages, at a batch of 4",
            partial(_population, 4),
            "points",
            0,
            _MOVING,
        ),
        controls=[Test("At the paper's batch of 60", partial(_population, 60), "points", 0, _MOVING)],
        is_papers_result=False,
    ),
]
