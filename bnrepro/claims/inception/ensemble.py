"""Section 4.2.3: the claims about many crops and an ensemble, from what `evaluate` saved."""

import shlex
from collections.abc import Hashable
from dataclasses import dataclass

from bnrepro import paper
from bnrepro.claims.inception.sweeps import INCEPTION
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.figures.evaluations import Comparison, best_comparison
from bnrepro.figures.figure4 import fig4_figure
from bnrepro.files import relative
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.evidence import Evidence, NotRun, Sample

FIGURE_4_IMAGES = 1000


@dataclass(frozen=True)
class Evaluated:
    """The need for an evaluation of BN-x30's seeds at so many crops, one by one and as an ensemble."""

    crops: int

    @property
    def id(self) -> Hashable:
        return "evaluation", self.crops

    def remedy(self, found: Found) -> str:
        members = f"{shlex.quote(str(relative(found.sweep_folder(INCEPTION.name))))}/bn-x30_*"
        return f"bnrepro evaluate {members} --limit {FIGURE_4_IMAGES} --crops {self.crops}"


_EVALUATIONS: list[Need] = [INCEPTION, Evaluated(crops=1), Evaluated(crops=10), Evaluated(crops=144)]


def _comparison(evidence: Evidence) -> Comparison:
    comparison = best_comparison(evidence.found)
    if comparison is None:
        raise NotRun
    return comparison


def _gain_from_crops(evidence: Evidence) -> Sample:
    """Return, for each image, the share of members that are right with 144 crops minus that with one."""
    comparison = _comparison(evidence)
    if 1 not in comparison.single or 144 not in comparison.single:
        raise NotRun
    one_crop = comparison.mean_correct(1)
    many_crops = comparison.mean_correct(144)
    ours = f"Top-1 error: {1 - one_crop.mean():.1%} with one crop and {1 - many_crops.mean():.1%} with 144."
    return Sample(many_crops - one_crop, comparison.groups, ours, paired_on="images")


def _gain_from_ensemble(evidence: Evidence) -> Sample:
    """Return, for each image, whether the ensemble is right minus the share of its members that are."""
    comparison = _comparison(evidence)
    shared_crops = comparison.single.keys() & comparison.ensemble.keys()
    if not shared_crops:
        raise NotRun
    crops = max(shared_crops)
    members = comparison.mean_correct(crops)
    ensemble = comparison.ensemble[crops].correct
    ours = (
        f"Top-1 error at {crops} crops: {1 - members.mean():.1%} for a member and "
        f"{1 - ensemble.mean():.1%} for the {len(comparison.members)} together."
    )
    return Sample(ensemble - members, comparison.groups, ours, paired_on="images")


def _published_errors(*rows: str) -> str:
    """Quote these rows of the paper's Figure 4."""
    errors = (f"{row} {paper.as_printed(paper.FIGURE_4[row].top1_error)}" for row in rows)
    return f"Top-1 error: {'; '.join(errors)}."


CLAIMS: list[Claim] = [
    Claim(
        id="multicrop",
        section="4.2.3",
        says="Averaging over 144 crops lowers the error.",
        test=Test(
            "Top-1 accuracy with 144 crops minus with one",
            _gain_from_crops,
            scale="points",
            effect=0,
            needs=_EVALUATIONS,
        ),
        paper=_published_errors("single crop", "multicrop"),
        figures=[fig4_figure],
    ),
    Claim(
        id="ensemble",
        section="4.2.3",
        says="An ensemble lowers the error further.",
        test=Test(
            "The ensemble's top-1 accuracy minus its members' mean",
            _gain_from_ensemble,
            scale="points",
            effect=0,
            needs=_EVALUATIONS,
        ),
        paper=_published_errors("multicrop", "ensemble"),
        figures=[fig4_figure],
    ),
]
