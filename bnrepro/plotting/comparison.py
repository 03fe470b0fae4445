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
    """Return a table with a row for each group of runs that was compared."""
    data_sets = list(dict.fromkeys(change.data for change in changes))
    rows = [_row(change, name_the_data=len(data_sets) > 1) for change in changes]
    caption = (
        f"{'; '.join(data_sets)}. Changes are in points of final accuracy. "
        f"A fall fails if it is more than the tolerance, {tolerance:g}, and more than the seeds explain. "
        "A pass says nothing of a fall under the smallest visible. "
        "Steps to the target and drift are new over old."
    )
    groups_by_note: dict[str, list[str]] = {}
    for change in changes:
        groups_by_note.setdefault(change.note, []).append(change.group)
    notes = [f"{', '.join(groups)}: {note}" for note, groups in groups_by_note.items() if note]
    return Table("Comparison", _COLUMNS, rows, " ".join([caption, *notes]))


def _row(change: Change, name_the_data: bool) -> list[str | float | None]:
    return [
        f"{change.group}, on {change.data}" if name_the_data else change.group,
        f"{change.old_seeds}, {change.new_seeds}",
        change.old_accuracy,
        change.new_accuracy,
        None if change.fall is None else -change.fall,
        change.smallest_visible_fall,
        change.steps_ratio,
        change.drift_ratio,
        f"FAILS: {change.outcome}" if change.failed else change.outcome,
    ]
