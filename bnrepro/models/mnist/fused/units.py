"""BN, the nonlinearity and the softmax, forward and backward.

z, u, h and their gradients are [example, unit], for the m examples of a batch. One SIMD vector holds neighbouring
units of one example, and a row has SPAN such parts. `vectors` holds a layer's gamma, statistics and so on, a row each.
"""

import math

from numba import float32, uint64
from numpy import ndarray

from bnrepro.models.mnist.fused import UNITS
from bnrepro.models.mnist.fused.products import SPAN, WIDTH
from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.vector import (
    LANES,
    Vector,
    add_into,
    broadcast,
    exp,
    fma,
    if_less,
    largest,
    load,
    of_width,
    prefetch,
    registers,
    sigmoid,
    sqrt,
    store,
    total,
)

EPS = 1e-5
MOMENTUM = 0.1

# The rows of a hidden layer's `vectors`.
GAMMA = 0
SHIFT = 1  # beta with BN, and the bias without
RUNNING_MEAN = 2
RUNNING_VAR = 3
MEAN = 4  # this and the next are what the current batch is normalized with
INVERSE_STD = 5
NOISE_SCALE = 6
NOISE_SHIFT = 7
VECTORS = 8  # the number of rows

NONLINEARITIES = ("sigmoid", "tanh", "relu")
_SIGMOID = NONLINEARITIES.index("sigmoid")
_TANH = NONLINEARITIES.index("tanh")
_RELU = NONLINEARITIES.index("relu")


@inline
def _nonlinearity(kind: int, u: Vector) -> Vector:
    """Return the sigmoid, the tanh or the ReLU of u."""
    if kind == _RELU:
        return if_less(u, 0.0, 0.0, u)
    y = sigmoid(u + u if kind == _TANH else u)
    if kind == _SIGMOID:
        return y
    # tanh(u) = 2 sigmoid(2u) - 1. Near zero the subtraction would lose the digits, so the series stands in.
    square = u * u
    by_series = fma(fma(square, 2 / 15, -1 / 3) * square, u, u)  # u - u^3 / 3 + 2 u^5 / 15
    by_sigmoid = fma(y, 2.0, -1.0)
    return if_less(square, 0.01, by_series, by_sigmoid)


@inline
def _slope(kind: int, h: Vector) -> Vector:
    """Return the nonlinearity's derivative, from its output h."""
    if kind == _RELU:
        return if_less(0.0, h, 1.0, 0.0)
    if kind == _SIGMOID:
        return h * (1.0 - h)
    return 1.0 - h * h


@inline
def _x_hat(z: ndarray, vectors: ndarray, example: int, unit: int) -> Vector:
    """Return the normalized z of one example, for a vector of units from `unit` on."""
    deviation = load(z, (example, unit)) - load(vectors, (MEAN, unit))
    return deviation * load(vectors, (INVERSE_STD, unit))


@subroutine
def take_statistics(z: ndarray, vectors: ndarray, m: int, training: bool) -> None:
    """Set MEAN and INVERSE_STD: by Algorithm 1 while training, and otherwise from the moving averages.

    While training, it also updates the moving averages.
    """
    z = of_width(z, WIDTH)
    sums = registers(SPAN)
    squares = registers(SPAN)
    measured_examples = m if training else 0
    for example in range(measured_examples):
        for part in range(SPAN):
            sums[part] = sums[part] + load(z, (example, part * LANES))
    for example in range(measured_examples):
        for part in range(SPAN):
            deviation = load(z, (example, part * LANES)) - sums[part] / m
            squares[part] = fma(deviation, deviation, squares[part])
    for part in range(SPAN):
        unit = part * LANES
        mu = load(vectors, (RUNNING_MEAN, unit))
        var = load(vectors, (RUNNING_VAR, unit))
        if training:
            add_into(vectors, (RUNNING_MEAN, unit), (sums[part] / m - mu) * MOMENTUM)
            unbiased_var = squares[part] / (m - 1)
            add_into(vectors, (RUNNING_VAR, unit), (unbiased_var - var) * MOMENTUM)
            mu = sums[part] / m
            var = squares[part] / m
        store(vectors, (MEAN, unit), mu)
        store(vectors, (INVERSE_STD, unit), 1.0 / sqrt(var + EPS))


@subroutine
def activate(h: ndarray, u: ndarray, z: ndarray, vectors: ndarray, m: int, kind: int) -> None:
    """Set h = g(u), where u = gamma * x_hat + shift with any noise. u itself is stored unless its array is empty.

    Without BN, x_hat is z and gamma is 1.
    """
    h = of_width(h, WIDTH)
    u = of_width(u, WIDTH)
    z = of_width(z, WIDTH)
    # BN and the noise fold into one scale and one shift of z's deviation.
    scale = registers(SPAN)
    shift = registers(SPAN)
    for part in range(SPAN):
        unit = part * LANES
        noise_scale = load(vectors, (NOISE_SCALE, unit))
        scale[part] = load(vectors, (INVERSE_STD, unit)) * load(vectors, (GAMMA, unit)) * noise_scale
        shift[part] = fma(load(vectors, (SHIFT, unit)), noise_scale, load(vectors, (NOISE_SHIFT, unit)))
    for example in range(m):
        for part in range(SPAN):
            unit = part * LANES
            at = (example, unit)
            deviation = load(z, at) - load(vectors, (MEAN, unit))
            value = fma(deviation, scale[part], shift[part])
            store(h, at, _nonlinearity(kind, value))
            if len(u):
                store(u, at, value)


