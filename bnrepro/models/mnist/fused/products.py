"""The later linear layers' products. All matrices have rows of one length, and weights are zero in their padding.

Up to four columns past the last whole vector would leave most of another idle, so they are turned into rows.
"""

from typing import Any

from numba import boolean, intp, uint64
from numpy import ndarray

from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.vector import LANES, add_totals, fma, load, registers, store

# A tile of sums stays in registers, of which AVX-512 has 32 and the others at least 16.
MOST_ROWS = 10
_MOST_VECTORS = 3 if LANES == 16 else 2

Shape = tuple[int, int, int]  # rows, the length of each sum, columns


def _compile_panel(vectors: int, tile_rows: int) -> Any:
    """Return a subroutine for a panel of a product's columns that is so many vectors wide.

    A tile's size is a constant to the compiler, which therefore unrolls the loops over it.
    """
    tile_size = tile_rows * vectors

    @subroutine
    def panel(
        out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, column: int, update: bool, lr: float
    ) -> int:
        """Compute `_product` for the panel that starts at `column`, and return the column after it."""
        rows, inner, _ = shape
        # An update reads a transposed.
        row_stride = 1 if update else a.shape[1]
        k_stride = a.shape[1] if update else 1
        for first in range(0, rows, tile_rows):
            sums = registers(tile_size)
            for k in range(inner):
                for row in range(tile_rows):
                    offset = uint64((top + first + row) * row_stride + k * k_stride)
                    factor = a[0, offset]
                    for part in range(vectors):
                        place = row * vectors + part
                        sums[place] = fma(factor, load(b, (k, column + part * LANES)), sums[place])
            for row in range(tile_rows):
                if first + row < rows:
                    for part in range(vectors):
                        at = (first + row, column + part * LANES)
                        product = sums[row * vectors + part]
                        store(out, at, fma(product, -lr, load(out, at)) if update else product)
        return column + vectors * LANES

    return panel


_wide_panel = _compile_panel(_MOST_VECTORS, tile_rows=5)
_narrow_panel = _compile_panel(1, tile_rows=MOST_ROWS)


@subroutine
def _product(out: ndarray, a: ndarray, b: ndarray, shape: Shape, top: int, update: bool, lr: float) -> None:
    """Set out = a[top:] @ b. For an update, instead do out -= lr * a.T[top:] @ b."""
    _, _, columns = shape
    column = intp(0)
    while columns - column > (_MOST_VECTORS - 1) * LANES:
        column = _wide_panel(out, a, b, shape, top, column, update, lr)
    while columns > column:
        column = _narrow_panel(out, a, b, shape, top, column, update, lr)


@inline
def _tiled(columns: int) -> int:
    """Return how many of a product's columns are computed in tiles. The rest are "the last four"."""
    left_over = columns % LANES
    return columns - left_over if left_over <= 4 else columns


@subroutine
def _multiply_last_four(out: ndarray, a: ndarray, b: ndarray, shape: Shape, last_four: ndarray) -> None:
    """Set the four columns of out = a @ b that follow those of `shape`, as dot products with those columns of b."""
    rows, inner, left = shape
    for k in range(inner + -inner % LANES):
        for column in range(4):
            last_four[column, k] = b[k, uint64(left + column)]
    for first in range(0, rows, 2):
        sums = registers(8)  # two rows of four columns
        for k in range(0, inner, LANES):
            for place in range(8):
                of_row = load(a, (first + place // 4, k))
                of_column = load(last_four, (place % 4, k))
                sums[place] = fma(of_row, of_column, sums[place])
        for place in range(0, 8, 4):
            at = (first + place // 4, left)
            store(out, at, 0.0)
            add_totals(out, at, sums[place], sums[place + 1], sums[place + 2], sums[place + 3])


@subroutine
def _add_to_last_four(weight: ndarray, inputs: int, left: int, last_four: ndarray) -> None:
    """Add the rows of `last_four` to the columns of `weight` from `left` on, and zero them for the next update."""
    for k in range(inputs):
        for column in range(4):
            weight[k, uint64(left + column)] += last_four[column, k]
            last_four[column, k] = 0


@subroutine
def multiply(out: ndarray, a: ndarray, b: ndarray, shape: Shape, last_four: ndarray) -> None:
    """Set out [rows, columns] = a [rows, inner] @ b [inner, columns]. It reads up to MOST_ROWS past a's last."""
    rows, inner, columns = shape
    tiled = (rows, inner, _tiled(columns))
    _product(out, a, b, tiled, top=intp(0), update=boolean(False), lr=0.0)
    if _tiled(columns) < columns:
        _multiply_last_four(out, a, b, tiled, last_four[0])


@subroutine
def descend(weight: ndarray, x: ndarray, d_z: ndarray, shape: Shape, lr: float, last_four: ndarray) -> None:
    """Update weight [inputs, outputs] -= lr * x.T @ d_z, for x [m, inputs] and d_z [m, outputs]."""
    inputs, m, outputs = shape
    tiled = _tiled(outputs)
    _product(weight, x, d_z, (inputs, m, tiled), top=intp(0), update=boolean(True), lr=lr)
    if tiled < outputs:
        _product(last_four[1], d_z, x, (intp(4), m, inputs), top=tiled, update=boolean(True), lr=lr)
        _add_to_last_four(weight, inputs, tiled, last_four[1])
