"""Trace one module's forward with torch.fx, once for each way through its `if`s and optional arguments."""

import dis
import inspect
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.graph.kinds import NONLINEARITIES, has_hooks, is_batch_norm
from bnrepro.batchnorm.graph.source import takes_unknown_arguments
from bnrepro.batchnorm.layers import Affine, Weighted

MOST_PATHS = 32
_ONE_TRACE_AT_A_TIME = threading.RLock()  # torch.fx patches nn.Module for the whole process
_METADATA = ("shape", "size", "dim", "ndim", "dtype", "device")


def is_leaf(module: nn.Module) -> bool:
    """Whether the module is one node of a graph, rather than the operations in its forward."""
    if isinstance(module, (Weighted, Affine, torch.jit.ScriptModule, *NONLINEARITIES)) or is_batch_norm(module):
        return True
    return is_transparent(module) and not isinstance(module, nn.Sequential)


def is_transparent(module: nn.Module) -> bool:
    """Whether the module is known to compute what calling each of its children whole would.

    Our Inception modules run several convolutions as one, which a trace would take for tampering.
    """
    return type(module).__module__.startswith(("torch.nn.", "torch.ao.nn.", "torch._dynamo.", "bnrepro.inception."))


def layer_of(node: object) -> nn.Module | None:
    """The model's layer that this node calls, if any."""
    return node.meta.get("layer") if isinstance(node, fx.Node) else None


def reads_only_metadata(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else node.target if node.op == "call_method" else None
    return name in _METADATA


class Tracer(fx.Tracer):
    """Traces parts of a private copy of the model, since a forward may store what it computes.

    A node's meta holds the original model's modules: "caller", whose forward made the node; "layer", which it
    calls; "owners", whose parameter it reads. "kept" marks a value that the forward stored on a module.
    """

    def __init__(self, model: nn.Module, training: bool = False) -> None:
        super().__init__()
        self.copy = copy_of(model)
        self.copy.train(training)
        self._original = dict(zip(self.copy.modules(), model.modules(), strict=True))
        self._copied = {original: copied for copied, original in self._original.items()}
        self._names = {module: name for name, module in self.copy.named_modules()}
        self._owners: dict[int, list[nn.Module]] = defaultdict(list)
        for module in self.copy.modules():
            for parameter in module.parameters(recurse=False):
                self._owners[id(parameter)].append(self._original[module])
        self._thread = threading.get_ident()
        self.skipped: list[nn.Module] = []  # left as single nodes, to be traced on their own
        # By a module's name, the steps that its own forward took on each of its runs.
        self.steps: dict[str, set[tuple[str, ...]]] = defaultdict(set)

    def graphs_of(self, module: nn.Module) -> list[fx.Graph] | None:
        """A graph for each way through the module's forward, or None if some way cannot be traced."""
        root, graphs = self._copied[module], []
        if takes_unknown_arguments(root):
            return None
        untried: list[list[bool]] = [[]]
        with _ONE_TRACE_AT_A_TIME, torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            for _ in range(MOST_PATHS):
                planned = untried.pop()
                try:
                    graphs.append(self._trace_path(root, planned))
                except Exception as error:  # other people's code, given proxies, may raise anything
                    if not (self._choices and _is_refusal(error)):
                        break
                untried += [[*self._choices[:place], True] for place in range(len(planned), len(self._choices))]
                if not untried:
                    return graphs or None
        return None

    def _trace_path(self, root: nn.Module, planned: list[bool]) -> fx.Graph:
        self._planned = planned
        self._running: list[tuple[nn.Module, list[str]]] = []  # each forward under way, and its steps so far
        self._choices: list[bool] = []
        attributes = {module: dict(vars(module)) for module in root.modules()}
        try:
            graph = self.trace(lambda: self._call_with_proxies(root))
            for value in tree_leaves([vars(module) for module in root.modules()]):
                if isinstance(value, fx.Proxy):
                    value.node.meta["kept"] = True
            return graph
        finally:
            for module, before in attributes.items():
                vars(module).clear()
                vars(module).update(before)

    def _call_with_proxies(self, root: nn.Module) -> Any:
        args, kwargs = [], {}
        for place, parameter in enumerate(inspect.signature(root.forward).parameters.values()):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            value: Any = self.create_proxy("placeholder", parameter.name, (), {})
            optional = parameter.default is not parameter.empty
            # A proxy never `is None`, so an argument that may be absent is tried both ways.
            if (optional or place > 0) and self._choose():
                value = parameter.default if optional else None
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        return root(*args, **kwargs)

    def _choose(self) -> bool:
        place = len(self._choices)
        if place >= MOST_PATHS:
            raise fx.proxy.TraceError("too many branches")
        self._choices.append(place < len(self._planned) and self._planned[place])
        return self._choices[-1]

    def to_bool(self, obj: fx.Proxy) -> bool:
        if len(self._running) > 1:  # tracing each branching module on its own keeps the paths from multiplying
            raise fx.proxy.TraceError("a branch in a nested module")
        return self._choose()

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        if not self._running:
            return self._run(m, args, kwargs)
        self._note(f"call {self._names.get(m)}")
        if not is_leaf(m) and not has_hooks(m):
            known = len(self.graph.nodes)
            try:
                return self._run(m, args, kwargs)
            except Exception:
                if m not in self._original:
                    raise
                for node in reversed(list(self.graph.nodes)[known:]):
                    self.graph.erase_node(node)
        result = self.create_proxy("call_module", self._names.get(m) or "unnamed", args, kwargs)
        result.node.meta["layer"] = self._original.get(m, m)
        if m in self._original:
            self.skipped.append(self._original[m])
        return result

    def _run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Without its hooks, which would hand proxies to their owner. A module made on the spot is its maker's code."""
        if module not in self._original:
            return module.forward(*args, **kwargs)
        self._running.append((module, []))
        try:
            output = module.forward(*args, **kwargs)
            self._note("return")
            return output
        finally:
            self.steps[self._names[module]].add(tuple(self._running.pop()[1]))

    def _note(self, step: str) -> None:
        self._running[-1][1].append(step)

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, target, *args, **kwargs)
        if self._running:
            node.meta["caller"] = self._original[self._running[-1][0]]
            if kind != "call_module":
                self._note(getattr(target, "__name__", str(target)))
        return node

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if isinstance(attr_val, nn.Parameter) and threading.get_ident() == self._thread:
            return self.proxy(self.create_arg(attr_val))
        return attr_val

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        node = self.create_node("get_attr", "tensor", (), {})
        node.meta["owners"] = self._owners.get(id(a), [])
        return node


def _is_refusal(error: Exception) -> bool:
    """Whether real inputs would fail on this path too: at a `raise` or `assert` of the model's, or on a None."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    by_the_tracer = last.tb_frame.f_globals.get("__name__", "").startswith(("torch.fx", __name__))
    return (raised and not by_the_tracer) or "NoneType" in str(error)
