"""The linear layers' products. Every matrix has rows of WIDTH floats, zero past the 100 units."""

from numba import uint64
from numpy import ndarray

from bnrepro.simd.jit import inline, subroutine
from bnrepro.simd.vector import LANES, fma, load, of_width, registers, store

WIDTH = 112
# A tile of sums is ROWS rows by one vector. Ten divides both the batch and the units, and fits 16 registers.
ROWS = 10
# Sums of whole rows are taken SPAN vectors at a time.
SPAN = 7


@subroutine
def multiply(out: ndarray, a: ndarray, b: ndarray, rows: int, inner: int, columns: int) -> None:
    """out = a @ b. Rows are rounded up to a whole tile, for which the buffers have room."""
    a, b = of_width(a, WIDTH), of_width(b, WIDTH)
    for column in range(0, columns, LANES):
        for first in range(0, rows, ROWS):
            sums = registers(ROWS)
            for k in range(inner):
                factor = load(b, (k, column))
                for row in range(ROWS):
                    sums[row] = fma(a[uint64(first + row), uint64(k)], factor, sums[row])
            for row in range(ROWS):
                store(out, (first + row, column), sums[row])


@subroutine
def descend(weight: ndarray, x: ndarray, g: ndarray, batch: int, inputs: int, columns: int, lr: float) -> None:
    """weight -= lr * x.T @ g."""
    x, g = of_width(x, WIDTH), of_width(g, WIDTH)
    for column in range(0, columns, LANES):
        for first in range(0, inputs, ROWS):
            sums = registers(ROWS)
            for example in range(batch):
                factor = load(g, (example, column))
                for row in range(ROWS):
                    sums[row] = fma(x[uint64(example), uint64(first + row)], factor, sums[row])
            for row in range(ROWS):
                store(weight, (first + row, column), fma(sums[row], -lr, load(weight, (first + row, column))))


@subroutine
def transpose(out: ndarray, matrix: ndarray, rows: int, columns: int) -> None:
    out, matrix = of_width(out, WIDTH), of_width(matrix, WIDTH)
    for first in range(0, rows, ROWS):
        for column in range(columns):
            for row in range(ROWS):
                out[uint64(column), uint64(first + row)] = matrix[uint64(first + row), uint64(column)]


@inline
def _add_rows(out: ndarray, row: int, matrix: ndarray, chosen: ndarray, factor: float, replace: bool) -> None:
    """out[row] gets, or gains, `factor` times the sum of the chosen rows of the matrix."""
    for start in range(0, WIDTH, SPAN * LANES):
        sums = registers(SPAN)
        for index in chosen:
            for part in range(SPAN):
                sums[part] = sums[part] + load(matrix, (index, start + part * LANES))
        for part in range(SPAN):
            at = (row, start + part * LANES)
            store(out, at, sums[part] if replace else fma(sums[part], factor, load(out, at)))


@subroutine
def multiply_sparse(out: ndarray, weight: ndarray, starts: ndarray, lit: ndarray, members: ndarray) -> None:
    """The first layer. Its input is binary, so each output is the sum of the lit pixels' weights."""
    weight = of_width(weight, WIDTH)
    for example, image in enumerate(members):
        _add_rows(out, example, weight, lit[starts[image] : starts[image + 1]], 1.0, True)


@subroutine
def descend_sparse(
    weight: ndarray,
    g: ndarray,
    starts: ndarray,
    lit: ndarray,
    members: ndarray,
    counts: ndarray,
    lit_in: ndarray,
    lr: float,
) -> None:
    """The first layer's update, summed by pixel so that each row of weights is written once."""
    g = of_width(g, WIDTH)
    for first in range(0, len(members), lit_in.shape[1]):
        for example in range(first, min(first + lit_in.shape[1], len(members))):
            image = members[example]
            for pixel in lit[starts[image] : starts[image + 1]]:
                lit_in[pixel, counts[pixel]] = example
                counts[pixel] += 1
        for pixel in range(len(counts)):
            if counts[pixel]:
                _add_rows(weight, pixel, g, lit_in[pixel, : counts[pixel]], -lr, False)
                counts[pixel] = 0