@subroutine
def copy_columns(out: ndarray, first: int, values: ndarray) -> None:
    """Copy values[example, unit] into out[unit, first + example]."""
    for unit in range(len(out)):
        # Fetch the cache lines that the next batch will write. `out` has too many rows for the CPU to foresee them.
        for ahead in range(len(values), 2 * len(values), 16):
            prefetch(out, (unit, first + ahead))
        for example in range(len(values)):
            out[unit, uint64(first + example)] = values[example, unit]


@subroutine
def drop(values: ndarray, keep: ndarray) -> None:
    """Multiply outputs or their gradients by dropout's mask, in place."""
    for example in range(len(keep)):
        for unit in range(UNITS):
            values[example, unit] *= keep[example, unit]


@subroutine
def back_through_units(
    gradient: ndarray, h: ndarray, z: ndarray, vectors: ndarray, m: int, bn: bool, kind: int, survival: float, lr: float
) -> None:
    """Turn `gradient` from dL/dh into dL/dz (section 3), and update gamma and the shift."""
    gradient = of_width(gradient, WIDTH)
    h = of_width(h, WIDTH)
    z = of_width(z, WIDTH)
    vectors = of_width(vectors, WIDTH)
    d_gamma = registers(SPAN)
    d_shift = registers(SPAN)
    scale = registers(SPAN)

    # Back through the nonlinearity and the noise, to y = gamma * x_hat + shift.
    for example in range(m):
        for part in range(SPAN):
            unit = part * LANES
            at = (example, unit)
            scaled_gradient = load(gradient, at) * load(vectors, (NOISE_SCALE, unit))
            h_before_dropout = load(h, at) * survival  # where dropout struck, the gradient is already 0
            d_y = scaled_gradient * _slope(kind, h_before_dropout)
            store(gradient, at, d_y)
            d_shift[part] = d_shift[part] + d_y
            d_gamma[part] = fma(d_y, _x_hat(z, vectors, example, unit), d_gamma[part])

    for part in range(SPAN):
        unit = part * LANES
        scale[part] = load(vectors, (GAMMA, unit)) * load(vectors, (INVERSE_STD, unit))  # before gamma's update
        add_into(vectors, (SHIFT, unit), d_shift[part] * -lr)
        if bn:
            add_into(vectors, (GAMMA, unit), d_gamma[part] * -lr)

    # Back through BN: dL/dz = (d_y - mean(d_y) - x_hat * mean(d_y * x_hat)) * gamma / sigma.
    normalized_examples = m if bn else 0
    for example in range(normalized_examples):
        for part in range(SPAN):
            unit = part * LANES
            at = (example, unit)
            x_hat = _x_hat(z, vectors, example, unit)
            through_statistics = fma(x_hat, d_gamma[part] / m, d_shift[part] / m)
            store(gradient, at, (load(gradient, at) - through_statistics) * scale[part])


@subroutine
def back_through_loss(z: ndarray, bias: ndarray, labels: ndarray, classes: int, lr: float) -> float:
    """Return the mean cross-entropy of the logits z + bias. Turn z into its gradient, and update the bias.

    The bias is -inf past the classes, so that the padding gets no probability.
    """
    z = of_width(z, WIDTH)
    m = len(labels)
    loss = 0.0

    # z becomes exp(logit - the example's largest logit).
    for example, label in enumerate(labels):
        top_logit = float32(-math.inf)
        for first in range(0, classes, LANES):
            logits = load(z, (example, first)) + load(bias, (first,))
            top_logit = max(top_logit, largest(logits))
        loss -= z[example, label] + bias[label] - top_logit
        for first in range(0, classes, LANES):
            logits = load(z, (example, first)) + load(bias, (first,))
            store(z, (example, first), exp(logits - top_logit))

    # z becomes (softmax - one-hot label) / m. In a loop of its own, log() does not hold up exp().
    for example, label in enumerate(labels):
        partition = float32(0)
        for first in range(0, classes, LANES):
            partition += total(load(z, (example, first)))
        loss += math.log(partition)
        for first in range(0, classes, LANES):
            store(z, (example, first), load(z, (example, first)) / (partition * m))
        z[example, label] -= 1 / m

    for first in range(0, classes, LANES):
        d_bias = broadcast(0.0)
        for example in range(m):
            d_bias = d_bias + load(z, (example, first))
        add_into(bias, (first,), d_bias * -lr)
    return loss / m
