"""The nightly gate: match the groups of two folders, and say of each whether it got worse."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import find
from bnrepro.runs.folder import MANIFEST
from bnrepro.runs.groups import Group, group_runs, identity
from bnrepro.runs.run import Run
from bnrepro.runs.worsening import RunScore, ScoresBySeed, count_collapsed, is_beyond_any_seed, worsenings
from bnrepro.settings import spell_all
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_OF_THE_CODE = ("numerics_version", "layer_digest")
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
    before, after = _groups(Path(old).expanduser(), is_old=True), _groups(Path(new).expanduser())
    if not any(run.complete for group in before for run in group.runs):
        raise BadInput(
            f"{old} holds no finished run, so there is nothing to compare with. Give the earlier runs first."
        )
    pairs = [(_counterpart(group, before, after), group) for group in after]
    unpaired = [group for earlier, group in pairs if earlier is None]
    missing = [_missing(group, unpaired) for group in before if not _counterpart(group, after, before)]
    return missing + [_change(*pair, tolerance, len(after)) for pair in pairs]


def _groups(folder: Path, is_old: bool = False) -> list[Group]:
    found = find([folder])
    runs = [*found.runs, *found.absent]

    def leave_out(strays: list[Run], why: str) -> None:
        if strays:
            log.warning("Left out of %s, %s: %s.", folder, why, first_few([run.name for run in strays]))
            runs[:] = [run for run in runs if run not in strays]

    unlisted = [run for run in runs if not run.sweep and not run.in_race]
    leave_out([run for run in unlisted if (run.folder.parent / MANIFEST).exists()], "as not in the sweep's grid")
    leave_out([run for run in runs if is_old and not run.sweep and not run.complete], "as unfinished")
    return group_runs(runs)


def _counterpart(group: Group, others: list[Group], own: list[Group]) -> Group | None:
    """The most alike of those that train the same. A nightly job should see across a change of the code."""
    keys: tuple[str, ...] = _ONLY_LOGGED
    if not group.runs[0].record.is_trained:  # a tracked run is named after its folder, which may be OLD or NEW itself
        keys += ("layers", "steps", "label") if len(others) == len(own) == 1 else ("layers", "steps")
    for ignoring in ((), _OF_THE_CODE, (*_OF_THE_CODE, *keys)):
        for other in others:
            if identity(other.runs[0], *ignoring) == identity(group.runs[0], *ignoring):
                return other
    return None


def _described(group: Group, old: ScoresBySeed, new: ScoresBySeed) -> Change:
    means = [mean(score.accuracy for score in night.values()) if night else None for night in (old, new)]
    return Change(group.label, describe_data([group]), "ok", means[0], means[1], len(old), len(new))


def _missing(old: Group, unpaired: list[Group]) -> Change:
    """Its note says how the most alike of the new groups differs."""
    change = replace(_described(old, _night(old, _accuracy_unit(old)), {}), outcome="missing")
    if not (alike := [group for group in unpaired if group.variant == old.variant]):
        return change

    def differing(new: Group) -> list[str]:
        return [key for key, value in identity(old.runs[0], "numerics_version") if new.facts.get(key) != value]

    new = min(alike, key=lambda group: len(differing(group)))
    was, now = ({key: group.facts.get(key) for key in differing(new)} for group in (old, new))
    old_preset, new_preset = (
        next((name for name, preset in PRESETS.items() if values.items() <= preset.items()), None)
        for values in (was, now)
    )
    if old_preset and new_preset and old.settings.preset_name != new.settings.preset_name:
        change.note = (
            f"The new runs differ only by their preset, which is {new_preset}. To train as before, "
            f'put preset = "{old_preset}" into the settings of the sweep file.'
        )
    else:
        change.note = f"It has {spell_all(was)}, and the nearest new group has {spell_all(now)}."
    return change


def _change(old: Group | None, new: Group, tolerance: float, groups: int) -> Change:
    unit = _accuracy_unit(old, new)
    before, after = _night(old, unit), _night(new, unit)
    change = _described(new, before, after)
    if old and before and after:
        after, left_out = _comparable(after, old, new)
        judge(change, before, after, tolerance, groups)
        change.note = f"{change.note} {left_out}".strip()

    if unfinished := [run for group in (new, old) if group for run in group.runs if not run.complete]:
        change.outcome, change.note = "incomplete", f"{unfinished[0].folder} is {unfinished[0].status}."
    elif _share_diverged(new) > _share_diverged(old):
        diverged = sum(run.diverged for run in new.runs)
        change.outcome, change.note = "diverged", f"{diverged} of {len(new.runs)} diverged."
    elif old is None:
        change.outcome = "new"
    elif not (before and after):
        change.outcome, change.note = "undecided", "It logs no accuracy to compare."
    elif _share_diverged(new) and not change.failed:
        change.note = "It diverged before too."
    return change


def _comparable(night: ScoresBySeed, old: Group, new: Group) -> tuple[ScoresBySeed, str]:
    """The new scores, without what the old runs logged in another way, and a sentence that says so."""
    if not new.runs[0].record.is_trained:  # nobody knows whether a user's loop kept its seed, so it is not paired
        return {-1 - seed: score for seed, score in night.items()}, ""
    if old.settings.eval_every != new.settings.eval_every:
        night = {seed: score._replace(curve=None, drift=None) for seed, score in night.items()}
        return night, "The two differ in eval-every, so only their final accuracy is compared."
    if old.facts.get("percentiles") != new.facts.get("percentiles"):
        night = {seed: score._replace(drift=None) for seed, score in night.items()}
        return night, "The two differ in percentiles, which a preset sets, so their drift is not compared."
    return night, ""


def judge(change: Change, old: ScoresBySeed, new: ScoresBySeed, tolerance: float, groups: int) -> None:
    """Fill in the figures and the outcome, for one of that many groups."""
    found = worsenings(old, new, tolerance, groups)
    fall = found["fell"]
    change.fall, change.smallest_visible_fall = fall.size, fall.limit if fall.limit < math.inf else None
    change.steps_ratio, change.drift_ratio = (
        math.exp(found[name].size) if name in found else None for name in ("slower", "drifted")
    )
    if collapsed := count_collapsed(old, new, tolerance):
        change.outcome, change.note = "collapsed", f"{collapsed} of {len(new)} collapsed."
    elif failures := [name for name, each in found.items() if each.excess > 0]:
        change.outcome = failures[0]
    elif is_beyond_any_seed(old, new, tolerance):
        change.outcome, change.note = "fell", "No seed could explain so large a fall."
    elif any(each.undecided for each in found.values()):
        change.outcome, change.note = "undecided", "These seeds cannot tell a change from chance. Use more of them."


def _accuracy_unit(*groups: Group | None) -> float:
    """A column has one unit for all its runs, so it is in percent if any row of any of them is over 1."""
    runs = [run for group in groups if group for run in group.runs if "accuracy" in run.columns]
    return 100.0 if any((run.columns["accuracy"] > 1).any() for run in runs) else 1.0


def _night(group: Group | None, unit: float) -> ScoresBySeed:
    runs = [run for run in group.runs if run.complete and "accuracy" in run.columns] if group else []
    return {run.settings.seed: RunScore.of(run, unit) for run in runs if run.diverged or len(run.curve())}


def _share_diverged(group: Group | None) -> float:
    return mean(run.diverged for run in group.runs) if group else 0.0
