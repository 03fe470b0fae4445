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
from bnrepro.runs.checkpoint import Position, save_checkpoint
from bnrepro.runs.columns import read_metric_columns
from bnrepro.runs.folder import ACTIVATIONS, CHECKPOINT, GRADIENTS, METRICS, QUANTILES, RECORD, TIMING, RunFolder
from bnrepro.runs.record import RunRecord, Status, Timings
from bnrepro.runs.tables import as_logged, read_cells, refuse, to_csv
from bnrepro.runs.target import rows_to_show
from bnrepro.settings import Settings

# Seconds between checkpoints. Within these bounds, saving gets 1% of the time.
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 60.0
LOGS = (METRICS, ACTIVATIONS, QUANTILES, GRADIENTS)
TIMING_COLUMNS = ("step", "seconds")


class _Log:
    def __init__(self, path: Path, kept: tuple[int, str] | None) -> None:
        self.path, self.size, self.digest = path, 0, hashlib.sha256()
        size, digest = kept or self.mark()
        if size and path.exists():
            with path.open("rb") as file:
                while block := file.read(min(2**20, size - self.size)):
                    self._count(block)
        if self.mark() != (size, digest):
            raise BadInput(
                f"{path} was changed or removed after the checkpoint, so the run cannot go on. "
                "Restore the file, or start again with --force."
            )

    def _count(self, block: bytes) -> None:
        self.size += len(block)
        self.digest.update(block)

    def mark(self) -> tuple[int, str]:
        return self.size, self.digest.hexdigest()

    def append(self, header: list[str], lines: str) -> None:
        block = (lines if self.size else ",".join(header) + "\n" + lines).encode()
        with self.path.open("ab") as file:
            file.write(block)
        self._count(block)


class Logs:
    def __init__(self, folder: Path, kept: Mapping[str, tuple[int, str]]) -> None:
        """Go on from the checkpoint that `kept` comes from. Raises BadInput if a log has changed since."""
        self.logs = {name: _Log(folder / name, kept.get(name)) for name in LOGS}

    def drop_rows_after_the_checkpoint(self) -> None:
        for log in self.logs.values():
            if log.path.exists():
                os.truncate(log.path, log.size)

    def write_metrics(self, row: Mapping[str, float | None]) -> dict[str, str]:
        """Returns the cells as they were written."""
        cells = {name: "" if v is None else str(v) if isinstance(v, int) else as_logged(v) for name, v in row.items()}
        self.logs[METRICS].append(list(cells), ",".join(cells.values()) + "\n")
        return cells

    def write_activations(self, step: int, percentiles: Mapping[int, np.ndarray]) -> None:
        lines = [
            f"{step},{layer},{unit},{low:.5g},{median:.5g},{high:.5g}\n"
            for layer, units in percentiles.items()
            for unit, (low, median, high) in enumerate(units.tolist())
        ]
        if lines:
            self.logs[ACTIVATIONS].append(["step", "layer", "unit", *PERCENTILE_COLUMNS], "".join(lines))

    def write_quantiles(self, step: int, quantiles: np.ndarray) -> None:
        cells = ",".join(f"{value:.5g}" for value in quantiles.tolist())
        self.logs[QUANTILES].append(["step", *QUANTILE_COLUMNS], f"{step},{cells}\n")

    def write_gradients(self, step: int, gradients: np.ndarray) -> None:
        lines = [f"{step},{n},{norm:.5g},{share:.4g}\n" for n, (norm, share) in enumerate(gradients.tolist(), start=1)]
        self.logs[GRADIENTS].append(["step", "layer", "gradient_norm", "saturated"], "".join(lines))

    def sync(self) -> dict[str, tuple[int, str]]:
        """Put the logs on the disk, and return what a checkpoint needs to know of them."""
        for log in self.logs.values():
            if log.size:
                with log.path.open("ab") as file:
                    os.fsync(file.fileno())
        return {name: log.mark() for name, log in self.logs.items() if log.size}


