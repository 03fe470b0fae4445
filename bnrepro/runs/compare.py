"""The nightly gate: match the groups of two folders, and say of each whether it got worse."""

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.runs.curves import accuracy_unit
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import find
from bnrepro.runs.folder import MANIFEST
from bnrepro.runs.groups import Group, group_runs, identity
from bnrepro.runs.run import Run
from bnrepro.runs.worsening import RunScore, ScoresBySeed, count_collapsed, is_beyond_any_seed, worsenings
from bnrepro.settings import spell_all
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_CODE_VERSIONS = ("numerics_version", "layer_digest")
_ONLY_LOGGED = ("eval_every", "unit", "percentiles")  # these settings leave the training as it is


@dataclass
class Change:
    """One group in both folders. Accuracies are fractions, falls are in points, and ratios are new over old."""

    group: str
    data: str
    outcome: str = "ok"
    old_accuracy: float | None = None
    new_accuracy: float | None = None
    old_seeds: int = 0
    new_seeds: int = 0
    fall: float | None = None
    smallest_visible_fall: float | None = None  # that fails: the tolerance, or more if the seeds explain more
    steps_ratio: float | None = None
    drift_ratio: float | None = None
    note: str = ""

    @property
    def failed(self) -> bool:
        """Whether this group fails the gate."""
        return self.outcome not in ("ok", "new", "undecided")


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], tolerance: float = 1.0) -> list[Change]:
    """Say whether each group of runs got worse, as `bnrepro compare` does.

    Args:
        old: The folder with the earlier runs.
        new: The folder with the later ones.
        tolerance: A fall in final accuracy that always passes, in points.

    Returns:
        A Change for each group, with the fields of `--json`. The command exits 1 if any has `failed`.

    Raises:
        BadInput: If a folder does not exist, or `old` holds no finished run.
    """
    if not 0 <= tolerance <= 100:
        raise BadInput(f"--tolerance is {tolerance}, but should be from 0 to 100 points.")
    old_groups = _groups_in(Path(old).expanduser(), is_old=True)
    new_groups = _groups_in(Path(new).expanduser(), is_old=False)
    if not any(run.complete for run in _runs_of(*old_groups)):
        raise BadInput(
            f"{old} holds no finished run, so there is nothing to compare with. Give the earlier runs first."
        )
    old_group_of = {group: _counterpart(group, old_groups, new_groups) for group in new_groups}
    unpaired = [group for group in new_groups if old_group_of[group] is None]

    changes = []
    for group in old_groups:
        if _counterpart(group, new_groups, old_groups) is None:
            changes.append(_missing_group(group, unpaired))
    for group in new_groups:
        changes.append(_compare_groups(old_group_of[group], group, tolerance, len(new_groups)))
    return changes


def _runs_of(*groups: Group | None) -> list[Run]:
    runs = []
    for group in groups:
        if group:
            runs += group.runs
    return runs


def _groups_in(folder: Path, is_old: bool) -> list[Group]:
    """Return the folder's groups, without runs that have left a sweep's grid, or old ones that nobody finished."""
    found = find([folder])
    runs = [*found.runs, *found.absent]
    unlisted = [run for run in runs if not run.sweep and not run.in_race]
    off_the_grid = [run for run in unlisted if (run.folder.parent / MANIFEST).exists()]
    runs = _leave_out(runs, off_the_grid, f"{folder}, as not in the sweep's grid")
    if is_old:
        unfinished = [run for run in runs if not run.sweep and not run.complete]
        runs = _leave_out(runs, unfinished, f"{folder}, as unfinished")
    return group_runs(runs)


def _leave_out(runs: list[Run], strays: list[Run], where_and_why: str) -> list[Run]:
    """Return the runs without the strays, and warn of those."""
    if strays:
        log.warning("Left out of %s: %s.", where_and_why, first_few([run.name for run in strays]))
    return [run for run in runs if run not in strays]


def _counterpart(group: Group, others: list[Group], own: list[Group]) -> Group | None:
    """Return the most alike of the `others` that train the same as this group, which is one of `own`.

    The versions of the code may differ, since a nightly job should see across a change of the code.
    """
    may_differ = [*_CODE_VERSIONS, *_ONLY_LOGGED]
    if not group.runs[0].record.is_trained_by_us:
        may_differ += ["layers", "steps"]
        if len(others) == len(own) == 1:  # a tracked run is named after its folder, which may be OLD or NEW itself
            may_differ.append("label")
    for ignoring in ((), _CODE_VERSIONS, may_differ):
        for other in others:
            if identity(other.runs[0], *ignoring) == identity(group.runs[0], *ignoring):
                return other
    return None


def _unjudged_change(group: Group, old: ScoresBySeed, new: ScoresBySeed) -> Change:
    """Return a Change with only the group's name, its seeds and its accuracies filled in."""
    return Change(
        group=group.label,
        data=describe_data([group]),
        old_accuracy=_mean_accuracy(old),
        new_accuracy=_mean_accuracy(new),
        old_seeds=len(old),
        new_seeds=len(new),
    )


def _mean_accuracy(scores: ScoresBySeed) -> float | None:
    if not scores:
        return None
    return mean(score.accuracy for score in scores.values())


