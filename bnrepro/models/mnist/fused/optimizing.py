"""One update that is each of the optimizers, with weight decay. Plain SGD needs none: it descends in place."""

from typing import NamedTuple

from numpy import ndarray

from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.vector import LANES, Vector, absolute, fma, if_less, load, sqrt, store

_NEGLIGIBLE = 1e-30


class Moment(NamedTuple):
    """A running sum, which each step turns into decay * itself + gain * a new value. A gain of 0 means none is kept."""

    decay: float = 0.0
    gain: float = 0.0


class Rule(NamedTuple):
    """A step is rate * first / (sqrt(second) + eps). Without a first moment, the gradient takes its place."""

    first: Moment = Moment()  # of the gradient
    second: Moment = Moment()  # of its square
    eps: float = 0.0


class Optimizer(NamedTuple):
    """A rule with its arrays, each of which is laid out as the matrix of all parameters is."""

    rule: Rule
    gradients: ndarray
    first_moments: ndarray
    second_moments: ndarray
    columns: ndarray  # [row]: how many of the row's values are parameters
    weight_decays: ndarray  # [row]


@inline
def _flushed(value: Vector) -> Vector:
    """Return 0 for a negligible value. What only decays, as for a pixel never lit, would get subnormal, and slow."""
    return if_less(absolute(value), _NEGLIGIBLE, 0.0, value)


@inline
def _accumulate(moments: ndarray, at: tuple[int, int], moment: Moment, value: Vector) -> Vector:
    """Add a value to the moment that lies there, and return the result."""
    updated = _flushed(fma(load(moments, at), moment.decay, value * moment.gain))
    store(moments, at, updated)
    return updated


@subroutine
def update(parameters: ndarray, optimizer: Optimizer, rate: float, eps: float) -> None:
    """Take a step with the gradients that have been gathered, and zero them."""
    rule = optimizer.rule
    for row in range(len(parameters)):
        weight_decay = optimizer.weight_decays[row]
        for column in range(0, optimizer.columns[row], LANES):
            at = (row, column)
            value = load(parameters, at)
            gradient = fma(value, weight_decay, load(optimizer.gradients, at))
            store(optimizer.gradients, at, 0.0)
            direction = gradient
            if rule.first.gain:
                direction = _accumulate(optimizer.first_moments, at, rule.first, gradient)
            if rule.second.gain:
                second = _accumulate(optimizer.second_moments, at, rule.second, gradient * gradient)
                direction = direction / (sqrt(second) + eps)
            store(parameters, at, _flushed(fma(direction, -rate, value)))
