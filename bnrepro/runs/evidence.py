"""Find the runs that a claim needs, paired by seed, or say why that cannot be done."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.settings import translate_bn
from bnrepro.runs.choosing import choose, families, group_of_each_variant, plain_preset_first
from bnrepro.runs.discovery import Found
from bnrepro.runs.groups import Group, group_runs
from bnrepro.runs.run import Run
from bnrepro.text import first_few


class DetailNote(str):
    """A note that only a claim's full account shows. The summary of all claims leaves it out."""


class NotRun(Exception):
    """The runs or measurements are not there."""


class Undecided(Exception):
    """The runs or measurements are there, but cannot settle the claim. The message says why."""


@dataclass
class Sample:
    """A claim's measure, once for each seed or image."""

    values: np.ndarray
    groups: Sequence[Group] = ()
    ours: str = ""  # the numbers behind the measure
    notes: list[str] = field(default_factory=list)
    paired_on: str = "seeds"
    data: str = ""  # where there are no groups to say
    counts_a_miss: bool = False  # the network that should be faster missed the target, so the claim cannot hold
    doubt: str = ""  # why it can be no more than inconclusive


class Evidence:
    """The groups of runs that claims choose from. A race's runs are not among them."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.groups = group_runs(run for run in (*found.runs, *found.absent) if not run.in_race)

    def variants(self, *names: str) -> list[Group]:
        """Return each variant's group at default settings, else its only group. Raises NotRun if one has none."""
        # A group whose BN was switched is a control, and no stand-in for its variant.
        candidates = [group for group in self.groups if "norm" not in group.changes]
        chosen = group_of_each_variant(candidates, names)
        if len(chosen) < len(names):
            raise NotRun
        return list(chosen.values())

    def groups_at(
        self, *settings: Mapping[str, Any], command: str = MnistSettings.command, plain: bool = True
    ) -> list[Group]:
        """Return a group of that command's runs for each set of values, all alike in every other setting.

        MNIST's are at the plain preset, which no fit has touched. Without `plain` they are at the default one.
        """
        wanted = [translate_bn(values) for values in settings]
        varied: list[str] = []
        for values in wanted:
            varied += [key for key in values if key not in varied]
        of_command = [group for group in self.groups if group.facts["command"] == command]
        candidates = []
        for family in families(of_command, *varied):
            matched = [_first_group_with(values, family) for values in wanted]
            if all(matched):
                candidates.append([group for group in matched if group])
        if not candidates:
            raise NotRun
        return choose(candidates, "this comparison", varied, plain_preset_first if plain else None)

    def mnist_pair(self, plain: bool = True, **settings: Any) -> list[Group]:
        """Return the MNIST groups with these settings: the one without BN, and the one with it."""
        return self.groups_at({"bn": False, **settings}, {"bn": True, **settings}, plain=plain)

    def narrowed(self, **facts: Any) -> "Evidence":
        """Return the evidence of those runs alone that have these settings."""
        narrowed = copy.copy(self)
        narrowed.groups = [group for group in self.groups if facts.items() <= group.facts.items()]
        return narrowed


def _first_group_with(values: Mapping[str, Any], groups: Sequence[Group]) -> Group | None:
    for group in groups:
        if values.items() <= group.facts.items():
            return group
    return None


def paired(groups: Sequence[Group], usable: Callable[[Run], object] = bool) -> tuple[list[list[Run]], list[str]]:
    """Pair the groups' runs by seed.

    Returns:
        For each seed that is complete and usable in every group, its run in each. Then notes on the seeds.

    Raises:
        NotRun: If a group has no usable run, and none is on its way.
        Undecided: If runs are damaged, a sweep is incomplete, or the groups share no seed.
    """
    unfinished = []
    for group in groups:
        unfinished += [run for run in group.runs if not run.complete]
    _refuse_damaged_or_owed(unfinished)
    usable_runs = [_usable_seeds(group, usable) for group in groups]
    if not all(usable_runs) and not unfinished:
        raise NotRun

    notes = []
    if unfinished:
        notes.append(f"Left out as unfinished: {first_few([run.name for run in unfinished])}.")
    seeds_of_groups = [set(by_seed) for by_seed in usable_runs]
    shared_seeds = set.intersection(*seeds_of_groups)
    if not shared_seeds:
        raise Undecided(" ".join(["No seed is complete in every group.", *notes]))
    unpaired_seeds = set.union(*seeds_of_groups) - shared_seeds
    if unpaired_seeds:
        names = first_few([str(seed) for seed in sorted(unpaired_seeds)])
        notes.append(DetailNote(f"Left out, since some of the groups lack them: seeds {names}."))

    pairs = []
    diverged = []
    for seed in sorted(shared_seeds):
        runs = [by_seed[seed] for by_seed in usable_runs]
        pairs.append(runs)
        diverged += [f"seed {seed} of {group.label}" for group, run in zip(groups, runs, strict=True) if run.diverged]
    if diverged:
        notes.append(f"Diverged: {first_few(diverged)}.")
    return pairs, notes


def _refuse_damaged_or_owed(unfinished: Sequence[Run]) -> None:
    """Raise Undecided if one of these runs lacks rows, or belongs to a sweep. Those cannot just be left out."""
    damages = [run.damage for run in unfinished if run.damage]
    if damages:
        message = damages[0]
        if len(damages) > 1:
            message += f"\n{len(damages) - 1} more of these runs lack rows."
        raise Undecided(message)
    owed = [run for run in unfinished if run.sweep]
    if owed:
        names = first_few([f"{run.name} ({run.status})" for run in owed])
        raise Undecided(f"The sweep {owed[0].sweep} is incomplete: {names}.")


def _usable_seeds(group: Group, usable: Callable[[Run], object]) -> dict[int, Run]:
    """Return a complete and usable run for each seed. A copy stands in for a run that is not."""
    by_seed: dict[int, Run] = {}
    for run in (*group.runs, *group.copies):
        if run.settings.seed not in by_seed and run.complete and usable(run):
            by_seed[run.settings.seed] = run
    return by_seed


def measured_value(run: Run, experiment: str, quantity: str, condition: str = "") -> float | None:
    """Return the value that an experiment has measured on the run, or None if it has not."""
    for row in run.findings:
        if (row.experiment, row.condition, row.quantity) == (experiment, condition, quantity):
            return row.value
    return None
