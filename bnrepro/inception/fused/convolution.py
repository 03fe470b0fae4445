"""Convolution kernels. Maps are [position, channel, example] and weights [output, tap, input].

With the weights transposed and the windows read by input, `convolve` also gives the input's gradient.
"""

from typing import Literal

from numba import uint64
from numpy import ndarray

from bnrepro.inception.fused import BATCH
from bnrepro.simd.jit import inline, kernel
from bnrepro.simd.vector import LANES, Vector, broadcast, fma_or_bf16, load, store, total

Four = tuple[Vector, Vector, Vector, Vector]
Packed = Literal[True] | None  # whether the two factors hold pairs of bf16, as packing.py makes them

# Positions summed at a time for the weight gradient: few enough to stay in the first-level cache.
_POSITIONS = 32


@kernel
def put_examples_last(image: ndarray, batch: ndarray) -> None:
    """From torch's [example, colour, row, column], a row at a time so that the writes stay in the cache."""
    for row in range(batch.shape[2]):
        for example in range(batch.shape[0]):
            for colour in range(batch.shape[1]):
                for column in range(batch.shape[3]):
                    image[row, column, colour, example] = batch[example, colour, row, column]


@inline
def _zeros() -> Four:
    zero = broadcast(0.0)
    return zero, zero, zero, zero


@inline
def _load_four(x: ndarray, position: int, channel: int, lane: int) -> Four:
    return (
        load(x, (position, channel, lane)),
        load(x, (position, channel + 1, lane)),
        load(x, (position, channel + 2, lane)),
        load(x, (position, channel + 3, lane)),
    )


@inline
def _store_four(x: ndarray, position: int, channel: int, lane: int, four: Four) -> None:
    store(x, (position, channel, lane), four[0])
    store(x, (position, channel + 1, lane), four[1])
    store(x, (position, channel + 2, lane), four[2])
    store(x, (position, channel + 3, lane), four[3])


@inline
def _fma_four(packed: Packed, a: Four, b: Vector, sums: Four) -> Four:
    return (
        fma_or_bf16(packed, a[0], b, sums[0]),
        fma_or_bf16(packed, a[1], b, sums[1]),
        fma_or_bf16(packed, a[2], b, sums[2]),
        fma_or_bf16(packed, a[3], b, sums[3]),
    )


@kernel
def convolve(
    y: ndarray, x: ndarray, weight: ndarray, starts: ndarray, pairs: ndarray, accumulate: bool, packed: Packed
) -> None:
    """y[p, o] = the sum, over p's pairs (q, tap) and all i, of weight[o, tap, i] * x[q, i]."""
    for p in range(y.shape[0]):
        for block in range(weight.shape[0] // 4):
            o = 4 * block
            for lane in range(0, BATCH, 2 * LANES):
                left = _load_four(y, p, o, lane) if accumulate else _zeros()
                right = _load_four(y, p, o, lane + LANES) if accumulate else _zeros()
                for pair in range(starts[p], starts[p + 1]):
                    q, tap = pairs[pair, 0], pairs[pair, 1]
                    for i in range(weight.shape[2]):
                        w = (
                            weight[uint64(o), tap, uint64(i)],
                            weight[uint64(o + 1), tap, uint64(i)],
                            weight[uint64(o + 2), tap, uint64(i)],
                            weight[uint64(o + 3), tap, uint64(i)],
                        )
                        left = _fma_four(packed, w, load(x, (q, i, lane)), left)
                        right = _fma_four(packed, w, load(x, (q, i, lane + LANES)), right)
                _store_four(y, p, o, lane, left)
                _store_four(y, p, o, lane + LANES, right)


@inline
def _add_totals(d_weight: ndarray, o: int, tap: int, i: int, sums: Four) -> None:
    if i < d_weight.shape[2]:  # the first layer's 21 inputs end part of the way through a tile
        d_weight[uint64(o), uint64(tap), uint64(i)] += total(sums[0])
        d_weight[uint64(o + 1), uint64(tap), uint64(i)] += total(sums[1])
        d_weight[uint64(o + 2), uint64(tap), uint64(i)] += total(sums[2])
        d_weight[uint64(o + 3), uint64(tap), uint64(i)] += total(sums[3])


@kernel
def weight_gradient(
    d_weight: ndarray, d_y: ndarray, x: ndarray, starts: ndarray, pairs: ndarray, packed: Packed
) -> None:
    """d_weight[o, tap, i] += the sum, over the tap's pairs (p, q) and the examples, of d_y[p, o] * x[q, i]."""
    for offset in range(0, d_y.shape[0], _POSITIONS):
        for tap in range(d_weight.shape[1]):
            first = starts[tap] + offset
            last = min(first + _POSITIONS, starts[tap + 1])
            for o in range(0, d_weight.shape[0] if first < last else 0, 4):
                for i in range(0, d_weight.shape[2], 4):
                    a, b, c, d = _zeros(), _zeros(), _zeros(), _zeros()
                    for pair in range(first, last):
                        p, q = pairs[uint64(pair), 0], pairs[uint64(pair), 1]
                        for lane in range(0, BATCH if packed is None else BATCH // 2, LANES):
                            g, inputs = _load_four(d_y, p, o, lane), _load_four(x, q, i, lane)
                            a, b = _fma_four(packed, g, inputs[0], a), _fma_four(packed, g, inputs[1], b)
                            c, d = _fma_four(packed, g, inputs[2], c), _fma_four(packed, g, inputs[3], d)
                    _add_totals(d_weight, o, tap, i, a)
                    _add_totals(d_weight, o, tap, i + 1, b)
                    _add_totals(d_weight, o, tap, i + 2, c)
                    _add_totals(d_weight, o, tap, i + 3, d)
