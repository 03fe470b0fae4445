"""measurements.csv: what `evaluate` and the experiments found, one value a row."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.files import write_whole
from bnrepro.runs.folder import MEASUREMENTS
from bnrepro.runs.tables import as_logged, read_cells, to_csv, unreadable_log


class Finding(NamedTuple):
    """One measured value: a row of measurements.csv."""

    step: int  # of the network that was measured
    experiment: str
    condition: str
    quantity: str
    value: float
    detail: str = ""

    @property
    def subject(self) -> tuple[int, str, str, str]:
        """What was measured. A folder holds one value of each subject."""
        return self.step, self.experiment, self.condition, self.quantity


def read_findings(folder: Path) -> list[Finding]:
    """Return the findings that are saved in a folder. Raises BadInput if a row makes no sense."""
    path = folder / MEASUREMENTS
    if not path.exists():
        return []
    header, rows, _ = read_cells(path, Finding._fields)
    places = [header.index(name) for name in Finding._fields]
    findings = []
    for row in rows:
        cells = [row[place].strip() for place in places]
        step, experiment, condition, quantity, value, detail = cells
        try:
            finding = Finding(int(step), experiment, condition, quantity, float(value), detail)
        except ValueError:
            raise unreadable_log(
                path, f"the row {','.join(row)!r:.60} needs plain numbers for its step and value"
            ) from None
        if quantity in ("accuracy", "top1", "top5") and not 0 <= finding.value <= 1:
            raise unreadable_log(path, f"its {quantity} is {value}, a percentage instead of a fraction")
        findings.append(finding)
    return findings


def save_findings(folder: Path, findings: Iterable[Finding]) -> None:
    """Add findings, each in the place of any earlier one of the same thing. The caller holds the folder's lock."""
    latest = {finding.subject: finding for finding in [*read_findings(folder), *findings]}
    rows = [finding._replace(value=_rounded(finding.value)) for finding in latest.values()]
    write_whole(folder / MEASUREMENTS, to_csv(Finding._fields, rows))


def _rounded(value: float) -> float:
    return float(as_logged(value)) if math.isfinite(value) else float(value)


def pack_outcomes(correct: np.ndarray) -> str:
    """Return one bit an image as text, so that two evaluations can be paired.

    It starts with a letter, which keeps spreadsheets from seeing a number.
    """
    return "x" + np.packbits(correct).tobytes().hex()


def unpack_outcomes(detail: str, images: int) -> np.ndarray:
    """Return 1 or 0 for each image, from the text of `pack_outcomes`. Raises ValueError if it does not fit."""
    packed = bytes.fromhex(detail.removeprefix("x"))
    bits = np.unpackbits(np.frombuffer(packed, np.uint8))
    if not images <= len(bits) < images + 8:
        raise ValueError(f"it does not hold {images} images' outcomes")
    return bits[:images].astype(float)
