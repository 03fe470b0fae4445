"""What `compare` found, as a table."""

from collections.abc import Sequence

from bnrepro.plotting.table import Column, Table
from bnrepro.runs.compare import Change

_COLUMNS = [
    Column("group", "Group"),
    Column("seeds", "Seeds"),
    Column("old_accuracy", "Old", "{:.2%}"),
    Column("new_accuracy", "New", "{:.2%}"),
    Column("change", "Change", "{:+z.2f}"),
    Column("smallest_visible_fall", "Smallest visible fall", "{:.2f}"),
    Column("steps_ratio", "Steps", "{:.2f}x"),
    Column("drift_ratio", "Drift", "{:.2f}x"),
    Column("outcome", "Outcome"),
]


def comparison_table(changes: Sequence[Change], tolerance: float) -> Table:
    data = list(dict.fromkeys(change.data for change in changes))
    rows: list[list[str | float | None]] = [
        [
            change.group if len(data) == 1 else f"{change.group}, on {change.data}",
            f"{change.old_seeds}, {change.new_seeds}",
            change.old_accuracy,
            change.new_accuracy,
            None if change.fall is None else -change.fall,
            change.smallest_visible_fall,
            change.steps_ratio,
            change.drift_ratio,
            f"FAILS: {change.outcome}" if change.failed else change.outcome,
        ]
        for change in changes
    ]
    caption = (
        f"{'; '.join(data)}. Changes are in points of final accuracy. A fall fails if it is more than the tolerance, "
        f"{tolerance:g}, and more than the seeds explain. A pass says nothing of a fall under the smallest visible. "
        "Steps to the target and drift are new over old."
    )
    groups_by_note: dict[str, list[str]] = {}
    for change in changes:
        groups_by_note.setdefault(change.note, []).append(change.group)
    notes = [f"{', '.join(groups)}: {note}" for note, groups in groups_by_note.items() if note]
    return Table("Comparison", _COLUMNS, rows, " ".join([caption, *notes]))
