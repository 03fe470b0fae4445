"""Check a BN written in NumPy: its backward pass against finite differences of its forward pass."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from bnrepro.introspection.exceptions import BadArgument

TOLERANCE = 1e-6
_ALIKE = 1e-3  # loose enough for any usual eps
_EXAMPLES = 7
_FEATURES = 4
_STEP = 1e-5
_EPS = 1e-5
_STEPS_TO_SETTLE = 2000  # enough for a moving average that keeps 0.997 of its past
_NO_TEST_MODE = "Not checked: the running statistics and the test mode."
_GRADIENTS = ("dx", "dgamma", "dbeta")
_FORWARD = "forward(x, gamma, beta) must return (y, cache), where x and y are [batch, feature] arrays"
_BACKWARD = "backward(dy, cache) must return (dx, dgamma, dbeta)"


class Problem(NamedTuple):
    """The arrays on which a forward and a backward pass are checked."""

    x: ndarray
    gamma: ndarray
    beta: ndarray
    y: ndarray  # from the forward pass that is being checked
    dy: ndarray


@dataclass(frozen=True, repr=False)
class BackwardCheck:
    """True if all is right. Printed, it is a line for each gradient."""

    errors: dict[str, float]  # each gradient's largest difference, relative to its largest finite difference
    wrong: dict[str, str]  # what is wrong with "dx", "dgamma", "dbeta", "forward" or "test mode"
    unchecked: str = ""

    @property
    def ok(self) -> bool:
        return not self.wrong

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"forward is not BN: {self.wrong['forward']}."] if "forward" in self.wrong else []
        for name, error in self.errors.items():
            verdict = f"{name} is {'wrong' if name in self.wrong else 'right'} (relative error {error:.1e})"
            lines.append(f"{verdict}: {self.wrong[name]}." if name in self.wrong else f"{verdict}.")
        if "test mode" in self.wrong:
            lines.append(f"The test mode is wrong: {self.wrong['test mode']}.")
        return "\n".join([*lines, self.unchecked]).strip()


def check_backward(forward: Callable[..., Any], backward: Callable[..., Any]) -> BackwardCheck:
    """Say which of a hand-written BN's gradients are wrong and, for the common errors, why.

    `forward(x, gamma, beta)` returns `(y, cache)` for a [batch, feature] array x. A fourth argument gets eps, or
    {"mode": "train"} if its name has "param" in it; then the mode "test" is checked too. `backward(dy, cache)` returns
    `(dx, dgamma, dbeta)`.

    Returns a `BackwardCheck`. Raises ValueError if the functions take or return something else.
    """
    random = np.random.default_rng(0)
    # No mean is 0 and no variance or gamma is 1, since those values hide errors.
    x = random.normal(random.uniform(1, 2, _FEATURES), random.uniform(2, 3, _FEATURES), (_EXAMPLES, _FEATURES))
    gamma = random.uniform(1.5, 3, _FEATURES)
    beta = random.normal(size=_FEATURES)
    dy = random.normal(size=x.shape)

    y, cache = _run_forward(forward, x, gamma, beta)
    problem = Problem(x, gamma, beta, y, dy)
    gradients = _run_backward(backward, dy, cache)
    expected = _finite_differences(lambda *inputs: np.sum(dy * _run_forward(forward, *inputs)[0]), [x, gamma, beta])

    errors = {}
    wrong = {}
    fault = _forward_error(problem)
    if not fault:
        fault = _eps_error(forward, problem)
    if fault:
        wrong["forward"] = fault
    unchecked = _NO_TEST_MODE
    if not fault and "param" in _fourth_argument(forward):
        with suppress(NotImplementedError, AssertionError, ValueError, NameError):  # it has no test mode yet
            if fault := _test_mode_error(forward, problem):
                wrong["test mode"] = fault
            unchecked = ""
    for name, given, right in zip(_GRADIENTS, gradients, expected, strict=True):
        errors[name] = _relative_error(given, right)
        if not errors[name] <= TOLERANCE:
            wrong[name] = _gradient_error(name, given, right, problem)
    return BackwardCheck(errors, wrong, unchecked)


def _eps_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """Return what is wrong with the forward pass's eps, or None. It shows only where a variance is small."""
    x, gamma, beta, _, _ = problem
    x = (x - x.mean(0)) * 1e-4
    added = x.var(0) / ((_run_forward(forward, x, gamma, beta)[0] - beta) / gamma).var(0) - x.var(0)
    if added.max() < 1e-18:
        return "it adds no eps to the variance, so a constant feature gives NaN"
    return None if added.min() > 0.99 * added.max() else "its eps belongs under the square root, with the variance"


def _test_mode_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """Return what is wrong with the test mode, or None. Many steps on one batch settle the moving averages."""
    x, gamma, beta, _, _ = problem
    options = {"mode": "train"}
    for _ in range(_STEPS_TO_SETTLE):
        forward(x.copy(), gamma.copy(), beta.copy(), options)
    options["mode"] = "test"
    other = 2 * x[:5] + 1
    result = forward(other.copy(), gamma.copy(), beta.copy(), options)
    y = np.array(result[0] if isinstance(result, tuple | list) else result, dtype=np.float64)
    if any(_relative_error(y, gamma * (other - x.mean(0)) / x.std(0, ddof=ddof) + beta) < 0.01 for ddof in (0, 1)):
        return None
    if _relative_error(y, gamma * (other - other.mean(0)) / other.std(0) + beta) < 0.01:
        return "it uses the batch's own statistics, where it should use the running mean and variance"
    return "y should be gamma * (x - running mean) / sqrt(running variance + eps) + beta; check how those are updated"


