"""Which runs a figure or a claim takes. docs/commands.md states the rule, and `choose` follows it."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.groups import Group, differing_keys
from bnrepro.runs.run import Run
from bnrepro.runs.upgrade import DEFAULTS_BY_PREFERENCE
from bnrepro.settings import as_typed, dashed, spell

Family = list[Group]  # groups that are alike in all but the settings that a comparison varies
Rank = Callable[[Family], Any]  # lower is better

_MOST_OPTIONS_LISTED = 8


class Ambiguous(BadInput):
    """Several groups would do, and only the user can say which."""


def choose(candidates: Sequence[Family], what: str, varied: Sequence[str] = (), rank: Rank | None = None) -> Family:
    """Return the candidate at default settings, or else the one that changes least. It is empty if there is none.

    Args:
        candidates: Each could serve the figure or the claim.
        what: Names them, for the message that asks the user to choose.
        varied: The settings that differ within a candidate, and so do not count as its changes.
        rank: The caller's own preference, which comes before all others.

    Raises:
        Ambiguous: If several are left.
    """

    def changed(family: Family) -> set[str]:
        return family[0].changes.keys() - set(varied)

    def another_changes_less(family: Family, others: list[Family]) -> bool:
        return any(changed(other) < changed(family) for other in others)  # a proper subset

    left = list(candidates)
    if rank:
        left = _lowest(left, rank)
    left = _lowest(left, lambda family: _distance_from_defaults(changed(family)))
    left = _lowest(left, lambda family: not family[0].is_current)
    left = [family for family in left if not another_changes_less(family, left)]
    if len(left) > 1:
        raise ask_to_choose(what, [family[0] for family in left], varied)
    return left[0] if left else []


def _lowest(candidates: list[Family], rank: Rank) -> list[Family]:
    """Return the candidates that share the lowest rank."""
    ranks = [rank(family) for family in candidates]
    return [family for family, own_rank in zip(candidates, ranks, strict=True) if own_rank == min(ranks)]


def _distance_from_defaults(changed: set[str]) -> int:
    """Return 0 for no change, 1 if the runs only log at other steps, and 2 for any other change."""
    if not changed:
        return 0
    return 1 if changed == {"eval_every"} else 2


def plain_preset_first(family: Family) -> tuple[bool, bool]:
    """Rank the plain preset first and MNIST's default one last, since comparisons take what no fit has touched."""
    first = family[0]
    is_mnist = first.facts["command"] == MnistSettings.command
    return not first.settings.has_preset("plain"), is_mnist and first.is_current


def group_of_each_variant(groups: Sequence[Group], variants: Sequence[str]) -> dict[str, Group]:
    """Return one group for each of these variants that has runs. They share their defaults, data and preset."""
    wanted = [group for group in groups if group.variant in variants]
    by_defaults = []
    for defaults in DEFAULTS_BY_PREFERENCE:
        by_defaults.append([group for group in wanted if defaults in group.nearest_defaults])
    alike = max(by_defaults, key=_variants_covered)

    chosen = {}
    for variant in variants:
        candidates = [group for group in alike if group.variant == variant]
        if candidates:
            family = choose([[group] for group in candidates], candidates[0].title)
            chosen[variant] = family[0]
    _require_same_setup(list(chosen.values()))
    return chosen


def _require_same_setup(groups: Sequence[Group]) -> None:
    """Raise Ambiguous unless the groups share their data, their preset and their numerics."""
    must_share = ("fingerprint", "preset", "numerics_version")
    setups = set()
    for group in groups:
        setups.add(tuple(group.facts.get(key) for key in must_share))
    if len(setups) > 1:
        may_differ = [key for key in groups[0].facts if key not in (*must_share, "data")]
        raise ask_to_choose("these variants", groups, may_differ)


def _variants_covered(groups: Sequence[Group]) -> tuple[int, int]:
    """Count the variants that have a group, and those that have one at their defaults."""
    variants = {group.variant for group in groups}
    unchanged = {group.variant for group in groups if not group.changes}
    return len(variants), len(unchanged)


def families(groups: Iterable[Group], *varied: str) -> list[list[Group]]:
    """Split the groups into sets that are alike in all but the varied settings."""
    alike: dict[Any, list[Group]] = {}
    for group in groups:
        ignored = (*varied, *group.settings.keys_that_follow(varied))
        alike.setdefault(group.identity(ignored), []).append(group)
    if "layer_digest" in varied:
        return list(alike.values())
    return [_with_latest_layers(family) for family in alike.values()]


def _with_latest_layers(family: Family) -> Family:
    """Keep only the version of each user's layer that was trained last, since two must not share a line."""
    if not any(group.facts.get("layer_digest") for group in family):
        return family
    runs: list[Run] = []
    for group in family:
        runs += group.runs
    runs.sort(key=lambda run: run.record.timings.started)
    latest_by_norm = {run.facts.get("norm"): run for run in runs}

    kept = []
    for group in family:
        latest = latest_by_norm[group.facts.get("norm")]
        digest = group.facts.get("layer_digest")
        if digest == latest.facts.get("layer_digest"):
            kept.append(group)
        else:
            flag = where_flags({"layer_digest": digest})
            latest.warn_once(f"Left out: the runs of an earlier version of {group.facts['norm']}. {flag} takes them.")
    return kept


def where_flags(values: Mapping[str, Any]) -> str:
    """Return the --where flags that take the runs with these values."""
    conditions = [f"{dashed(key)}={spell(value)}" for key, value in as_typed(values).items()]
    return " ".join(f"--where {shlex.quote(condition)}" for condition in conditions)


def ask_to_choose(what: str, groups: Sequence[Group], ignoring: Sequence[str] = ()) -> Ambiguous:
    """Return the error that lists the --where flags which tell these groups apart."""
    ignored = ("seed", *groups[0].settings.incidental_keys, *ignoring)
    differing = differing_keys([group.facts for group in groups])
    keys = [key for key in differing if key not in ignored]
    options = []
    for group in groups:
        flags = where_flags({key: group.facts[key] for key in keys if key in group.facts})
        if flags not in options:
            options.append(flags)
    if len(options) > _MOST_OPTIONS_LISTED:
        options = [*options[:_MOST_OPTIONS_LISTED], "..."]
    listed = "".join(f"\n  {option}" for option in options)
    return Ambiguous(f"The runs of {what} differ in more than their seed, and are never averaged. Choose:{listed}")
