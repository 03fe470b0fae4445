"""Find where a nonlinearity follows a linear layer or a convolution."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import fx, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.graph.kinds import NONLINEAR_FUNCTIONS, NONLINEARITIES, is_batch_norm
from bnrepro.batchnorm.graph.source import Use, uses_in_forward
from bnrepro.batchnorm.graph.tracing import layer_of
from bnrepro.batchnorm.graph.wiring import Wiring, consumers, nearest
from bnrepro.batchnorm.layers import Affine, Weighted
from bnrepro.batchnorm.neighbours import neighbours

_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _InstanceNorm, Affine)


class Sites:
    def __init__(self, model: nn.Module) -> None:
        self.in_sequences: dict[nn.Module, list[str]] = defaultdict(list)  # a BN can go in after these names
        self.only_in_sequences: list[Weighted] = []  # every use of these layers is such a place
        self.in_graphs: list[Weighted] = []  # the BN has to travel with these layers
        self.passed_over: dict[nn.Module, str] = {}
        self._model = model
        self._wirings = [Wiring(model, training) for training in (True, False)]

        places = neighbours(model)
        uses = Counter(place.layer for place in places)
        followed: Counter[nn.Module] = Counter()  # in an nn.Sequential, by a nonlinearity
        placed: Counter[nn.Module] = Counter()
        for parent, _, before, layer in places:
            if before and isinstance(layer, NONLINEARITIES) and isinstance(getattr(parent, before), Weighted):
                followed[getattr(parent, before)] += 1
                if self._may_grow(parent):
                    placed[getattr(parent, before)] += 1
                    self.in_sequences[parent].append(before)
        for layer in model.modules():
            if isinstance(layer, Weighted):
                always_followed = followed[layer] == uses[layer] > 0
                if not placed[layer]:
                    self._consider(layer, always_followed)
                elif placed[layer] == uses[layer] and not self._is_read(layer):
                    self.only_in_sequences.append(layer)

    def unnoticed(self, wrappers: Mapping[Weighted, nn.Module]) -> dict[nn.Module, nn.Module]:
        """These wrappers, less those that some forward notices, as with isinstance(layer, nn.Linear)."""
        kept: dict[nn.Module, nn.Module] = dict(wrappers.items())
        while kept and (changed := self._wirings[0].forwards_that_differ(copy_of(self._model, kept))):
            for layer in nearest(self._model, changed, kept):
                del kept[layer]
                self.passed_over[layer] = "a forward looks at its class or its attributes"
        return kept

    def _calls(self, layer: nn.Module) -> list[fx.Node]:
        return [call for wiring in self._wirings for call in wiring.calls.get(layer, [])]

    def _is_read(self, layer: nn.Module) -> bool:
        return any(layer in wiring.read for wiring in self._wirings)

    def _may_grow(self, sequence: nn.Module) -> bool:
        """Whether no forward picks this nn.Sequential's layers by position, which a new layer would shift."""
        weighted = [layer for layer in sequence.children() if isinstance(layer, Weighted)]
        callers = {call.meta["caller"] for layer in weighted for call in self._calls(layer)}
        runs_whole = all(type(caller).forward is nn.Sequential.forward for caller in callers)
        if (
            runs_whole
            and not any(map(self._is_read, weighted))
            and not any(sequence in w.opened for w in self._wirings)
        ):
            return True
        owners = [module for module in self._model.modules() if sequence in module.children()]
        uses = {use for owner in owners for used, use in uses_in_forward(owner) if used is sequence}
        return Use.ITERATED in uses and uses <= {Use.ITERATED, Use.CALLED}

    def _consider(self, layer: Weighted, always_followed: bool) -> None:
        calls = self._calls(layer)
        users = [user for call in calls for user in consumers(call)]
        if any(layer in wiring.hidden and layer not in wiring.unreached for wiring in self._wirings):
            if always_followed:
                self.in_graphs.append(layer)
            else:
                self.passed_over[layer] = "no traceable forward shows what follows it"
        elif not any(map(_is_nonlinearity, users)):
            if _leads_to_a_nonlinearity(users):
                self.passed_over[layer] = "something comes between it and its nonlinearity"
        elif not all(map(_is_nonlinearity, users)) or self._is_read(layer):
            self.passed_over[layer] = "its output or its weights are also used without the nonlinearity"
        elif len({call.graph for call in calls}) < len(calls):
            self.passed_over[layer] = "it is called at several places, which would share one set of statistics"
        elif any(call.kwargs or len(call.args) > 1 for call in calls):
            self.passed_over[layer] = "it is called with more than its input"
        else:
            self.in_graphs.append(layer)


def _is_nonlinearity(node: fx.Node) -> bool:
    if node.op == "call_module":
        return isinstance(layer_of(node), NONLINEARITIES)
    return node.target in NONLINEAR_FUNCTIONS


def _leads_to_a_nonlinearity(nodes: list[fx.Node]) -> bool:
    """Before any normalization or other weights."""
    waiting, seen = list(nodes), set(nodes)
    while waiting:
        node = waiting.pop()
        if _is_nonlinearity(node):
            return True
        layer = layer_of(node)
        if layer is None or not (isinstance(layer, (Weighted, *_OTHER_NORMS)) or is_batch_norm(layer)):
            waiting += set(consumers(node)) - seen
            seen.update(waiting)
    return False