def _finite_differences(loss: Callable[..., float], inputs: list[ndarray]) -> list[ndarray]:
    def slope(which: int, index: tuple[int, ...], step: float) -> float:
        moved = [values.copy() for values in inputs]
        moved[which][index] += step
        return loss(*moved) / (2 * step)

    gradients = []
    for which, array in enumerate(inputs):
        slopes = [slope(which, index, _STEP) + slope(which, index, -_STEP) for index in np.ndindex(array.shape)]
        gradients.append(np.reshape(slopes, array.shape))
    return gradients


def _run_forward(forward: Callable[..., Any], x: ndarray, gamma: ndarray, beta: ndarray) -> tuple[ndarray, Any]:
    arguments: list[Any] = [x.copy(), gamma.copy(), beta.copy()]  # the function may overwrite them
    if fourth := _fourth_argument(forward):
        arguments.append({"mode": "train"} if "param" in fourth else _EPS)
    result = _call(forward, arguments, _FORWARD)
    if not isinstance(result, tuple | list) or len(result) != 2 or np.shape(result[0]) != x.shape:
        raise BadArgument(f"{_FORWARD}.")
    y = np.array(result[0])
    if y.dtype != np.float64:
        raise BadArgument(f"forward turns float64 into {y.dtype}, too coarse for finite differences. Drop the cast.")
    return y, result[1]


def _fourth_argument(forward: Callable[..., Any]) -> str:
    """Return the name of the function's fourth argument if that is required, and else ""."""
    for fourth in list(_signature(forward, _FORWARD).parameters.values())[3:4]:
        if fourth.default is fourth.empty and fourth.kind is fourth.POSITIONAL_OR_KEYWORD:
            return fourth.name
    return ""


def _run_backward(backward: Callable[..., Any], dy: ndarray, cache: Any) -> list[ndarray]:
    result = _call(backward, [dy.copy(), cache], _BACKWARD)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise BadArgument(f"{_BACKWARD}.")
    # A gradient that is still None becomes NaN, and keepdims=True does no harm.
    return [np.array(gradient, dtype=np.float64).squeeze() for gradient in result]


def _signature(function: Callable[..., Any], rule: str) -> inspect.Signature:
    if not callable(function):
        raise BadArgument(f"Give the function itself, not its result: {rule}.")
    return inspect.signature(function)


def _call(function: Callable[..., Any], arguments: list[Any], rule: str) -> Any:
    try:
        _signature(function, rule).bind(*arguments)
    except TypeError as error:
        raise BadArgument(f"{rule}, but this one takes other arguments: {error}.") from None
    return function(*arguments)


# The common errors, each recognised by the values that it gives.


def _relative_error(given: ndarray, right: ndarray) -> float:
    if given.shape != right.shape:
        return np.inf
    return float(np.abs(given - right).max() / max(np.abs(right).max(), 1e-8))


def _forward_error(problem: Problem) -> str | None:
    """Why y is not Algorithm 1's, or None if it is."""
    x, gamma, beta, y, _ = problem
    centred = x - x.mean(0)
    if _relative_error(y, gamma * centred / x.std(0) + beta) < _ALIKE:
        return None
    errors = {
        "it divides the variance by m - 1, where Algorithm 1 has m": centred / x.std(0, ddof=1),
        "it divides by the variance, not by its square root": centred / x.var(0),
        "it does not subtract the mean": x / x.std(0),
        "it takes statistics over the features, not the batch (axis 0)": ((x.T - x.mean(1)) / x.std(1)).T,
        "it takes statistics over the whole array, not each feature's (axis 0)": (x - x.mean()) / x.std(),
    }
    unknown = "y should be gamma * (x - mean) / sqrt(variance + eps) + beta, with statistics over axis 0"
    return _first_alike((y - beta) / gamma, errors) or unknown


def _gradient_error(name: str, given: ndarray, right: ndarray, problem: Problem) -> str:
    """Why this gradient, "dx", "dgamma" or "dbeta", differs from the right one."""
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
        **(_errors_in_dx(right, problem) if name == "dx" else _errors_in_parameters(name, problem)),
    }
    return _first_alike(given, errors) or "this is none of the common errors; compare each step with section 3"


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
    x, gamma, beta, y, dy = problem
    x_hat = (y - beta) / gamma
    swapped = "return (dx, dgamma, dbeta) in that order"
    if name == "dbeta":
        return {f"it is dgamma; {swapped}": (dy * x_hat).sum(0), "it has a factor gamma too many": (dy * gamma).sum(0)}
    return {
        f"it is the plain sum of dy, which is dbeta; weigh by x_hat, and {swapped}": dy.sum(0),
        "it weighs dy by x, not by the normalized x_hat": (dy * x).sum(0),
        "it weighs dy by x - mean, not by the normalized x_hat": (dy * (x - x.mean(0))).sum(0),
        "it weighs dy by y, not by the normalized x_hat": (dy * y).sum(0),
        "it has a factor gamma too many": (dy * gamma * x_hat).sum(0),
    }


def _first_alike(given: ndarray, errors: dict[str, ndarray]) -> str | None:
    return next((error for error, values in errors.items() if _relative_error(given, values) < _ALIKE), None)
