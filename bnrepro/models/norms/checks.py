"""Five checks for the faults that a hand-written normalization most often has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.errors import BadInput
from bnrepro.torch_state import borrowed_generators

MakeLayer = Callable[[int], nn.Module]

_EXAMPLES, _MAP = 8, (3, 5)
_FEATURES = (100, 96)  # the MNIST network's width, and one for layers that need groups of 8, 16 or 32
_FORMS = {2: "[example, feature]", 4: "[example, feature, row, column]"}
# The longer steps are for layers that compute in float32, whatever they are given.
_DIFFERENCE_STEPS, _GRADIENT_TOLERANCE = (1e-6, 1e-3, 1e-2), 0.005


class Check(NamedTuple):
    id: str
    outcome: Literal["passed", "failed", "not checked"]
    detail: str


@dataclass(frozen=True)
class LayerChecks:
    """True if no check failed."""

    checks: list[Check]
    contest: list[dict[str, Any]] | None = None

    @property
    def failed(self) -> list[str]:
        return [check.id for check in self.checks if check.outcome == "failed"]

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        return "\n".join(f"{check.outcome:11}  {check.id:13}  {check.detail}" for check in self.checks)

    def __repr__(self) -> str:
        return f"LayerChecks(failed={self.failed})"


class _Fault(Exception):
    """What is wrong with the layer."""


class _Unknowable(Exception):
    """Why a check cannot be made."""


@dataclass(frozen=True)
class _Subject:
    """A layer and a shape of input. Every use gets a layer of its own, since a call may change its state."""

    make: MakeLayer
    shape: tuple[int, ...]

    def batch(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return 0.7 + 1.5 * torch.randn(self.shape, generator=generator, dtype=torch.float32)

    def new(self, seed: int = 0) -> nn.Module:
        torch.default_generator.manual_seed(seed)
        return self.make(self.shape[1])

    def trained(self) -> nn.Module:
        """Always the same. Initial values, such as a gamma of 0 or a mean of 0, would hide faults."""
        layer = self.new().train()
        for seed in (101, 102, 103):
            layer(self.batch(seed))
        for parameter in _trainable(layer).values():
            parameter.data += 0.2 * torch.rand_like(parameter) * torch.where(parameter == 0, 1, parameter.data)
        return layer


def _trainable(layer: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in layer.named_parameters() if parameter.requires_grad}


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    """A layer may draw random numbers, and may work in place."""
    torch.default_generator.manual_seed(1)
    return layer(x.clone())


def _gradients(y: Tensor, upstream: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not y.requires_grad:
        return [torch.zeros_like(each) for each in inputs]
    return torch.autograd.grad(y, inputs, upstream.to(y.dtype), materialize_grads=True)


def _differ(one: Tensor, other: Tensor) -> bool:
    return not torch.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)


def _require_repeatable(subject: _Subject, training: bool) -> None:
    if _differ(*(_call(subject.trained().train(training), subject.batch(0)) for _ in range(2))):
        raise _Unknowable("Two like calls give different outputs. Draw random numbers with torch, so that they repeat.")


def _check_shape(subject: _Subject) -> None:
    for training in (True, False):
        y = _call(subject.trained().train(training), subject.batch(0))
        if not isinstance(y, Tensor) or y.shape != subject.shape:
            found = f"the shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise _Fault(f"For {subject.shape} it returns {found}.")


def _check_gradient(subject: _Subject) -> None:
    _require_repeatable(subject, training=True)
    try:
        _call(subject.trained().double(), subject.batch(0).double())
        dtype = torch.float64
    except (RuntimeError, TypeError):  # it holds a float32 tensor that torch does not know of
        dtype = torch.float32

    def run(name: str = "", shift: Tensor | float = 0) -> tuple[Tensor, dict[str, Tensor]]:
        layer, x = subject.trained().to(dtype), subject.batch(0).to(dtype).requires_grad_()
        variables = {"the input": x, **_trainable(layer)}
        if name:
            variables[name].data += shift
        return _call(layer, x), variables

    y, variables = run()
    # A statistic that is left out of the gradient shows most along the values themselves, and along a constant.
    upstream = subject.batch(1) + y.detach().double()
    for (name, value), gradient in zip(variables.items(), _gradients(y, upstream, [*variables.values()]), strict=True):
        noise = torch.randn_like(value)
        for direction in (noise, noise + value.detach(), noise + 1):
            claimed = float((gradient * direction).sum())
            allowed = _GRADIENT_TOLERANCE * max(float(gradient.norm()), abs(claimed)) + 1e-3
            measured = (
                float(((run(name, step * direction)[0] - run(name, -step * direction)[0]).detach() * upstream).sum())
                / (2 * step)
                for step in _DIFFERENCE_STEPS
            )
            if not any(abs(slope - claimed) <= allowed for slope in measured):
                raise _Fault(
                    f"The gradient for {name} differs from finite differences. Look for a detach(), a no_grad() or "
                    "a backward() of your own. Batch Renorm does this by design."
                )


@torch.no_grad()
def _check_batch_in_eval(subject: _Subject) -> None:
    _require_repeatable(subject, training=False)
    x, others = subject.batch(0), 5 + 3 * subject.batch(1)
    expected = _call(subject.trained().eval(), x)
    for kept in (slice(0, None, 2), slice(1, None, 2)):
        mixed = others.clone()
        mixed[kept] = x[kept]
        if _differ(_call(subject.trained().eval(), mixed)[kept], expected[kept]):
            raise _Fault(
                "In eval(), an example's output depends on the rest of its batch. Use stored statistics when "
                "self.training is false."
            )
    _call(used := subject.trained().eval(), others)
    if _differ(_call(used, x), expected):
        raise _Fault("In eval(), an output depends on earlier batches. Update statistics only when self.training.")


def _check_state(subject: _Subject) -> None:
    _require_repeatable(subject, training=True)
    original, restored = subject.trained(), subject.new(seed=2)
    restored.load_state_dict(original.state_dict())
    for seed, training in enumerate((False, True, False)):
        if _differ(*(_call(layer.train(training), subject.batch(seed)) for layer in (original, restored))):
            raise _Fault(
                "A new layer that loads its state_dict gives other outputs. Keep all state in parameters, or in "
                "buffers from register_buffer()."
            )


def _constant_inputs(subject: _Subject) -> Iterator[tuple[str, Tensor]]:
    for value in (2, 0):
        for what, part in (("feature", (slice(None), 0)), ("example", 0), ("batch", ...)):
            x = subject.batch(0)
            x[part] = value
            yield f"a constant {what}" if value else f"a whole {what} of zeros", x.requires_grad_()


def _check_finite(subject: _Subject) -> None:
    for what, x in _constant_inputs(subject):
        layer = subject.trained()
        y = _call(layer, x)
        results = {
            "output": [y],
            "gradient": _gradients(y, subject.batch(1), [x, *_trainable(layer).values()]),
            "output in eval()": [_call(layer.eval(), x)],
        }
        for name, tensors in results.items():
            if not all(each.isfinite().all() for each in tensors):
                raise _Fault(f"On {what}, its {name} has NaN or infinity. Add an eps before any root or division.")


# Each check after the shape's, with what it has shown if it passes.
_CHECKS: dict[str, tuple[Callable[[_Subject], None], str]] = {
    "gradient": (_check_gradient, "In train(), its gradients agree with finite differences."),
    "batch-in-eval": (_check_batch_in_eval, "In eval(), no example's output depends on the others."),
    "state": (_check_state, "A new layer that loads its state_dict gives the same outputs."),
    "finite": (_check_finite, "It stays finite on a constant feature and on a constant example."),
}


def _attempt(name: str, check: Callable[[_Subject], None], subjects: Sequence[_Subject], shown: str = "") -> Check:
    try:
        for subject in subjects:
            check(subject)
    except _Unknowable as reason:
        return Check(name, "not checked", str(reason))
    except _Fault as fault:
        return Check(name, "failed", str(fault))
    except Exception as error:  # a user's code can raise anything
        return Check(name, "failed", f"It raises {type(error).__name__}: {' '.join(str(error).split()):.200}")
    return Check(name, "passed", shown)


def _usable_widths(make: MakeLayer, widths: Sequence[int]) -> list[int]:
    if isinstance(make, nn.Module):
        raise BadInput(f"Give the class, {type(make).__name__}, or a function that makes a layer; not a layer itself.")
    usable, causes = [], []
    for width in widths:
        try:
            if not isinstance(layer := make(width), nn.Module):
                raise TypeError(f"it gives a {type(layer).__name__}, not a torch.nn.Module")
            usable.append(width)
        except Exception as error:  # a user's code can raise anything
            causes.append(f"The layer cannot be made with {width} features: {type(error).__name__}: {error}")
    if not usable:
        raise BadInput(causes[0])
    return usable


@borrowed_generators()
@torch.inference_mode(False)
@torch.enable_grad()
def run_checks(make: MakeLayer, widths: Sequence[int] = _FEATURES, ranks: Sequence[int] = (2, 4)) -> LayerChecks:
    """On inputs with each of these numbers of axes, at the first of the widths that the layer takes."""
    widths, subjects, refusals = _usable_widths(make, widths), [], []
    for rank in ranks:
        tried = [_Subject(make, (_EXAMPLES, width, *_MAP)[:rank]) for width in widths]
        shapes = [_attempt("shape", _check_shape, [each]) for each in tried]
        if kept := [each for each, shape in zip(tried, shapes, strict=True) if shape.outcome == "passed"]:
            subjects.append(kept[0])
        else:
            refusals.append(f"It does not handle {_FORMS[rank]}. {shapes[0].detail}")
    if not subjects:
        rest = [Check(name, "not checked", "The shape must be right first.") for name in _CHECKS]
        return LayerChecks([Check("shape", "failed", " ".join(refusals)), *rest])
    forms = " and of ".join(_FORMS[len(subject.shape)] for subject in subjects)
    shape = Check("shape", "passed", " ".join([f"It keeps the shape of {forms}{' only' * bool(refusals)}.", *refusals]))
    return LayerChecks([shape, *(_attempt(name, check, subjects, shown) for name, (check, shown) in _CHECKS.items())])
