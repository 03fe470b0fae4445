"""Read what `evaluate` saved, and pick the evaluations that can be compared with each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bnrepro.runs.choosing import ask_to_choose, choose
from bnrepro.runs.discovery import Found
from bnrepro.runs.folder import MEASUREMENTS
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.measurements import Finding, unpack_outcomes
from bnrepro.runs.record import Member
from bnrepro.runs.run import Result, Run
from bnrepro.runs.tables import unreadable_log


@dataclass(frozen=True)
class Evaluation:
    """The accuracy of one network or ensemble, and how it was measured."""

    crops: int
    stats: str
    images: int
    top1: float
    top5: float
    correct: np.ndarray  # 1 or 0 for each image


def evaluations(source: Run | Result) -> list[Evaluation]:
    """Return what `evaluate` has saved for a run or an ensemble. Raises BadInput if rows are missing."""
    by_condition: dict[str, dict[str, Finding]] = {}
    for finding in source.findings:
        if finding.experiment == "evaluate":
            by_quantity = by_condition.setdefault(finding.condition, {})
            by_quantity[finding.quantity] = finding
    found = []
    for condition, by_quantity in by_condition.items():
        try:
            found.append(_parse_evaluation(condition, by_quantity))
        except (KeyError, ValueError):
            raise unreadable_log(source.folder / MEASUREMENTS, f"the rows of '{condition}' are incomplete") from None
    return found


def _parse_evaluation(condition: str, by_quantity: Mapping[str, Finding]) -> Evaluation:
    """Put together the findings of one condition, such as "crops=1 stats=moving images=500"."""
    terms = dict(term.split("=") for term in condition.split())
    images = int(terms["images"])
    return Evaluation(
        crops=int(terms["crops"]),
        stats=terms["stats"],
        images=images,
        top1=by_quantity["top1"].value,
        top5=by_quantity["top5"].value,
        correct=unpack_outcomes(by_quantity["top1"].detail, images),
    )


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
        """Return, for each image, the share of the members that get it right with that many crops."""
        return np.mean([evaluation.correct for evaluation in self.single[crops]], axis=0)


def best_comparison(found: Found) -> Comparison | None:
    """Return the comparison with the most kinds of evaluation: of an ensemble's members, else of one group's seeds."""
    evaluated = group_runs(run for run in found.runs if evaluations(run))
    comparisons = _comparisons_of_ensembles(found.results, evaluated)
    if not comparisons:
        candidates = [[group] for group in evaluated]
        preferred = choose(candidates, "Figure 4", rank=lambda family: family[0].variant != "bn-x30")  # as the paper
        if not preferred:
            return None
        comparisons = _comparisons(preferred[0].runs, [])

    first_members = [comparison.members[0] for comparison in comparisons]
    setups = {(run.facts["fingerprint"], run.facts["preset"]) for run in first_members}
    if len(setups) > 1:
        raise ask_to_choose("Figure 4", [comparison.groups[0] for comparison in comparisons])
    return max(comparisons, key=_richness, default=None)


def _comparisons_of_ensembles(results: Sequence[Result], evaluated: Sequence[Group]) -> list[Comparison]:
    """Return the comparisons of every ensemble whose members are all among the evaluated runs."""
    runs: list[Run] = []
    for group in evaluated:
        runs += group.runs
    comparisons = []
    for result in results:
        matches = [_find_member(member, result, runs) for member in result.record.members]
        members = [run for run in matches if run]
        if members and len(members) == len(matches):
            comparisons += _comparisons(members, evaluations(result))
    return comparisons


def _richness(comparison: Comparison) -> tuple[int, ...]:
    """Return a key that is highest for the comparison that makes the fullest table."""
    rows = len(comparison.single) + len(comparison.ensemble)
    return rows, comparison.stats == "population", len(comparison.members), comparison.images


def _find_member(member: Member, ensemble: Result, runs: Sequence[Run]) -> Run | None:
    """Return the run that is this member of the ensemble, unless it is gone or has been trained further."""
    for run in runs:
        same_data = run.facts["fingerprint"] == ensemble.record.data.fingerprint
        same_step = run.record.steps_done == member.steps_done
        if same_data and same_step and member.settings.items() <= run.facts.items():
            return run
    return None


def _by_crops(saved: Sequence[Evaluation], images: int, stats: str) -> dict[int, Evaluation]:
    """Return the evaluations on that many images and with those statistics, by their number of crops."""
    by_crops = {}
    for evaluation in saved:
        if evaluation.images == images and evaluation.stats == stats:
            by_crops[evaluation.crops] = evaluation
    return by_crops


def _comparisons(members: list[Run], of_ensemble: list[Evaluation]) -> list[Comparison]:
    """Return a comparison for each number of images and kind of statistics that a member was evaluated with."""
    saved = {run: evaluations(run) for run in members}
    protocols: set[tuple[int, str]] = set()
    for run in members:
        protocols.update((evaluation.images, evaluation.stats) for evaluation in saved[run])

    comparisons = []
    for images, stats in sorted(protocols):
        by_run = {run: _by_crops(saved[run], images, stats) for run in members}
        fullest = max(by_run.values(), key=len)
        ensemble = _by_crops(of_ensemble, images, stats)
        # An ensemble is set against all its members. Without one, the seeds evaluated most fully are taken.
        taken = members
        if not ensemble:
            taken = [run for run in members if by_run[run].keys() == fullest.keys()]
        single = {}
        for crops in sorted(fullest):
            if all(crops in by_run[run] for run in taken):
                single[crops] = [by_run[run][crops] for run in taken]
        comparisons.append(Comparison(taken, images, stats, single, ensemble))
    return comparisons
