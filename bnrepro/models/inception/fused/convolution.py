"""Convolution kernels. Maps are [position, channel, example] and weights [output, tap, input].

With the weights transposed and the windows read by input, `convolve` also gives the input's gradient.
"""

import math
from typing import Any, Literal

from numba import uint64
from numpy import ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.vector import LANES, add_totals, fma_or_bf16, load, registers, store

Packed = Literal[True] | None  # whether the two factors hold pairs of bf16, as packing.py makes them

# Positions summed at a time for the weight gradient: few enough to stay in the first-level cache.
_POSITIONS = 32
# Outputs in a tile of sums, as many as the registers hold: 32 with AVX-512, and otherwise 16.
_MOST_OUTPUTS = 8 if LANES == 16 else 6
_GRADIENT_OUTPUTS = 4 if LANES == 16 else 2
_GRADIENT_SUMS = 4 * _GRADIENT_OUTPUTS  # by four inputs
_WIDE_TOGETHER = math.lcm(_MOST_OUTPUTS, 4)  # so that the outputs left over still come in fours


@kernel
def put_examples_last(image: ndarray, batch: ndarray) -> None:
    """Copy torch's batch[example, colour, row, column] into image[row, column, colour, example].

    It goes a row at a time, so that the writes stay in the cache.
    """
    for row in range(batch.shape[2]):
        for example in range(batch.shape[0]):
            for colour in range(batch.shape[1]):
                for column in range(batch.shape[3]):
                    image[row, column, colour, example] = batch[example, colour, row, column]


def _compile_tile(outputs: int) -> Any:
    """Return the part of `convolve` that computes `outputs` channels from o on, at the position p.

    As a constant, `outputs` unrolls the loops over them. Each channel's sums take two vectors of examples.
    """
    sum_count = 2 * outputs

    @inline
    def tile(
        y: ndarray, x: ndarray, weight: ndarray, pairs: ndarray, p: int, o: int, accumulate: bool, packed: Packed
    ) -> None:
        for lane in range(0, BATCH, 2 * LANES):
            sums = registers(sum_count)
            if accumulate:
                for place in range(sum_count):
                    sums[place] = load(y, (p, o + place // 2, lane + place % 2 * LANES))
            for pair in range(len(pairs)):
                q = pairs[pair, 0]
                tap = pairs[pair, 1]
                for i in range(weight.shape[2]):
                    left = load(x, (q, i, lane))
                    right = load(x, (q, i, lane + LANES))
                    for row in range(outputs):
                        w = weight[uint64(o + row), tap, uint64(i)]
                        sums[2 * row] = fma_or_bf16(packed, w, left, sums[2 * row])
                        sums[2 * row + 1] = fma_or_bf16(packed, w, right, sums[2 * row + 1])
            for place in range(sum_count):
                store(y, (p, o + place // 2, lane + place % 2 * LANES), sums[place])

    return tile


_wide_tile = _compile_tile(_MOST_OUTPUTS)
_tile_of_four = _compile_tile(4)


@kernel
def convolve(
    y: ndarray, x: ndarray, weight: ndarray, starts: ndarray, pairs: ndarray, accumulate: bool, packed: Packed
) -> None:
    """Set y[p, o] to the sum, over p's pairs (q, tap) and all i, of weight[o, tap, i] * x[q, i].

    With `accumulate`, the sum is added to y. If `packed`, x and the weights hold pairs of input channels.
    """
    in_wide_tiles = len(weight) - len(weight) % _WIDE_TOGETHER
    for p in range(y.shape[0]):
        window = pairs[starts[p] : starts[p + 1]]
        for o in range(0, in_wide_tiles, _MOST_OUTPUTS):
            _wide_tile(y, x, weight, window, p, o, accumulate, packed)
        for o in range(in_wide_tiles, len(weight), 4):
            _tile_of_four(y, x, weight, window, p, o, accumulate, packed)


@kernel
def weight_gradient(
    d_weight: ndarray, d_y: ndarray, x: ndarray, starts: ndarray, pairs: ndarray, packed: Packed
) -> None:
    """Set d_weight[o, tap, i] to the sum, over the tap's pairs (p, q) and the examples, of d_y[p, o] * x[q, i].

    A tap without pairs is left as it is. If `packed`, d_y and x hold pairs of examples.
    """
    for offset in range(0, d_y.shape[0], _POSITIONS):
        for tap in range(d_weight.shape[1]):
            first = starts[tap] + offset
            last = min(first + _POSITIONS, starts[tap + 1])
            # A tap at the window's edge has fewer pairs than there are positions, so it may have none left.
            for o in range(0, d_weight.shape[0] if first < last else 0, _GRADIENT_OUTPUTS):
                for i in range(0, d_weight.shape[2], 4):
                    sums = registers(_GRADIENT_SUMS)
                    for pair in range(first, last):
                        p = pairs[uint64(pair), 0]
                        q = pairs[uint64(pair), 1]
                        for lane in range(0, BATCH if packed is None else BATCH // 2, LANES):
                            for place in range(_GRADIENT_SUMS):
                                gradient = load(d_y, (p, o + place // 4, lane))
                                value = load(x, (q, i + place % 4, lane))
                                sums[place] = fma_or_bf16(packed, gradient, value, sums[place])
                    for row in range(_GRADIENT_OUTPUTS):
                        sum_0 = sums[4 * row]
                        sum_1 = sums[4 * row + 1]
                        sum_2 = sums[4 * row + 2]
                        sum_3 = sums[4 * row + 3]
                        for column in range(4 if offset == 0 else 0):  # the first positions start from zero
                            d_weight[uint64(o + row), uint64(tap), uint64(i + column)] = 0
                        add_totals(d_weight, (o + row, tap, i), sum_0, sum_1, sum_2, sum_3)
