"""Write metrics.csv and the logs beside it, so that a resumed run goes on from the very byte of its checkpoint."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.models.trainer import PERCENTILE_COLUMNS, QUANTILE_COLUMNS
from bnrepro.runs.folder import ACTIVATIONS, GRADIENTS, METRICS, QUANTILES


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
        """Drop whatever was logged after the checkpoint that `kept` comes from."""
        self.logs = {name: _Log(folder / name, kept.get(name)) for name in (METRICS, ACTIVATIONS, QUANTILES, GRADIENTS)}
        for log in self.logs.values():
            if log.path.exists():
                os.truncate(log.path, log.size)

    def write_metrics(self, row: Mapping[str, float | None]) -> dict[str, str]:
        """Returns the cells as they were written."""
        cells = {name: "" if v is None else str(v) if isinstance(v, int) else f"{v:.7g}" for name, v in row.items()}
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
