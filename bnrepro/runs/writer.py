"""Everything that one stretch of training writes into its folder."""

import hashlib
import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.models.trainer import PERCENTILE_COLUMNS, QUANTILE_COLUMNS, Measurement, Trainer
from bnrepro.runs.board import Board
from bnrepro.runs.checkpoint import LogMark, Position, save_checkpoint
from bnrepro.runs.columns import read_metric_columns
from bnrepro.runs.folder import ACTIVATIONS, CHECKPOINT, GRADIENTS, METRICS, QUANTILES, RECORD, TIMING, RunFolder
from bnrepro.runs.record import RunRecord, Status, Timings
from bnrepro.runs.tables import as_logged, read_cells, to_csv, unreadable_log
from bnrepro.runs.target import rows_to_confirm
from bnrepro.settings import Settings

# Seconds between checkpoints. Within these bounds, saving gets 1% of the time.
_SHORTEST_WAIT = 1.0
_LONGEST_WAIT = 60.0
_BYTES_AT_A_TIME = 2**20

LOGS = (METRICS, ACTIVATIONS, QUANTILES, GRADIENTS)
TIMING_COLUMNS = ("step", "seconds")


class _Log:
    """A CSV file that only grows. It keeps its size and digest, so that a checkpoint can tell if it was changed."""

    def __init__(self, path: Path, kept: LogMark | None) -> None:
        """Go on from the mark that a checkpoint has kept, or from an empty log if there is none."""
        self.path = path
        self.size = 0
        self.digest = hashlib.sha256()
        if not kept:
            return
        kept_size, kept_digest = kept
        if kept_size and path.exists():
            with path.open("rb") as file:
                while block := file.read(min(_BYTES_AT_A_TIME, kept_size - self.size)):
                    self._add_to_mark(block)
        if self.mark() != (kept_size, kept_digest):
            raise BadInput(
                f"{path} was changed or removed after the checkpoint, so the run cannot go on. "
                "Restore the file, or start again with --force."
            )

    def _add_to_mark(self, block: bytes) -> None:
        self.size += len(block)
        self.digest.update(block)

    def mark(self) -> LogMark:
        """Return the size and the SHA-256 of the log so far."""
        return self.size, self.digest.hexdigest()

    def append(self, header: list[str], lines: str) -> None:
        """Add the lines, after the header if they are the first."""
        if self.size == 0:
            lines = ",".join(header) + "\n" + lines
        block = lines.encode()
        with self.path.open("ab") as file:
            file.write(block)
        self._add_to_mark(block)


