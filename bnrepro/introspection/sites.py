"""Find where a nonlinearity follows a linear layer or a convolution."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm

from bnrepro.introspection.kinds import NONLINEAR_FUNCTIONS, NONLINEARITIES, Weighted, is_batch_norm
from bnrepro.introspection.markers import OwnAffine
from bnrepro.introspection.nodes import Node, on_one_path
from bnrepro.introspection.wiring import Wiring

_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _InstanceNorm, OwnAffine)
_SQUASHING = ("sigmoid", "tanh", "softsign", "softplus")  # these give an output its range


class _Slot(NamedTuple):
    """One of the places where a layer is registered in a model."""

    parent: nn.Module
    name: str
    is_open: bool  # the parent is an nn.Sequential that may grow, and a nonlinearity comes next in it


class Sites:
    """Sorts a model's linear layers and convolutions by how a BN can follow them, or why none can."""

    def __init__(self, model: nn.Module) -> None:
        self.in_sequences: dict[nn.Module, list[str]] = defaultdict(list)  # a BN can go in after these names
        self.only_in_sequences: list[Weighted] = []  # every use of these layers is such a place
        self.in_graphs: list[Weighted] = []  # the BN has to travel with these layers
        self.passed_over: dict[nn.Module, str] = {}  # why these layers get none
        self.wiring = Wiring(model, also_training=True)

        slots = self._slots_by_layer(model)
        for layer in model.modules():
            if isinstance(layer, Weighted):
                self._consider(layer, slots[layer])
            elif getattr(layer, "original_name", "").startswith(("Linear", "Conv")):
                self.passed_over[layer] = "it is compiled by TorchScript"

    def _slots_by_layer(self, model: nn.Module) -> dict[nn.Module | None, list[_Slot]]:
        slots: dict[nn.Module | None, list[_Slot]] = defaultdict(list)
        for parent in model.modules():
            may_grow = isinstance(parent, nn.Sequential) and parent not in self.wiring.indexed
            children = [*parent._modules.items(), ("", None)]  # nothing follows the last
            for (name, layer), (_, following) in pairwise(children):
                is_open = may_grow and isinstance(following, NONLINEARITIES)
                slots[layer].append(_Slot(parent, name, is_open))
        return slots

    def _consider(self, layer: Weighted, slots: list[_Slot]) -> None:
        """Put the layer into the collection where it belongs, or into none if it leads to no nonlinearity."""
        wiring = self.wiring
        calls = wiring.calls.get(layer, [])
        users = wiring.users_of(layer)
        open_slots = [slot for slot in slots if slot.is_open]
        always_followed = all(map(_is_nonlinearity, users)) and layer not in wiring.read
        if layer in wiring.hidden or not calls:
            self.passed_over[layer] = "no code that could be followed shows what comes after it"
        elif not any(map(_is_nonlinearity, users)):
            if any(map(_is_nonlinearity, _downstream(users, until=_is_weighted_or_a_norm))):
                self.passed_over[layer] = "something comes between it and its nonlinearity"
        elif any(map(_squashes_the_output, users)):
            self.passed_over[layer] = "its nonlinearity gives the model's output"
        elif open_slots and (always_followed or len(slots) > 1):
            for slot in open_slots:
                self.in_sequences[slot.parent].append(slot.name)
            if always_followed and len(open_slots) == len(slots):
                self.only_in_sequences.append(layer)
        elif not always_followed:
            self.passed_over[layer] = "its output or its weights are also used without the nonlinearity"
        elif any(on_one_path(*pair) for pair in combinations(calls, 2)):
            self.passed_over[layer] = "it is called at several places, which would share one set of statistics"
        elif any(len(call.args) > 1 or call.keywords for call in calls):
            self.passed_over[layer] = "it is called with more than its input"
        elif wiring.tells_apart(layer, nn.Module()):
            self.passed_over[layer] = "the model looks at its class"
        else:
            self.in_graphs.append(layer)


def _is_nonlinearity(node: Node) -> bool:
    return isinstance(node.target, NONLINEARITIES) or node.target in NONLINEAR_FUNCTIONS


def _is_weighted_or_a_norm(node: Node) -> bool:
    layer = node.target
    return isinstance(layer, (Weighted, *_OTHER_NORMS)) or (isinstance(layer, nn.Module) and is_batch_norm(layer))


def _has_weights(node: Node) -> bool:
    return isinstance(node.target, nn.Module) and any(True for _ in node.target.parameters())


def _squashes_the_output(node: Node) -> bool:
    """Return whether this is a sigmoid or the like, with no weights after it."""
    kind = type(node.target) if isinstance(node.target, nn.Module) else node.target
    name = getattr(kind, "__name__", str(kind)).lower()
    squashes = any(word in name for word in _SQUASHING)
    return squashes and not any(map(_has_weights, _downstream(node.users, until=_has_weights)))


def _downstream(nodes: list[Node], until: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield these nodes and all that depend on them, without going past a node for which `until` holds."""
    waiting = list(nodes)
    seen = set(nodes)
    while waiting:
        node = waiting.pop()
        yield node
        if not until(node):
            waiting += set(node.users) - seen
            seen.update(node.users)
