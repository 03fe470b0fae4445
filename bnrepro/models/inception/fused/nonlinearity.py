"""Kernels for g(BN(z)) and g(z + b). Maps are [position, channel, example]."""

import math

from numpy import float32, ndarray

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import inline, kernel
from bnrepro.models.simd.vector import LANES, Vector, add_into, fma, if_less, load, sigmoid, store, total

# The rows of a layer's `moments`: y = g(SCALE * (z - MEAN) + shift).
MEAN, INVERSE_STD, SCALE = range(3)


@kernel
def take_batch_statistics(
    z: ndarray,
    moments: ndarray,
    sums: ndarray,
    running_mean: ndarray,
    running_var: ndarray,
    momentum: float,
    eps: float,
) -> None:
    """Algorithm 1's mean and variance, and their moving averages."""
    positions, channels = z.shape[:2]
    m = positions * BATCH
    for c in range(channels):
        # One pass over memory. Measuring from a rough mean keeps the variance's digits.
        rough = float32(0)
        for example in range(BATCH):
            rough += z[positions // 2, c, example]
        moments[MEAN, c] = rough / BATCH
        store(sums, (0, c, 0), 0.0)
        store(sums, (1, c, 0), 0.0)
    for p in range(positions):
        for c in range(channels):
            first, second = load(sums, (0, c, 0)), load(sums, (1, c, 0))
            for lane in range(0, BATCH, LANES):
                deviation = load(z, (p, c, lane)) - moments[MEAN, c]
                first, second = first + deviation, fma(deviation, deviation, second)
            store(sums, (0, c, 0), first)
            store(sums, (1, c, 0), second)
    for c in range(channels):
        offset = total(load(sums, (0, c, 0))) / m
        var = total(load(sums, (1, c, 0))) / m - offset * offset
        moments[MEAN, c] += offset
        moments[INVERSE_STD, c] = 1 / math.sqrt(var + eps)
        running_mean[c] += momentum * (moments[MEAN, c] - running_mean[c])
        running_var[c] += momentum * (var * m / (m - 1) - running_var[c])


@kernel
def take_stored_statistics(moments: ndarray, running_mean: ndarray, running_var: ndarray, eps: float) -> None:
    for c in range(len(running_mean)):
        moments[MEAN, c] = running_mean[c]
        moments[INVERSE_STD, c] = 1 / math.sqrt(running_var[c] + eps)


@kernel
def activate(y: ndarray, z: ndarray, moments: ndarray, gamma: ndarray, shift: ndarray, relu: bool) -> None:
    for c in range(z.shape[1]):
        moments[SCALE, c] = gamma[c] * moments[INVERSE_STD, c]
    for p in range(z.shape[0]):
        for c in range(z.shape[1]):
            for lane in range(0, BATCH, LANES):
                u = fma(load(z, (p, c, lane)) - moments[MEAN, c], moments[SCALE, c], shift[c])
                store(y, (p, c, lane), if_less(u, 0.0, 0.0, u) if relu else sigmoid(u))


@inline
def _through_nonlinearity(d_y: Vector, u: Vector, relu: bool) -> Vector:
    if relu:
        return if_less(0.0, u, d_y, 0.0)
    y = sigmoid(u)
    return d_y * y * (1.0 - y)


@kernel
def sum_gradients(
    d_gamma: ndarray,
    d_shift: ndarray,
    d_y: ndarray,
    z: ndarray,
    moments: ndarray,
    shift: ndarray,
    sums: ndarray,
    relu: bool,
) -> None:
    """Take d_y back through the nonlinearity, in place, and sum the gradients of gamma and the shift."""
    for c in range(z.shape[1]):
        store(sums, (0, c, 0), 0.0)
        store(sums, (1, c, 0), 0.0)
    for p in range(z.shape[0]):
        for c in range(z.shape[1]):
            for lane in range(0, BATCH, LANES):
                centred = load(z, (p, c, lane)) - moments[MEAN, c]
                g = _through_nonlinearity(load(d_y, (p, c, lane)), fma(centred, moments[SCALE, c], shift[c]), relu)
                store(d_y, (p, c, lane), g)
                add_into(sums, (0, c, 0), g)
                add_into(sums, (1, c, 0), g * centred)
    for c in range(z.shape[1]):
        d_shift[c] = total(load(sums, (0, c, 0)))
        d_gamma[c] = total(load(sums, (1, c, 0))) * moments[INVERSE_STD, c]


@kernel
def through_statistics(g: ndarray, z: ndarray, moments: ndarray, d_gamma: ndarray, d_beta: ndarray) -> None:
    """Section 3's backward pass, in place: g becomes dL/dz."""
    share = float32(1 / (z.shape[0] * BATCH))
    for p in range(z.shape[0]):
        for c in range(z.shape[1]):
            for lane in range(0, BATCH, LANES):
                x_hat = (load(z, (p, c, lane)) - moments[MEAN, c]) * moments[INVERSE_STD, c]
                explained = fma(x_hat, d_gamma[c] * share, d_beta[c] * share)
                store(g, (p, c, lane), (load(g, (p, c, lane)) - explained) * moments[SCALE, c])