def _as_cell(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return as_logged(value)


class Logs:
    """Appends rows to a run's logs: its metrics, activations, quantiles and gradients."""

    def __init__(self, folder: Path, kept: Mapping[str, LogMark]) -> None:
        """Go on from the checkpoint that `kept` comes from. Raises BadInput if a log has changed since."""
        self.logs = {name: _Log(folder / name, kept.get(name)) for name in LOGS}

    def drop_rows_after_the_checkpoint(self) -> None:
        """Cut each log back to the size that the checkpoint has kept."""
        for log in self.logs.values():
            if log.path.exists():
                os.truncate(log.path, log.size)

    def write_metrics(self, row: Mapping[str, float | None]) -> dict[str, str]:
        """Add a row to metrics.csv, and return its cells as they were written."""
        cells = {name: _as_cell(value) for name, value in row.items()}
        self.logs[METRICS].append(list(cells), ",".join(cells.values()) + "\n")
        return cells

    def write_activations(self, step: int, percentiles: Mapping[int, np.ndarray]) -> None:
        """Add a row for each unit. `percentiles` has an array [unit, percentile] for each layer."""
        lines = []
        for layer, units in percentiles.items():
            for unit, (low, median, high) in enumerate(units.tolist()):
                lines.append(f"{step},{layer},{unit},{low:.5g},{median:.5g},{high:.5g}\n")
        if lines:
            self.logs[ACTIVATIONS].append(["step", "layer", "unit", *PERCENTILE_COLUMNS], "".join(lines))

    def write_quantiles(self, step: int, quantiles: np.ndarray) -> None:
        """Add a row with the quantiles of one unit's input."""
        cells = ",".join(f"{value:.5g}" for value in quantiles.tolist())
        self.logs[QUANTILES].append(["step", *QUANTILE_COLUMNS], f"{step},{cells}\n")

    def write_gradients(self, step: int, gradients: np.ndarray) -> None:
        """Add a row for each hidden layer, with its gradient's norm and its saturated share."""
        lines = []
        for layer, (norm, saturated) in enumerate(gradients.tolist(), start=1):
            lines.append(f"{step},{layer},{norm:.5g},{saturated:.4g}\n")
        self.logs[GRADIENTS].append(["step", "layer", "gradient_norm", "saturated"], "".join(lines))

    def sync(self) -> dict[str, LogMark]:
        """Put the logs on the disk, and return what a checkpoint needs to know of them."""
        for log in self.logs.values():
            if log.size:
                with log.path.open("ab") as file:
                    os.fsync(file.fileno())
        return {name: log.mark() for name, log in self.logs.items() if log.size}


class Writer:
    """What the loop writes through. This one writes nothing, and serves every process but the leading one."""

    def count_training(self, seconds: float) -> None:
        """Add to the time that went into updates."""

    def would_reach(self, target: float, measurement: Measurement) -> bool:
        """Return whether the accuracy has reached the target, once this measurement is logged."""
        return False

    def shorten(self, settings: Settings) -> None:
        """Take these settings, which have fewer steps, as the run's own."""

    def log(self, position: Position, measurement: Measurement) -> None:
        """Add this step's rows to the logs."""

    def checkpoint(self, position: Position, trainer: Trainer, if_due: bool = False) -> None:
        """Save a checkpoint. With `if_due`, do so only if enough time has passed since the last."""

    def mark(self, status: Status, step: int | None = None, error: str | None = None) -> None:
        """Write the status into run.json. Without a `step`, the steps done stay as they are."""


class FolderWriter(Writer):
    """Writes the run's record, logs and checkpoints into its folder."""

    board: Board | None = None

    def __init__(self, folder: RunFolder, record: RunRecord, position: Position, tensorboard: bool = False) -> None:
        self.folder = folder
        self.record = record
        self.logs = Logs(folder.path, position.logs)
        self.began = time.monotonic() - record.timings.seconds
        self.next_checkpoint = time.monotonic() + _SHORTEST_WAIT
        if not record.timings.started:
            record.timings.started = datetime.now(UTC).isoformat(timespec="seconds")
        folder.remove_partial_files()
        self.mark("running", position.step)  # first, so that a run which says that it is finished never lacks a row
        self.logs.drop_rows_after_the_checkpoint()
        self.clock = TrainingClock(folder.path, position.step, record.timings)
        self.board = Board(folder) if tensorboard else None

    def count_training(self, seconds: float) -> None:
        self.clock.seconds += seconds

    def would_reach(self, target: float, measurement: Measurement) -> bool:
        # Judged on the digits that the log will hold, as its readers will.
        logged = read_metric_columns(self.folder.path / METRICS, complete=False)["accuracy"]
        latest = float(as_logged(measurement.accuracy))
        return rows_to_confirm(np.append(logged, latest), target) is not None

    def shorten(self, settings: Settings) -> None:
        self.record.settings = settings

    def log(self, position: Position, measurement: Measurement) -> None:
        row = {
            "step": position.step,
            "accuracy": measurement.accuracy,
            "loss": measurement.loss,
            "train_loss": position.loss_sum / position.loss_count if position.loss_count else None,
            **measurement.columns,
        }
        self.record.accuracy = measurement.accuracy
        self.logs.write_activations(position.step, measurement.percentiles)
        if measurement.quantiles is not None:
            self.logs.write_quantiles(position.step, measurement.quantiles)
        if measurement.gradients is not None:
            self.logs.write_gradients(position.step, measurement.gradients)
        cells = self.logs.write_metrics(row)
        self.clock.log(position.step)
        if self.board:
            self.board.add(cells.items())

    def checkpoint(self, position: Position, trainer: Trainer, if_due: bool = False) -> None:
        began = time.monotonic()
        if if_due and began < self.next_checkpoint:
            return
        position.logs = self.logs.sync()
        self.record.timings.training_seconds = round(self.clock.seconds, 3)
        self.mark("running")  # first, so that a kill cannot leave a checkpoint whose time is lost
        save_checkpoint(self.folder.path / CHECKPOINT, position, trainer.state())
        self.mark("running", position.step)
        ended = time.monotonic()
        wait = 100 * (ended - began)
        self.next_checkpoint = ended + min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)

    def mark(self, status: Status, step: int | None = None, error: str | None = None) -> None:
        if self.board and status != "running":
            self.board.close()
            self.board = None
        if status == "finished":
            self.logs.sync()
        self.record.status = status
        self.record.error = error
        if step is not None:
            self.record.steps_done = step
        self.record.timings.seconds = round(time.monotonic() - self.began, 2)
        self.record.write(self.folder.path / RECORD)


