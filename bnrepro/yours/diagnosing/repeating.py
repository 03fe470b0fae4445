"""Does eval() give the same answer twice, and the same answer in another batch?"""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.introspection.batches import run_on_batch, uncompiled
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.modes import WithoutDropout
from bnrepro.introspection.reshuffling import example_count, per_example_tensors, take
from bnrepro.measures.measure import digest
from bnrepro.yours.diagnosing.running import Runner

_TOLERANCE = 0.01  # of a value's size. Another batch may take another kernel, which rounds in another way
_TOLERANCE_IN_16_BITS = 0.05
FEWEST_EXAMPLES = 4


class Change(NamedTuple):
    """Where two passes that should agree first differ, and by how much of its spread the output does."""

    module: str
    size: float


class _Trace(NamedTuple):
    """One forward pass: a digest of each value that entered or left a module, after the module that made it."""

    steps: list[tuple[str, Tensor]]
    output: Tensor | None
    tolerance: float


def change_when_repeated(runner: Runner, batch: Any, without_dropout: bool = False) -> Change | None:
    """Return how the output changes when the same batch is run again, or None if it does not."""
    first, second = (_trace(runner, batch, seed, without_dropout) for seed in (0, 1))
    return _first_change(first, second)


def can_be_halved(model: nn.Module, batch: Any) -> bool:
    """Return whether the batch has enough examples, and surely has them along its first dimension."""
    if (example_count(batch) or 0) < FEWEST_EXAMPLES:
        return False
    has_a_vector = any(tensor.dim() == 1 for tensor in per_example_tensors(batch))
    reads_time_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
    return has_a_vector or not reads_time_first


def change_in_another_batch(runner: Runner, batch: Any) -> Change | None:
    """Return how the outputs of half of the examples change when the others are left out, or None if they do not."""
    size = example_count(batch) or 0
    whole = _trace(runner, batch, seed=0, without_dropout=True)
    try:
        half = _trace(runner, take(batch, slice(size // 2)), seed=0, without_dropout=True)
    except (BadArgument, TypeError, RuntimeError, IndexError):  # its rows belong together, as a graph's nodes do
        return None
    return _first_change(whole, half, sizes=(size, size // 2))


def _trace(runner: Runner, batch: Any, seed: int, without_dropout: bool) -> _Trace:
    model = copy_of(runner.model)
    steps: list[tuple[str, Tensor]] = []
    running = [""]  # the modules whose forward has begun

    def keep(maker: str, value: Any) -> None:
        values = digest(value) if value is not None and not _is_empty(value) else None
        if values is not None:
            steps.append((maker, values))

    def before(name: str, _module: nn.Module, arguments: tuple[Any, ...]) -> None:
        keep(running[-1], arguments)
        running.append(name)

    def after(name: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
        running.pop()
        keep(name, output)

    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(partial(before, name))
            module.register_forward_hook(partial(after, name))
    runner.seed(seed)
    with torch.no_grad(), uncompiled(model), WithoutDropout(model) if without_dropout else nullcontext():
        output = run_on_batch(model, batch, runner.forward, before_retry=steps.clear)
    has_16_bits = any(tensor.element_size() == 2 for tensor in (*model.parameters(), *per_example_tensors(output)))
    return _Trace(steps, digest(output), _TOLERANCE_IN_16_BITS if has_16_bits else _TOLERANCE)


def _is_empty(value: Any) -> bool:
    return isinstance(value, tuple | list) and not value


def _first_change(first: _Trace, second: _Trace, sizes: Collection[int] | None = None) -> Change | None:
    """Compare two passes. With `sizes`, their batches had so many examples, and only those in both count."""

    def difference(these: Tensor | None, those: Tensor | None) -> float:
        if these is None or those is None or these.shape[1] != those.shape[1]:
            return 0.0
        if (len(these), len(those)) != (sizes if sizes else (len(these), len(these))):
            return 0.0
        spread = these.std(correction=0)
        return float((these[: len(those)] - those).square().mean().sqrt() / spread) if spread > 0 else 0.0

    size = difference(first.output, second.output)
    if not size > first.tolerance:
        return None
    for (maker, these), (other_maker, those) in zip(first.steps, second.steps, strict=False):
        if maker != other_maker or difference(these, those) > first.tolerance:
            return Change(maker, size)
    return Change("", size)
