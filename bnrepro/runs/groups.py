"""Groups: runs that differ only by their seed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from bnrepro.models.norms import NORM_TITLES
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs import upgrade
from bnrepro.runs.copies import in_order_of_preference, without_repeats
from bnrepro.runs.run import Run
from bnrepro.settings import Settings, spell_all


def identity(run: Run, *ignoring: str) -> tuple[tuple[str, Any], ...]:
    """Return the facts that the runs of a group share, without those named in `ignoring`.

    The data counts by its fingerprint, since its name follows its folder.
    """
    left_out = {"seed", "data", *run.settings.incidental_keys, *ignoring}
    return tuple(item for item in run.facts.items() if item[0] not in left_out)


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only by their seed. Its settings and facts are those of the first."""

    runs: list[Run]  # by seed
    copies: Sequence[Run] = ()  # of those, which may hold logs that they lack
    given_label: str = ""  # in place of the one that its settings give

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def facts(self) -> dict[str, Any]:
        return self.runs[0].facts

    @property
    def variant(self) -> str:
        return self.settings.variant_name

    @property
    def title(self) -> str:
        return self.settings.title

    @cached_property
    def identity(self) -> Callable[[tuple[str, ...]], Hashable]:
        """A function from the settings to ignore to the group's identity. It caches, since every claim asks."""
        first = self.runs[0]
        return cache(lambda ignoring: identity(first, *ignoring))

    def has(self, settings: Settings, fingerprint: str) -> bool:
        """Return whether its runs have these settings, but for the seed, and that data."""
        return self.facts["fingerprint"] == fingerprint and self.settings == settings.replace(seed=self.settings.seed)

    @cached_property
    def nearest_defaults(self) -> list[str]:
        """Whose defaults it changes least: today's, a former release's, or MNIST's other presets'. Newest first."""
        return upgrade.nearest_defaults(self.settings, self.facts)

    @property
    def former_release(self) -> str | None:
        """The release whose defaults it starts from, if those are not today's."""
        nearest = self.nearest_defaults[0]
        return nearest if nearest in upgrade.FORMER_RELEASES else None

    @property
    def former_defaults(self) -> dict[str, Any]:
        """That release's defaults, where they are not today's."""
        return upgrade.former_defaults(self.facts, self.former_release) if self.former_release else {}

    @property
    def is_current(self) -> bool:
        """Whether it starts from what the plain command gives today."""
        return upgrade.TODAY in self.nearest_defaults

    @cached_property
    def changes(self) -> dict[str, Any]:
        """How the group departs from its variant's defaults. Any photographs are as good as any others."""
        changes = self.settings.changes(self.former_defaults)
        changes = {key: value for key, value in changes.items() if key not in self.settings.incidental_keys}
        if self.settings.default_fingerprint not in (None, self.facts["fingerprint"]):
            changes["data"] = self.facts["data"]
        return changes

    @property
    def label(self) -> str:
        """Its title, with its changes in brackets."""
        if self.given_label:
            return self.given_label
        return f"{self.title} ({spell_all(self.changes)})" if self.changes else self.title


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """Group the runs that differ only by their seed, in the paper's order. A copy of a run counts once."""
    by_identity: dict[Hashable, dict[int, list[Run]]] = {}
    for run in runs:
        by_seed = by_identity.setdefault(identity(run), {})
        by_seed.setdefault(run.settings.seed, []).append(run)

    groups = []
    for by_seed in by_identity.values():
        copies_of_each_seed = (in_order_of_preference(by_seed[seed]) for seed in sorted(by_seed))
        counted = []
        copies = []
        for best, *others in without_repeats(copies_of_each_seed):
            counted.append(best)
            copies += others
        groups.append(Group(counted, copies))
    return sorted(groups, key=_sort_key)


def _sort_key(group: Group) -> tuple[Any, ...]:
    """Order groups as the paper does, and then by their settings, so that the order of finding makes no difference."""
    norm = group.facts.get("norm")
    # A variant or a norm without a title comes last.
    variant_place = [*VARIANT_TITLES, group.variant].index(group.variant)
    norm_place = [*NORM_TITLES, norm].index(norm)
    values = [(key, numbers_before_text(value)) for key, value in identity(group.runs[0])]
    return variant_place, group.facts["command"], norm_place, bool(group.changes), values


def numbers_before_text(value: object) -> tuple[int, float | str]:
    """Return a key by which values of any types can be sorted together."""
    if isinstance(value, int | float):
        return 0, value
    return 1, str(value)


def differing_keys(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys with more than one value among these runs' facts, but for those that another key implies."""
    values: dict[str, set[Any]] = {}
    for run_facts in facts:
        for key, value in run_facts.items():
            values.setdefault(key, set()).add(value)
    keys = [key for key, seen in values.items() if len(seen) > 1]
    if "data" in keys and len(values["data"]) == len(values["fingerprint"]):  # the names tell them apart
        keys.remove("fingerprint")
    for owner, version in (("norm", "layer_digest"), ("command", "numerics_version")):
        if version in keys and _has_one_version_each(facts, owner, version):
            keys.remove(version)
    return keys


def _has_one_version_each(facts: Sequence[Mapping[str, Any]], owner: str, version: str) -> bool:
    """Return whether each value of the key `owner` comes with a single value of the key `version`."""
    pairs = {(run_facts.get(owner), run_facts[version]) for run_facts in facts if version in run_facts}
    owners = {name for name, _ in pairs}
    return len(pairs) == len(owners)
