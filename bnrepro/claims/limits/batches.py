"""Batches that are small or have few classes, and the normalizations that later papers offer for them."""

from functools import partial

from bnrepro.claims.measures import difference_in_drops, gain, measured, per_seed
from bnrepro.claims.needs import BOTH, Experiment, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.norms import NORM_TITLES
from bnrepro.plotting.choice import NothingToDraw, logged
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.sweep import draw_against
from bnrepro.runs.choosing import choose, families, plain_preset_first
from bnrepro.runs.curves import final_accuracy
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.settings import is_other_norm

REMEDIES = ("layer", "group", "renorm")
_REMEDY_TITLES = {norm: NORM_TITLES[norm] for norm in REMEDIES}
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
    wanted = ({"bn": bn, "classes_per_batch": count} for bn in (False, True) for count in (0, FEW_CLASSES))
    return difference_in_drops(per_seed(evidence.groups_at(*wanted), final_accuracy), ("without", "with BN"))


def _leans_on_its_batch(evidence: Evidence) -> Sample:
    groups = evidence.groups_at({"bn": True, "classes_per_batch": FEW_CLASSES})
    sample = measured(groups, "own-batch", "accuracy", ("alone", "in-batch"))
    alone, together = sample.values[:, 0].T
    sample.values, sample.ours = together - alone, f"{together.mean():.2%} in such batches, {alone.mean():.2%} alone."
    return sample


def _accuracy_kept(norms: tuple[str, ...], evidence: Evidence) -> Sample:
    """The share of BN's drop from a batch of 60 to 2 that the worst of these normalizations avoids."""
    wanted = ({"norm": norm, "batch_size": size} for norm in ("batch", *norms) for size in (60, 2))
    sample = per_seed(evidence.groups_at(*wanted), final_accuracy)
    drops = sample.values[:, ::2] - sample.values[:, 1::2]
    listed = (
        f"{NORM_TITLES[norm]} {100 * drop:.1f}" for norm, drop in zip(("batch", *norms), drops.mean(0), strict=True)
    )
    sample.values, sample.ours = 1 - drops[:, 1:].max(axis=1) / drops[:, 0], f"The drop in points: {'; '.join(listed)}."
    return sample


def _gain_over_no_norm(norm: str, evidence: Evidence) -> Sample:
    return gain(evidence.groups_at(*({"norm": each, "batch_size": 2} for each in ("none", norm))), final_accuracy)


@figure("norms", "The normalizations, against the batch size.", ("best",), [NORMS_SWEEP])
def norms_figure(found: Found, options: PlotOptions) -> Drawn:
    """The normalizations against the batch size, for any kind of run."""
    alike = families(logged(run for run in found.runs if "norm" in run.facts), "norm", "batch_size")
    candidates = [family for family in alike if any(is_other_norm(group.facts["norm"]) for group in family)]
    if not candidates:
        raise NothingToDraw("runs with a --norm other than none and batch")
    sizes = [len({group.facts["batch_size"] for group in family}) for family in candidates]
    candidates = [family for family, count in zip(candidates, sizes, strict=True) if count == max(sizes)]
    family = choose(candidates, "this comparison", ("norm", "batch_size"), plain_preset_first)
    return draw_against(family, "batch_size", "norm", "accuracy", options)


CLAIMS: list[Claim] = [
    Claim(
        "batch-dependence",
        "known limit",
        "Batches of few classes train a network that leans on its batch, and fails alone.",
        Test(
            "The drop in final accuracy from batches of two classes, with BN minus without",
            _cost_of_few_classes,
            "points",
            0,
            [BATCH_DEPENDENCE],
        ),
        controls=[
            Test(
                "Accuracy in test batches of two classes, with their own statistics, minus alone",
                _leans_on_its_batch,
                "points",
                0,
                OWN_BATCH.on(BATCH_DEPENDENCE),
            )
        ],
        is_papers_result=False,
    ),
    Claim(
        "small-batch-remedies",
        "later work",
        "Layer, group and batch renormalization each keep most of the accuracy that BN loses at small batches.",
        Test(
            "The share of BN's drop from a batch of 60 to 2 that the worst of those three avoids",
            partial(_accuracy_kept, REMEDIES),
            "percent",
            0.5,
            [NORMS_SWEEP],
        ),
        controls=[
            *(
                Test(f"{title} alone", partial(_accuracy_kept, (norm,)), "percent", 0.5, short_name=title)
                for norm, title in _REMEDY_TITLES.items()
            ),
            *(
                Test(
                    f"At a batch of 2, accuracy with {title} minus with no normalization",
                    partial(_gain_over_no_norm, norm),
                    "points",
                    0,
                )
                for norm, title in _REMEDY_TITLES.items()
            ),
        ],
        figures=[norms_figure],
        is_papers_result=False,
    ),
]
