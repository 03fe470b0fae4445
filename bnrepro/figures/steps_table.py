"""The numbers of Figures 2 and 3, which their verdicts share: the target, and each variant's steps to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from bnrepro import paper
from bnrepro.runs.curves import across_seeds, beats_guessing, fair_target, steps_to_target
from bnrepro.runs.evidence import NotRun, Undecided
from bnrepro.runs.groups import Group
from bnrepro.runs.intervals import RatioEstimate
from bnrepro.runs.run import Run
from bnrepro.runs.speed_up import SpeedUp, speed_up
from bnrepro.runs.upgrade import aimed_at_inceptions_best


class Target(NamedTuple):
    """The accuracy that the variants race to."""

    accuracy: float
    origin: str  # completes "The target is ..."


def counted_runs(group: Group) -> list[Run]:
    """Return the complete seeds. If there is none, return the others, as far as they have come."""
    complete = [run for run in group.runs if run.complete]
    if complete:
        return complete
    return group.runs


def choose_target(groups: Mapping[str, Group], given: float | None = None) -> Target | None:
    """Return the target for these groups, keyed by variant. Away from Imagenette there is none without Inception."""
    if given is not None:
        return Target(given, "the one that was asked for")
    keeps_former_target = any(aimed_at_inceptions_best(group.former_release) for group in groups.values())
    on_imagenette = all(group.runs[0].record.data.is_imagenette for group in groups.values())
    if on_imagenette and not keeps_former_target:
        return Target(paper.TARGET_ACCURACY, "the paper's")
    if "inception" not in groups:
        return None
    runs = [run for run in counted_runs(groups["inception"]) if len(run.metrics)]
    if not runs:
        return None
    if keeps_former_target:
        return Target(_best_of_mean_curve(runs), "Inception's own best")
    return Target(fair_target(runs), "a point under Inception's median best")


def _best_of_mean_curve(runs: list[Run]) -> float:
    """Return the highest accuracy of the seeds' mean. Diverged seeds count only if there is no other."""
    if not all(run.diverged for run in runs):
        runs = [run for run in runs if not run.diverged]
    mean_curve = across_seeds(runs).mean(axis=1)
    return float(mean_curve.max())


@dataclass(frozen=True)
class VariantRow:
    """How one variant fares against the target."""

    group: Group
    steps: float | None = None  # the geometric mean over the seeds. None after a miss that has no lower target
    lowered_target: float | None = None  # what `steps` and `speed_up` are to, if the variant missed the table's own
    speed_up: RatioEstimate | None = None
    note: str = ""


def rows_for(groups: Mapping[str, Group], target: Target | None, baseline: str = "inception") -> dict[str, VariantRow]:
    """Return a row for each group under its key, with its speed-up over the group whose key is `baseline`."""
    if target is None:
        return {key: VariantRow(group) for key, group in groups.items()}
    baseline_row = _baseline_row(groups[baseline], target.accuracy) if baseline in groups else None
    rows = {}
    for key, group in groups.items():
        if baseline_row and key == baseline:
            rows[key] = baseline_row
        else:
            rows[key] = _contender_row(group, baseline_row, target.accuracy)
    return rows


def _typical_steps(steps: list[float]) -> float:
    """Return the geometric mean, which is 0 if a run started at the target."""
    return geometric_mean(steps) if all(steps) else 0.0


def _baseline_row(group: Group, target: float) -> VariantRow:
    """Return the baseline's row. A seed that misses the target counts at its last step."""
    runs = counted_runs(group)
    crossings = [steps_to_target(run, target) for run in runs]
    misses = sum(crossing.missed for crossing in crossings)
    if misses == len(runs):
        note = f"{group.label} misses the target, and counts at its last step." if runs[0].complete else ""
        return VariantRow(group, note=note)
    if misses and not runs[0].complete:
        return VariantRow(group)
    steps = _typical_steps([crossing.steps for crossing in crossings])
    if not (steps and beats_guessing(target, runs[0])):
        return VariantRow(group, steps, note="There is no speed-up, because the target is no better than chance.")
    note = ""
    if misses:
        note = f"{group.label} misses the target in {misses} of {len(runs)} runs, which count at their last step."
    return VariantRow(group, steps, speed_up=RatioEstimate(1.0, None, None), note=note)


def _paired_speed_up(baseline: Group, group: Group, target: float) -> SpeedUp | None:
    """Return the speed-up seed by seed, or None if the runs do not allow one."""
    try:
        return speed_up(baseline, group, target)
    except (Undecided, NotRun):
        return None


def _contender_row(group: Group, baseline: VariantRow | None, target: float) -> VariantRow:
    """Return another variant's row. Its seeds are paired with the baseline's, where that can be done."""
    compared = _paired_speed_up(baseline.group, group, target) if baseline else None
    if compared and compared.contender_misses:
        note = (
            f"{group.label} misses the target in {compared.contender_misses} of {len(compared.ratios)} runs, so it is "
            f"compared at {compared.target:.1%}, the highest target that all its runs and the baseline's reach."
        )
        return VariantRow(group, geometric_mean(compared.contender_steps), compared.target, compared.estimate, note)

    crossings = [steps_to_target(run, target) for run in counted_runs(group)]
    if compared:
        note = ""
        if len(compared.ratios) < len(crossings):
            note = f"{group.label} counts only with the seeds that the baseline has too."
        return VariantRow(group, geometric_mean(compared.contender_steps), speed_up=compared.estimate, note=note)
    if any(crossing.missed for crossing in crossings):
        return VariantRow(group)
    steps = _typical_steps([crossing.steps for crossing in crossings])
    if baseline and baseline.speed_up and baseline.steps and steps:  # the seeds cannot be paired, or are unfinished
        return VariantRow(group, steps, speed_up=RatioEstimate(baseline.steps / steps, None, None))
    return VariantRow(group, steps)
