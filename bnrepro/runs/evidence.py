"""Find the runs that a claim needs, paired by seed, or say why that cannot be done."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.settings import with_norm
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
    """They are there, but cannot settle the claim. The message says why."""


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
    def __init__(self, found: Found) -> None:
        self.found = found
        self.groups = group_runs(run for run in (*found.runs, *found.absent) if not run.in_race)

    def variants(self, *names: str) -> list[Group]:
        """Each variant's group at default settings, else its only group."""
        # A group whose BN was switched is a control, and no stand-in for its variant.
        chosen = group_of_each_variant([group for group in self.groups if "norm" not in group.changes], names)
        if len(chosen) < len(names):
            raise NotRun
        return list(chosen.values())

    def groups_at(
        self, *settings: Mapping[str, Any], command: str = MnistSettings.command, plain: bool = True
    ) -> list[Group]:
        """A group of that command's runs for each set of values, all alike in every other setting.

        MNIST's are at the plain preset, which no fit has touched. Without `plain` they are at the default one.
        """
        wanted = list(map(with_norm, settings))
        varied = list(dict.fromkeys(key for each in wanted for key in each))
        candidates = []
        for family in families([group for group in self.groups if group.facts["command"] == command], *varied):
            matched = [next((g for g in family if each.items() <= g.facts.items()), None) for each in wanted]
            if all(matched):
                candidates.append([group for group in matched if group])
        if not candidates:
            raise NotRun
        return choose(candidates, "this comparison", varied, plain_preset_first if plain else None)

    def mnist_pair(self, plain: bool = True, **settings: Any) -> list[Group]:
        """Without BN, and with."""
        return self.groups_at({"bn": False, **settings}, {"bn": True, **settings}, plain=plain)

    def narrowed(self, **facts: Any) -> "Evidence":
        """The evidence of those runs alone that have these settings."""
        narrowed = copy.copy(self)
        narrowed.groups = [group for group in self.groups if facts.items() <= group.facts.items()]
        return narrowed


def paired(groups: Sequence[Group], usable: Callable[[Run], object] = bool) -> tuple[list[list[Run]], list[str]]:
    """For each seed that is complete and usable in every group, its runs; and notes on the seeds left out."""
    runs = [run for group in groups for run in group.runs]
    unfinished = [run for run in runs if not run.complete]
    if damaged := [run.damage for run in unfinished if run.damage]:
        raise Undecided(damaged[0] + (f"\n{len(damaged) - 1} more of these runs lack rows." if damaged[1:] else ""))
    if owed := [run for run in unfinished if run.sweep]:
        names = first_few([f"{run.name} ({run.status})" for run in owed])
        raise Undecided(f"The sweep {owed[0].sweep} is incomplete: {names}.")
    by_seed = [_usable_seeds(group, usable) for group in groups]
    seeds = sorted(set.intersection(*map(set, by_seed)))
    notes = [f"Left out as unfinished: {first_few([run.name for run in unfinished])}."] if unfinished else []
    if not all(by_seed) and not unfinished:
        raise NotRun
    if not seeds:
        raise Undecided(" ".join(["No seed is complete in every group.", *notes]))
    if unpaired := sorted(set().union(*by_seed).difference(seeds)):
        names = first_few([str(seed) for seed in unpaired])
        notes.append(DetailNote(f"Left out, since some of the groups lack them: seeds {names}."))
    if diverged := [each[seed].name for seed in seeds for each in by_seed if each[seed].diverged]:
        notes.append(f"Diverged: {first_few(diverged)}.")
    return [[each[seed] for each in by_seed] for seed in seeds], notes


def _usable_seeds(group: Group, usable: Callable[[Run], object]) -> dict[int, Run]:
    by_seed: dict[int, Run] = {}
    for run in (*group.runs, *group.copies):
        if run.settings.seed not in by_seed and run.complete and usable(run):
            by_seed[run.settings.seed] = run
    return by_seed


def finding(run: Run, experiment: str, quantity: str, condition: str = "") -> float | None:
    wanted = experiment, condition, quantity
    return next((each.value for each in run.findings if each[1:4] == wanted), None)
