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

from bnrepro.introspection.batches import Forward, run_on_batch
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.markers import OwnBatchNorm

Statistics = tuple[Tensor, Tensor]  # a mean and a variance for each feature


class BatchStatistics(NamedTuple):
    """What one BN layer saw in one call."""

    mu: Tensor
    var: Tensor  # biased
    m: int  # the number of values of each feature
    rows: int  # the input's first dimension, usually its examples
    row_var: Tensor  # the biased variance of the rows' own means


Calls = dict[nn.Module, list[BatchStatistics]]


class BatchObserver:
    """Within `with`, these layers use their batch's statistics. Afterwards they have their own again.

    `measure(bn, x)` gives the statistics of one input of a layer.
    """

    def __init__(self, layers: Sequence[Any], measure: Callable[[Any, Tensor], BatchStatistics]) -> None:
        self._measure = measure
        self._layers = [bn for bn in layers if not isinstance(bn, torch.jit.ScriptModule)]
        self._seen: Calls = defaultdict(list)
        self._centres_its_input: dict[nn.Module, bool] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        for bn in self._layers:
            self._undo.callback(_normalize_by, bn, bn.running_mean.clone(), bn.running_var.clone())
            # Not bn.train(), which would also turn on a dropout inside the layer. A SyncBatchNorm that trains would
            # wait for the other processes, so it gets the batch's statistics from _BeforeTorchBatchNorm alone.
            bn.training = isinstance(bn, _BatchNorm) and not isinstance(bn, nn.SyncBatchNorm)
            if isinstance(bn, OwnBatchNorm) or not isinstance(bn, _BatchNorm):
                hook = bn.register_forward_pre_hook(self._before_call, with_kwargs=True)
                self._undo.callback(hook.remove)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def observe(self, model: nn.Module, batch: Any, forward: Forward | None) -> tuple[Any, Calls]:
        """Run one batch. Return the model's output, and the statistics of each call of each layer."""
        self._seen = defaultdict(list)
        torch_layers = [bn for bn in self._layers if isinstance(bn, _BatchNorm)]
        with _BeforeTorchBatchNorm(torch_layers, self._record):
            output = run_on_batch(model, batch, forward, before_retry=self._seen.clear)
        return output, self._seen

    def _before_call(self, bn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record the input of a layer that is not torch's: one of ours, or one with code of its own."""
        x = (*args, *kwargs.values())[0]
        if isinstance(bn, OwnBatchNorm):
            self._record(bn, x.flatten(0, -2) if bn.features_last else x)
            return
        if bn not in self._centres_its_input:
            self._centres_its_input[bn] = _centres_its_input(bn, x)
        if self._centres_its_input[bn]:  # it may have no training mode, so it is handed the batch's statistics
            batch = self._record(bn, x)
            _normalize_by(bn, batch.mu, batch.var)

    def _record(self, bn: Any, x: Tensor) -> BatchStatistics:
        statistics = self._measure(bn, x)
        self._seen[bn].append(statistics)
        return statistics


class _BeforeTorchBatchNorm(TorchFunctionMode):
    """Sees what torch's layers really normalize, which in a subclass need not be the layer's input."""

    def __init__(self, layers: list[_BatchNorm], record: Callable[[nn.Module, Tensor], object]) -> None:
        super().__init__()
        self._layer_by_mean_id = {id(bn.running_mean): bn for bn in layers}
        self._record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            x, running_mean, *_ = args
            bn = self._layer_by_mean_id.get(id(running_mean))
            if bn is not None:
                self._record(bn, x)
                kwargs = kwargs | {"training": True}
        return func(*args, **kwargs)


def _normalize_by(bn: Any, mean: Tensor, var: Tensor) -> None:
    """Store these statistics in the layer, and put it in eval mode so that it uses them."""
    bn.running_mean.copy_(mean)
    bn.running_var.copy_(var)
    bn.training = False


def _centres_its_input(bn: Any, x: Any) -> bool:
    """Return whether the layer starts by subtracting running_mean along dimension 1.

    If it does, moving the input and the mean alike changes nothing.
    """
    if not isinstance(x, Tensor) or x.dim() < 2 or x.shape[1] != bn.running_mean.numel():
        return False
    dtype = torch.promote_types(x.dtype, torch.float32)
    layer = copy_of(bn).to(dtype)
    x = x[:2].to(dtype)
    offset = torch.linspace(-3, 2, x.shape[1], dtype=dtype, device=x.device)
    positions = [1] * (x.dim() - 2)
    _normalize_by(layer, torch.zeros(()), torch.ones(()))  # its own statistics may not be finite
    try:
        before = layer.forward(x.clone())
        layer.running_mean += offset.view_as(layer.running_mean)
        after = layer.forward(x + offset.view(-1, *positions))
        return bool((after - before).abs().max() <= 1e-2 * before.abs().max())
    except TypeError:  # it takes more than one tensor, or returns more
        return False
