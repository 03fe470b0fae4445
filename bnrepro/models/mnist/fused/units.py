"""BN, the nonlinearity and the softmax, forward and backward. A vector holds neighbouring units of one example."""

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

EPS, MOMENTUM = 1e-5, 0.1

# The rows of a hidden layer's vectors. SHIFT is beta with BN and the bias without.
GAMMA, SHIFT, RUNNING_MEAN, RUNNING_VAR, MEAN, INVERSE_STD, NOISE_SCALE, NOISE_SHIFT = range(8)
VECTORS = 8

NONLINEARITIES = ("sigmoid", "tanh", "relu")
_SIGMOID, _TANH, _RELU = range(3)


@inline
def _nonlinearity(kind: int, u: Vector) -> Vector:
    if kind == _RELU:
        return if_less(u, 0.0, 0.0, u)
    y = sigmoid(u + u if kind == _TANH else u)
    if kind == _SIGMOID:
        return y
    # Near zero the subtraction would lose the digits, so the series stands in.
    square = u * u
    return if_less(square, 0.01, fma(fma(square, 2 / 15, -1 / 3) * square, u, u), fma(y, 2.0, -1.0))


@inline
def _slope(kind: int, y: Vector) -> Vector:
    """From the nonlinearity's output."""
    if kind == _RELU:
        return if_less(0.0, y, 1.0, 0.0)
    return y * (1.0 - y) if kind == _SIGMOID else 1.0 - y * y


@inline
def _x_hat(z: ndarray, vectors: ndarray, example: int, unit: int) -> Vector:
    return (load(z, (example, unit)) - load(vectors, (MEAN, unit))) * load(vectors, (INVERSE_STD, unit))


@subroutine
def take_statistics(z: ndarray, vectors: ndarray, m: int, training: bool) -> None:
    """Set MEAN and INVERSE_STD: by Algorithm 1 while training, and otherwise from the moving averages."""
    z, sums, squares = of_width(z, WIDTH), registers(SPAN), registers(SPAN)
    for example in range(m if training else 0):
        for part in range(SPAN):
            sums[part] = sums[part] + load(z, (example, part * LANES))
    for example in range(m if training else 0):
        for part in range(SPAN):
            deviation = load(z, (example, part * LANES)) - sums[part] / m
            squares[part] = fma(deviation, deviation, squares[part])
    for part in range(SPAN):
        unit = part * LANES
        mu, var = load(vectors, (RUNNING_MEAN, unit)), load(vectors, (RUNNING_VAR, unit))
        if training:
            add_into(vectors, (RUNNING_MEAN, unit), (sums[part] / m - mu) * MOMENTUM)
            add_into(vectors, (RUNNING_VAR, unit), (squares[part] / (m - 1) - var) * MOMENTUM)
            mu, var = sums[part] / m, squares[part] / m
        store(vectors, (MEAN, unit), mu)
        store(vectors, (INVERSE_STD, unit), 1.0 / sqrt(var + EPS))


@subroutine
def activate(h: ndarray, u: ndarray, z: ndarray, vectors: ndarray, m: int, kind: int) -> None:
    """u = gamma * x_hat + shift, with any noise, and h = g(u). Without BN, x_hat is z and gamma is 1."""
    h, u, z = of_width(h, WIDTH), of_width(u, WIDTH), of_width(z, WIDTH)
    scale, shift = registers(SPAN), registers(SPAN)
    for part in range(SPAN):
        unit = part * LANES
        noise = load(vectors, (NOISE_SCALE, unit))
        scale[part] = load(vectors, (INVERSE_STD, unit)) * load(vectors, (GAMMA, unit)) * noise
        shift[part] = fma(load(vectors, (SHIFT, unit)), noise, load(vectors, (NOISE_SHIFT, unit)))
    for example in range(m):
        for part in range(SPAN):
            at = example, part * LANES
            value = fma(load(z, at) - load(vectors, (MEAN, part * LANES)), scale[part], shift[part])
            store(h, at, _nonlinearity(kind, value))
            if len(u):
                store(u, at, value)


@subroutine
def copy_columns(out: ndarray, first: int, values: ndarray) -> None:
    """From [example, unit] into out[unit, first + example]."""
    for unit in range(len(out)):
        for ahead in range(len(values), 2 * len(values), 16):  # too many rows for the CPU to foresee
            prefetch(out, (unit, first + ahead))
        for example in range(len(values)):
            out[unit, uint64(first + example)] = values[example, unit]


@subroutine
def drop(h: ndarray, keep: ndarray) -> None:
    for example in range(len(keep)):
        for unit in range(UNITS):
            h[example, unit] *= keep[example, unit]


@subroutine
def back_through_units(
    g: ndarray, h: ndarray, z: ndarray, vectors: ndarray, m: int, bn: bool, kind: int, survival: float, lr: float
) -> None:
    """Turn g from dL/dh into dL/dz (section 3), and update gamma and the shift."""
    g, h, z, vectors = of_width(g, WIDTH), of_width(h, WIDTH), of_width(z, WIDTH), of_width(vectors, WIDTH)
    d_gamma, d_shift, scale = registers(SPAN), registers(SPAN), registers(SPAN)
    for example in range(m):
        for part in range(SPAN):
            at = example, part * LANES
            # Dropout scaled h up. Where it struck, g is already 0.
            d_y = load(g, at) * load(vectors, (NOISE_SCALE, part * LANES)) * _slope(kind, load(h, at) * survival)
            store(g, at, d_y)
            d_shift[part], d_gamma[part] = (
                d_shift[part] + d_y,
                fma(d_y, _x_hat(z, vectors, example, part * LANES), d_gamma[part]),
            )
    for part in range(SPAN):
        scale[part] = load(vectors, (GAMMA, part * LANES)) * load(vectors, (INVERSE_STD, part * LANES))
        add_into(vectors, (SHIFT, part * LANES), d_shift[part] * -lr)
        if bn:
            add_into(vectors, (GAMMA, part * LANES), d_gamma[part] * -lr)
    for example in range(m if bn else 0):
        for part in range(SPAN):
            at = example, part * LANES
            explained = fma(_x_hat(z, vectors, example, part * LANES), d_gamma[part] / m, d_shift[part] / m)
            store(g, at, (load(g, at) - explained) * scale[part])


@subroutine
def back_through_loss(z: ndarray, bias: ndarray, labels: ndarray, classes: int, lr: float) -> float:
    """Return the mean cross-entropy, turn z into its gradient, and update the bias, which is -inf past the classes."""
    z, m, loss = of_width(z, WIDTH), len(labels), 0.0
    for example, label in enumerate(labels):
        top = float32(-math.inf)
        for first in range(0, classes, LANES):
            top = max(top, largest(load(z, (example, first)) + load(bias, (first,))))
        loss -= z[example, label] + bias[label] - top
        for first in range(0, classes, LANES):
            store(z, (example, first), exp(load(z, (example, first)) + load(bias, (first,)) - top))
    for example, label in enumerate(labels):  # in a loop of its own, log() does not hold up exp()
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
