"""Read what `evaluate` saved, and pick the evaluations that can be compared with each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnrepro.runs.choosing import ask_to_choose, choose
from bnrepro.runs.discovery import Found
from bnrepro.runs.folder import MEASUREMENTS
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.measurements import unpack_outcomes
from bnrepro.runs.run import Result, Run
from bnrepro.runs.tables import refuse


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
        candidates = [[group] for group in evaluated]
        preferred = choose(candidates, "Figure 4", rank=lambda family: family[0].variant != "bn-x30")  # as the paper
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
