"""Checks for the faults that a hand-written normalization most often has."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.errors import BadInput
from bnrepro.torch_state import borrowed_generators

MakeLayer = Callable[[int], nn.Module]

_EXAMPLES = 8
_MAP_SIZE = (3, 5)
_FEATURES = (100, 96)  # the MNIST network's width, and one for layers that need groups of 8, 16 or 32
_FORMS = {2: "[example, feature]", 4: "[example, feature, row, column]"}
# The longer steps are for layers that compute in float32, whatever they are given.
_DIFFERENCE_STEPS = (1e-6, 1e-3, 1e-2)
_GRADIENT_TOLERANCE = 0.005
_STEPS_TO_SETTLE = (50, 500, 5000)  # each in turn, since a moving average may be slow
_LARGEST_RATIO_OF_SCALES = 2
_STEPS_TO_FORGET = 50  # a layer may keep its last few inputs


class Check(NamedTuple):
    """The outcome of one check, with a sentence that explains it."""

    id: str
    outcome: Literal["passed", "failed", "not checked"]
    detail: str


@dataclass(frozen=True)
class LayerChecks:
    """The outcomes of a layer's checks, and the rows of its contest if it had one. It is true if no check failed."""

    checks: list[Check]
    contest: list[dict[str, Any]] | None = None

    @property
    def failed(self) -> list[str]:
        """The ids of the checks that failed."""
        return [check.id for check in self.checks if check.outcome == "failed"]

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        return "\n".join(f"{check.outcome:11}  {check.id:13}  {check.detail}" for check in self.checks)

    def __repr__(self) -> str:
        return f"LayerChecks(failed={self.failed})"


class _Fault(Exception):
    """The layer fails a check. The message says what is wrong with it."""


class _Unknowable(Exception):
    """A check cannot be made. The message says why."""


@dataclass(frozen=True)
class _Subject:
    """A layer to check, and a shape of input. Every use gets a layer of its own, since a call may change its state."""

    make: MakeLayer
    shape: tuple[int, ...]

    def batch(self, seed: int) -> Tensor:
        """Return a random input, whose mean is not 0 and whose variance is not 1."""
        generator = torch.Generator().manual_seed(seed)
        return 0.7 + 1.5 * torch.randn(self.shape, generator=generator, dtype=torch.float32)

    def new_layer(self, seed: int = 0) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        features = self.shape[1]
        return self.make(features)

    @torch.enable_grad()
    def trained_layer(self) -> nn.Module:
        """Return a layer whose statistics and parameters have moved, always in the same way.

        Initial values, such as a gamma of 0 or a mean of 0, would hide faults.
        """
        layer = self.new_layer().train()
        for seed in (101, 102, 103):
            layer(self.batch(seed))
        for parameter in _trainable_parameters(layer).values():
            scale = torch.where(parameter == 0, 1, parameter.data)
            parameter.data += 0.2 * torch.rand_like(parameter) * scale
        return layer


def describe_output(output: object) -> str:
    """Return the words for what a layer returned, such as "the shape (8, 3)" or "a tuple"."""
    if isinstance(output, Tensor):
        return f"the shape {tuple(output.shape)}"
    return f"a {type(output).__name__}"


def _trainable_parameters(layer: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in layer.named_parameters() if parameter.requires_grad}


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    """Call the layer with a fixed seed and on a copy, since it may draw random numbers or work in place."""
    torch.default_generator.manual_seed(1)
    return layer(x.clone())


