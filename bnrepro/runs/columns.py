"""A run's logs as checked numbers. A log as bnrepro wrote it needs no pandas, so listing is quick.

Each reader takes the file, and whether its run is `complete`: if not, a last row without a line end is left out.
A file that does not exist has no rows, and one that cannot be read with certainty raises BadInput.
"""

import io
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bnrepro.models.trainer import PERCENTILE_COLUMNS, QUANTILE_COLUMNS
from bnrepro.runs.tables import LogTable, is_as_written, read_log, unreadable_log

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, np.ndarray]

_FRACTIONS = ("accuracy", "top5", "noisy_accuracy", "shifted_accuracy", "longer_accuracy")
_METRICS = ("step", "loss", "train_loss", "lr", "examples", "evaluated", *_FRACTIONS, *PERCENTILE_COLUMNS)
_MAY_BE_BLANK = ("train_loss", "gradient_norm", "saturated")
_CELLS_AT_A_TIME = 100_000


def read_metric_columns(path: Path, complete: bool, scored: bool = True) -> Columns:
    """Return the columns of a metrics.csv. Unless it is `scored`, only `step` is required or checked."""
    if not scored:
        return read_columns(path, complete, keys=["step"])
    metrics = read_columns(path, complete, keys=["step"], values=["accuracy", "loss"], known=_METRICS)
    for name in _FRACTIONS:
        if name in metrics and ((metrics[name] < 0) | (metrics[name] > 1)).any():
            cause = f"its {name} runs from {metrics[name].min():g} to {metrics[name].max():g}"
            raise unreadable_log(path, f"{cause}, but must be a fraction from 0 to 1, not a percentage")
    return metrics


def read_columns(
    path: Path, complete: bool, keys: Sequence[str], values: Sequence[str] = (), known: Collection[str] = ()
) -> Columns:
    """Return every column of numbers, sorted by `keys`: whole numbers, which together tell the rows apart.

    The file must have `keys` and `values`, and may have the `known` columns. Any other column is the user's: it may
    have blanks, and is left out if it holds text.
    """
    checked = {*keys, *values, *known}
    columns = _parse_numbers(path, complete, [*keys, *values], checked)
    for name, column in columns.items():
        if name in checked and name not in _MAY_BE_BLANK and not np.isfinite(column).all():
            raise unreadable_log(path, f"a row has no {name}")
    for name in keys:
        columns[name] = _as_whole_numbers(path, name, columns[name])

    key_columns = [columns[name] for name in keys]
    if _is_in_order(key_columns):
        return columns
    order = np.lexsort(key_columns[::-1])  # lexsort takes its most important key last
    columns = {name: column[order] for name, column in columns.items()}
    same_as_next_row = [columns[name][1:] == columns[name][:-1] for name in keys]
    repeated = np.logical_and.reduce(same_as_next_row)
    if repeated.any():
        raise unreadable_log(path, f"it has step {columns['step'][repeated.argmax()]} twice")
    return columns


def _as_whole_numbers(path: Path, name: str, column: np.ndarray) -> np.ndarray:
    """Return the column as integers. Raises BadInput for a fraction, or a number that is negative or too large."""
    wrong = (np.floor(column) != column) | (column < 0) | (column > 2**53)
    if wrong.any():
        raise unreadable_log(path, f"its {name} {column[wrong][0]:g} is not a whole number")
    return column.astype(int)


def _is_in_order(keys: Sequence[np.ndarray]) -> bool:
    """Return whether the keys rise strictly, as bnrepro writes them. Looking takes a tenth of the time of sorting."""
    rises = np.zeros(max(0, len(keys[0]) - 1), int)
    for key in keys:
        rises = np.where(rises, rises, np.diff(key))  # a later key decides only where the earlier ones tie
    return bool((rises > 0).all())


def _parse_numbers(path: Path, complete: bool, required: list[str], checked: set[str]) -> Columns:
    """Return the log's columns in the file's order, without a last row that was cut off."""
    content = read_log(path) if path.exists() else b""
    table = LogTable(path, content, required, checked)
    last_line_start = 1 + max(content.rfind(b"\n"), content.rfind(b"\r")) if table.last_may_be_cut else 0
    if last_line_start > 0:
        # Some editors leave out the last line end, so in a complete log only a missing number shows a cut.
        lacks_a_number = content.endswith(b",") and content.count(b",", last_line_start) < table.least_cells
        if not complete or lacks_a_number:
            content = content[:last_line_start]
            table = LogTable(path, content, required, checked)

    columns = _parse_at_once(table, content)
    if columns is None:
        columns = _parse_cell_by_cell(table, checked)
    # The user's own columns keep their spelling.
    titles = dict(zip(table.header, table.titles, strict=True))
    return {name if name in checked else titles[name]: column for name, column in columns.items()}


