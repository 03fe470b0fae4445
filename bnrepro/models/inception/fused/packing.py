"""Round a product's factors to bf16, in pairs along the dimension that the product sums over."""

from numba import uint32, uint64
from numpy import integer, ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.vector import LANES, load, pack_bf16, store


@kernel
def pack_channels(out: ndarray, x: ndarray) -> None:
    """Pack x[position, channel, example] into out[position, pair, example]. A pair is two neighbouring channels."""
    for p in range(out.shape[0]):
        for c in range(out.shape[1]):
            for lane in range(0, BATCH, LANES):
                low = load(x, (p, 2 * c, lane))
                high = load(x, (p, 2 * c + 1, lane))
                store(out, (p, c, lane), pack_bf16(low, high))


@kernel
def pack_examples(out: ndarray, x: ndarray) -> None:
    """Pack x[position, channel, example] into out[position, channel, pair]. A pair's examples are BATCH / 2 apart."""
    for p in range(out.shape[0]):
        for c in range(out.shape[1]):
            for lane in range(0, BATCH // 2, LANES):
                low = load(x, (p, c, lane))
                high = load(x, (p, c, lane + BATCH // 2))
                store(out, (p, c, lane), pack_bf16(low, high))


@inline
def _pair(low: int, high: int) -> integer:
    """Round the bits of two floats to bf16, and join them.

    It is `pack_bf16` for single numbers, since a row of weights may not fill whole vectors.
    """
    low_half = uint32(uint32(low + 0x8000) >> 16)
    high_half = uint32(uint32(high + 0x8000) & 0xFFFF0000)
    return low_half | high_half


@kernel
def pack_neighbours(out: ndarray, weight: ndarray) -> None:
    """Pack weight[2k] and weight[2k + 1] into out[k]. Both arrays are flat, and viewed as uint32."""
    for k in range(len(out)):
        out[k] = _pair(weight[uint64(2 * k)], weight[uint64(2 * k + 1)])


@kernel
def pack_rows(out: ndarray, weight: ndarray) -> None:
    """Pack the rows weight[2k] and weight[2k + 1] into out[k]. Both arrays are viewed as uint32."""
    for row in range(len(out)):
        packed = out[row]
        low = weight[2 * row]
        high = weight[2 * row + 1]
        for k in range(len(packed)):
            packed[k] = _pair(low[k], high[k])
