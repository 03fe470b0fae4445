"""Every built-in norm, forward and backward. They differ mainly in which values share their statistics.

A matrix is cut into slices of rows, and each column of a slice has a mean and a variance. For BN the matrix is
[example, unit], in one slice, and Ghost BN has several. LayerNorm and GroupNorm are those two on its transpose.
"""

from typing import NamedTuple

from numpy import ndarray

from bnrepro.models.simd.jit import inline, subroutine
from bnrepro.models.simd.transposing import transpose
from bnrepro.models.simd.vector import LANES, Vector, add_into, broadcast, fma, if_less, load, sqrt, store

# The rows of a slice's statistics.
_MEAN = 0
_VARIANCE = 1
_INVERSE_STD = 2
STATISTICS = 3  # the number of rows

# The rows of a layer's `vectors`. Its output is y = (gamma * (x_hat * r + d) + beta) * noise scale + noise shift.
RUNNING_MEAN = 0
RUNNING_SPREAD = 1  # the variance, or for Batch Renorm the deviation
R = 2  # Batch Renorm's correction. Other norms have 1 and 0
_D = 3
NOISE_SCALE = 4
NOISE_SHIFT = 5
SCALE = 6  # all that, as y = scale * x_hat + shift
SHIFT = 7
VECTORS = 8  # the number of rows


class Norm(NamedTuple):
    """What a norm does."""

    over_units: bool  # it works on the transpose, so each example has its own statistics
    centres: bool
    scales: bool
    is_fixed: bool  # it uses the stored statistics even while training
    renormalizes: bool
    momentum: float  # a batch's weight in the moving averages
    eps: float
    width: int


@inline
def _rows_of(index: int, slices: int, rows: int) -> tuple[int, int]:
    """Return a slice's first row, and the one after its last. As in torch, the first slices take what is left over."""
    size = rows // slices
    left_over = rows - size * slices
    top = index * size + min(index, left_over)
    return top, top + size + (index < left_over)


@subroutine
def _measure(statistics: ndarray, x: ndarray, columns: int, norm: Norm) -> None:
    """Fill `statistics` [slice, row, column] from x, by Algorithm 1."""
    for index in range(len(statistics)):
        top, bottom = _rows_of(index, len(statistics), len(x))
        for column in range(0, columns, LANES):
            summed = broadcast(0.0)
            for row in range(top, bottom):
                summed = summed + load(x, (row, column))
            mean = summed / (bottom - top)
            squares = broadcast(0.0)
            for row in range(top, bottom):
                deviation = load(x, (row, column)) - mean
                squares = squares + deviation * deviation  # the next row would wait longer for an fma
            variance = squares / (bottom - top)
            store(statistics, (index, _MEAN, column), mean)
            store(statistics, (index, _VARIANCE, column), variance)
            store(statistics, (index, _INVERSE_STD, column), 1.0 / sqrt(variance + norm.eps))


@subroutine
def _recall(statistics: ndarray, vectors: ndarray, norm: Norm) -> None:
    """Fill the first slice's statistics from the stored ones, which need no correction."""
    for unit in range(0, norm.width, LANES):
        spread = load(vectors, (RUNNING_SPREAD, unit))
        std = spread if norm.renormalizes else sqrt(spread + norm.eps)
        store(statistics, (0, _MEAN, unit), load(vectors, (RUNNING_MEAN, unit)))
        store(statistics, (0, _INVERSE_STD, unit), 1.0 / std)
        store(vectors, (R, unit), 1.0)
        store(vectors, (_D, unit), 0.0)


@inline
def _clamp(value: Vector, low: float, high: float) -> Vector:
    return if_less(value, low, low, if_less(high, value, high, value))


@subroutine
def _remember(vectors: ndarray, statistics: ndarray, m: int, norm: Norm, r_max: float, d_max: float) -> None:
    """Update the moving averages with each slice in turn. Batch Renorm first takes its correction from them."""
    for index in range(len(statistics)):
        top, bottom = _rows_of(index, len(statistics), m)
        unbiasing = (bottom - top) / (bottom - top - 1)
        for unit in range(0, norm.width, LANES):
            running_spread = load(vectors, (RUNNING_SPREAD, unit))
            mean_change = load(statistics, (index, _MEAN, unit)) - load(vectors, (RUNNING_MEAN, unit))
            spread = load(statistics, (index, _VARIANCE, unit)) * unbiasing
            if norm.renormalizes:
                spread = 1.0 / load(statistics, (index, _INVERSE_STD, unit))
                store(vectors, (R, unit), _clamp(spread / running_spread, 1 / r_max, r_max))
                store(vectors, (_D, unit), _clamp(mean_change / running_spread, -d_max, d_max))
            add_into(vectors, (RUNNING_MEAN, unit), mean_change * norm.momentum)
            add_into(vectors, (RUNNING_SPREAD, unit), (spread - running_spread) * norm.momentum)