def _gradients(y: Tensor, upstream: Tensor, variables: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradient of sum(y * upstream) to each variable. It is zero for one that y does not depend on."""
    if not y.requires_grad:
        return [torch.zeros_like(variable) for variable in variables]
    return torch.autograd.grad(y, variables, upstream.to(y.dtype), materialize_grads=True)


def _differ_beyond_rounding(one: Tensor, other: Tensor) -> bool:
    return not torch.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)


def _require_repeatable(subject: _Subject, training: bool) -> None:
    """Give up on a layer whose output changes by itself, since comparing its outputs would show nothing."""
    first = _call(subject.trained_layer().train(training), subject.batch(0))
    second = _call(subject.trained_layer().train(training), subject.batch(0))
    if _differ_beyond_rounding(first, second):
        raise _Unknowable("Two like calls give different outputs. Draw random numbers with torch, so that they repeat.")


def _with_gradients_on_and_off(check: Callable[[_Subject], None]) -> Callable[[_Subject], None]:
    """Return a check that runs both ways, since a layer may take no_grad() for eval()."""

    def check_both_ways(subject: _Subject) -> None:
        check(subject)
        with torch.no_grad():
            check(subject)

    return check_both_ways


@_with_gradients_on_and_off
def _check_shape(subject: _Subject) -> None:
    """Check that the output has the input's shape, in both modes."""
    for training in (True, False):
        y = _call(subject.trained_layer().train(training), subject.batch(0))
        if not isinstance(y, Tensor) or y.shape != subject.shape:
            raise _Fault(f"For {subject.shape} it returns {describe_output(y)}.")


def _most_precise_dtype(subject: _Subject) -> torch.dtype:
    try:
        _call(subject.trained_layer().double(), subject.batch(0).double())
    except (RuntimeError, TypeError):  # it holds a float32 tensor that torch does not know of
        return torch.float32
    return torch.float64


def _check_gradient(subject: _Subject) -> None:
    """Check autograd's gradients against finite differences, for the input and for each parameter."""
    _require_repeatable(subject, training=True)
    dtype = _most_precise_dtype(subject)

    def forward(shifted_name: str = "", shift: Tensor | float = 0) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a fresh layer's output and its variables by name, after shifting one of those."""
        layer = subject.trained_layer().to(dtype)
        x = subject.batch(0).to(dtype).requires_grad_()
        variables = {"the input": x, **_trainable_parameters(layer)}
        if shifted_name:
            variables[shifted_name].data += shift
        return _call(layer, x), variables

    y, variables = forward()
    # A statistic that is left out of the gradient shows most along the values themselves, and along a constant.
    upstream = subject.batch(1) + y.detach().double()
    gradients = _gradients(y, upstream, list(variables.values()))

    def measure_slope(name: str, direction: Tensor, step: float) -> float:
        y_ahead, _ = forward(name, step * direction)
        y_behind, _ = forward(name, -step * direction)
        rise = ((y_ahead - y_behind).detach() * upstream).sum()
        return float(rise) / (2 * step)

    for (name, variable), gradient in zip(variables.items(), gradients, strict=True):
        noise = torch.randn_like(variable)
        for direction in (noise, noise + variable.detach(), noise + 1):
            claimed_slope = float((gradient * direction).sum())
            tolerance = _GRADIENT_TOLERANCE * max(float(gradient.norm()), abs(claimed_slope)) + 1e-3
            measured_slopes = (measure_slope(name, direction, step) for step in _DIFFERENCE_STEPS)
            if not any(abs(slope - claimed_slope) <= tolerance for slope in measured_slopes):
                raise _Fault(
                    f"The gradient for {name} differs from finite differences. Look for a detach(), a no_grad() or "
                    "a backward() of your own. Batch Renorm does this by design."
                )


@_with_gradients_on_and_off
def _check_batch_in_eval(subject: _Subject) -> None:
    """Check that in eval(), an example's output depends neither on its batch nor on earlier batches."""
    _require_repeatable(subject, training=False)
    x = subject.batch(0)
    other_batch = 5 + 3 * subject.batch(1)
    expected = _call(subject.trained_layer().eval(), x)

    even_examples = slice(0, None, 2)
    odd_examples = slice(1, None, 2)
    for kept in (even_examples, odd_examples):
        mixed_batch = other_batch.clone()
        mixed_batch[kept] = x[kept]
        y = _call(subject.trained_layer().eval(), mixed_batch)
        if _differ_beyond_rounding(y[kept], expected[kept]):
            raise _Fault(
                "In eval(), an example's output depends on the rest of its batch. Use stored statistics when "
                "self.training is false."
            )

    layer = subject.trained_layer().eval()
    _call(layer, other_batch)
    if _differ_beyond_rounding(_call(layer, x), expected):
        raise _Fault("In eval(), an output depends on earlier batches. Update statistics only when self.training.")


@_with_gradients_on_and_off
def _check_state(subject: _Subject) -> None:
    """Check that the state_dict holds all of the layer's state."""
    _require_repeatable(subject, training=True)
    original = subject.trained_layer()
    restored = subject.new_layer(seed=2)
    restored.load_state_dict(original.state_dict())
    for seed, training in enumerate((False, True, False)):
        original_y = _call(original.train(training), subject.batch(seed))
        restored_y = _call(restored.train(training), subject.batch(seed))
        if _differ_beyond_rounding(original_y, restored_y):
            raise _Fault(
                "A new layer that loads its state_dict gives other outputs. Keep all state in parameters, or in "
                "buffers from register_buffer()."
            )


@_with_gradients_on_and_off
def _check_modes(subject: _Subject) -> None:
    """Check that after training on one distribution, eval() gives it about the scale that train() does."""

    def draw_batch() -> Tensor:
        return 10 + 4 * torch.randn(subject.shape, dtype=torch.float32)  # far from any initial statistics

    def root_mean_square(y: Tensor) -> float:
        return float(y.detach().square().mean().sqrt())

    layer = subject.trained_layer()
    for steps in _STEPS_TO_SETTLE:
        layer.train()
        with torch.enable_grad():
            for _ in range(steps):
                layer(draw_batch())
            in_train = root_mean_square(layer(draw_batch()))
        in_eval = root_mean_square(layer.eval()(draw_batch()))
        if max(in_train, in_eval) <= _LARGEST_RATIO_OF_SCALES * min(in_train, in_eval):
            return
    raise _Fault(
        f"After {sum(_STEPS_TO_SETTLE):,} like batches, its output has a root mean square of {in_train:.3g} in "
        f"train(), and of {in_eval:.3g} in eval(). Update the statistics that eval() uses."
    )


class _Tag:
    """Hangs on a node of the autograd graph, and lives as long as that does."""


def _check_leak(subject: _Subject) -> None:
    """Check that the layer lets go of the autograd graphs of earlier steps."""
    layer = subject.trained_layer()
    tags = []
    for seed in range(_STEPS_TO_FORGET):
        x = subject.batch(seed).requires_grad_().clone()  # a clone has a node in the graph, as a layer's output has
        assert x.grad_fn is not None
        metadata: Any = x.grad_fn.metadata
        metadata["tag"] = _Tag()
        tags.append(weakref.ref(metadata["tag"]))
        layer(x)
    first_tag = tags[0]
    if first_tag() is not None:
        gc.collect()  # it is slow, and only needed if a circle of references holds the graph
    if first_tag() is not None:
        raise _Fault("It keeps every step's autograd graph, so its memory grows. Store statistics with detach().")


def _constant_inputs(subject: _Subject) -> Iterator[tuple[str, Tensor]]:
    """Yield inputs of which a part has no variance, each with its description."""
    indices: dict[str, Any] = {"feature": (slice(None), 0), "example": 0, "batch": ...}
    for value in (2, 0):
        for part, index in indices.items():
            x = subject.batch(0)
            x[index] = value
            description = f"a whole {part} of zeros" if value == 0 else f"a constant {part}"
            yield description, x.requires_grad_()


@_with_gradients_on_and_off
def _check_finite(subject: _Subject) -> None:
    """Check that outputs and gradients stay finite where a variance is zero."""
    for description, x in _constant_inputs(subject):
        layer = subject.trained_layer()
        y = _call(layer, x)
        results = {
            "output": [y],
            "gradient": _gradients(y, subject.batch(1), [x, *_trainable_parameters(layer).values()]),
            "output in eval()": [_call(layer.eval(), x)],
        }
        for name, tensors in results.items():
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise _Fault(
                    f"On {description}, its {name} has NaN or infinity. Add an eps before any root or division."
                )


# Each check after the shape's, with what it has shown if it passes.
_CHECKS: dict[str, tuple[Callable[[_Subject], None], str]] = {
    "gradient": (_check_gradient, "In train(), its gradients agree with finite differences."),
    "batch-in-eval": (_check_batch_in_eval, "In eval(), no example's output depends on the others."),
    "state": (_check_state, "A new layer that loads its state_dict gives the same outputs."),
    "finite": (_check_finite, "It stays finite on a constant feature and on a constant example."),
    "modes": (_check_modes, "Once trained, it gives about the same scale in eval() as in train()."),
    "leak": (_check_leak, "It keeps no autograd graph of earlier steps."),
}


def _outcome_of(name: str, check: Callable[[_Subject], None], subjects: Sequence[_Subject], if_passed: str) -> Check:
    """Run one check on all the subjects, and turn whatever it raises into its outcome."""
    try:
        for subject in subjects:
            check(subject)
    except _Unknowable as reason:
        return Check(name, "not checked", str(reason))
    except _Fault as fault:
        return Check(name, "failed", str(fault))
    except Exception as error:  # a user's code can raise anything
        one_line = " ".join(str(error).split())
        return Check(name, "failed", f"It raises {type(error).__name__}: {one_line:.200}")
    return Check(name, "passed", if_passed)


def _usable_widths(make: MakeLayer, widths: Sequence[int]) -> list[int]:
    """Return the numbers of features with which the layer can be made. Refuse the layer if there is none."""
    if isinstance(make, nn.Module):
        raise BadInput(f"Give the class, {type(make).__name__}, or a function that makes a layer; not a layer itself.")
    usable = []
    refusals = []
    for width in widths:
        try:
            layer = make(width)
            if not isinstance(layer, nn.Module):
                raise TypeError(f"it gives a {type(layer).__name__}, not a torch.nn.Module")
            usable.append(width)
        except Exception as error:  # a user's code can raise anything
            refusals.append(f"The layer cannot be made with {width} features: {type(error).__name__}: {error}")
    if not usable:
        raise BadInput(refusals[0])
    return usable


def _choose_subjects(make: MakeLayer, widths: Sequence[int], ranks: Sequence[int]) -> tuple[list[_Subject], Check]:
    """Return a subject for each rank whose shape the layer keeps, and the outcome of the shape's check."""
    subjects = []
    refusals = []
    for rank in ranks:
        passed = []
        failures = []
        for width in widths:
            full_shape = (_EXAMPLES, width, *_MAP_SIZE)
            subject = _Subject(make, full_shape[:rank])
            check = _outcome_of("shape", _check_shape, [subject], if_passed="")
            if check.outcome == "passed":
                passed.append(subject)
            else:
                failures.append(check.detail)
        if passed:
            subjects.append(passed[0])
        else:
            refusals.append(f"It does not handle {_FORMS[rank]}. {failures[0]}")

    if not subjects:
        return [], Check("shape", "failed", " ".join(refusals))
    forms = " and of ".join(_FORMS[len(subject.shape)] for subject in subjects)
    if refusals:
        return subjects, Check("shape", "passed", f"It keeps the shape of {forms} only. {' '.join(refusals)}")
    return subjects, Check("shape", "passed", f"It keeps the shape of {forms}.")


@borrowed_generators()
@torch.inference_mode(False)
@torch.enable_grad()
def run_checks(make: MakeLayer, widths: Sequence[int] = _FEATURES, ranks: Sequence[int] = (2, 4)) -> LayerChecks:
    """Run every check on inputs with each of these numbers of axes, at the first of the widths that the layer takes."""
    subjects, shape_check = _choose_subjects(make, _usable_widths(make, widths), ranks)
    checks = [shape_check]
    for name, (check, if_passed) in _CHECKS.items():
        if subjects:
            checks.append(_outcome_of(name, check, subjects, if_passed))
        else:
            checks.append(Check(name, "not checked", "The shape must be right first."))
    return LayerChecks(checks)