def _parse_at_once(table: LogTable, content: bytes) -> Columns | None:
    """Parse a log that is as bnrepro wrote it, which is quick. Return None for any other."""
    header = ",".join(table.titles).encode() + b"\n"
    after_header = content[len(header) : len(header) + 1]
    if not (is_as_written(content) and content.startswith(header) and after_header.isdigit()):
        return None
    try:
        if "unit" in table.header:  # the one long log. pandas takes a quarter of the time, and its reader needs it
            import pandas as pd

            rows = pd.read_csv(io.BytesIO(content), dtype=float, header=None, skiprows=1, na_filter=False).to_numpy()
        else:
            filled = content.replace(b",,", b",nan,")  # step 0 has no training loss
            rows = np.loadtxt(io.BytesIO(filled), delimiter=",", skiprows=1, comments=None, ndmin=2, encoding="utf-8")
        return dict(zip(table.header, rows.T, strict=True))
    except ValueError:
        return None


def _parse_cell_by_cell(table: LogTable, checked: set[str]) -> Columns:
    """Parse a log that may have been through a spreadsheet. A refusal names the cell at fault."""
    blocks = {name: [np.empty(0)] for name in table.header}
    rows = iter(table)
    rows_at_a_time = 1 + _CELLS_AT_A_TIME // len(table.header)
    while block := list(islice(rows, rows_at_a_time)):
        cells_by_column = zip(*block, strict=True)
        for name, cells in zip(table.header, cells_by_column, strict=True):
            if name not in blocks:
                continue
            try:
                blocks[name].append(np.array([_number(cell) for cell in cells]))
            except ValueError as fault:
                if name in checked:
                    raise unreadable_log(table.path, f"its {name} {fault}") from None
                del blocks[name]  # a column of the user's own notes is no fault
    # Each column's blocks are freed as soon as they are joined.
    return {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}


def _number(cell: str) -> float:
    """Return the cell's number, or NaN if it is blank. The ValueError's text completes a refusal."""
    try:
        return float(cell or "nan")
    except ValueError:
        kind = "unclear, because of its comma" if "," in cell else "not a plain number"
        raise ValueError(f"{cell!r:.40} is {kind}") from None


def read_timing(path: Path, complete: bool) -> "pd.DataFrame":
    """Return the column `seconds`, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=["seconds"]))


def read_activations(path: Path, complete: bool) -> "pd.DataFrame":
    """Return a row for each step, layer and unit, with its percentiles. Layers may differ in width."""
    columns = read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS)
    return _whole_steps(path, columns, "units")


def read_tracked_activations(path: Path, complete: bool) -> "pd.DataFrame":
    """Return the activations of a user's model, where a step has only the layers that ran in it."""
    table = _frame(read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS))
    units_logged = table.groupby(["step", "layer"])["unit"].transform("size")
    layer_width = units_logged.groupby(table["layer"]).transform("max")
    whole = units_logged == layer_width
    first_partial_step = table["step"][~whole].min()
    if first_partial_step < table["step"].max():  # only the last step may be half written
        raise unreadable_log(path, f"step {first_partial_step} lacks some of the units")
    return table[whole]


def read_gradients(path: Path, complete: bool) -> "pd.DataFrame":
    """Return a row for each step and layer, with `gradient_norm` and `saturated`. Either may be blank."""
    columns = read_columns(path, complete, keys=["step", "layer"], values=["gradient_norm", "saturated"])
    return _whole_steps(path, columns, "layers")


def by_step(columns: Columns) -> "pd.DataFrame":
    """Return the columns as a table that is indexed by step."""
    import pandas as pd

    values = {name: column for name, column in columns.items() if name != "step"}
    return pd.DataFrame(values, index=pd.Index(columns["step"], name="step"))


def _frame(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, copy=False)


def _whole_steps(path: Path, columns: Columns, parts: str) -> "pd.DataFrame":
    """Return the table without a half-written last step. Raises BadInput if an earlier one lacks some `parts`."""
    steps, row_counts = np.unique(columns["step"], return_counts=True)
    whole = row_counts == row_counts.max(initial=0)
    if not whole[:-1].all():
        raise unreadable_log(path, f"step {steps[whole.argmin()]} lacks some of the {parts}")
    rows_kept = row_counts[whole].sum()
    return _frame({name: column[:rows_kept] for name, column in columns.items()})


def read_quantiles(path: Path, complete: bool) -> "pd.DataFrame":
    """Return one unit's input at every twentieth of its distribution, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=QUANTILE_COLUMNS))[QUANTILE_COLUMNS]
