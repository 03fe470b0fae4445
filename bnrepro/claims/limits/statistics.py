"""BN's statistics: on other data, from small batches, and as moving averages."""

from functools import partial

from bnrepro.claims.measures import accuracies, extra_drop_with_bn, measured
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, MOVING_AVERAGES, Experiment, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting.sweep import accuracy_figure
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
batch_size_figure = accuracy_figure("batch_size", "batch-size", BATCH_SIZE)
# Within this the two kinds of statistics count as equal. It is about what BN itself gains in Figure 1.
MARGIN = 0.005


def _gain_from_statistics(
    evidence: Evidence, experiment: Experiment, before: str, after: str, **settings: int
) -> Sample:
    """Return the accuracy that an experiment found under the condition `after`, minus that under `before`."""
    groups = evidence.groups_at({"bn": True, "classes_per_batch": 0, "train_size": 0, **settings})
    sample = measured(groups, experiment.name, "accuracy", conditions=(before, after))
    accuracy_before, accuracy_after = sample.values[:, 0].T
    sample.values = accuracy_after - accuracy_before
    sample.ours = f"From {accuracy_before.mean():.2%} to {accuracy_after.mean():.2%}."
    return sample


def _gain_from_adapting(shift: str, evidence: Evidence) -> Sample:
    return _gain_from_statistics(
        evidence, ADAPTATION, before=f"{shift} stats=original", after=f"{shift} stats=recomputed"
    )


def _gain_from_population(evidence: Evidence, batch_size: int) -> Sample:
    return _gain_from_statistics(
        evidence, MOVING_AVERAGES, before="stats=moving", after="stats=population", batch_size=batch_size
    )


def _cost_of_small_batch(evidence: Evidence) -> Sample:
    """Return BN's drop from a batch of 60 to 2, minus the same drop without BN.

    That one is taken off because a smaller batch also sees fewer examples.
    """
    return extra_drop_with_bn(accuracies(evidence, "batch_size", (60, 2)))


CLAIMS: list[Claim] = [
    Claim(
        id="adaptation",
        section="5",
        says="Recomputing the population statistics alone adapts a network to shifted data (posed as future work).",
        test=Test(
            "The accuracy that recomputed statistics gain on digits with thickened strokes",
            partial(_gain_from_adapting, "thickened"),
            scale="points",
            effect=0,
            needs=ADAPTATION.on(FIG1_PLAIN),
        ),
        controls=[
            Test(
                "On digits with a tenth of their pixels flipped",
                partial(_gain_from_adapting, "speckled"),
                id="speckled",
                scale="points",
                effect=0,
            )
        ],
        is_papers_result=False,
    ),
    Claim(
        id="small-batch",
        section="known limit",
        says="With BN, accuracy falls as the batch gets small.",
        test=Test(
            "The drop in final accuracy from a batch of 60 to 2, with BN minus without",
            _cost_of_small_batch,
            scale="points",
            effect=0,
            needs=[BATCH_SIZE],
        ),
        figures=[batch_size_figure],
        is_papers_result=False,
    ),
    Claim(
        id="moving-average",
        section="known limit",
        says="Moving averages can differ from the population statistics, at a cost in accuracy.",
        test=Test(
            "Accuracy with population statistics minus with moving averages, at a batch of 4",
            partial(_gain_from_population, batch_size=4),
            scale="points",
            effect=MARGIN,
            needs=MOVING_AVERAGES.on(BATCH_SIZE, MOVING_AVERAGE),
        ),
        controls=[
            Test(
                "At the paper's batch of 60",
                partial(_gain_from_population, batch_size=60),
                id="batch-60",
                scale="points",
                effect=MARGIN,
            )
        ],
        is_papers_result=False,
    ),
]
