"""Check a BN written in NumPy: its backward pass against finite differences of its forward pass."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from bnrepro.backward_check.common_errors import Problem, forward_error, gradient_error, relative_error
from bnrepro.introspection.exceptions import BadArgument

TOLERANCE = 1e-6
_ALIKE_IN_TEST_MODE = 0.01
_EXAMPLES = 7
_FEATURES = 4
_STEP = 1e-5
_EPS = 1e-5
_STEPS_TO_SETTLE = 2000  # enough for a moving average that keeps 0.997 of its past
_NO_TEST_MODE = "Not checked: the running statistics and the test mode."
_GRADIENTS = ("dx", "dgamma", "dbeta")
_FORWARD_RULE = "forward(x, gamma, beta) must return (y, cache), where x and y are [batch, feature] arrays"
_BACKWARD_RULE = "backward(dy, cache) must return (dx, dgamma, dbeta)"


@dataclass(frozen=True, repr=False)
class BackwardCheck:
    """What `check_backward` found. It is true if all is right, and prints as a line for each gradient."""

    errors: dict[str, float]  # each gradient's largest difference, relative to its largest finite difference
    wrong: dict[str, str]  # what is wrong with "dx", "dgamma", "dbeta", "forward" or "test mode"
    unchecked: str = ""  # a sentence on what was not checked

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.wrong

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = []
        if "forward" in self.wrong:
            lines.append(f"forward is not BN: {self.wrong['forward']}.")
        for name, error in self.errors.items():
            if name in self.wrong:
                lines.append(f"{name} is wrong (relative error {error:.1e}): {self.wrong[name]}.")
            else:
                lines.append(f"{name} is right (relative error {error:.1e}).")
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
    means = random.uniform(1, 2, _FEATURES)
    deviations = random.uniform(2, 3, _FEATURES)
    x = random.normal(means, deviations, (_EXAMPLES, _FEATURES))
    gamma = random.uniform(1.5, 3, _FEATURES)
    beta = random.normal(size=_FEATURES)
    dy = random.normal(size=x.shape)

    y, cache = _run_forward(forward, x, gamma, beta)
    problem = Problem(x, gamma, beta, y, dy)
    gradients = _run_backward(backward, dy, cache)

    def loss(*inputs: ndarray) -> float:
        output, _ = _run_forward(forward, *inputs)
        return np.sum(dy * output)

    expected = _finite_differences(loss, [x, gamma, beta])

    errors = {}
    wrong = {}
    fault = forward_error(problem)
    if not fault:
        fault = _eps_error(forward, problem)
    if fault:
        wrong["forward"] = fault
    unchecked = _NO_TEST_MODE
    if not fault and "param" in _fourth_argument(forward):
        with suppress(NotImplementedError, AssertionError, ValueError, NameError):  # it has no test mode yet
            fault = _test_mode_error(forward, problem)
            if fault:
                wrong["test mode"] = fault
            unchecked = ""
    for name, given, right in zip(_GRADIENTS, gradients, expected, strict=True):
        errors[name] = relative_error(given, right)
        if not errors[name] <= TOLERANCE:  # so written that NaN is wrong
            wrong[name] = gradient_error(name, given, right, problem)
    return BackwardCheck(errors, wrong, unchecked)


def _eps_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """Return what is wrong with the forward pass's eps, or None. It shows only where a variance is small."""
    x, gamma, beta, _, _ = problem
    x = (x - x.mean(0)) * 1e-4
    y, _ = _run_forward(forward, x, gamma, beta)
    x_hat = (y - beta) / gamma
    added = x.var(0) / x_hat.var(0) - x.var(0)  # since the variance of x_hat is var / (var + eps)
    if added.max() < 1e-18:
        return "it adds no eps to the variance, so a constant feature gives NaN"
    if added.min() > 0.99 * added.max():  # the same for every feature
        return None
    return "its eps belongs under the square root, with the variance"


def _test_mode_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """Return what is wrong with the test mode, or None."""
    x, gamma, beta, _, _ = problem
    other = 2 * x[:5] + 1
    y = _in_test_mode(forward, problem, trained_on=x, tested_on=other)
    for ddof in (0, 1):  # the running variance may be biased or unbiased
        by_running_statistics = gamma * (other - x.mean(0)) / x.std(0, ddof=ddof) + beta
        if relative_error(y, by_running_statistics) < _ALIKE_IN_TEST_MODE:
            return _test_mode_eps_error(forward, problem)
    by_batch_statistics = gamma * (other - other.mean(0)) / other.std(0) + beta
    if relative_error(y, by_batch_statistics) < _ALIKE_IN_TEST_MODE:
        return "it uses the batch's own statistics, where it should use the running mean and variance"
    return "y should be gamma * (x - running mean) / sqrt(running variance + eps) + beta; check how those are updated"


