"""The later linear layers' products. Every matrix has rows of WIDTH floats, zero past the 100 units.

The first 96 columns fill whole vectors. The last four would leave most of one idle, so they are turned into rows.
"""

from typing import Any

from numba import boolean, intp, uint64
from numpy import ndarray

from bnrepro.models.mnist.fused import UNITS
from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.vector import LANES, add_totals, fma, load, of_width, registers, store

SPAN = -(-UNITS // LANES)  # vectors in a row
WIDTH, _WHOLE = SPAN * LANES, UNITS - 4
# A tile of sums stays in registers, of which AVX-512 has 32 and the others at least 16.
ROWS, _MOST_VECTORS = 5, 3 if LANES == 16 else 2

Shape = tuple[int, int, int]  # rows, the length of each sum, columns


def _compile_panel(vectors: int) -> Any:
    """A product's columns from `column` on, so many vectors wide. As a constant, that unrolls the loops over a tile."""
    size = ROWS * vectors

    @subroutine
    def panel(
        out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, column: int, update: bool, lr: float
    ) -> int:
        out, b, (rows, inner, _) = of_width(out, WIDTH), of_width(b, WIDTH), shape
        # Steps through a's memory, which an update reads transposed.
        down, along = (1, WIDTH) if update else (WIDTH, 1)
        for first in range(0, rows, ROWS):
            sums = registers(size)
            for k in range(inner):
                for row in range(ROWS):
                    factor = a[0, uint64((top + first + row) * down + k * along)]
                    for part in range(vectors):
                        place = row * vectors + part
                        sums[place] = fma(factor, load(b, (k, column + part * LANES)), sums[place])
            for place in range(size):
                at = first + place // vectors, column + place % vectors * LANES
                store(out, at, fma(sums[place], -lr, load(out, at)) if update else sums[place])
        return column + vectors * LANES

    return panel


_wide, _single = map(_compile_panel, (_MOST_VECTORS, 1))


@subroutine
def _product(out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, update: bool, lr: float) -> None:
    """out = a[top:] @ b, or for an update, out -= lr * a.T[top:] @ b."""
    column, columns = intp(0), shape[2]
    while columns - column > (_MOST_VECTORS - 1) * LANES:
        column = _wide(out, a, b, shape, top, column, update, lr)
    while columns > column:
        column = _single(out, a, b, shape, top, column, update, lr)


@subroutine
def _multiply_last_four(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, turned: ndarray) -> None:
    """As dot products of a's rows, two at a time, with b's last four columns."""
    a, b, turned = of_width(a, WIDTH), of_width(b, WIDTH), of_width(turned, WIDTH)
    for k in range(WIDTH):
        for column in range(4):
            turned[column, k] = b[k, _WHOLE + column] if k < inner else 0
    for first in range(0, rows, 2):
        sums = registers(8)
        for k in range(0, inner, LANES):
            for place in range(8):
                sums[place] = fma(load(a, (first + place // 4, k)), load(turned, (place % 4, k)), sums[place])
        for place in range(0, 8, 4):
            at = first + place // 4, _WHOLE
            store(out, at, 0.0)
            add_totals(out, at, sums[place], sums[place + 1], sums[place + 2], sums[place + 3])


@subroutine
def _add_to_last_four(weight: ndarray, turned: ndarray) -> None:
    """It leaves `turned` at zero for the next update."""
    for column in range(4):
        for k in range(UNITS):
            weight[k, _WHOLE + column] += turned[column, k]
            turned[column, k] = 0


@inline
def multiply(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, columns: int, turned: ndarray) -> None:
    """out = a @ b. Rows are rounded up to a whole tile, for which the buffers have room."""
    _product(out, a, b, (rows, inner, _WHOLE if columns == UNITS else columns), intp(0), boolean(False), 0.0)
    if columns == UNITS:
        _multiply_last_four(out, a, b, rows, inner, turned[0])


@inline
def descend(weight: ndarray, x: ndarray, g: ndarray, batch: int, columns: int, lr: float, turned: ndarray) -> None:
    """weight -= lr * x.T @ g, where x is a hidden layer's output."""
    whole = _WHOLE if columns == UNITS else columns
    _product(weight, x, g, (intp(UNITS), batch, whole), intp(0), boolean(True), lr)
    if columns == UNITS:
        _product(turned[1], g, x, (intp(4), batch, intp(UNITS)), intp(_WHOLE), boolean(True), lr)
        _add_to_last_four(weight, turned[1])
