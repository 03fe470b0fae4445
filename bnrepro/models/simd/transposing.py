"""Transpose in square blocks, each turned in registers."""

from typing import Any

from numpy import ndarray

from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.vector import LANES, interleave, load, registers, store

_HALF = LANES // 2
_SHUFFLES = LANES.bit_length() - 1  # log2(LANES) perfect shuffles transpose a square


@inline
def transpose_registers(block: Any) -> None:
    """Transpose a square of `registers(LANES)` in place, by perfect shuffles."""
    shuffled = registers(LANES)
    for _ in range(_SHUFFLES):
        for row in range(_HALF):
            shuffled[2 * row], shuffled[2 * row + 1] = interleave(block[row], block[row + _HALF])
        for row in range(LANES):
            block[row] = shuffled[row]


@kernel
def transpose(out: ndarray, matrix: ndarray, rows: int, columns: int) -> None:
    """Set out [columns, rows] to the transpose of matrix [rows, columns]. Both need room for whole blocks."""
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            block = registers(LANES)
            for row in range(LANES):
                block[row] = load(matrix, (top + row, left))
            transpose_registers(block)
            for row in range(LANES):
                store(out, (left + row, top), block[row])
