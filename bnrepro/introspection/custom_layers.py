"""Take apart a BN layer with code of its own, such as torchvision's FrozenBatchNorm2d or timm's BatchNormAct2d."""

import operator
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.kinds import has_statistics
from bnrepro.introspection.nodes import METADATA

AffineLayer = TypeVar("AffineLayer", bound=nn.Module)

_ARITHMETIC = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, F.batch_norm, torch.batch_norm),
    *(torch.add, torch.sub, torch.mul, torch.addcmul, "add", "sub", "mul", "to", "type", "type_as", "float"),
}
_RANKS = (2, 3, 4, 5)
_LARGE = 1024.0  # so that the shift does not drown the scale's digits
_ONE_TRACE_AT_A_TIME = threading.RLock()


class Parts(NamedTuple, Generic[AffineLayer]):
    """A BN layer in eval mode, as an affine map and what follows it."""

    affine: AffineLayer
    ranks: set[int]  # the numbers of input dimensions for which the layer starts with that map
    rest: nn.Module | None = None  # what follows the map, such as an activation


def take_apart(layer: nn.Module, make_affine: Callable[[Tensor, Tensor], AffineLayer]) -> Parts[AffineLayer] | None:
    """Split a layer that starts by scaling and shifting each feature, and then uses only the result. Else return None.

    Its graph shows that the start only adds, multiplies and divides. That is affine if it is so at random points.
    `make_affine(scale, shift)` makes the layer that stands for the start.
    """
    if not has_statistics(layer):
        return None
    halves = _split_after_arithmetic(layer)
    if halves is None:
        return None
    start, rest = halves
    mean: Any = layer.running_mean
    dtype = torch.promote_types(mean.dtype, torch.float32)
    run_start = _copy_on_cpu(start, dtype)
    run_whole = _copy_on_cpu(layer, dtype)
    run_rest = nn.Identity() if rest is None else _copy_on_cpu(rest, dtype)

    affine_by_rank = {}
    for rank in _RANKS:
        position_dims = rank - 2
        zeros = torch.zeros([1, mean.numel()] + [1] * position_dims, dtype=dtype)
        generator = torch.Generator().manual_seed(0)
        x = torch.randn([2, mean.numel()] + [3] * position_dims, dtype=dtype, generator=generator)
        try:
            y = run_whole(x.clone())
            shift = run_start(zeros.clone())
            scale = (run_start(zeros + _LARGE) - shift) / _LARGE
            affine = make_affine(scale.flatten(), shift.flatten())
            start_is_affine = shift.shape == zeros.shape and _agree(affine(x), run_start(x.clone()))
            if start_is_affine and _agree(run_rest(affine(x)), y):
                affine_by_rank[rank] = affine
        except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes no input of this rank
            continue
    if not affine_by_rank:
        return None
    affine = affine_by_rank[max(affine_by_rank)]
    return Parts(affine.to(mean.device), set(affine_by_rank), rest)


def _copy_on_cpu(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy_of(module).to("cpu", dtype).eval()


def _agree(got: Tensor, expected: Any) -> bool:
    """Return whether the two are the same tensor, to rounding."""
    if not isinstance(expected, Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((got - expected).abs().max() <= 100 * torch.finfo(got.dtype).eps * expected.abs().max())


class _Tracer(fx.Tracer):
    """Traces one module's own forward, in this thread alone.

    torch.fx patches nn.Module for the whole process, so other threads' calls are let through.
    """

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def is_leaf_module(self, m: nn.Module, name: str) -> bool:
        return True

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)


def _split_after_arithmetic(layer: nn.Module) -> tuple[nn.Module, nn.Module | None] | None:
    """Return the arithmetic that the layer starts with, and the rest if it does more. None if it has no such split."""
    layer = copy_of(layer).eval()
    # These checks of the input branch on its shape, which cannot be traced.
    vars(layer).update(_check_input_dim=lambda x: None, _check_non_zero_input_channels=lambda x: None)
    try:
        with _ONE_TRACE_AT_A_TIME:
            graph = _Tracer().trace(layer)
        [x] = graph.find_nodes(op="placeholder")
    except Exception:  # other people's code, given proxies, may raise anything
        return None

    start, rest = _arithmetic_and_other_steps(graph, x)
    handed_on = set()
    for node in rest:
        handed_on |= set(node.all_input_nodes).intersection(start)
    keeps_a_value = any(isinstance(value, fx.Proxy) for value in vars(layer).values())
    if handed_on != {start[-1]} or start == [x] or keeps_a_value:
        return None

    later_steps = rest[:-1]  # the last node is the graph's output
    identities = [node for node in rest if type(layer._modules.get(str(node.target))) is nn.Identity]
    after = None
    if len(later_steps) != len(identities):
        after = _module_of_steps(layer, start, later_steps, graph.output_node().args[0])
    return _module_of_steps(layer, [x], start[1:], start[-1]), after


def _arithmetic_and_other_steps(graph: fx.Graph, x: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """Sort the nodes that depend on x's values: x and the pure arithmetic on it, and all the others."""
    start = [x]
    rest: list[fx.Node] = []
    for node in graph.nodes:
        inputs = {*start, *rest}.intersection(node.all_input_nodes)
        if not inputs or _reads_metadata(node):
            continue
        is_arithmetic = node.op != "call_module" and node.target in _ARITHMETIC
        if is_arithmetic and inputs.issubset(start):
            start.append(node)
        else:
            rest.append(node)
    return start, rest


def _reads_metadata(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in METADATA
    return node.op == "call_method" and node.target in METADATA


def _module_of_steps(layer: nn.Module, inputs: list[fx.Node], steps: list[fx.Node], output: Any) -> nn.Module:
    """Build a module that takes these steps. Its one input stands for all of `inputs`."""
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
