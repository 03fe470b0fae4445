"""Kernels for g(BN(z)) and g(z + b).

Maps are [position, channel, example], `moments` is [3, channel], and `sums` is scratch space of [2, channel, lane].
The other arrays have one number a channel. `shift` is BN's beta, or the bias b.
"""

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
    """Put Algorithm 1's mean and 1 / sqrt(variance + eps) into `moments`, and update the moving averages."""
    positions, channels = z.shape[:2]
    m = positions * BATCH
    for c in range(channels):
        # One pass over memory. Measuring from a rough mean keeps the variance's digits.
        rough_sum = float32(0)
        for example in range(BATCH):
            rough_sum += z[positions // 2, c, example]
        moments[MEAN, c] = rough_sum / BATCH
        store(sums, (0, c, 0), 0.0)
        store(sums, (1, c, 0), 0.0)
    for p in range(positions):
        for c in range(channels):
            deviations = load(sums, (0, c, 0))
            squares = load(sums, (1, c, 0))
            for lane in range(0, BATCH, LANES):
                deviation = load(z, (p, c, lane)) - moments[MEAN, c]
                deviations = deviations + deviation
                squares = fma(deviation, deviation, squares)
            store(sums, (0, c, 0), deviations)
            store(sums, (1, c, 0), squares)
    for c in range(channels):
        offset = total(load(sums, (0, c, 0))) / m
        var = total(load(sums, (1, c, 0))) / m - offset * offset
        moments[MEAN, c] += offset
        moments[INVERSE_STD, c] = 1 / math.sqrt(var + eps)
        running_mean[c] += momentum * (moments[MEAN, c] - running_mean[c])
        running_var[c] += momentum * (var * m / (m - 1) - running_var[c])


@kernel
def take_stored_statistics(moments: ndarray, running_mean: ndarray, running_var: ndarray, eps: float) -> None:
    """Fill `moments` from the moving averages, for inference."""
    for c in range(len(running_mean)):
        moments[MEAN, c] = running_mean[c]
        moments[INVERSE_STD, c] = 1 / math.sqrt(running_var[c] + eps)


@kernel
def activate(y: ndarray, z: ndarray, moments: ndarray, gamma: ndarray, shift: ndarray, relu: bool) -> None:
    """Set y to g(gamma * x_hat + shift), where g is the ReLU or the sigmoid. Also set the SCALE row of `moments`."""
    for c in range(z.shape[1]):
        moments[SCALE, c] = gamma[c] * moments[INVERSE_STD, c]
    for p in range(z.shape[0]):
        for c in range(z.shape[1]):
            for lane in range(0, BATCH, LANES):
                pre_activation = fma(load(z, (p, c, lane)) - moments[MEAN, c], moments[SCALE, c], shift[c])
                store(
                    y,
                    (p, c, lane),
                    if_less(pre_activation, 0.0, 0.0, pre_activation) if relu else sigmoid(pre_activation),
                )


@inline
def _through_nonlinearity(d_y: Vector, pre_activation: Vector, relu: bool) -> Vector:
    """Return the gradient to the nonlinearity's input, given that to its output."""
    if relu:
        return if_less(0.0, pre_activation, d_y, 0.0)
    y = sigmoid(pre_activation)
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
                d_output = load(d_y, (p, c, lane))
                pre_activation = fma(centred, moments[SCALE, c], shift[c])
                gradient = _through_nonlinearity(d_output, pre_activation, relu)
                store(d_y, (p, c, lane), gradient)
                add_into(sums, (0, c, 0), gradient)
                add_into(sums, (1, c, 0), gradient * centred)
    for c in range(z.shape[1]):
        d_shift[c] = total(load(sums, (0, c, 0)))
        d_gamma[c] = total(load(sums, (1, c, 0))) * moments[INVERSE_STD, c]


@kernel
def through_statistics(gradient: ndarray, z: ndarray, moments: ndarray, d_gamma: ndarray, d_beta: ndarray) -> None:
    """Do section 3's backward pass in place: `gradient` comes as that to BN's output, and becomes that to z."""
    one_over_m = float32(1 / (z.shape[0] * BATCH))
    for p in range(z.shape[0]):
        for c in range(z.shape[1]):
            for lane in range(0, BATCH, LANES):
                x_hat = (load(z, (p, c, lane)) - moments[MEAN, c]) * moments[INVERSE_STD, c]
                via_statistics = fma(x_hat, d_gamma[c] * one_over_m, d_beta[c] * one_over_m)
                store(gradient, (p, c, lane), (load(gradient, (p, c, lane)) - via_statistics) * moments[SCALE, c])
