"""The nonlinearity, dropout and the softmax, forward and backward.

Values and their gradients are [example, unit], with a row for each example of the batch. One SIMD vector holds
neighbouring units of one example.
"""

import math
from typing import NamedTuple

from numba import float32, uint64
from numpy import ndarray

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
    prefetch,
    sigmoid,
    store,
    total,
)

NONLINEARITIES = ("sigmoid", "tanh", "relu", "identity")
_SIGMOID = NONLINEARITIES.index("sigmoid")
_TANH = NONLINEARITIES.index("tanh")
_RELU = NONLINEARITIES.index("relu")
IDENTITY = NONLINEARITIES.index("identity")


class Activation(NamedTuple):
    """The map h = g(u), where u = scale * x + shift."""

    scale: ndarray  # [unit]
    shift: ndarray
    kind: int  # g's place in NONLINEARITIES
    width: int


@inline
def _nonlinearity(kind: int, u: Vector) -> Vector:
    """Return g(u)."""
    if kind == IDENTITY:
        return u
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
    if kind == IDENTITY:
        return broadcast(1.0)
    if kind == _RELU:
        return if_less(0.0, h, 1.0, 0.0)
    if kind == _SIGMOID:
        return h * (1.0 - h)
    return 1.0 - h * h


@subroutine
def activate(h: ndarray, u: ndarray, x: ndarray, activation: Activation) -> None:
    """Set h = g(u), where h may be x itself. The nonlinearity's input u is stored too, unless its array is empty."""
    stores_u = len(u) > 0 and activation.kind != IDENTITY
    for unit in range(0, activation.width, LANES):
        scale = load(activation.scale, (unit,))
        shift = load(activation.shift, (unit,))
        for example in range(len(x)):
            at = (example, unit)
            value = fma(load(x, at), scale, shift)
            store(h, at, _nonlinearity(activation.kind, value))
            if stores_u:
                store(u, at, value)


@subroutine
def back_through_activation(
    gradient: ndarray, d_affine: ndarray, h: ndarray, x: ndarray, activation: Activation, survival: float
) -> None:
    """Turn `gradient` from dL/dh into dL/dx, and fill `d_affine` [(scale, shift), unit] with those two's gradients.

    If dropout has scaled h, `survival` undoes that. Where it struck, the gradient is already 0.
    """
    for unit in range(0, activation.width, LANES):
        scale = load(activation.scale, (unit,))
        d_scale = broadcast(0.0)
        d_shift = broadcast(0.0)
        for example in range(len(x)):
            at = (example, unit)
            d_u = load(gradient, at) * _slope(activation.kind, load(h, at) * survival)
            store(gradient, at, d_u * scale)
            d_scale = d_scale + d_u * load(x, at)
            d_shift = d_shift + d_u
        store(d_affine, (0, unit), d_scale)
        store(d_affine, (1, unit), d_shift)


@subroutine
def descend(vector: ndarray, gradient: ndarray, width: int, lr: float) -> None:
    """Update vector [unit] -= lr * gradient."""
    for unit in range(0, width, LANES):
        add_into(vector, (unit,), load(gradient, (unit,)) * -lr)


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
    for example in range(keep.shape[0]):
        for unit in range(keep.shape[1]):
            values[example, unit] *= keep[example, unit]


@subroutine
def back_through_loss(z: ndarray, d_bias: ndarray, bias: ndarray, is_class: ndarray, labels: ndarray) -> float:
    """Return the mean cross-entropy of the logits z + bias. Turn z into its gradient, and set the bias's.

    `is_class` is 1 for each class, and 0 in the rest of the last vector, which so gets no probability.
    """
    m = len(labels)
    classes = len(is_class)
    loss = 0.0

    # z becomes exp(logit - the example's largest logit).
    for example, label in enumerate(labels):
        top_logit = float32(-math.inf)
        for first in range(0, classes, LANES):
            logits = load(z, (example, first)) + load(bias, (first,))
            top_logit = max(top_logit, largest(if_less(0.0, load(is_class, (first,)), logits, -math.inf)))
        loss -= z[example, label] + bias[label] - top_logit
        for first in range(0, classes, LANES):
            logits = load(z, (example, first)) + load(bias, (first,))
            store(z, (example, first), exp(logits - top_logit) * load(is_class, (first,)))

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
        summed = broadcast(0.0)
        for example in range(m):
            summed = summed + load(z, (example, first))
        store(d_bias, (first,), summed)
    return loss / m
