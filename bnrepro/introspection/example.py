"""Run a model on an example, to see the shapes that reach its BN layers and to check its folded copy."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.introspection.batches import cannot_run, run_example, uncompiled
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.kinds import is_batch_norm
from bnrepro.torch_state import borrowed_generators, devices_of

_ADVICE = (
    "Either its forward uses its layers in a way that its code does not show, or it ranks values that tie to within "
    "rounding, as a detector may. Fold its parts, such as the backbone, one by one."
)


class ExampleRun:
    """The outputs of a model on one example, and the ranks of the inputs that its BN layers got."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self.example = example
        self.ranks: dict[nn.Module, set[int]] = defaultdict(set)  # of each BN's inputs
        observed = copy_of(model)
        original = dict(zip(observed.modules(), model.modules(), strict=True))

        def observe(bn: nn.Module, args: tuple[Any, ...]) -> None:
            if args and isinstance(args[0], Tensor):
                self.ranks[original[bn]].add(args[0].dim())

        for layer in observed.modules():
            if is_batch_norm(layer) and not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(observe)
        try:
            self.outputs = self._run(observed)
        except Exception as error:
            raise cannot_run(example, error, "Give one batch of input as example, or a tuple of arguments.") from error

    def _run(self, model: nn.Module) -> list[Tensor]:
        """Return the tensors in the model's output on the example, and leave the random generators as they were."""
        with borrowed_generators(*devices_of(model)), uncompiled(model):
            return _tensors_in(run_example(model, self.example))

    def check(self, folded: nn.Module) -> None:
        """Raise BadArgument unless this model gives the same outputs, to rounding."""
        try:
            outputs = self._run(copy_of(folded))
        except Exception as error:
            raise BadArgument(f"The folded model fails on the example: {error}\n{_ADVICE}") from error
        if [tensor.shape for tensor in outputs] != [tensor.shape for tensor in self.outputs]:
            raise BadArgument(f"Folding changes the shape of the example's output. {_ADVICE}")
        tolerance = _tolerance([*outputs, *folded.parameters()])
        for got, expected in zip(outputs, self.outputs, strict=True):
            got = got.cpu().double()
            expected = expected.cpu().double()
            largest = _largest_finite_magnitude(expected)
            if not torch.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True):
                gap = float((got - expected).abs().max())
                raise BadArgument(f"Folding moves the example's output by {gap:.3g}, of {largest:.3g}. {_ADVICE}")


def _tolerance(tensors: list[Tensor]) -> float:
    """Return the relative error that rounding may cause, given the coarsest floating-point type among these."""
    epsilons = [torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point()]
    return max(epsilons, default=0.0) ** (1 / 3)


def _largest_finite_magnitude(tensor: Tensor) -> float:
    if not tensor.numel():
        return 0.0
    return float(tensor.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())


def _tensors_in(output: Any) -> list[Tensor]:
    """Return the tensors in a model's output, which may be nested in containers or be an object's attributes."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        return _tensors_in(list(output.values()))
    if isinstance(output, tuple | list):
        tensors = []
        for part in output:
            tensors += _tensors_in(part)
        return tensors
    attributes = getattr(output, "__dict__", {})
    return [value for value in attributes.values() if isinstance(value, Tensor)]
