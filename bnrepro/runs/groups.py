"""Runs that differ only by seed, and the rule for which of those groups a figure or a claim takes."""

import shlex
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.paper import VARIANT_TITLES
from bnrepro.runs.copies import in_order_of_preference, without_repeats
from bnrepro.runs.run import Run
from bnrepro.runs.upgrade import FORMER_RELEASES, former_defaults
from bnrepro.settings import Settings, as_typed, dashed, spell, spell_all

_TODAY = "today"
_OTHER_PRESETS = "other presets"  # of MNIST


class Ambiguous(BadInput):
    """Several groups would do, and only the user can say which."""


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


def where_flags(values: Mapping[str, Any]) -> str:
    return " ".join(
        f"--where {shlex.quote(f'{dashed(key)}={spell(value)}')}" for key, value in as_typed(values).items()
    )


def ask_to_choose(what: str, groups: Sequence[Group], ignoring: Sequence[str] = ()) -> Ambiguous:
    keys = differing_keys([group.facts for group in groups])
    keys = [key for key in keys if key not in ("seed", *groups[0].settings.incidental_keys, *ignoring)]
    options = list(dict.fromkeys(where_flags({key: g.facts[key] for key in keys if key in g.facts}) for g in groups))
    listed = "".join(f"\n  {option}" for option in options[:8]) + ("\n  ..." if len(options) > 8 else "")
    return Ambiguous(f"The runs of {what} differ in more than their seed, and are never averaged. Choose:{listed}")


def choose(groups: Iterable[Group], variant: str) -> Group | None:
    """The variant's group at default settings, else its only group."""
    candidates = [group for group in groups if group.variant == variant]
    candidates = [group for group in candidates if not group.changes] or candidates
    if len(candidates) > 1:
        raise ask_to_choose(candidates[0].title, candidates)
    return candidates[0] if candidates else None


def _groups_covering_most_variants(groups: Sequence[Group]) -> list[Group]:
    """Of the groups that start from the same defaults, those with the most variants. In a tie, the newest."""

    def coverage(alike: list[Group]) -> tuple[int, int]:
        variants = {group.variant for group in alike}
        unchanged = {group.variant for group in alike if not group.changes}
        return len(variants), len(unchanged)

    candidates = [
        [group for group in groups if defaults in group.nearest_defaults]
        for defaults in (_TODAY, *FORMER_RELEASES, _OTHER_PRESETS)
    ]
    return max(candidates, key=coverage)


def choose_each(groups: Sequence[Group], variants: Sequence[str]) -> dict[str, Group]:
    """`choose` for the variants that have runs. They must share their data and their preset."""
    groups = _groups_covering_most_variants([group for group in groups if group.variant in variants])
    chosen = {variant: group for variant in variants if (group := choose(groups, variant))}
    shared = ("fingerprint", "preset", "numerics_version")
    if len({tuple(group.facts.get(key) for key in shared) for group in chosen.values()}) > 1:
        picked = list(chosen.values())
        raise ask_to_choose("these variants", picked, [key for key in picked[0].facts if key not in (*shared, "data")])
    return chosen


def families(groups: Iterable[Group], *varied: str) -> list[list[Group]]:
    """Sets of groups that are alike in all but the varied settings."""
    alike: dict[Any, list[Group]] = {}
    for group in groups:
        ignored = (*varied, *group.settings.keys_that_follow(varied))
        alike.setdefault(group.identity(ignored), []).append(group)
    return [family if "layer_digest" in varied else _latest_layers(family) for family in alike.values()]


def _latest_layers(family: list[Group]) -> list[Group]:
    """Two versions of a user's layer must not share a line, so the one that was trained last stays."""
    if not any(group.facts.get("layer_digest") for group in family):
        return family
    runs = sorted((run for group in family for run in group.runs), key=lambda run: run.record.timings.started)
    latest = {run.facts.get("norm"): run for run in runs}
    kept = []
    for group in family:
        last, digest = latest[group.facts.get("norm")], group.facts.get("layer_digest")
        if digest == last.facts.get("layer_digest"):
            kept.append(group)
        else:
            flag = where_flags({"layer_digest": digest})
            last.warn_once(f"Left out: the runs of an earlier version of {group.facts['norm']}. {flag} takes them.")
    return kept


def choose_family(candidates: Sequence[list[Group]], *varied: str, plain: bool = True) -> list[Group]:
    """The family that is otherwise at default settings, however often it logs; else the one that changes least.

    With `plain`, MNIST's other presets count only where no family has that one.
    """
    if plain:
        candidates = [each for each in candidates if each[0].settings.has_preset("plain")] or candidates
    for harmless in (varied, (*varied, "eval_every"), None):
        fitting = [each for each in candidates if harmless is None or each[0].changes.keys() <= set(harmless)]
        fitting = [each for each in fitting if _is_preferred(each[0], plain)] or fitting
        changed = [each[0].changes.keys() - set(varied) for each in fitting]
        fitting = [
            each for each, keys in zip(fitting, changed, strict=True) if not any(less < keys for less in changed)
        ]
        if len(fitting) > 1:
            raise ask_to_choose("this comparison", [family[0] for family in fitting], varied)
        if fitting:
            return fitting[0]
    return []


def _is_preferred(group: Group, plain: bool) -> bool:
    if plain and group.facts["command"] == MnistSettings.command:
        return not group.is_current
    return group.is_current


def describe_release(group: Group) -> str:
    """A clause to append to a description of the group's data. The race's settings are its own, so it gets none."""
    if group.former_release is None or group.runs[0].in_race:
        return ""
    tower = "" if group.facts["side_tower"] else ", no side tower"
    return f"{tower}, the defaults of bnrepro {group.former_release}"


def describe_data(groups: Iterable[Group]) -> str:
    groups = list(groups)
    precisions = sorted({each for group in groups for run in group.runs for each in run.record.precisions})
    described = (
        group.settings.describe_data(group.facts["data"], group.runs[0].record.data.classes) + describe_release(group)
        for group in groups
    )
    return "; ".join(dict.fromkeys(described)) + f", mixing {' and '.join(precisions)}" * (len(precisions) > 1)


def presets_of(groups: Iterable[Group]) -> list[str]:
    """MNIST's. Among plain runs, a tuned one is just one more rate."""
    presets = {group.settings.preset_name for group in groups if group.facts["command"] == MnistSettings.command}
    return sorted(presets - {"tuned"} if "plain" in presets else presets)


def describe_changes(groups: Sequence[Group]) -> str:
    """The preset, and every setting that is not at its default in some of the groups."""
    changed: dict[str, dict[str, None]] = {}
    for group in groups:
        for key, value in as_typed(group.changes).items():
            changed.setdefault(dashed(key), {})[spell(value)] = None
    changed.pop("data", None)
    if presets := presets_of(groups):
        changed = {"preset": dict.fromkeys(presets)} | changed
    return " ".join(
        f"{key}={','.join(values)}" if len(values) < 3 else f"{key}=various" for key, values in changed.items()
    )