def _test_mode_eps_error(forward: Callable[..., Any], problem: Problem) -> str | None:
    """Return what is wrong with the test mode's eps, or None. Without it, a nearly constant feature is magnified."""
    x, gamma, beta, _, _ = problem
    nearly_constant = (x - x.mean(0)) * 1e-6
    in_training, _ = _run_forward(forward, nearly_constant, gamma, beta)
    in_test = _in_test_mode(forward, problem, trained_on=nearly_constant, tested_on=nearly_constant)
    if np.all(in_test.std(0) < 2 * in_training.std(0)):
        return None
    return "it should add training's eps to the running variance, under the square root"


def _in_test_mode(forward: Callable[..., Any], problem: Problem, trained_on: ndarray, tested_on: ndarray) -> ndarray:
    """Return the output in the test mode, after so many steps on one batch that the moving averages have settled."""
    options = {"mode": "train"}
    for _ in range(_STEPS_TO_SETTLE):
        forward(trained_on.copy(), problem.gamma.copy(), problem.beta.copy(), options)
    options["mode"] = "test"
    result = forward(tested_on.copy(), problem.gamma.copy(), problem.beta.copy(), options)
    if isinstance(result, tuple | list):
        result = result[0]
    return np.array(result, dtype=np.float64)


def _finite_differences(loss: Callable[..., float], inputs: list[ndarray]) -> list[ndarray]:
    """Return the gradient of the loss with respect to each input, by central differences."""

    def loss_after_step(which: int, index: tuple[int, ...], step: float) -> float:
        moved = [values.copy() for values in inputs]
        moved[which][index] += step
        return loss(*moved)

    gradients = []
    for which, array in enumerate(inputs):
        gradient = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            above = loss_after_step(which, index, _STEP)
            below = loss_after_step(which, index, -_STEP)
            gradient[index] = above / (2 * _STEP) - below / (2 * _STEP)
        gradients.append(gradient)
    return gradients


def _run_forward(forward: Callable[..., Any], x: ndarray, gamma: ndarray, beta: ndarray) -> tuple[ndarray, Any]:
    """Return y and the cache from the user's forward pass. Raises BadArgument if it gives anything else."""
    arguments: list[Any] = [x.copy(), gamma.copy(), beta.copy()]  # the function may overwrite them
    fourth = _fourth_argument(forward)
    if "param" in fourth:
        arguments.append({"mode": "train"})
    elif fourth:
        arguments.append(_EPS)
    result = _call(forward, arguments, _FORWARD_RULE)
    if not isinstance(result, tuple | list) or len(result) != 2 or np.shape(result[0]) != x.shape:
        raise BadArgument(f"{_FORWARD_RULE}.")
    y, cache = result
    y = np.array(y)
    if y.dtype != np.float64:
        raise BadArgument(f"forward turns float64 into {y.dtype}, too coarse for finite differences. Drop the cast.")
    return y, cache


def _fourth_argument(forward: Callable[..., Any]) -> str:
    """Return the name of the function's fourth argument if that is required, and else ""."""
    parameters = list(_signature(forward, _FORWARD_RULE).parameters.values())
    if len(parameters) < 4:
        return ""
    fourth = parameters[3]
    if fourth.default is fourth.empty and fourth.kind is fourth.POSITIONAL_OR_KEYWORD:
        return fourth.name
    return ""


def _run_backward(backward: Callable[..., Any], dy: ndarray, cache: Any) -> list[ndarray]:
    """Return dx, dgamma and dbeta from the user's backward pass. Raises BadArgument if it gives anything else."""
    result = _call(backward, [dy.copy(), cache], _BACKWARD_RULE)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise BadArgument(f"{_BACKWARD_RULE}.")
    # A gradient that is still None becomes NaN, and keepdims=True does no harm.
    return [np.array(gradient, dtype=np.float64).squeeze() for gradient in result]


def _signature(function: Callable[..., Any], rule: str) -> inspect.Signature:
    """Return the function's signature. Raises BadArgument, which quotes `rule`, if it is no function."""
    if not callable(function):
        raise BadArgument(f"Give the function itself, not its result: {rule}.")
    return inspect.signature(function)


def _call(function: Callable[..., Any], arguments: list[Any], rule: str) -> Any:
    """Call the function. Raises BadArgument, which quotes `rule`, if it does not take these arguments."""
    try:
        _signature(function, rule).bind(*arguments)
    except TypeError as error:
        raise BadArgument(f"{rule}, but this one takes other arguments: {error}.") from None
    return function(*arguments)
