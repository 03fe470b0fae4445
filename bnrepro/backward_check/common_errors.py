"""Recognise the common errors in a BN's forward and backward passes, each by the values that it gives."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

_ALIKE = 1e-3  # loose enough for any usual eps


class Problem(NamedTuple):
    """The arrays on which a forward and a backward pass are checked."""

    x: ndarray
    gamma: ndarray
    beta: ndarray
    y: ndarray  # from the forward pass that is being checked
    dy: ndarray


def relative_error(given: ndarray, right: ndarray) -> float:
    """Return the largest difference over the largest right value, or infinity if the shapes differ."""
    if given.shape != right.shape:
        return np.inf
    return float(np.abs(given - right).max() / max(np.abs(right).max(), 1e-8))


def forward_error(problem: Problem) -> str | None:
    """Return why y is not Algorithm 1's, or None if it is."""
    x, gamma, beta, y, _ = problem
    centred = x - x.mean(0)
    if relative_error(y, gamma * centred / x.std(0) + beta) < _ALIKE:
        return None
    errors = {
        "it divides the variance by m - 1, where Algorithm 1 has m": centred / x.std(0, ddof=1),
        "it divides by the variance, not by its square root": centred / x.var(0),
        "it does not subtract the mean": x / x.std(0),
        "it takes statistics over the features, not the batch (axis 0)": ((x.T - x.mean(1)) / x.std(1)).T,
        "it takes statistics over the whole array, not each feature's (axis 0)": (x - x.mean()) / x.std(),
    }
    unknown = "y should be gamma * (x - mean) / sqrt(variance + eps) + beta, with statistics over axis 0"
    x_hat = (y - beta) / gamma
    return _first_alike(x_hat, errors, unknown)


def gradient_error(name: str, given: ndarray, right: ndarray, problem: Problem) -> str:
    """Return why this gradient, "dx", "dgamma" or "dbeta", differs from the right one."""
    if not np.isfinite(given).all():
        return "it is None, NaN or infinite"
    if given.shape != right.shape:
        advice = "" if name == "dx" else "; sum over the batch (axis 0)"
        return f"its shape is {given.shape}, not {right.shape}{advice}"
    errors = {
        "it is very nearly right; look for an eps that differs from the forward pass's, or a cast to float32": right,
        "its sign is flipped": -right,
        "it is m times too small; sum over the batch, and do not average": right / len(problem.x),
        "it is m times too large; a factor 1 / m is missing": right * len(problem.x),
    }
    if name == "dx":
        errors |= _errors_in_dx(right, problem)
    else:
        errors |= _errors_in_parameters(name, problem)
    unknown = "this is none of the common errors; compare each step with section 3"
    return _first_alike(given, errors, unknown)


def _errors_in_dx(right: ndarray, problem: Problem) -> dict[str, ndarray]:
    """Return the dx that each common error would give, by the error's description."""
    x, gamma, beta, y, dy = problem
    m = len(x)
    x_hat = (y - beta) / gamma
    std = x.std(0) / np.maximum(x_hat.std(0), 1e-8)
    # dx is the sum of three paths from x to y: straight, through the mean, and through the variance.
    straight = gamma / std * dy
    by_mean = gamma / std * -dy.mean(0)
    by_var = gamma / std * (-x_hat * (dy * x_hat).mean(0))
    return {
        "it treats the mean and the variance as constants, though both depend on x": straight,
        "it treats the mean as a constant, though that depends on x": straight + by_var,
        "it treats the variance as a constant, though that depends on x": straight + by_mean,
        "the factor gamma is missing": right / gamma,
        "the factor 1 / sqrt(variance + eps) is missing": right * std,
        "it divides by the variance, not by its square root": right / std,
        "the term through the mean has the wrong sign": straight - by_mean + by_var,
        "the term through the variance has the wrong sign": straight + by_mean - by_var,
        "the term through the mean lacks its 1 / m": straight + m * by_mean + by_var,
        "the term through the variance lacks its 1 / m": straight + by_mean + m * by_var,
        "the terms through the mean and the variance lack their 1 / m": straight + m * (by_mean + by_var),
        "the term through the variance lacks the 2 from the square": straight + by_mean + by_var / 2,
        "the term through the variance lacks the 1 / 2 from the square root": straight + by_mean + by_var * 2,
        "the term through the variance divides by m - 1, not m": straight + by_mean + by_var * m / (m - 1),
        "the term through the variance has the power -1/2, not -3/2": straight + by_mean + by_var * std**2,
    }


def _errors_in_parameters(name: str, problem: Problem) -> dict[str, ndarray]:
    """Return the dgamma or dbeta that each common error would give, by the error's description."""
    x, gamma, beta, y, dy = problem
    x_hat = (y - beta) / gamma
    swapped = "return (dx, dgamma, dbeta) in that order"
    if name == "dbeta":
        return {
            f"it is dgamma; {swapped}": (dy * x_hat).sum(0),
            "it has a factor gamma too many": (dy * gamma).sum(0),
        }
    return {
        f"it is the plain sum of dy, which is dbeta; weigh by x_hat, and {swapped}": dy.sum(0),
        "it weighs dy by x, not by the normalized x_hat": (dy * x).sum(0),
        "it weighs dy by x - mean, not by the normalized x_hat": (dy * (x - x.mean(0))).sum(0),
        "it weighs dy by y, not by the normalized x_hat": (dy * y).sum(0),
        "it has a factor gamma too many": (dy * gamma * x_hat).sum(0),
    }


def _first_alike(given: ndarray, errors: dict[str, ndarray], unknown: str) -> str:
    """Return the description of the first error that would give these values, or else `unknown`."""
    for description, values in errors.items():
        if relative_error(given, values) < _ALIKE:
            return description
    return unknown
