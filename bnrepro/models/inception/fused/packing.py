"""Round a product's factors to bf16, in pairs along the dimension that the product sums over."""

from numba import uint32, uint64
from numpy import integer, ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.vector import LANES, load, pack_bf16, store


@kernel
def pack_channels(out: ndarray, x: ndarray) -> None:
    for p in range(out.shape[0]):
        for c in range(out.shape[1]):
            for lane in range(0, BATCH, LANES):
                store(out, (p, c, lane), pack_bf16(load(x, (p, 2 * c, lane)), load(x, (p, 2 * c + 1, lane))))


@kernel
def pack_examples(out: ndarray, x: ndarray) -> None:
    for p in range(out.shape[0]):
        for c in range(out.shape[1]):
            for lane in range(0, BATCH // 2, LANES):
                store(out, (p, c, lane), pack_bf16(load(x, (p, c, lane)), load(x, (p, c, lane + BATCH // 2))))


@inline
def _pair(low: int, high: int) -> integer:
    """`pack_bf16` for the bits of two floats, since a row of weights may not fill whole vectors."""
    return uint32(uint32(low + 0x8000) >> 16) | uint32(uint32(high + 0x8000) & 0xFFFF0000)


@kernel
def pack_neighbours(out: ndarray, weight: ndarray) -> None:
    """Both are flat, and viewed as uint32."""
    for k in range(len(out)):
        out[k] = _pair(weight[uint64(2 * k)], weight[uint64(2 * k + 1)])


@kernel
def pack_rows(out: ndarray, weight: ndarray) -> None:
    """Both have a row for each output, and are viewed as uint32."""
    for row in range(len(out)):
        packed, low, high = out[row], weight[2 * row], weight[2 * row + 1]
        for k in range(len(packed)):
            packed[k] = _pair(low[k], high[k])
