"""Check a BN written in NumPy: its backward pass against finite differences of its forward pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from bnrepro.batchnorm.exceptions import BadArgument
from bnrepro.batchnorm.slips import Problem, diagnose, forward_slip, relative_error

TOLERANCE = 1e-6
_EXAMPLES, _FEATURES, _STEP, _EPS = 7, 4, 1e-5, 1e-5
_GRADIENTS = ("dx", "dgamma", "dbeta")
_FORWARD = "forward(x, gamma, beta) must return (y, cache), where x and y are [batch, feature] arrays"
_BACKWARD = "backward(dy, cache) must return (dx, dgamma, dbeta)"


@dataclass(frozen=True, repr=False)
class BackwardCheck:
    """True if all is right. Printed, it is a line for each gradient."""

    errors: dict[str, float]  # each gradient's largest difference, relative to its largest finite difference
    wrong: dict[str, str]  # what is wrong with "dx", "dgamma", "dbeta" or "forward"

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
        return "\n".join(lines)


def check_backward(forward: Callable[..., Any], backward: Callable[..., Any]) -> BackwardCheck:
    """Say which of a hand-written BN's gradients are wrong and, for the usual slips, why.

    `forward(x, gamma, beta)` returns `(y, cache)` for a [batch, feature] array x. A fourth argument gets eps, or
    {"mode": "train"} if its name has "param" in it. `backward(dy, cache)` returns `(dx, dgamma, dbeta)`.

    Returns a `BackwardCheck`. Raises ValueError if the functions take or return something else.
    """
    random = np.random.default_rng(0)
    # No mean is 0 and no variance or gamma is 1, since those values hide slips.
    x = random.normal(random.uniform(1, 2, _FEATURES), random.uniform(2, 3, _FEATURES), (_EXAMPLES, _FEATURES))
    gamma, beta, dy = random.uniform(1.5, 3, _FEATURES), random.normal(size=_FEATURES), random.normal(size=x.shape)

    y, cache = _run_forward(forward, x, gamma, beta)
    problem = Problem(x, gamma, beta, y, dy)
    gradients = _run_backward(backward, dy, cache)
    expected = _finite_differences(lambda *inputs: np.sum(dy * _run_forward(forward, *inputs)[0]), [x, gamma, beta])

    errors, wrong = {}, {}
    if slip := forward_slip(problem):
        wrong["forward"] = slip
    for name, given, right in zip(_GRADIENTS, gradients, expected, strict=True):
        errors[name] = relative_error(given, right)
        if not errors[name] <= TOLERANCE:
            wrong[name] = diagnose(name, given, right, problem)
    return BackwardCheck(errors, wrong)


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
    for fourth in list(_signature(forward, _FORWARD).parameters.values())[3:4]:
        if fourth.default is fourth.empty and fourth.kind is fourth.POSITIONAL_OR_KEYWORD:
            arguments.append({"mode": "train"} if "param" in fourth.name else _EPS)
    result = _call(forward, arguments, _FORWARD)
    if not isinstance(result, tuple | list) or len(result) != 2 or np.shape(result[0]) != x.shape:
        raise BadArgument(f"{_FORWARD}.")
    y = np.array(result[0])
    if y.dtype != np.float64:
        raise BadArgument(f"forward turns float64 into {y.dtype}, too coarse for finite differences. Drop the cast.")
    return y, result[1]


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
