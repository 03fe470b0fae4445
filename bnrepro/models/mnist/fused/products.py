"""The later linear layers' products. Every matrix has rows of WIDTH floats, zero past the 100 units.

The first 96 columns fill whole vectors. The last four would leave most of one idle, so they are turned into rows.
"""

import math
from typing import Any

from numba import boolean, intp, uint64
from numpy import ndarray

from bnrepro.models.mnist.fused import UNITS
from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.vector import LANES, add_totals, fma, load, of_width, registers, store

SPAN = math.ceil(UNITS / LANES)  # vectors in a row
WIDTH = SPAN * LANES  # floats in a row, with its padding
_WHOLE_COLUMNS = UNITS - 4  # those that fill whole vectors

# The size of a tile of sums. It stays in registers, of which AVX-512 has 32 and the others at least 16.
ROWS = 5
_MOST_VECTORS = 3 if LANES == 16 else 2

Shape = tuple[int, int, int]  # rows, the length of each sum, columns


def _compile_panel(vectors: int) -> Any:
    """Return a subroutine for a panel of a product's columns that is so many vectors wide.

    That width is a constant to the compiler, which therefore unrolls the loops over a tile.
    """
    tile_size = ROWS * vectors

    @subroutine
    def panel(
        out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, column: int, update: bool, lr: float
    ) -> int:
        """Compute `_product` for the panel that starts at `column`, and return the column after it."""
        out = of_width(out, WIDTH)
        b = of_width(b, WIDTH)
        rows, inner, _ = shape
        # An update reads a transposed.
        row_stride = 1 if update else WIDTH
        k_stride = WIDTH if update else 1
        for first in range(0, rows, ROWS):
            sums = registers(tile_size)
            for k in range(inner):
                for row in range(ROWS):
                    offset = uint64((top + first + row) * row_stride + k * k_stride)
                    factor = a[0, offset]
                    for part in range(vectors):
                        place = row * vectors + part
                        sums[place] = fma(factor, load(b, (k, column + part * LANES)), sums[place])
            for place in range(tile_size):
                at = (first + place // vectors, column + (place % vectors) * LANES)
                result = fma(sums[place], -lr, load(out, at)) if update else sums[place]
                store(out, at, result)
        return column + vectors * LANES

    return panel


_wide_panel = _compile_panel(_MOST_VECTORS)
_narrow_panel = _compile_panel(1)


@subroutine
def _product(out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, update: bool, lr: float) -> None:
    """Set out = a[top:] @ b. For an update, instead do out -= lr * a.T[top:] @ b."""
    _, _, columns = shape
    column = intp(0)
    while columns - column > (_MOST_VECTORS - 1) * LANES:
        column = _wide_panel(out, a, b, shape, top, column, update, lr)
    while columns > column:
        column = _narrow_panel(out, a, b, shape, top, column, update, lr)


@subroutine
def _multiply_last_four(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, last_four: ndarray) -> None:
    """Set the last four columns of out = a @ b, as dot products of a's rows with those columns of b."""
    a = of_width(a, WIDTH)
    b = of_width(b, WIDTH)
    last_four = of_width(last_four, WIDTH)
    for k in range(WIDTH):
        for column in range(4):
            last_four[column, k] = b[k, _WHOLE_COLUMNS + column] if k < inner else 0
    for first in range(0, rows, 2):
        sums = registers(8)  # two rows of four columns
        for k in range(0, inner, LANES):
            for place in range(8):
                of_row = load(a, (first + place // 4, k))
                of_column = load(last_four, (place % 4, k))
                sums[place] = fma(of_row, of_column, sums[place])
        for place in range(0, 8, 4):
            at = (first + place // 4, _WHOLE_COLUMNS)
            store(out, at, 0.0)
            add_totals(out, at, sums[place], sums[place + 1], sums[place + 2], sums[place + 3])


@subroutine
def _add_to_last_four(weight: ndarray, last_four: ndarray) -> None:
    """Add the rows of `last_four` to the last four columns of `weight`, and zero them for the next update."""
    for column in range(4):
        for k in range(UNITS):
            weight[k, _WHOLE_COLUMNS + column] += last_four[column, k]
            last_four[column, k] = 0


@inline
def multiply(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, columns: int, last_four: ndarray) -> None:
    """Set out [rows, columns] = a [rows, inner] @ b [inner, columns].

    Rows are rounded up to a whole tile, for which the buffers have room.
    """
    tiled_columns = _WHOLE_COLUMNS if columns == UNITS else columns
    _product(out, a, b, shape=(rows, inner, tiled_columns), top=intp(0), update=boolean(False), lr=0.0)
    if columns == UNITS:
        _multiply_last_four(out, a, b, rows, inner, last_four[0])


@inline
def descend(weight: ndarray, x: ndarray, d_z: ndarray, m: int, columns: int, lr: float, last_four: ndarray) -> None:
    """Update weight [unit, columns] -= lr * x.T @ d_z, for a hidden layer's output x [m, unit] and d_z [m, columns]."""
    tiled_columns = _WHOLE_COLUMNS if columns == UNITS else columns
    _product(weight, x, d_z, shape=(intp(UNITS), m, tiled_columns), top=intp(0), update=boolean(True), lr=lr)
    if columns == UNITS:
        shape = (intp(4), m, intp(UNITS))  # of the transposed update
        _product(last_four[1], d_z, x, shape, top=intp(_WHOLE_COLUMNS), update=boolean(True), lr=lr)
        _add_to_last_four(weight, last_four[1])
