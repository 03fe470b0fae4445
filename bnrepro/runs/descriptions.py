"""Words for what some groups were trained on, and with which settings."""

from collections.abc import Iterable, Sequence

from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.groups import Group
from bnrepro.settings import as_typed, dashed, spell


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
