"""The first layer, which needs no multiplication because its input is binary.

Lit pixels come in runs, and an image has about half as many ends of runs as lit pixels. So both passes walk
along the pixels with a running sum, and touch an example only at its edges: where a run starts or stops.
Examples are taken 64 at a time, one to each bit of a word, and units a panel at a time.
"""

import math
from typing import NamedTuple

from numba import uint64
from numpy import array, float32, int64, ndarray, uint16, zeros

from bnrepro.models.simd.jit import inline, kernel, subroutine
from bnrepro.models.simd.pipeline import optimised_once
from bnrepro.models.simd.vector import (
    LANES,
    broadcast,
    bytes_with,
    fma,
    load,
    of_width,
    registers,
    store,
    trailing_zeros,
)

EXAMPLES_A_WORD = 64
_SPAN = math.ceil(100 / LANES)  # the vectors of a running sum. They stay in registers, and hold the paper's 100 units
PANEL = _SPAN * LANES  # in units. Every row here is a whole number of panels long
_SIGNS = array([-1, 1], float32)


class Images(NamedTuple):
    """Binary images, in the plain arrays that a kernel can take."""

    bits: ndarray  # [image, byte], eight pixels to a byte
    labels: ndarray
    # Only for `look_up`: image i has its edges at `edges[starts[i]:starts[i + 1]]`. It is dark past both ends.
    starts: ndarray = zeros(0, int64)
    edges: ndarray = zeros(0, uint16)


class BatchByPixel(NamedTuple):
    """Up to 64 examples, laid out so that one word holds the same pixel of them all."""

    columns: ndarray  # [byte, example]: the images' bytes, transposed
    lit: ndarray  # [pixel]: bit k is example k's. One more pixel follows, which is dark


@optimised_once
@kernel
def list_set_bits(places: ndarray, bits: ndarray) -> None:
    """Fill `places` with the places of the set bits in `bits` [row, byte], one row after another.

    `places` needs one spare element at its end.
    """
    count = 0
    for row in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            byte = bits[row, column]
            if byte:
                for bit in range(8):
                    # Write every place, but move on only past a set bit. That needs no branch.
                    places[uint64(count)] = 8 * column + bit
                    count += (byte >> (7 - bit)) & 1


@subroutine
def _lay_out(by_pixel: BatchByPixel, bits: ndarray) -> None:
    """Fill `by_pixel` from the `bits` [example, byte] of up to 64 examples."""
    columns = of_width(by_pixel.columns, EXAMPLES_A_WORD)
    present = ~uint64(0) >> uint64(EXAMPLES_A_WORD - len(bits))  # a set bit for each example
    for byte in range(len(columns)):
        for example in range(len(bits)):
            columns[byte, example] = bits[example, byte]
    for pixel in range(len(by_pixel.lit) - 1):
        pixels_byte = pixel >> 3
        pixels_bit = 0x80 >> (pixel & 7)
        by_pixel.lit[pixel] = bytes_with(columns, (pixels_byte, 0), pixels_bit) & present


@inline
def _edge_sign(lit: int, example: int) -> float:
    """Return +1 if the example's run has just started, and -1 if it has just stopped."""
    return _SIGNS[(lit >> example) & uint64(1)]


@subroutine
def multiply(out: ndarray, weight: ndarray, bits: ndarray, by_pixel: BatchByPixel) -> None:
    """Set out [example, unit] = x @ weight [pixel, unit], where x is the pixels in `bits`.

    A run's weights add up to the running sum where it stops, less that where it starts.
    """
    for example in range(len(bits)):
        for unit in range(0, out.shape[1], LANES):
            store(out, (example, unit), 0.0)
    for first in range(0, len(bits), EXAMPLES_A_WORD):
        _lay_out(by_pixel, bits[first : first + EXAMPLES_A_WORD])
        for left in range(0, out.shape[1], PANEL):
            running = registers(_SPAN)
            lit = uint64(0)
            for pixel in range(len(by_pixel.lit)):
                at_an_edge = lit ^ by_pixel.lit[pixel]  # a set bit for each example that changes here
                lit = by_pixel.lit[pixel]
                while at_an_edge:
                    example = trailing_zeros(at_an_edge)
                    at_an_edge &= at_an_edge - uint64(1)  # clears that example's bit
                    sign = -_edge_sign(lit, example)
                    for part in range(_SPAN):
                        at = (uint64(first) + example, left + part * LANES)
                        store(out, at, fma(running[part], sign, load(out, at)))
                for part in range(_SPAN):  # between runs the sum starts afresh, and so stays small
                    at_pixel = (pixel, left + part * LANES)
                    running[part] = running[part] + load(weight, at_pixel) if lit else broadcast(0.0)


@subroutine
def look_up(out: ndarray, sums_before: ndarray, starts: ndarray, edges: ndarray) -> None:
    """Compute what `multiply` does, for weights that stay as they are.

    `sums_before` [pixel, unit] is the sum of the weights before each pixel. `starts` and `edges` are as in `Images`.
    """
    for left in range(0, out.shape[1], PANEL):
        for example in range(len(starts) - 1):
            sums = registers(_SPAN)
            for edge in range(starts[example], starts[example + 1], 2):
                start = edges[uint64(edge)]
                stop = edges[uint64(edge + 1)]
                for part in range(_SPAN):
                    unit = left + part * LANES
                    sums[part] = sums[part] + (load(sums_before, (stop, unit)) - load(sums_before, (start, unit)))
            for part in range(_SPAN):
                store(out, (example, left + part * LANES), sums[part])


@subroutine
def descend(weight: ndarray, d_z: ndarray, bits: ndarray, by_pixel: BatchByPixel, lr: float, afresh: bool) -> None:
    """Update weight [pixel, unit] -= lr * x.T @ d_z [example, unit], where x is the pixels in `bits`.

    The running sum is of the gradients of the examples that light the pixel. Where that should be 0, it leaves some
    rounding, which Adagrad and Adam would scale up to a whole step. So for them it starts `afresh` at every pixel.
    """
    for first in range(0, len(bits), EXAMPLES_A_WORD):
        if len(bits) > EXAMPLES_A_WORD:  # otherwise `multiply` has laid it out
            _lay_out(by_pixel, bits[first : first + EXAMPLES_A_WORD])
        for left in range(0, weight.shape[1], PANEL):
            running = registers(_SPAN)
            lit = uint64(0)
            for pixel in range(len(by_pixel.lit)):
                at_an_edge = lit ^ by_pixel.lit[pixel]
                lit = by_pixel.lit[pixel]
                if afresh or not lit:
                    at_an_edge = lit
                    for part in range(_SPAN):
                        running[part] = broadcast(0.0)
                if not lit:
                    continue
                while at_an_edge:
                    example = trailing_zeros(at_an_edge)
                    at_an_edge &= at_an_edge - uint64(1)
                    sign = _edge_sign(lit, example)
                    for part in range(_SPAN):
                        gradient = load(d_z, (uint64(first) + example, left + part * LANES))
                        running[part] = fma(gradient, sign, running[part])
                for part in range(_SPAN):
                    at = (pixel, left + part * LANES)
                    store(weight, at, fma(running[part], -lr, load(weight, at)))