class FinishedRun:
    """What continuing a finished run overwrites, so that it can be put back if that fails before a new checkpoint."""

    def __init__(self, folder: Path, position: Position) -> None:
        self.folder = folder
        self.whole_files = {name: (folder / name).read_bytes() for name in (TIMING, RECORD) if (folder / name).exists()}
        self.last_rows: dict[str, tuple[int, bytes]] = {}  # of each log: where they start, and their bytes
        for name in LOGS:
            if (folder / name).exists():
                start, _ = position.logs.get(name, (0, ""))
                self.last_rows[name] = start, self._read_from(name, start)

    def put_back(self) -> None:
        """Restore the files to what they held when the run was finished."""
        for name, (start, rows) in self.last_rows.items():
            if self._read_from(name, start) != rows:
                with (self.folder / name).open("r+b") as file:
                    file.seek(start)
                    file.write(rows)
                    file.truncate()
        for name, content in self.whole_files.items():
            if (self.folder / name).read_bytes() != content:
                write_whole(self.folder / name, content)

    def _read_from(self, name: str, start: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            return file.read()


class TrainingClock:
    """Writes timing.csv. Clock time differs from run to run, so it stays out of the other logs and the checkpoint."""

    def __init__(self, folder: Path, step: int, timings: Timings) -> None:
        """Go on from the checkpoint at `step`, and drop the rows that were logged after it."""
        self.path = folder / TIMING
        self.seconds = 0.0
        rows = []
        if step > 0:
            if self.path.exists():
                rows = _timing_rows_before(self.path, step)
            logged_seconds = [seconds for _, seconds in rows]
            self.seconds = max([timings.training_seconds or 0.0, *logged_seconds])
        write_whole(self.path, to_csv(TIMING_COLUMNS, rows))

    def log(self, step: int) -> None:
        """Add a row with the seconds of training so far."""
        with self.path.open("ab") as file:
            file.write(f"{step},{round(self.seconds, 3)}\n".encode())


def _timing_rows_before(path: Path, first_dropped_step: int) -> list[tuple[int, float]]:
    """Return the step and the seconds of each earlier row in a timing.csv."""
    header, cells, last_may_be_cut = read_cells(path, TIMING_COLUMNS)
    whole_rows = cells[:-1] if last_may_be_cut else cells
    step_column = header.index("step")
    seconds_column = header.index("seconds")
    try:
        rows = [(int(row[step_column]), float(row[seconds_column])) for row in whole_rows]
    except ValueError:
        raise unreadable_log(path, "its steps and seconds are not all plain numbers") from None
    return [(step, seconds) for step, seconds in rows if step < first_dropped_step]
