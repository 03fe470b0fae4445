"""Take apart a BN layer with code of its own, such as torchvision's FrozenBatchNorm2d or timm's BatchNormAct2d."""

import operator
import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.graph.kinds import has_statistics
from bnrepro.batchnorm.graph.nodes import METADATA
from bnrepro.batchnorm.layers import Affine

_ARITHMETIC = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, F.batch_norm, torch.batch_norm),
    *(torch.add, torch.sub, torch.mul, torch.addcmul, "add", "sub", "mul", "to", "type", "type_as", "float"),
}
_LARGE = 1024.0  # so that the shift does not drown the scale's digits
_ONE_TRACE_AT_A_TIME = threading.RLock()


class Parts(NamedTuple):
    affine: Affine
    ranks: set[int]  # the numbers of input dimensions for which the layer starts with that map
    rest: nn.Module | None = None  # what follows the map, such as an activation


def take_apart(layer: nn.Module) -> Parts | None:
    """The layer in eval mode, if it starts by scaling and shifting each feature and then uses only the result.

    Its graph shows that the start only adds, multiplies and divides. That is affine if it is so at random points.
    """
    if not has_statistics(layer) or not (halves := _halves(layer)):
        return None
    start, rest = halves
    mean: Any = layer.running_mean
    dtype = torch.promote_types(mean.dtype, torch.float32)
    start, whole, after = (copy_of(each).to("cpu", dtype).eval() for each in (start, layer, rest or nn.Identity()))
    maps = {}
    for rank in range(2, 6):
        zeros = torch.zeros(1, mean.numel(), *[1] * (rank - 2), dtype=dtype)
        x = torch.randn(2, mean.numel(), *[3] * (rank - 2), dtype=dtype, generator=torch.Generator().manual_seed(0))
        try:
            y, shift, large = whole(x.clone()), start(zeros.clone()), start(zeros + _LARGE)
            affine = Affine(((large - shift) / _LARGE).flatten(), shift.flatten())
            if shift.shape == zeros.shape and _agree(affine(x), start(x.clone())) and _agree(after(affine(x)), y):
                maps[rank] = affine
        except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes no input of this rank
            continue
    return Parts(maps[max(maps)].to(mean.device), set(maps), rest) if maps else None


def _agree(got: Tensor, expected: Any) -> bool:
    if not isinstance(expected, Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((got - expected).abs().max() <= 100 * torch.finfo(got.dtype).eps * expected.abs().max())


class _Tracer(fx.Tracer):
    """torch.fx patches nn.Module for the whole process, so other threads' calls are let through."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, name: str) -> bool:
        return True

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        mine = threading.get_ident() == self._thread
        return super().call_module(m, forward, args, kwargs) if mine else forward(*args, **kwargs)


def _halves(layer: nn.Module) -> tuple[nn.Module, nn.Module | None] | None:
    """The arithmetic that the layer starts with, and the rest."""
    layer = copy_of(layer).eval()
    vars(layer).update(_check_input_dim=lambda x: None, _check_non_zero_input_channels=lambda x: None)
    try:
        with _ONE_TRACE_AT_A_TIME:
            graph = _Tracer().trace(layer)
        [x] = graph.find_nodes(op="placeholder")
    except Exception:  # other people's code, given proxies, may raise anything
        return None
    start = [x]
    rest: list[fx.Node] = []
    for node in graph.nodes:
        inputs = {*start, *rest}.intersection(node.all_input_nodes)
        if inputs and not _reads_metadata(node):
            arithmetic = node.op != "call_module" and node.target in _ARITHMETIC and inputs <= {*start}
            (start if arithmetic else rest).append(node)
    handed_on = {each for node in rest for each in node.all_input_nodes if each in start}
    if handed_on != {start[-1]} or start == [x] or any(isinstance(each, fx.Proxy) for each in vars(layer).values()):
        return None
    output = graph.output_node().args[0]
    idle = [node for node in rest if type(layer._modules.get(str(node.target))) is nn.Identity]
    after = None if len(rest) == len(idle) + 1 else _part(layer, start, rest[:-1], output)
    return _part(layer, [x], start[1:], start[-1]), after


def _reads_metadata(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target if node.op == "call_method" else None) in METADATA


def _part(layer: nn.Module, inputs: list[fx.Node], steps: list[fx.Node], output: Any) -> nn.Module:
    """A module that takes these steps. Its one input stands for all of `inputs`."""
    graph = fx.Graph()
    copies = dict.fromkeys(inputs, graph.placeholder("x"))

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for node in steps:
        copied(node)
    graph.output(fx.map_arg(output, copied))
    return fx.GraphModule(layer, graph, "AfterBatchNorm").eval()
