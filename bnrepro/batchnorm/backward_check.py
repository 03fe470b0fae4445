"""Check a BN written in NumPy: its backward pass against finite differences of its forward pass."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from bnrepro.batchnorm.common_errors import Problem, forward_error, gradient_error, relative_error
from bnrepro.batchnorm.exceptions import BadArgument

TOLERANCE = 1e-6
_EXAMPLES, _FEATURES, _STEP, _EPS = 7, 4, 1e-5, 1e-5
_STEPS_TO_SETTLE = 2000  # enough for a moving average that keeps 0.997 of its past
_NO_TEST_MODE = "Not checked: the running statistics and the test mode."
_GRADIENTS = ("dx", "dgamma", "dbeta")
_FORWARD = "forward(x, gamma, beta) must return (y, cache), where x and y are [batch, feature] arrays"
_BACKWARD = "backward(dy, cache) must return (dx, dgamma, dbeta)"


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
    gamma, beta, dy = random.uniform(1.5, 3, _FEATURES), random.normal(size=_FEATURES), random.normal(size=x.shape)

    y, cache = _run_forward(forward, x, gamma, beta)
    problem = Problem(x, gamma, beta, y, dy)
    gradients = _run_backward(backward, dy, cache)
    expected = _finite_differences(lambda *inputs: np.sum(dy * _run_forward(forward, *inputs)[0]), [x, gamma, beta])

    errors, wrong = {}, {}
    if fault := forward_error(problem) or _eps_error(forward, problem):
        wrong["forward"] = fault
    unchecked = _NO_TEST_MODE
    if not fault and "param" in _fourth_argument(forward):
        with suppress(NotImplementedError, AssertionError, ValueError, NameError):  # it has no test mode yet
            if fault := _test_mode_error(forward, problem):
                wrong["test mode"] = fault
            unchecked = ""
    for name, given, right in zip(_GRADIENTS, gradients, expected, strict=True):
        errors[name] = relative_error(given, right)
        if not errors[name] <= TOLERANCE:
            wrong[name] = gradient_error(name, given, right, problem)
    return BackwardCheck(errors, wrong, unchecked)


def _eps_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """eps shows only where a variance is small, and there each feature's output tells what was added to it."""
    x, gamma, beta, _, _ = problem
    x = (x - x.mean(0)) * 1e-4
    added = x.var(0) / ((_run_forward(forward, x, gamma, beta)[0] - beta) / gamma).var(0) - x.var(0)
    if added.max() < 1e-18:
        return "it adds no eps to the variance, so a constant feature gives NaN"
    return None if added.min() > 0.99 * added.max() else "its eps belongs under the square root, with the variance"


def _test_mode_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """After many steps on one batch, the moving averages are that batch's statistics."""
    x, gamma, beta, _, _ = problem
    options = {"mode": "train"}
    for _ in range(_STEPS_TO_SETTLE):
        forward(x.copy(), gamma.copy(), beta.copy(), options)
    other, options["mode"] = 2 * x[:5] + 1, "test"
    result = forward(other.copy(), gamma.copy(), beta.copy(), options)
    y = np.array(result[0] if isinstance(result, tuple | list) else result, dtype=np.float64)
    if any(relative_error(y, gamma * (other - x.mean(0)) / x.std(0, ddof=ddof) + beta) < 0.01 for ddof in (0, 1)):
        return None
    if relative_error(y, gamma * (other - other.mean(0)) / other.std(0) + beta) < 0.01:
        return "it uses the batch's own statistics, where it should use the running mean and variance"
    return "y should be gamma * (x - running mean) / sqrt(running variance + eps) + beta; check how those are updated"


def _finite_differences(loss: Callable[..., float], inputs: list[ndarray]) -> list[ndarray]:
    def slope(which: int, index: tuple[int, ...], step: float) -> float:
        moved = [values.copy() for values in inputs]
        moved[which][index] += step
        return loss(*moved) / (2 * step)

    return [
        np.reshape([slope(which, at, _STEP) + slope(which, at, -_STEP) for at in np.ndindex(each.shape)], each.shape)
        for which, each in enumerate(inputs)
    ]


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
    """Its name, if it is required."""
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
