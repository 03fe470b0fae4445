"""The convolution kernels again, on matrix tiles. A block of 32 by 32 sums stays in tiles 0 to 3.

Channel counts need not fill whole tiles. The packed maps are zero past their channels, so whatever a tile
reads past the end of a row of weights adds nothing, and sums past the last output are not kept.

Tiles 4 and 5 hold the left factor, for the block's upper and lower rows. Tiles 6 and 7 hold the right factor, for its
left and right columns. `sums` is scratch space of [BLOCK, BLOCK], through which a block reaches memory.
"""

from numba import uint64
from numpy import ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.tiles import TILE, configure, load_tile, multiply_tiles, store_tile, zero_tile
from bnrepro.models.simd.transposing import transpose_registers
from bnrepro.models.simd.vector import load, pack_bf16, registers, store

BLOCK = 2 * TILE


@inline
def _zero_sums() -> None:
    zero_tile(0)
    zero_tile(1)
    zero_tile(2)
    zero_tile(3)


@inline
def _store_sums(sums: ndarray) -> None:
    """Store tiles 0 to 3 as the four quarters of `sums`."""
    store_tile(0, sums, (0, 0), 0)
    store_tile(1, sums, (0, TILE), 0)
    store_tile(2, sums, (TILE, 0), 0)
    store_tile(3, sums, (TILE, TILE), 0)


@kernel
def convolve(
    y: ndarray, x: ndarray, weight: ndarray, starts: ndarray, pairs: ndarray, accumulate: bool, sums: ndarray
) -> None:
    """Do what `convolution.convolve` does, with x and the weights packed in pairs of input channels.

    A block is 32 output channels by the 32 examples, at one position.
    """
    configure()
    outputs = y.shape[1]
    for p in range(y.shape[0]):
        for o in range(0, outputs, BLOCK):
            _zero_sums()
            for pair in range(starts[p], starts[p + 1]):
                q, tap = pairs[pair, 0], pairs[pair, 1]
                for i in range(0, x.shape[1], TILE):
                    load_tile(4, weight, (o, tap, i), 0)
                    load_tile(6, x, (q, i, 0), 1)
                    multiply_tiles(0, 4, 6)
                    load_tile(7, x, (q, i, TILE), 1)
                    multiply_tiles(1, 4, 7)
                    if o + TILE < outputs:
                        load_tile(5, weight, (o + TILE, tap, i), 0)
                        multiply_tiles(2, 5, 6)
                        multiply_tiles(3, 5, 7)
            _store_sums(sums)
            for row in range(min(BLOCK, outputs - o)):
                for lane in range(0, BATCH, TILE):
                    at, value = (p, o + row, lane), load(sums, (row, lane))
                    store(y, at, value + load(y, at) if accumulate else value)


@kernel
def weight_gradient(
    d_weight: ndarray, d_y: ndarray, x: ndarray, starts: ndarray, pairs: ndarray, sums: ndarray
) -> None:
    """Do what `convolution.weight_gradient` does, with both maps packed in pairs of examples.

    d_y is [position, channel, pair], and x is [position, pair, channel]. A block is 32 output channels by 32 input
    channels, at one tap. A tap without pairs is set to zero.
    """
    configure()
    outputs, taps, inputs = d_weight.shape
    for o in range(0, outputs, BLOCK):
        for i in range(0, inputs, BLOCK):
            for tap in range(taps):
                _zero_sums()
                for pair in range(starts[tap], starts[tap + 1]):
                    p, q = pairs[pair, 0], pairs[pair, 1]
                    load_tile(4, d_y, (p, o, 0), 1)
                    load_tile(6, x, (q, 0, i), 1)
                    multiply_tiles(0, 4, 6)
                    if i + TILE < inputs:
                        load_tile(7, x, (q, 0, i + TILE), 1)
                        multiply_tiles(1, 4, 7)
                    if o + TILE < outputs:
                        load_tile(5, d_y, (p, o + TILE, 0), 1)
                        multiply_tiles(2, 5, 6)
                        multiply_tiles(3, 5, 7)
                _store_sums(sums)
                for row in range(min(BLOCK, outputs - o)):
                    if i + BLOCK <= inputs:
                        store(d_weight, (o + row, tap, i), load(sums, (row, 0)))
                        store(d_weight, (o + row, tap, i + TILE), load(sums, (row, TILE)))
                    else:
                        for column in range(inputs - i):
                            d_weight[uint64(o + row), tap, uint64(i + column)] = sums[row, column]


@kernel
def pack_examples_transposed(out: ndarray, x: ndarray) -> None:
    """Pack as `pack_examples` does, but into out[position, pair, channel]. The last channel repeats to fill a tile."""
    last_channel = x.shape[1] - 1
    for p in range(x.shape[0]):
        for first_channel in range(0, x.shape[1], TILE):
            block = registers(TILE)
            for row in range(TILE):
                c = min(first_channel + row, last_channel)
                block[row] = pack_bf16(load(x, (p, c, 0)), load(x, (p, c, TILE)))
            transpose_registers(block)
            for row in range(TILE):
                store(out, (p, row, first_channel), block[row])
