"""Make every kind of BN layer normalize by its mini-batch, and collect those batches' statistics."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from bnrepro.batchnorm.graph.batches import Forward, run
from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.layers import BatchNorm, reduced_dims
from bnrepro.batchnorm.transform import batch_statistics


class BatchStatistics(NamedTuple):
    mu: Tensor
    var: Tensor  # biased
    m: int
    rows: int  # the input's first dimension, usually its examples
    row_var: Tensor  # the biased variance of the rows' own means


Calls = dict[nn.Module, list[BatchStatistics]]


class TooFewValues(Exception):
    """A BN was given one value of each activation."""


class BatchObserver:
    """Within `with`, these layers use their batch's statistics. Afterwards they have their own again."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = [bn for bn in layers if not isinstance(bn, torch.jit.ScriptModule)]
        self._seen: Calls = defaultdict(list)
        self._centres_its_input: dict[nn.Module, bool] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        for bn in self._layers:
            self._undo.callback(_restore, bn, bn.running_mean.clone(), bn.running_var.clone())
            # Not bn.train(), which would also turn on a dropout inside the layer. A SyncBatchNorm that trains would
            # wait for the other processes, so it gets the batch's statistics from _BeforeTorchBatchNorm alone.
            bn.training = isinstance(bn, _BatchNorm) and not isinstance(bn, nn.SyncBatchNorm)
            if isinstance(bn, BatchNorm) or not isinstance(bn, _BatchNorm):
                self._undo.callback(bn.register_forward_pre_hook(self._before_call, with_kwargs=True).remove)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def observe(self, model: nn.Module, batch: Any, forward: Forward | None) -> tuple[Any, Calls]:
        """Run one batch. Return the model's output, and the statistics of each call of each layer."""
        self._seen = defaultdict(list)
        with _BeforeTorchBatchNorm([bn for bn in self._layers if isinstance(bn, _BatchNorm)], self._record):
            output = run(model, batch, forward, before_retry=self._seen.clear)
        return output, self._seen

    def _before_call(self, bn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (*args, *kwargs.values())[0]
        if isinstance(bn, BatchNorm):
            self._record(bn, x.flatten(0, -2) if bn.features_last else x)
            return
        if bn not in self._centres_its_input:
            self._centres_its_input[bn] = _centres_its_input(bn, x)
        if self._centres_its_input[bn]:  # it may have no training mode, so it is handed the batch's statistics
            mu, var, *_ = self._record(bn, x)
            _restore(bn, mu, var)

    def _record(self, bn: Any, x: Tensor) -> BatchStatistics:
        stored = bn.running_mean
        x = x.to(torch.promote_types(stored.dtype, torch.float32))
        m = x.numel() // stored.numel()
        if x.dim() < 2 or x.shape[1:].numel() % stored.numel():
            raise ValueError(f"{bn} cannot take an input of shape {tuple(x.shape)}")
        if m < 2:
            raise TooFewValues
        mu, var = batch_statistics(x, reduced_dims(x, stored.dim() if isinstance(bn, BatchNorm) else 1))
        row_var = x.reshape(len(x), *stored.shape, -1).mean(-1).var(0, correction=0)
        self._seen[bn].append(BatchStatistics(mu.view_as(stored), var.view_as(stored), m, len(x), row_var))
        return self._seen[bn][-1]


class _BeforeTorchBatchNorm(TorchFunctionMode):
    """Sees what torch's layers really normalize, which in a subclass need not be the layer's input."""

    def __init__(self, layers: list[_BatchNorm], record: Callable[[nn.Module, Tensor], object]) -> None:
        super().__init__()
        self._layer_with_mean, self._record = {id(bn.running_mean): bn for bn in layers}, record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and (bn := self._layer_with_mean.get(id(args[1]))) is not None:
            self._record(bn, args[0])
            kwargs = kwargs | {"training": True}
        return func(*args, **kwargs)


def _restore(bn: Any, mean: Tensor, var: Tensor) -> None:
    bn.running_mean.copy_(mean)
    bn.running_var.copy_(var)
    bn.training = False


def _centres_its_input(bn: Any, x: Any) -> bool:
    """Whether the layer starts by taking running_mean from dimension 1: then moving both alike changes nothing."""
    if not isinstance(x, Tensor) or x.dim() < 2 or x.shape[1] != bn.running_mean.numel():
        return False
    layer = copy_of(bn).to(dtype := torch.promote_types(x.dtype, torch.float32))
    x, offset = x[:2].to(dtype), torch.linspace(-3, 2, x.shape[1], dtype=dtype, device=x.device)
    _restore(layer, torch.zeros(()), torch.ones(()))  # its own statistics may not be finite
    try:
        before = layer.forward(x.clone())
        layer.running_mean += offset.view_as(layer.running_mean)
        after = layer.forward(x + offset.view(-1, *[1] * (x.dim() - 2)))
        return bool((after - before).abs().max() <= 1e-2 * before.abs().max())
    except TypeError:  # it takes more than one tensor, or returns more
        return False
