"""Batches that are small or have few classes, and the normalizations that later papers offer for them."""

import itertools
from functools import partial

import numpy as np

from bnrepro.claims.measures import extra_drop_with_bn, gain, measured, per_seed
from bnrepro.claims.needs import BOTH, Experiment, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.norms import NORM_TITLES
from bnrepro.plotting.choice import NothingToDraw, logged_groups
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.sweep import draw_against
from bnrepro.runs.choosing import choose, families, plain_preset_first
from bnrepro.runs.curves import final_accuracy
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.settings import is_other_norm

REMEDIES = ("layer", "group", "renorm")
FEW_CLASSES = 2
BATCH_DEPENDENCE = plain_sweep(
    "batch-dependence",
    "MNIST with and without BN, on batches of any classes and of two.",
    {"bn": BOTH, "classes_per_batch": [0, 2]},
    steps=10_000,
)
NORMS_SWEEP = plain_sweep(
    "norms",
    "The normalizations, over the batch size.",
    {"norm": ["none", "batch", "layer", "group", "renorm"], "batch_size": [2, 8, 60]},
    steps=10_000,
)
OWN_BATCH = Experiment(
    "own-batch", "Accuracy in test batches that are made up like the training batches.", suits={"norm": ["batch"]}
)


def _cost_of_few_classes(evidence: Evidence) -> Sample:
    groups = evidence.groups_at(
        {"bn": False, "classes_per_batch": 0},
        {"bn": False, "classes_per_batch": FEW_CLASSES},
        {"bn": True, "classes_per_batch": 0},
        {"bn": True, "classes_per_batch": FEW_CLASSES},
    )
    return extra_drop_with_bn(per_seed(groups, final_accuracy))


def _leans_on_its_batch(evidence: Evidence) -> Sample:
    """Return the accuracy in test batches of few classes, with their own statistics, minus that of images alone."""
    groups = evidence.groups_at({"bn": True, "classes_per_batch": FEW_CLASSES})
    sample = measured(groups, OWN_BATCH.name, "accuracy", conditions=("alone", "in-batch"))
    by_itself, in_batch = sample.values[:, 0].T
    sample.values = in_batch - by_itself
    sample.ours = f"{in_batch.mean():.2%} in such batches, {by_itself.mean():.2%} alone."
    return sample


def _share_of_drop_avoided(remedies: tuple[str, ...], evidence: Evidence) -> Sample:
    """Return the share of BN's drop from a batch of 60 to 2 that the worst of these normalizations avoids."""
    norms = ("batch", *remedies)
    wanted = [{"norm": norm, "batch_size": size} for norm, size in itertools.product(norms, (60, 2))]
    sample = per_seed(evidence.groups_at(*wanted), final_accuracy)
    at_60 = sample.values[:, 0::2]
    at_2 = sample.values[:, 1::2]
    drops = at_60 - at_2  # [seed, norm]
    bn_drop = drops[:, 0]
    worst_remedys_drop = drops[:, 1:].max(axis=1)
    # If BN's runs diverged at both sizes, it has no drop. The share is then undefined, which the verdict says.
    with np.errstate(divide="ignore", invalid="ignore"):
        sample.values = 1 - worst_remedys_drop / bn_drop
    mean_drops = drops.mean(axis=0)
    listed = "; ".join(f"{NORM_TITLES[norm]} {100 * drop:.1f}" for norm, drop in zip(norms, mean_drops, strict=True))
    sample.ours = f"The drop in points: {listed}."
    return sample


def _gain_over_no_norm(norm: str, evidence: Evidence) -> Sample:
    groups = evidence.groups_at({"norm": "none", "batch_size": 2}, {"norm": norm, "batch_size": 2})
    return gain(groups, final_accuracy)


def _avoids_drop_control(norm: str) -> Test:
    title = NORM_TITLES[norm]
    return Test(
        f"{title} alone",
        partial(_share_of_drop_avoided, (norm,)),
        id=f"{norm}-alone",
        scale="percent",
        effect=0.5,
        is_alternative=True,
    )


def _beats_no_norm_control(norm: str) -> Test:
    return Test(
        f"At a batch of 2, accuracy with {NORM_TITLES[norm]} minus with no normalization",
        partial(_gain_over_no_norm, norm),
        id=f"{norm}-above-none",
        scale="points",
        effect=0,
    )


@figure("norms", "The normalizations, against the batch size.", takes=("best",), needs=[NORMS_SWEEP])
def norms_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw accuracy against the batch size with a line for each normalization, for any kind of run."""
    groups = logged_groups(run for run in found.runs if "norm" in run.facts)
    candidates = [family for family in families(groups, "norm", "batch_size") if _has_other_norm(family)]
    if not candidates:
        raise NothingToDraw("runs with a --norm other than none and batch")
    most_sizes = max(_count_batch_sizes(family) for family in candidates)
    candidates = [family for family in candidates if _count_batch_sizes(family) == most_sizes]
    family = choose(candidates, "this comparison", ("norm", "batch_size"), plain_preset_first)
    return draw_against(family, "batch_size", "norm", "accuracy", options)


def _has_other_norm(family: list[Group]) -> bool:
    return any(is_other_norm(group.facts["norm"]) for group in family)


def _count_batch_sizes(family: list[Group]) -> int:
    return len({group.facts["batch_size"] for group in family})


CLAIMS: list[Claim] = [
    Claim(
        id="batch-dependence",
        section="known limit",
        says="Batches of few classes train a network that leans on its batch, and fails alone.",
        test=Test(
            "The drop in final accuracy from batches of two classes, with BN minus without",
            _cost_of_few_classes,
            scale="points",
            effect=0,
            needs=[BATCH_DEPENDENCE],
        ),
        controls=[
            Test(
                "Accuracy in test batches of two classes, with their own statistics, minus alone",
                _leans_on_its_batch,
                id="own-batch",
                scale="points",
                effect=0,
                needs=OWN_BATCH.on(BATCH_DEPENDENCE),
            )
        ],
        is_papers_result=False,
    ),
    Claim(
        id="small-batch-remedies",
        section="later work",
        says="Layer, group and batch renormalization each keep most of the accuracy that BN loses at small batches.",
        test=Test(
            "The share of BN's drop from a batch of 60 to 2 that the worst of those three avoids",
            partial(_share_of_drop_avoided, REMEDIES),
            scale="percent",
            effect=0.5,
            needs=[NORMS_SWEEP],
        ),
        controls=[
            *[_avoids_drop_control(norm) for norm in REMEDIES],
            *[_beats_no_norm_control(norm) for norm in REMEDIES],
        ],
        figures=[norms_figure],
        is_papers_result=False,
    ),
]
