"""Words for what some groups were trained on, and with which settings."""

from collections.abc import Iterable, Sequence

from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.groups import Group
from bnrepro.runs.upgrade import describe_former_defaults
from bnrepro.settings import as_typed, dashed, spell


def _describe_data_of(group: Group) -> str:
    first = group.runs[0]
    description = group.settings.describe_data(group.facts["data"], first.record.data.classes)
    if group.former_release and not first.in_race:  # a race's settings are its own, and no release's defaults
        description += f", {describe_former_defaults(group.facts, group.former_release)}"
    return description


def describe_data(groups: Iterable[Group]) -> str:
    """Say what the groups were trained on, and whether they have former defaults or mix precisions."""
    descriptions = []
    precisions: set[str] = set()
    for group in groups:
        descriptions.append(_describe_data_of(group))
        for run in group.runs:
            precisions |= run.record.precisions
    text = "; ".join(dict.fromkeys(descriptions))
    if len(precisions) > 1:
        text += f", mixing {' and '.join(sorted(precisions))}"
    return text


def presets_of(groups: Iterable[Group]) -> list[str]:
    """Return the presets of the MNIST groups. Among plain runs, a tuned one is just one more rate."""
    presets = {group.settings.preset_name for group in groups if group.facts["command"] == MnistSettings.command}
    if "plain" in presets:
        presets.discard("tuned")
    return sorted(presets)


def describe_changes(groups: Sequence[Group]) -> str:
    """List the preset, and every setting that is not at its default in some of the groups, as KEY=VALUES."""
    changed: dict[str, list[str]] = {}
    for group in groups:
        for key, value in as_typed(group.changes).items():
            changed.setdefault(dashed(key), []).append(spell(value))
    changed.pop("data", None)
    if presets := presets_of(groups):
        changed = {"preset": presets} | changed

    terms = []
    for key, values in changed.items():
        distinct = list(dict.fromkeys(values))
        listed = ",".join(distinct) if len(distinct) < 3 else "various"
        terms.append(f"{key}={listed}")
    return " ".join(terms)
