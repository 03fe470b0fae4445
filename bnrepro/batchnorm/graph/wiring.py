"""Where each layer of a model gets its input, and where its output goes."""

from collections import defaultdict
from collections.abc import Collection

from torch import fx, nn

from bnrepro.batchnorm.graph.kinds import computes_as, has_hooks
from bnrepro.batchnorm.graph.source import Use, uses_in_forward
from bnrepro.batchnorm.graph.tracing import Tracer, is_leaf, is_transparent, layer_of, reads_only_metadata


class Wiring:
    """The graphs of as much of the model as can be traced, in training or eval mode, and what they may miss."""

    def __init__(self, model: nn.Module, training: bool = False) -> None:
        self.training = training
        self.calls: dict[nn.Module, list[fx.Node]] = defaultdict(list)
        self.hidden: set[nn.Module] = set()  # also used by code that could not be traced
        self.opened: set[nn.Module] = set()  # such code may call their children one by one
        self.read: set[nn.Module] = set()  # some forward uses their attributes, and does not just call them
        self._tracer = Tracer(model, training)
        self._entered: set[nn.Module] = set()
        self._enter(model)
        reached = self.hidden | set(self.calls)
        self._enter_the_unreached(model)
        self.unreached = set(model.modules()) - reached
        self.steps = dict(self._tracer.steps)
        del self._tracer

    def forwards_that_differ(self, edited: nn.Module) -> list[str]:
        """The names of the innermost modules whose forward takes other steps in this edited copy of the model."""
        steps = Wiring(edited, self.training).steps
        differ = [name for name, before in self.steps.items() if not before <= steps.get(name, before)]
        return [name for name in differ if not any(_is_inside(other, name) for other in differ)]

    def _enter(self, module: nn.Module) -> None:
        """Take in a module that is called whole, from code that we do not see."""
        if is_leaf(module):
            self.hidden.add(module)
        self._look_inside(module)

    def _look_inside(self, module: nn.Module) -> None:
        if module in self._entered:
            return
        self._entered.add(module)
        if is_leaf(module) and is_transparent(module):
            for child in module.children():
                self._enter(child)
        elif is_leaf(module):
            self.hidden.update(list(module.modules())[1:])
        elif graphs := self._tracer.graphs_of(module):
            for graph in graphs:
                self._add(graph)
            while self._tracer.skipped:
                self._look_inside(self._tracer.skipped.pop())
        else:
            self._read_source(module)

    def _add(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if (layer := layer_of(node)) is not None:
                self.calls[layer].append(node)
            if node.meta.get("owners") and not (node.users and all(map(reads_only_metadata, node.users))):
                self.read.update(node.meta["owners"])

    def _read_source(self, module: nn.Module) -> None:
        for used, use in uses_in_forward(module):
            if use is Use.CALLED:
                self._enter(used)
            elif use in (Use.ITERATED, Use.INDEXED):
                self.opened.add(used)
                for child in used.children():
                    self._enter(child)
            else:
                self.hidden.update(used.modules())
                self.opened.update(used.modules())
                if use is Use.INSPECTED:
                    self.read.update(used.modules())

    def _enter_the_unreached(self, module: nn.Module) -> None:
        """Parts that the forward does not run, such as an auxiliary head, may still be called on their own."""
        for child in module.children():
            if not any(each in self.calls or each in self.hidden for each in child.modules()):
                self._enter(child)
            self._enter_the_unreached(child)


def nearest(model: nn.Module, names: list[str], layers: Collection[nn.Module]) -> set[nn.Module]:
    """Those of the layers that lie least deep in each named module, or all of them if it holds none."""
    found: set[nn.Module] = set()
    for name in names:
        depths = {each: path.count(".") for path, each in model.get_submodule(name).named_modules() if each in layers}
        found.update([each for each, depth in depths.items() if depth == min(depths.values())] or layers)
    return found


def consumers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one's values, looking through nn.Identity. A value kept on a module lists itself."""
    found = [node] if node.meta.get("kept") else []
    for user in node.users:
        if _is_identity(user):
            found += consumers(user)
        elif not reads_only_metadata(user):
            found.append(user)
    return found


def producer(node: fx.Node) -> fx.Node | None:
    """The node that makes this one's first input, looking through nn.Identity."""
    source = next(iter(node.all_input_nodes), None)
    return producer(source) if source is not None and _is_identity(source) else source


def _is_identity(node: fx.Node) -> bool:
    layer = layer_of(node)
    return layer is not None and computes_as(layer, nn.Identity) and not has_hooks(layer)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))
