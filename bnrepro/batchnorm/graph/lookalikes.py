"""Layers that are BN in all but class, such as torchvision's FrozenBatchNorm2d."""

import inspect
import operator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.graph.kinds import computes_as, has_hooks, has_statistics
from bnrepro.batchnorm.graph.tracing import Tracer, layer_of, reads_only_metadata
from bnrepro.batchnorm.layers import Affine

_ARITHMETIC = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, F.batch_norm, torch.batch_norm),
    *(torch.add, torch.sub, torch.mul, torch.div, torch.addcmul, "add", "sub", "mul", "div"),
    *("to", "type", "type_as", "float", "contiguous", "output"),
}
_LARGE = 1024.0  # so that the shift does not drown the scale's digits


class Measured(NamedTuple):
    affine: Affine
    ranks: set[int]  # the numbers of input dimensions for which the layer is that map


def measure_affine(layer: nn.Module) -> Measured | None:
    """The map that the layer is in eval mode, if it scales and shifts each feature and does nothing else.

    Its graph shows that it only adds, multiplies and divides. Such a function is affine if it is so at random points.
    """
    if not has_statistics(layer) or isinstance(layer, torch.jit.ScriptModule) or not _is_arithmetic(layer):
        return None
    mean = layer.running_mean
    assert isinstance(mean, Tensor)
    layer = copy_of(layer).to("cpu", dtype := torch.promote_types(mean.dtype, torch.float32))
    maps = {rank: found for rank in range(2, 6) if (found := _probe(layer, mean.numel(), rank, dtype))}
    return Measured(maps[max(maps)].to(mean.device), set(maps)) if maps else None


def _is_arithmetic(layer: nn.Module) -> bool:
    graphs = Tracer(layer).graphs_of(layer) if len(inspect.signature(layer.forward).parameters) == 1 else None
    if graphs is None or len(graphs) > 1:
        return False
    from_input: set[fx.Node] = set()
    for node in graphs[0].nodes:
        if node.op == "placeholder":
            from_input.add(node)
        elif from_input.intersection(node.all_input_nodes) and not reads_only_metadata(node):
            child = layer_of(node)
            idle = child is not None and computes_as(child, nn.Identity, nn.Dropout) and not has_hooks(child)
            if not idle and (child is not None or node.target not in _ARITHMETIC or node.kwargs.get("rounding_mode")):
                return False
            from_input.add(node)
    return not any(node.meta.get("kept") for node in from_input)


def _probe(layer: nn.Module, features: int, rank: int, dtype: torch.dtype) -> Affine | None:
    zeros = torch.zeros(1, features, *[1] * (rank - 2), dtype=dtype)
    x = torch.randn(2, features, *[3] * (rank - 2), dtype=dtype, generator=torch.Generator().manual_seed(0))
    try:
        shift, large, y = layer(zeros.clone()), layer(zeros + _LARGE), layer(x.clone())
    except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes no input of this rank
        return None
    if shift.shape != zeros.shape or y.shape != x.shape or y.dtype != dtype:
        return None
    affine = Affine(((large - shift) / _LARGE).flatten(), shift.flatten())
    return affine if (affine(x) - y).abs().max() <= 100 * torch.finfo(dtype).eps * y.abs().max() else None