class Writer:
    """The part of every process but the first: it writes nothing."""

    def count_training(self, seconds: float) -> None:
        pass

    def would_reach(self, target: float, measurement: Measurement) -> bool:
        return False

    def shorten(self, settings: Settings) -> None:
        pass

    def log(self, position: Position, measurement: Measurement) -> None:
        pass

    def checkpoint(self, position: Position, trainer: Trainer, if_due: bool = False) -> None:
        pass

    def mark(self, status: Status, step: int | None = None, error: str | None = None) -> None:
        pass


class FolderWriter(Writer):
    board: Board | None = None

    def __init__(self, folder: RunFolder, record: RunRecord, position: Position, tensorboard: bool = False) -> None:
        self.folder, self.record = folder, record
        self.logs = Logs(folder.path, position.logs)
        self.began = time.monotonic() - record.timings.seconds
        self.next_checkpoint = time.monotonic() + _SHORTEST_WAIT
        record.timings.started = record.timings.started or datetime.now(UTC).isoformat(timespec="seconds")
        folder.remove_partial_files()
        self.mark("running", position.step)  # first, so that a run which says that it is finished never lacks a row
        self.logs.drop_rows_after_the_checkpoint()
        self.clock = TrainingClock(folder.path, position.step, record.timings)
        self.board = Board(folder) if tensorboard else None

    def count_training(self, seconds: float) -> None:
        self.clock.seconds += seconds

    def would_reach(self, target: float, measurement: Measurement) -> bool:
        """Judged on the digits that the log will hold, as its readers will."""
        logged = read_metric_columns(self.folder.path / METRICS, complete=False)["accuracy"]
        return bool(rows_to_show(np.append(logged, float(as_logged(measurement.accuracy))), target))

    def shorten(self, settings: Settings) -> None:
        self.record.settings = settings

    def log(self, position: Position, measurement: Measurement) -> None:
        train_loss = position.loss_sum / position.loss_count if position.loss_count else None
        row = {"step": position.step, "accuracy": measurement.accuracy, "loss": measurement.loss}
        self.record.accuracy = measurement.accuracy
        self.logs.write_activations(position.step, measurement.percentiles)
        if measurement.quantiles is not None:
            self.logs.write_quantiles(position.step, measurement.quantiles)
        if measurement.gradients is not None:
            self.logs.write_gradients(position.step, measurement.gradients)
        cells = self.logs.write_metrics({**row, "train_loss": train_loss, **measurement.columns})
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
        self.next_checkpoint = ended + min(max(100 * (ended - began), _SHORTEST_WAIT), _LONGEST_WAIT)

    def mark(self, status: Status, step: int | None = None, error: str | None = None) -> None:
        if self.board and status != "running":
            self.board.close()
            self.board = None
        if status == "finished":
            self.logs.sync()
        self.record.status, self.record.error = status, error
        self.record.steps_done = self.record.steps_done if step is None else step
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
                start = position.logs[name][0] if name in position.logs else 0
                self.last_rows[name] = start, self._read_from(name, start)

    def put_back(self) -> None:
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
        rows = _rows_before(self.path, step) if step and self.path.exists() else []
        # Without its time of training, a run's whole time is the nearest to go on from.
        recorded = timings.seconds if timings.training_seconds is None else timings.training_seconds
        self.seconds = max([recorded, *(seconds for _, seconds in rows)]) if step else 0.0
        write_whole(self.path, to_csv(TIMING_COLUMNS, rows))

    def log(self, step: int) -> None:
        with self.path.open("ab") as file:
            file.write(f"{step},{round(self.seconds, 3)}\n".encode())


def _rows_before(path: Path, step: int) -> list[tuple[int, float]]:
    header, cells, last_may_be_cut = read_cells(path, TIMING_COLUMNS)
    whole_rows = cells[:-1] if last_may_be_cut else cells
    try:
        rows = [(int(row[header.index("step")]), float(row[header.index("seconds")])) for row in whole_rows]
    except ValueError:
        raise refuse(path, "its steps and seconds are not all plain numbers") from None
    return [row for row in rows if row[0] < step]
