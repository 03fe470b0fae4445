"""Groups: runs that differ only by their seed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from bnrepro.models.norms import NORM_TITLES
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs.copies import in_order_of_preference, without_repeats
from bnrepro.runs.run import Run
from bnrepro.runs.upgrade import FORMER_RELEASES, former_defaults
from bnrepro.settings import Settings, spell_all

_TODAY = "today"
_OTHER_PRESETS = "other presets"  # of MNIST
DEFAULTS_BY_PREFERENCE = (_TODAY, *FORMER_RELEASES, _OTHER_PRESETS)


def identity(run: Run, *ignoring: str) -> tuple[tuple[str, Any], ...]:
    """The data counts by its fingerprint, since its name follows its folder."""
    left_out = {"seed", "data", *run.settings.incidental_keys, *ignoring}
    return tuple(item for item in run.facts.items() if item[0] not in left_out)


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[Run]  # by seed
    copies: Sequence[Run] = ()  # of those, which may hold logs that they lack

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
        """But for the given settings. Every claim asks each group for it."""
        first = self.runs[0]
        return cache(lambda ignoring: identity(first, *ignoring))

    def has(self, settings: Settings, fingerprint: str) -> bool:
        """Whether its runs have these settings, but for the seed, and that data."""
        return self.facts["fingerprint"] == fingerprint and self.settings == settings.replace(seed=self.settings.seed)

    @cached_property
    def nearest_defaults(self) -> list[str]:
        """Whose defaults it changes least: today's, a former release's, or MNIST's other presets'. Newest first."""
        if self.settings.preset_name in ("plain", "tuned"):
            return [_OTHER_PRESETS]
        if not former_defaults(self.facts, FORMER_RELEASES[0]):
            return [_TODAY]
        counts = {_TODAY: len(self.settings.changes())}
        for release in FORMER_RELEASES:
            counts[release] = len(self.settings.changes(former_defaults(self.facts, release)))
        return [name for name, count in counts.items() if count == min(counts.values())]

    @property
    def former_release(self) -> str | None:
        """The release whose defaults it starts from, if those are not today's."""
        return self.nearest_defaults[0] if self.nearest_defaults[0] in FORMER_RELEASES else None

    @property
    def former_defaults(self) -> dict[str, Any]:
        return former_defaults(self.facts, self.former_release) if self.former_release else {}

    @property
    def is_current(self) -> bool:
        """Whether it starts from what the plain command gives today."""
        return _TODAY in self.nearest_defaults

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
        return f"{self.title} ({spell_all(self.changes)})" if self.changes else self.title


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """A copy of a run counts once."""
    alike: dict[Any, dict[int, list[Run]]] = {}
    for run in runs:
        alike.setdefault(identity(run), {}).setdefault(run.settings.seed, []).append(run)
    groups = []
    for by_seed in alike.values():
        seeds = without_repeats(in_order_of_preference(by_seed[seed]) for seed in sorted(by_seed))
        groups.append(Group([copies[0] for copies in seeds], [run for copies in seeds for run in copies[1:]]))
    return sorted(groups, key=_place)


def _place(group: Group) -> tuple[Any, ...]:
    """The paper's order, then by settings, so that the order of finding makes no difference."""
    variants = [*VARIANT_TITLES, group.variant]
    norms = [*NORM_TITLES, group.facts.get("norm")]
    values = [
        (key, (0, value) if isinstance(value, int | float) else (1, str(value)))
        for key, value in identity(group.runs[0])
    ]
    return (
        variants.index(group.variant),
        group.facts["command"],
        norms.index(group.facts.get("norm")),
        bool(group.changes),
        values,
    )


def differing_keys(facts: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys with more than one value among those that have them."""
    values: dict[str, set[Any]] = {}
    for each in facts:
        for key, value in each.items():
            values.setdefault(key, set()).add(value)
    keys = [key for key, seen in values.items() if len(seen) > 1]
    if "data" in keys and len(values["data"]) == len(values["fingerprint"]):  # the names tell them apart
        keys.remove("fingerprint")
    for owner, version in (("norm", "layer_digest"), ("command", "numerics_version")):
        pairs = {(each.get(owner), each[version]) for each in facts if version in each}
        if version in keys and len(pairs) == len(dict(pairs)):  # none has two versions
            keys.remove(version)
    return keys
