"""Section 4.2.3: many crops and an ensemble, as Figure 4 and as claims, from what `evaluate` saved."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

import numpy as np

from bnrepro import paper
from bnrepro.claims.inception.sweeps import INCEPTION
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.files import relative
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.evidence import Evidence, NotRun, Sample
from bnrepro.runs.folder import MEASUREMENTS
from bnrepro.runs.groups import Group, ask_to_choose, describe_data, group_runs
from bnrepro.runs.measurements import unpack_outcomes
from bnrepro.runs.run import Result, Run
from bnrepro.runs.tables import refuse

log = logging.getLogger(__name__)

FIGURE_4_IMAGES = 1000


@dataclass(frozen=True)
class Evaluation:
    crops: int
    stats: str
    images: int
    top1: float
    top5: float
    correct: np.ndarray  # 1 or 0 for each image


def evaluations(source: Run | Result) -> list[Evaluation]:
    by_condition: dict[str, dict[str, tuple[float, str]]] = {}
    for finding in source.findings:
        if finding.experiment == "evaluate":
            by_condition.setdefault(finding.condition, {})[finding.quantity] = finding.value, finding.detail
    found = []
    for condition, values in by_condition.items():
        try:
            terms = dict(term.split("=") for term in condition.split())
            (top1, outcomes), (top5, _), images = values["top1"], values["top5"], int(terms["images"])
            correct = unpack_outcomes(outcomes, images)
            found.append(Evaluation(int(terms["crops"]), terms["stats"], images, top1, top5, correct))
        except (KeyError, ValueError):
            raise refuse(source.folder / MEASUREMENTS, f"the rows of '{condition}' are incomplete") from None
    return found


@dataclass(frozen=True)
class Comparison:
    """Evaluations of the same networks, all on the same images and with the same kind of statistics."""

    members: list[Run]
    images: int
    stats: str
    single: dict[int, list[Evaluation]]  # by crops, one for each member
    ensemble: dict[int, Evaluation]  # by crops

    @property
    def groups(self) -> list[Group]:
        return group_runs(self.members)

    def mean_correct(self, crops: int) -> np.ndarray:
        return np.mean([evaluation.correct for evaluation in self.single[crops]], axis=0)


def best_comparison(found: Found) -> Comparison | None:
    """The networks and images with the most kinds of evaluation: an ensemble's members, else one group's seeds."""
    evaluated = group_runs(run for run in found.runs if evaluations(run))
    runs = [run for group in evaluated for run in group.runs]
    options = []
    for result in found.results:
        members = [_member(runs, result, each.settings, each.steps_done) for each in result.record.members]
        if members and all(members):
            options += _comparisons([run for run in members if run], evaluations(result))
    if not options:
        preferred = [group for group in evaluated if group.variant == "bn-x30"] or evaluated  # the paper's choice
        preferred = [group for group in preferred if not group.changes] or preferred
        if len(preferred) > 1:
            raise ask_to_choose("Figure 4", preferred)
        options = _comparisons(preferred[0].runs, []) if preferred else []
    if len({(c.members[0].facts["fingerprint"], c.members[0].facts["preset"]) for c in options}) > 1:
        raise ask_to_choose("Figure 4", [comparison.groups[0] for comparison in options])
    return max(options, key=_richness, default=None)


def _richness(each: Comparison) -> tuple[int, ...]:
    return len(each.single) + len(each.ensemble), each.stats == "population", len(each.members), each.images


def _member(runs: Sequence[Run], ensemble: Result, settings: dict[str, object], steps_done: int) -> Run | None:
    for run in runs:
        same_data = run.facts["fingerprint"] == ensemble.record.data.fingerprint
        if same_data and run.record.steps_done == steps_done and settings.items() <= run.facts.items():
            return run
    return None


def _comparisons(members: list[Run], of_ensemble: list[Evaluation]) -> list[Comparison]:
    saved = {run: evaluations(run) for run in members}
    comparisons = []
    for images, stats in sorted({(each.images, each.stats) for own in saved.values() for each in own}):
        alike = {run: {e.crops: e for e in own if (e.images, e.stats) == (images, stats)} for run, own in saved.items()}
        most = max(alike.values(), key=len).keys()
        ensemble = {each.crops: each for each in of_ensemble if (each.images, each.stats) == (images, stats)}
        # An ensemble is set against all its members. Without one, the seeds evaluated most fully are taken.
        taken = members if ensemble else [run for run in members if alike[run].keys() == most]
        shared = sorted(crops for crops in most if all(crops in alike[run] for run in taken))
        single = {crops: [alike[run][crops] for run in taken] for crops in shared}
        comparisons.append(Comparison(taken, images, stats, single, ensemble))
    return comparisons


_KIND = [Column("evaluation", "Evaluation"), Column("crops", "Crops")]
_PAPERS = [
    Column("paper_models", "Paper:\nmodels"),
    Column("paper_top1_error", "Paper:\ntop-1 error", paper.as_printed),
    Column("paper_top5_error", "Paper:\ntop-5 error", paper.as_printed),
]
_OURS = [
    Column("models", "Models"),
    Column("top1_error", "Top-1\nerror", "{:.1%}"),
    Column("top5_error", "Top-5\nerror", "{:.1%}"),
]


@figure("fig4", "The error with one crop, with many, and of an ensemble.", ("paper",))
def fig4_figure(found: Found, options: PlotOptions) -> Table:
    if options.paper:
        rows: list[list[str | float | None]] = [[kind, *row] for kind, row in paper.FIGURE_4.items()]
        caption = "The paper's published values, on ImageNet's validation set. Nothing here was measured by bnrepro."
        return Table("Figure 4, as published", _KIND + _PAPERS, rows, caption)
    comparison = best_comparison(found)
    if comparison is None:
        raise NothingToDraw("evaluations", "bnrepro evaluate RUN...", "bnrepro evaluate RUN... --crops 144")
    _suggest_the_rest(comparison)

    members = len(comparison.members)
    rows = [_row("single crop" if crops == 1 else "multicrop", 1, each) for crops, each in comparison.single.items()]
    rows += [_row("ensemble", members, [each]) for _, each in sorted(comparison.ensemble.items())]
    data, networks = describe_data(comparison.groups), ", ".join(group.label for group in comparison.groups)
    means = f" A row of one model is the mean of the {members} networks." if members > 1 else ""
    held = "held-out training" if comparison.members[0].facts["holdout"] else "validation"
    caption = (
        f"Ours: {networks} on {data}. Every row is on the same {comparison.images:,} {held} images, with "
        f"{comparison.stats} statistics.{means} The paper's columns are on ImageNet."
    )
    return Table("Figure 4", _KIND + _OURS + _PAPERS, rows, caption, (("images", comparison.images), ("data", data)))


def _row(kind: str, models: int, evaluations: list[Evaluation]) -> list[str | float | None]:
    crops, published = evaluations[0].crops, paper.FIGURE_4[kind]
    errors = [1 - mean(each.top1 for each in evaluations), 1 - mean(each.top5 for each in evaluations)]
    return [kind, crops, models, *errors, *(published[1:] if published.crops == crops else [None] * 3)]


def _suggest_the_rest(comparison: Comparison) -> None:
    folders = [shlex.quote(str(run.folder)) for run in comparison.members]
    flags = f"--limit {comparison.images} --stats {comparison.stats}"
    wanted = [1] * (1 not in comparison.single) + [144] * (144 not in comparison.ensemble)
    runs = " ".join(folders if len(folders) > 1 else [*folders, "OTHER_RUN..."])
    if wanted:
        commands = "".join(f"\n  bnrepro evaluate {runs} --crops {crops} {flags}" for crops in wanted)
        log.warning("Some of the paper's rows are missing. To add them:%s", commands)


@dataclass(frozen=True)
class Evaluated:
    """The seeds of BN-x30, one by one and as an ensemble."""

    crops: int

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


CLAIMS = [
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