def _missing_group(old: Group, unpaired: list[Group]) -> Change:
    """Return the Change of a group that the new folder lacks. Its note says how the nearest new group differs."""
    change = _unjudged_change(old, _scores(old, accuracy_unit(old.runs)), {})
    change.outcome = "missing"
    same_variant = [group for group in unpaired if group.variant == old.variant]
    if same_variant:
        nearest = min(same_variant, key=lambda group: len(_changed_keys(old, group)))
        change.note = _describe_difference(old, nearest)
    return change


def _changed_keys(old: Group, new: Group) -> list[str]:
    return [key for key, value in identity(old.runs[0], "numerics_version") if new.facts.get(key) != value]


def _describe_difference(old: Group, new: Group) -> str:
    """Say which settings differ, or name the presets if those account for all of them."""
    keys = _changed_keys(old, new)
    old_values = {key: old.facts.get(key) for key in keys}
    new_values = {key: new.facts.get(key) for key in keys}
    old_preset = _preset_with(old_values)
    new_preset = _preset_with(new_values)
    if old_preset and new_preset and old.settings.preset_name != new.settings.preset_name:
        return (
            f"The new runs differ only by their preset, which is {new_preset}. To train as before, "
            f'put preset = "{old_preset}" into the settings of the sweep file.'
        )
    return f"It has {spell_all(old_values)}, and the nearest new group has {spell_all(new_values)}."


def _preset_with(values: dict[str, Any]) -> str | None:
    """Return the first of MNIST's presets that sets all these values."""
    for name, preset in PRESETS.items():
        if values.items() <= preset.items():
            return name
    return None


def _compare_groups(old: Group | None, new: Group, tolerance: float, groups: int) -> Change:
    """Return the Change of a new group, which is one of that many `groups`, against its counterpart if it has one."""
    unit = accuracy_unit(_runs_of(old, new))
    old_scores = _scores(old, unit)
    new_scores = _scores(new, unit)
    change = _unjudged_change(new, old_scores, new_scores)
    if old and old_scores and new_scores:
        new_scores, left_out = _comparable_scores(new_scores, old, new)
        judge(change, old_scores, new_scores, tolerance, groups)
        change.note = f"{change.note} {left_out}".strip()

    unfinished = [run for run in _runs_of(new, old) if not run.complete]
    if unfinished:
        change.outcome = "incomplete"
        change.note = f"{unfinished[0].folder} is {unfinished[0].status}."
    elif _share_diverged(new) > _share_diverged(old):
        diverged = sum(run.diverged for run in new.runs)
        change.outcome = "diverged"
        change.note = f"{diverged} of {len(new.runs)} diverged."
    elif old is None:
        change.outcome = "new"
    elif not old_scores or not new_scores:
        change.outcome = "undecided"
        change.note = "It logs no accuracy to compare."
    elif _share_diverged(new) and not change.failed:
        change.note = "It diverged before too."
    return change


def _comparable_scores(scores: ScoresBySeed, old: Group, new: Group) -> tuple[ScoresBySeed, str]:
    """Return the new scores without what the old runs logged in another way, and a sentence that says so."""
    if not new.runs[0].record.is_trained_by_us:
        # Nobody knows whether a user's loop kept its seed. A negative one is paired with no old run.
        return {-1 - seed: score for seed, score in scores.items()}, ""
    if old.settings.eval_every != new.settings.eval_every:
        scores = {seed: score._replace(curve=None, drift=None) for seed, score in scores.items()}
        return scores, "The two differ in eval-every, so only their final accuracy is compared."
    if old.facts.get("percentiles") != new.facts.get("percentiles"):
        scores = {seed: score._replace(drift=None) for seed, score in scores.items()}
        return scores, "The two differ in percentiles, which a preset sets, so their drift is not compared."
    return scores, ""


def judge(change: Change, old: ScoresBySeed, new: ScoresBySeed, tolerance: float, groups: int) -> None:
    """Fill in the change's figures and outcome. It is one of that many `groups`, which share the false alarms."""
    by_outcome = worsenings(old, new, tolerance, groups)
    fall = by_outcome["fell"]
    change.fall = fall.size
    change.smallest_visible_fall = fall.limit if fall.limit < math.inf else None
    change.steps_ratio = math.exp(by_outcome["slower"].size) if "slower" in by_outcome else None
    change.drift_ratio = math.exp(by_outcome["drifted"].size) if "drifted" in by_outcome else None

    collapsed = count_collapsed(old, new, tolerance)
    failures = [outcome for outcome, worsening in by_outcome.items() if worsening.excess > 0]
    if collapsed:
        change.outcome = "collapsed"
        change.note = f"{collapsed} of {len(new)} collapsed."
    elif failures:
        change.outcome = failures[0]
    elif is_beyond_any_seed(old, new, tolerance):
        change.outcome = "fell"
        change.note = "No seed could explain so large a fall."
    elif any(worsening.undecided for worsening in by_outcome.values()):
        change.outcome = "undecided"
        change.note = "These seeds cannot tell a change from chance. Use more of them."


def _scores(group: Group | None, unit: float) -> ScoresBySeed:
    """Score each complete run that has an accuracy."""
    scores = {}
    for run in _runs_of(group):
        if not run.complete or "accuracy" not in run.columns:
            continue
        if run.diverged or len(run.curve()):
            scores[run.settings.seed] = RunScore.of(run, unit)
    return scores


def _share_diverged(group: Group | None) -> float:
    return mean(run.diverged for run in group.runs) if group else 0.0
