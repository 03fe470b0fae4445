"""BN's statistics: on other data, from small batches, and as moving averages."""

from functools import partial

from bnrepro.claims.measures import accuracies, difference_in_drops, measured
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, MOVING_AVERAGES, Experiment, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting.sweep import against
from bnrepro.runs.evidence import Evidence, Sample

BATCH_SIZE = plain_sweep(
    "batch-size", "MNIST with and without BN, over the batch size.", {"bn": BOTH, "batch_size": [2, 4, 8, 16, 60]}
)
MOVING_AVERAGE = plain_sweep(
    "moving-average", "Ten more seeds of BN at a batch of 4.", {"seed": range(5, 15)}, bn=True, batch_size=4
)
ADAPTATION = Experiment(
    "adaptation",
    "Accuracy on changed digits, before and after the statistics are recomputed.",
    suits={"norm": ["batch"]},
)
batch_size_figure = against("batch_size", "batch-size", BATCH_SIZE)
# Within this the two kinds of statistics count as equal. It is about what BN itself gains in Figure 1.
MARGIN = 0.005


def _better_statistics(evidence: Evidence, experiment: str, before: str, after: str, **settings: int) -> Sample:
    sample = measured(
        evidence.groups_at({"bn": True, "classes_per_batch": 0, "train_size": 0, **settings}),
        experiment,
        "accuracy",
        (before, after),
    )
    first, second = sample.values[:, 0].T
    sample.values, sample.ours = second - first, f"From {first.mean():.2%} to {second.mean():.2%}."
    return sample


def _adapted(shift: str, evidence: Evidence) -> Sample:
    return _better_statistics(evidence, "adaptation", f"{shift} stats=original", f"{shift} stats=recomputed")


def _population(batch_size: int, evidence: Evidence) -> Sample:
    return _better_statistics(evidence, "moving-average", "stats=moving", "stats=population", batch_size=batch_size)


def _cost_of_small_batch(evidence: Evidence) -> Sample:
    """A smaller batch also sees fewer examples, so the same drop without BN is taken off."""
    return difference_in_drops(accuracies(evidence, "batch_size", (60, 2)), ("without", "with BN"))


CLAIMS: list[Claim] = [
    Claim(
        "adaptation",
        "5",
        "Recomputing the population statistics alone adapts a network to shifted data (posed as future work).",
        Test(
            "The accuracy that recomputed statistics gain on digits with thickened strokes",
            partial(_adapted, "thickened"),
            "points",
            0,
            ADAPTATION.on(FIG1_PLAIN),
        ),
        controls=[Test("On digits with a tenth of their pixels flipped", partial(_adapted, "speckled"), "points", 0)],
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
            [BATCH_SIZE],
        ),
        figures=[batch_size_figure],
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
            MARGIN,
            MOVING_AVERAGES.on(BATCH_SIZE, MOVING_AVERAGE),
        ),
        controls=[Test("At the paper's batch of 60", partial(_population, 60), "points", MARGIN)],
        is_papers_result=False,
    ),
]
