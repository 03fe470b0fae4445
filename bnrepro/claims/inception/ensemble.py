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
    """The seeds of BN-x30, one by one and as an ensemble."""

    crops: int

    @property
    def id(self) -> Hashable:
        return "evaluation", self.crops

    def remedy(self, found: Found) -> str:
        members = f"{shlex.quote(str(relative(found.sweep_folder(INCEPTION.name))))}/bn-x30_*"
        return f"bnrepro evaluate {members} --limit {FIGURE_4_IMAGES} --crops {self.crops}"


_EVALUATE: list[Need] = [INCEPTION, *map(Evaluated, (1, 10, 144))]


def _evaluated(evidence: Evidence, *crops: int) -> Comparison:
    comparison = best_comparison(evidence.found)
    if comparison is None or not comparison.single.keys() >= set(crops):
        raise NotRun
    return comparison


def _multicrop(evidence: Evidence) -> Sample:
    comparison = _evaluated(evidence, 1, 144)
    one, many = comparison.mean_correct(1), comparison.mean_correct(144)
    ours = f"Top-1 error: {1 - one.mean():.1%} with one crop and {1 - many.mean():.1%} with 144."
    return Sample(many - one, comparison.groups, ours, paired_on="images")


def _ensemble(evidence: Evidence) -> Sample:
    comparison = _evaluated(evidence)
    shared = comparison.single.keys() & comparison.ensemble.keys()
    if not shared:
        raise NotRun
    crops = max(shared)
    alone, together = comparison.mean_correct(crops), comparison.ensemble[crops].correct
    ours = (
        f"Top-1 error at {crops} crops: {1 - alone.mean():.1%} for a member and "
        f"{1 - together.mean():.1%} for the {len(comparison.members)} together."
    )
    return Sample(together - alone, comparison.groups, ours, paired_on="images")


def _published_errors(*rows: str) -> str:
    errors = (f"{row} {paper.as_printed(paper.FIGURE_4[row].top1_error)}" for row in rows)
    return f"Top-1 error: {'; '.join(errors)}."


CLAIMS: list[Claim] = [
    Claim(
        "multicrop",
        "4.2.3",
        "Averaging over 144 crops lowers the error.",
        Test("Top-1 accuracy with 144 crops minus with one", _multicrop, "points", 0, _EVALUATE),
        paper=_published_errors("single crop", "multicrop"),
        figures=[fig4_figure],
    ),
    Claim(
        "ensemble",
        "4.2.3",
        "An ensemble lowers the error further.",
        Test("The ensemble's top-1 accuracy minus its members' mean", _ensemble, "points", 0, _EVALUATE),
        paper=_published_errors("multicrop", "ensemble"),
        figures=[fig4_figure],
    ),
]
