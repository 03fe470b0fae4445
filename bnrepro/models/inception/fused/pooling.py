"""Kernels that pool over positions, and LRN, which pools over channels. Maps are [position, channel, example]."""

from numpy import float32, inf, ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import kernel
from bnrepro.models.simd.vector import LANES, add_into, broadcast, fma, if_less, load, sqrt, store


@kernel
def max_pool(y: ndarray, x: ndarray, starts: ndarray, pairs: ndarray) -> None:
    """Set y[p] to the largest x[q] in p's window. `starts` and `pairs` are the windows by output."""
    for p in range(y.shape[0]):
        for c in range(y.shape[1]):
            for lane in range(0, BATCH, LANES):
                best = broadcast(-inf)
                for pair in range(starts[p], starts[p + 1]):
                    value = load(x, (pairs[pair, 0], c, lane))
                    best = if_less(value, best, best, value)
                store(y, (p, c, lane), best)


@kernel
def max_pool_backward(d_x: ndarray, d_y: ndarray, x: ndarray, y: ndarray, starts: ndarray, pairs: ndarray) -> None:
    """Add each d_y[p] to d_x, at the first position that holds the maximum of p's window."""
    for p in range(y.shape[0]):
        for c in range(y.shape[1]):
            for lane in range(0, BATCH, LANES):
                best = load(y, (p, c, lane))
                unclaimed = load(d_y, (p, c, lane))
                for pair in range(starts[p], starts[p + 1]):
                    at = (pairs[pair, 0], c, lane)
                    value = load(x, at)
                    add_into(d_x, at, if_less(value, best, 0.0, unclaimed))
                    unclaimed = if_less(value, best, unclaimed, 0.0)


@kernel
def average_pool(y: ndarray, x: ndarray, starts: ndarray, pairs: ndarray) -> None:
    """Set y[p] to the mean of the x[q] in p's window, without its padding."""
    for p in range(y.shape[0]):
        share = float32(1 / (starts[p + 1] - starts[p]))
        for c in range(y.shape[1]):
            for lane in range(0, BATCH, LANES):
                window_sum = broadcast(0.0)
                for pair in range(starts[p], starts[p + 1]):
                    window_sum = window_sum + load(x, (pairs[pair, 0], c, lane))
                store(y, (p, c, lane), window_sum * share)


@kernel
def average_pool_backward(d_x: ndarray, d_y: ndarray, starts: ndarray, pairs: ndarray) -> None:
    """Add an equal share of each d_y[p] to d_x, at every position in p's window."""
    for p in range(d_y.shape[0]):
        share = float32(1 / (starts[p + 1] - starts[p]))
        for pair in range(starts[p], starts[p + 1]):
            for c in range(d_y.shape[1]):
                for lane in range(0, BATCH, LANES):
                    add_into(d_x, (pairs[pair, 0], c, lane), load(d_y, (p, c, lane)) * share)


@kernel
def response_norm(y: ndarray, inverse_root: ndarray, x: ndarray, reach: int, weight: float) -> None:
    """Set y to x * s^-0.75, where s = 1 + weight * the sum of x^2 within `reach` channels.

    The map `inverse_root` gets s^-0.5, for the backward pass.
    """
    channels = x.shape[1]
    for p in range(x.shape[0]):
        for c in range(channels):
            for lane in range(0, BATCH, LANES):
                squares = broadcast(0.0)
                for near in range(max(c - reach, 0), min(c + reach + 1, channels)):
                    squares = fma(load(x, (p, near, lane)), load(x, (p, near, lane)), squares)
                root = 1.0 / sqrt(fma(squares, weight, 1.0))
                store(inverse_root, (p, c, lane), root)
                store(y, (p, c, lane), load(x, (p, c, lane)) * root * sqrt(root))


@kernel
def response_norm_backward(
    d_x: ndarray, d_y: ndarray, x: ndarray, inverse_root: ndarray, reach: int, weight: float
) -> None:
    """Set d_x to the gradient through `response_norm`.

    It overwrites d_y, which holds each channel's pull on its neighbours in between.
    """
    channels = x.shape[1]
    for p in range(x.shape[0]):
        for c in range(channels):
            for lane in range(0, BATCH, LANES):
                root = load(inverse_root, (p, c, lane))
                direct = load(d_y, (p, c, lane)) * root * sqrt(root)
                store(d_x, (p, c, lane), direct)
                store(d_y, (p, c, lane), direct * load(x, (p, c, lane)) * root * root)
        for c in range(channels):
            for lane in range(0, BATCH, LANES):
                pull = broadcast(0.0)
                for near in range(max(c - reach, 0), min(c + reach + 1, channels)):
                    pull = pull + load(d_y, (p, near, lane))
                add_into(d_x, (p, c, lane), pull * load(x, (p, c, lane)) * (-1.5 * weight))
