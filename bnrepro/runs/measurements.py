"""measurements.csv: what `evaluate` and the experiments found, one value a row."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.files import write_whole
from bnrepro.runs.folder import MEASUREMENTS
from bnrepro.runs.tables import as_logged, read_cells, refuse, to_csv


class Finding(NamedTuple):
    step: int  # of the network that was measured
    experiment: str
    condition: str
    quantity: str
    value: float
    detail: str = ""


def read_findings(folder: Path) -> list[Finding]:
    path = folder / MEASUREMENTS
    if not path.exists():
        return []
    header, rows, _ = read_cells(path, Finding._fields)
    findings = []
    for row in rows:
        step, experiment, condition, quantity, value, detail = (row[header.index(n)].strip() for n in Finding._fields)
        try:
            findings.append(Finding(int(step), experiment, condition, quantity, float(value), detail))
        except ValueError:
            raise refuse(path, f"the row {','.join(row)!r:.60} needs plain numbers for its step and value") from None
        if quantity in ("accuracy", "top1", "top5") and not 0 <= findings[-1].value <= 1:
            raise refuse(path, f"its {quantity} is {value}, a percentage instead of a fraction")
    return findings


def save_findings(folder: Path, findings: Iterable[Finding]) -> None:
    """Add findings, each in the place of any earlier one of the same thing. The caller holds the folder's lock."""
    latest = {finding[:4]: finding for finding in [*read_findings(folder), *findings]}
    rows = [(*finding[:4], _rounded(finding.value), finding.detail) for finding in latest.values()]
    write_whole(folder / MEASUREMENTS, to_csv(Finding._fields, rows))


def _rounded(value: float) -> float:
    return float(as_logged(value)) if math.isfinite(value) else float(value)


def pack_outcomes(correct: np.ndarray) -> str:
    """One bit an image, so that two evaluations can be paired. The letter keeps spreadsheets from seeing a number."""
    return "x" + np.packbits(correct).tobytes().hex()


def unpack_outcomes(detail: str, images: int) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(detail.removeprefix("x")), np.uint8))
    if not images <= len(bits) < images + 8:
        raise ValueError(f"it does not hold {images} images' outcomes")
    return bits[:images].astype(float)