@subroutine
def _standardize(x_hat: ndarray, x: ndarray, statistics: ndarray, columns: int, norm: Norm) -> None:
    """Set x_hat = (x - mean) / std, or the half of that which the norm does. x_hat may be x itself."""
    for index in range(len(statistics)):
        top, bottom = _rows_of(index, len(statistics), len(x))
        for column in range(0, columns, LANES):
            mean = load(statistics, (index, _MEAN, column)) if norm.centres else broadcast(0.0)
            inverse_std = load(statistics, (index, _INVERSE_STD, column)) if norm.scales else broadcast(1.0)
            for row in range(top, bottom):
                store(x_hat, (row, column), (load(x, (row, column)) - mean) * inverse_std)


@subroutine
def _back_through_statistics(gradient: ndarray, x_hat: ndarray, statistics: ndarray, columns: int, norm: Norm) -> None:
    """Turn `gradient` from g = dL/dx_hat into dL/dx = (g - mean(g) - x_hat * mean(g * x_hat)) / std (section 3).

    The second term comes through the mean and the third through the variance, where the norm measures those.
    """
    for index in range(len(statistics)):
        top, bottom = _rows_of(index, len(statistics), len(x_hat))
        share = 0.0 if norm.is_fixed else 1 / (bottom - top)
        for column in range(0, columns, LANES):
            summed = broadcast(0.0)
            products = broadcast(0.0)
            for row in range(top, bottom):
                summed = summed + load(gradient, (row, column))
                products = products + load(gradient, (row, column)) * load(x_hat, (row, column))
            inverse_std = load(statistics, (index, _INVERSE_STD, column)) if norm.scales else broadcast(1.0)
            through_variance = products * (share if norm.scales else 0.0)
            constant = summed * share
            if not norm.centres:  # the variance is about the mean all the same, which x_hat still holds
                constant = load(statistics, (index, _MEAN, column)) * inverse_std * through_variance * -1.0
            for row in range(top, bottom):
                through_statistics = fma(load(x_hat, (row, column)), through_variance, constant)
                store(gradient, (row, column), (load(gradient, (row, column)) - through_statistics) * inverse_std)


@subroutine
def forward(
    x_hat: ndarray,
    x: ndarray,
    statistics: ndarray,
    vectors: ndarray,
    turned: ndarray,
    norm: Norm,
    training: bool,
    r_max: float,
    d_max: float,
) -> None:
    """Set x_hat from x [example, unit]. `turned` is room for two transposes."""
    m = len(x)
    if norm.over_units:
        by_unit = turned[0, : norm.width]
        transpose(by_unit, x, m, norm.width)
        _measure(statistics, by_unit, m, norm)
        _standardize(by_unit, by_unit, statistics, m, norm)
        transpose(x_hat, by_unit, norm.width, m)
    elif training and not norm.is_fixed:
        _measure(statistics, x, norm.width, norm)
        _remember(vectors, statistics, m, norm, r_max, d_max)
        _standardize(x_hat, x, statistics, norm.width, norm)
    else:
        _recall(statistics, vectors, norm)
        _standardize(x_hat, x, statistics[:1], norm.width, norm)


@subroutine
def backward(gradient: ndarray, x_hat: ndarray, statistics: ndarray, turned: ndarray, norm: Norm) -> None:
    """Turn `gradient` from dL/dx_hat into dL/dx."""
    m = len(x_hat)
    if norm.over_units:
        gradient_by_unit = turned[0, : norm.width]
        x_hat_by_unit = turned[1, : norm.width]
        transpose(gradient_by_unit, gradient, m, norm.width)
        transpose(x_hat_by_unit, x_hat, m, norm.width)
        _back_through_statistics(gradient_by_unit, x_hat_by_unit, statistics, m, norm)
        transpose(gradient, gradient_by_unit, norm.width, m)
    else:
        _back_through_statistics(gradient, x_hat, statistics, norm.width, norm)


@subroutine
def fold_affine(vectors: ndarray, gamma: ndarray, beta: ndarray, width: int) -> None:
    """Set SCALE and SHIFT from gamma and beta, the correction and the noise."""
    for unit in range(0, width, LANES):
        noise_scale = load(vectors, (NOISE_SCALE, unit))
        scale = load(gamma, (unit,)) * load(vectors, (R, unit))
        shift = fma(load(gamma, (unit,)), load(vectors, (_D, unit)), load(beta, (unit,)))
        store(vectors, (SCALE, unit), scale * noise_scale)
        store(vectors, (SHIFT, unit), fma(shift, noise_scale, load(vectors, (NOISE_SHIFT, unit))))


@subroutine
def descend_affine(gamma: ndarray, beta: ndarray, d_affine: ndarray, vectors: ndarray, width: int, lr: float) -> None:
    """Update gamma and beta, from the gradients [(SCALE, SHIFT), unit] of what `fold_affine` made of them."""
    for unit in range(0, width, LANES):
        noise_scale = load(vectors, (NOISE_SCALE, unit))
        d_scale = load(d_affine, (0, unit)) * noise_scale
        d_beta = load(d_affine, (1, unit)) * noise_scale
        d_gamma = fma(d_scale, load(vectors, (R, unit)), d_beta * load(vectors, (_D, unit)))
        add_into(gamma, (unit,), d_gamma * -lr)
        add_into(beta, (unit,), d_beta * -lr)
