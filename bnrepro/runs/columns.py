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
from bnrepro.runs.tables import LogTable, is_as_written, read_log, refuse

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, np.ndarray]

_FRACTIONS = ("accuracy", "top5", "noisy_accuracy", "shifted_accuracy", "longer_accuracy")
_METRICS = ("step", "loss", "train_loss", "lr", "examples", "evaluated", *_FRACTIONS, *PERCENTILE_COLUMNS)
_MAY_BE_BLANK = ("train_loss", "gradient_norm", "saturated")
_CELLS_AT_A_TIME = 100_000


def read_metric_columns(path: Path, complete: bool, scored: bool = True) -> Columns:
    """The columns of a metrics.csv. Unless it is `scored`, only `step` is required or checked."""
    if not scored:
        return read_columns(path, complete, keys=["step"])
    metrics = read_columns(path, complete, keys=["step"], values=["accuracy", "loss"], known=_METRICS)
    for name in _FRACTIONS:
        if name in metrics and ((metrics[name] < 0) | (metrics[name] > 1)).any():
            cause = f"its {name} runs from {metrics[name].min():g} to {metrics[name].max():g}"
            raise refuse(path, f"{cause}, but must be a fraction from 0 to 1, not a percentage")
    return metrics


def read_columns(
    path: Path, complete: bool, keys: Sequence[str], values: Sequence[str] = (), known: Collection[str] = ()
) -> Columns:
    """Every column of numbers, in the order of `keys`: whole numbers, which together tell the rows apart.

    The file must have `keys` and `values`, and may have the `known` columns. Any other column is the user's: it may
    have blanks, and is left out if it holds text.
    """
    checked = {*keys, *values, *known}
    columns = _numbers(path, complete, [*keys, *values], checked)
    for name, column in columns.items():
        if name in checked and name not in _MAY_BE_BLANK and not np.isfinite(column).all():
            raise refuse(path, f"a row has no {name}")
    for name in keys:
        if (wrong := (np.floor(columns[name]) != columns[name]) | (columns[name] < 0) | (columns[name] > 2**53)).any():
            raise refuse(path, f"its {name} {columns[name][wrong][0]:g} is not a whole number")

    places = [columns[name].astype(int) for name in keys]
    order = slice(None) if _is_in_order(places) else np.lexsort(places[::-1])
    columns = {name: column[order].astype(int) if name in keys else column[order] for name, column in columns.items()}
    repeated = np.logical_and.reduce([columns[name][1:] == columns[name][:-1] for name in keys])
    if repeated.any():
        raise refuse(path, f"it has step {columns['step'][repeated.argmax()]} twice")
    return columns


def _is_in_order(keys: Sequence[np.ndarray]) -> bool:
    """As bnrepro writes a log. Looking takes a tenth of the time of sorting."""
    rises = np.zeros(max(0, len(keys[0]) - 1), int)
    for key in keys:
        rises = np.where(rises, rises, np.diff(key))
    return bool((rises > 0).all())


def _numbers(path: Path, complete: bool, required: list[str], checked: set[str]) -> Columns:
    content = read_log(path) if path.exists() else b""
    table = LogTable(path, content, required, checked)
    if table.last_may_be_cut and (last_line := 1 + max(content.rfind(b"\n"), content.rfind(b"\r"))):
        # Some editors leave out the last line end, so in a complete log only a missing number shows a cut.
        lacks_a_number = content.endswith(b",") and content.count(b",", last_line) < table.least_cells
        if not complete or lacks_a_number:
            content = content[:last_line]
            table = LogTable(path, content, required, checked)
    columns = _all_at_once(table, content) or _cell_by_cell(table, checked)
    spelling = dict(zip(table.header, table.titles, strict=True))
    return {name if name in checked else spelling[name]: column for name, column in columns.items()}


def _all_at_once(table: LogTable, content: bytes) -> Columns | None:
    """The quick way, for a log that is as bnrepro wrote it. None for any other."""
    header = ",".join(table.titles).encode() + b"\n"
    if not (is_as_written(content) and content.startswith(header) and content[len(header) : len(header) + 1].isdigit()):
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


def _cell_by_cell(table: LogTable, checked: set[str]) -> Columns:
    """The way that allows for a spreadsheet, and can name the cell at fault."""
    blocks = {name: [np.empty(0)] for name in table.header}
    rows = iter(table)
    while block := list(islice(rows, 1 + _CELLS_AT_A_TIME // len(table.header))):
        for name, cells in zip(table.header, zip(*block, strict=True), strict=True):
            if name not in blocks:
                continue
            try:
                blocks[name].append(np.array([_number(cell) for cell in cells]))
            except ValueError as fault:
                if name in checked:
                    raise refuse(table.path, f"its {name} {fault}") from None
                del blocks[name]  # a column of the user's own notes is no fault
    return {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}


def _number(cell: str) -> float:
    try:
        return float(cell or "nan")
    except ValueError:
        kind = "unclear, because of its comma" if "," in cell else "not a plain number"
        raise ValueError(f"{cell!r:.40} is {kind}") from None


def read_timing(path: Path, complete: bool) -> "pd.DataFrame":
    """The column `seconds`, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=["seconds"]))


def read_activations(path: Path, complete: bool) -> "pd.DataFrame":
    """A row for each step, layer and unit, with its percentiles. Layers may differ in width."""
    columns = read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS)
    return _whole_steps(path, columns, "units")


def read_tracked_activations(path: Path, complete: bool) -> "pd.DataFrame":
    """The same for a user's model, where a step has only the layers that ran in it."""
    table = _frame(read_columns(path, complete, keys=["step", "layer", "unit"], values=PERCENTILE_COLUMNS))
    units = table.groupby(["step", "layer"])["unit"].transform("size")
    whole = units == units.groupby(table["layer"]).transform("max")
    if (cut := table["step"][~whole].min()) < table["step"].max():
        raise refuse(path, f"step {cut} lacks some of the units")
    return table[whole]


def read_gradients(path: Path, complete: bool) -> "pd.DataFrame":
    """A row for each step and layer, with `gradient_norm` and `saturated`. Either may be blank."""
    columns = read_columns(path, complete, keys=["step", "layer"], values=["gradient_norm", "saturated"])
    return _whole_steps(path, columns, "layers")


def by_step(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    values = {name: column for name, column in columns.items() if name != "step"}
    return pd.DataFrame(values, index=pd.Index(columns["step"], name="step"))


def _frame(columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, copy=False)


def _whole_steps(path: Path, columns: Columns, parts: str) -> "pd.DataFrame":
    """Every step has as many rows as the others, but the last may be half written, and is then left out."""
    steps, rows = np.unique(columns["step"], return_counts=True)
    whole = rows == rows.max(initial=0)
    if not whole[:-1].all():
        raise refuse(path, f"step {steps[whole.argmin()]} lacks some of the {parts}")
    return _frame({name: column[: rows[whole].sum()] for name, column in columns.items()})


def read_quantiles(path: Path, complete: bool) -> "pd.DataFrame":
    """One unit's input at every twentieth of its distribution, indexed by step."""
    return by_step(read_columns(path, complete, keys=["step"], values=QUANTILE_COLUMNS))[QUANTILE_COLUMNS]
