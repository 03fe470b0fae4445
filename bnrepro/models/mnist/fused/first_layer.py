"""The first layer, which needs no multiplication because its input is binary.

Lit pixels come in runs, and an image has about half as many ends of runs as lit pixels. So both passes walk
along the pixels with a running sum, and touch an example only at its edges: where a run starts or stops.
Examples are taken 64 at a time, one to each bit of a word.
"""

from typing import NamedTuple

from numba import uint64
from numpy import array, float32, int64, ndarray, uint16, zeros

from bnrepro.models.mnist.fused.products import SPAN, WIDTH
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

TOGETHER = 64
_SIGNS = array([-1, 1], float32)


class Images(NamedTuple):
    bits: ndarray  # [image, byte], eight pixels to a byte
    labels: ndarray
    # Only for `look_up`: image i has its edges at `edges[starts[i]:starts[i + 1]]`. It is dark past both ends.
    starts: ndarray = zeros(0, int64)
    edges: ndarray = zeros(0, uint16)


class Room(NamedTuple):
    """To lay a batch out by pixel."""

    columns: ndarray  # [byte, example]
    lit: ndarray  # [pixel]: bit k is example k's. One more pixel follows, which is dark


@optimised_once
@kernel
def list_set_bits(places: ndarray, bits: ndarray) -> None:
    """Each row's set bits, one row after another. `places` needs one spare element at its end."""
    count = 0
    for row in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            byte = bits[row, column]
            if byte:
                for bit in range(8):
                    places[uint64(count)] = 8 * column + bit
                    count += (byte >> (7 - bit)) & 1


@subroutine
def _lay_out(room: Room, bits: ndarray) -> None:
    columns, present = of_width(room.columns, TOGETHER), ~uint64(0) >> uint64(TOGETHER - len(bits))
    for byte in range(len(columns)):
        for example in range(len(bits)):
            columns[byte, example] = bits[example, byte]
    for pixel in range(len(room.lit) - 1):
        room.lit[pixel] = bytes_with(columns, (pixel >> 3, 0), 0x80 >> (pixel & 7)) & present


@inline
def _sign(lit: int, example: int) -> float:
    """+1 where the example's run has just started, and -1 where it has just stopped."""
    return _SIGNS[(lit >> example) & uint64(1)]


@subroutine
def multiply(out: ndarray, weight: ndarray, bits: ndarray, room: Room) -> None:
    """out = x @ weight. A run's weights add up to the running sum where it stops, less that where it starts."""
    out, weight = of_width(out, WIDTH), of_width(weight, WIDTH)
    for example in range(len(bits)):
        for part in range(SPAN):
            store(out, (example, part * LANES), 0.0)
    for first in range(0, len(bits), TOGETHER):
        _lay_out(room, bits[first : first + TOGETHER])
        running, lit = registers(SPAN), uint64(0)
        for pixel in range(len(room.lit)):
            changed, lit = lit ^ room.lit[pixel], room.lit[pixel]
            while changed:
                example = trailing_zeros(changed)
                changed &= changed - uint64(1)
                sign = -_sign(lit, example)
                for part in range(SPAN):
                    at = (uint64(first) + example, part * LANES)
                    store(out, at, fma(running[part], sign, load(out, at)))
            for part in range(SPAN):  # between runs the sum starts afresh, and so stays small
                running[part] = running[part] + load(weight, (pixel, part * LANES)) if lit else broadcast(0.0)


@subroutine
def look_up(out: ndarray, before: ndarray, starts: ndarray, edges: ndarray) -> None:
    """`multiply` for weights that stay as they are, whose running sum `before` each pixel can be kept."""
    out, before = of_width(out, WIDTH), of_width(before, WIDTH)
    for example in range(len(starts) - 1):
        sums = registers(SPAN)
        for edge in range(starts[example], starts[example + 1], 2):
            start, stop = edges[uint64(edge)], edges[uint64(edge + 1)]
            for part in range(SPAN):
                sums[part] = sums[part] + (load(before, (stop, part * LANES)) - load(before, (start, part * LANES)))
        for part in range(SPAN):
            store(out, (example, part * LANES), sums[part])


@subroutine
def descend(weight: ndarray, g: ndarray, bits: ndarray, room: Room, lr: float) -> None:
    """weight -= lr * x.T @ g. The running sum is of the gradients of the examples that light the pixel."""
    weight, g = of_width(weight, WIDTH), of_width(g, WIDTH)
    for first in range(0, len(bits), TOGETHER):
        if len(bits) > TOGETHER:  # otherwise `multiply` has laid it out
            _lay_out(room, bits[first : first + TOGETHER])
        running, lit = registers(SPAN), uint64(0)
        for pixel in range(len(room.lit)):
            changed, lit = lit ^ room.lit[pixel], room.lit[pixel]
            if not lit:
                for part in range(SPAN):
                    running[part] = broadcast(0.0)
                continue
            while changed:
                example = trailing_zeros(changed)
                changed &= changed - uint64(1)
                sign = _sign(lit, example)
                for part in range(SPAN):
                    running[part] = fma(load(g, (uint64(first) + example, part * LANES)), sign, running[part])
            for part in range(SPAN):
                at = (pixel, part * LANES)
                store(weight, at, fma(running[part], -lr, load(weight, at)))
