"""Which runs a figure or a claim takes. docs/commands.md states the rule, and `choose` follows it."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.groups import DEFAULTS_BY_PREFERENCE, Group, differing_keys
from bnrepro.settings import as_typed, dashed, spell

Family = list[Group]  # groups that are alike in all but the settings that a comparison varies
Rank = Callable[[Family], Any]  # lower is better


class Ambiguous(BadInput):
    """Several groups would do, and only the user can say which."""


def choose(candidates: Sequence[Family], what: str, varied: Sequence[str] = (), rank: Rank | None = None) -> Family:
    """The candidate at default settings, or else the one that changes least. Without candidates, it is empty.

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

    left = list(candidates)
    if rank:
        left = _lowest(left, rank)
    left = _lowest(left, lambda family: _distance_from_defaults(changed(family)))
    left = _lowest(left, lambda family: not family[0].is_current)
    left = [family for family in left if not any(changed(other) < changed(family) for other in left)]
    if len(left) > 1:
        raise ask_to_choose(what, [family[0] for family in left], varied)
    return left[0] if left else []


def _lowest(candidates: list[Family], rank: Rank) -> list[Family]:
    """Those that share the lowest rank."""
    ranks = [rank(family) for family in candidates]
    return [family for family, own_rank in zip(candidates, ranks, strict=True) if own_rank == min(ranks)]


def _distance_from_defaults(changed: set[str]) -> int:
    """0 for no change, 1 if the runs only log at other steps, and 2 for any other change."""
    if not changed:
        return 0
    return 1 if changed == {"eval_every"} else 2


def plain_preset_first(family: Family) -> tuple[bool, bool]:
    """A rank for comparisons on MNIST, which take the preset that no fit has touched."""
    first = family[0]
    is_mnist = first.facts["command"] == MnistSettings.command
    return not first.settings.has_preset("plain"), is_mnist and first.is_current


def group_of_each_variant(groups: Sequence[Group], variants: Sequence[str]) -> dict[str, Group]:
    """One group for each of these variants that has runs. They share their defaults, their data and their preset."""
    wanted = [group for group in groups if group.variant in variants]
    by_defaults = [[group for group in wanted if name in group.nearest_defaults] for name in DEFAULTS_BY_PREFERENCE]
    alike = max(by_defaults, key=_variants_covered)

    chosen = {}
    for variant in variants:
        if candidates := [[group] for group in alike if group.variant == variant]:
            (chosen[variant],) = choose(candidates, candidates[0][0].title)

    must_share = ("fingerprint", "preset", "numerics_version")
    picked = list(chosen.values())
    if len({tuple(group.facts.get(key) for key in must_share) for group in picked}) > 1:
        may_differ = [key for key in picked[0].facts if key not in (*must_share, "data")]
        raise ask_to_choose("these variants", picked, may_differ)
    return chosen


def _variants_covered(groups: Sequence[Group]) -> tuple[int, int]:
    """How many variants have a group, and how many have one at their defaults."""
    variants = {group.variant for group in groups}
    unchanged = {group.variant for group in groups if not group.changes}
    return len(variants), len(unchanged)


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
