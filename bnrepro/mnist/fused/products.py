"""The later linear layers' products. Every matrix has rows of WIDTH floats, zero past the 100 units."""

from typing import Any

from numba import boolean, intp, uint64
from numpy import ndarray

from bnrepro.simd.jit import alias, subroutine
from bnrepro.simd.vector import LANES, fma, load, of_width, registers, store

WIDTH = 112
# A tile of sums stays in registers, of which AVX-512 has 32 and the others at least 16.
ROWS, _MOST_VECTORS = 5, 4 if LANES == 16 else 2


def _compile_panel(vectors: int) -> Any:
    """A product's columns from `column` on, so many vectors wide. As a constant, that unrolls the loops over a tile."""
    size = ROWS * vectors

    @subroutine
    def panel(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, column: int, update: bool, lr: float) -> int:
        out, b = of_width(out, WIDTH), of_width(b, WIDTH)
        # Steps through a's memory, which an update reads transposed.
        down, along = (1, WIDTH) if update else (WIDTH, 1)
        for first in range(0, rows, ROWS):
            sums = registers(size)
            for k in range(inner):
                for row in range(ROWS):
                    factor = a[0, uint64((first + row) * down + k * along)]
                    for part in range(vectors):
                        place = row * vectors + part
                        sums[place] = fma(factor, load(b, (k, column + part * LANES)), sums[place])
            for place in range(size):
                at = first + place // vectors, column + place % vectors * LANES
                store(out, at, fma(sums[place], -lr, load(out, at)) if update else sums[place])
        return column + vectors * LANES

    return panel


_wide, _narrower, _single = map(_compile_panel, (_MOST_VECTORS, _MOST_VECTORS - 1, 1))


@subroutine
def _product(
    out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, columns: int, update: bool, lr: float
) -> None:
    column = intp(0)
    while columns - column > (_MOST_VECTORS - 1) * LANES:
        column = _wide(out, a, b, rows, inner, column, update, lr)
    if columns - column > LANES:
        column = _narrower(out, a, b, rows, inner, column, update, lr)
    if columns > column:
        _single(out, a, b, rows, inner, column, update, lr)


@alias
def multiply(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, columns: int) -> None:
    """out = a @ b. Rows are rounded up to a whole tile, for which the buffers have room."""
    _product(out, a, b, rows, inner, columns, boolean(False), 0.0)


@alias
def descend(weight: ndarray, x: ndarray, g: ndarray, batch: int, inputs: int, columns: int, lr: float) -> None:
    """weight -= lr * x.T @ g."""
    _product(weight, x, g, inputs, batch, columns, boolean(True), lr)
