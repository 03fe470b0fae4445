"""Find where a nonlinearity follows a linear layer or a convolution."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations, pairwise

from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm

from bnrepro.batchnorm.graph.kinds import NONLINEAR_FUNCTIONS, NONLINEARITIES, is_batch_norm
from bnrepro.batchnorm.graph.nodes import Node, consumers, on_one_path
from bnrepro.batchnorm.graph.wiring import Wiring
from bnrepro.batchnorm.layers import Affine, Weighted

_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _InstanceNorm, Affine)
_SQUASHING = ("sigmoid", "tanh", "softsign", "softplus")  # these give an output its range


class Sites:
    def __init__(self, model: nn.Module) -> None:
        self.in_sequences: dict[nn.Module, list[str]] = defaultdict(list)  # a BN can go in after these names
        self.only_in_sequences: list[Weighted] = []  # every use of these layers is such a place
        self.in_graphs: list[Weighted] = []  # the BN has to travel with these layers
        self.passed_over: dict[nn.Module, str] = {}
        self.wiring = Wiring(model, also_training=True)

        places: dict[nn.Module | None, list[tuple[nn.Module, str, bool]]] = defaultdict(list)
        for parent in model.modules():
            may_grow = isinstance(parent, nn.Sequential) and parent not in self.wiring.indexed
            for (name, layer), (_, after) in pairwise([*parent._modules.items(), ("", None)]):
                places[layer].append((parent, name, may_grow and isinstance(after, NONLINEARITIES)))
        for layer in model.modules():
            if isinstance(layer, Weighted):
                self._consider(layer, places[layer])
            elif getattr(layer, "original_name", "").startswith(("Linear", "Conv")):
                self.passed_over[layer] = "it is compiled by TorchScript"

    def _consider(self, layer: Weighted, places: list[tuple[nn.Module, str, bool]]) -> None:
        wiring, calls = self.wiring, self.wiring.calls.get(layer, [])
        users = [user for call in calls for user in consumers(call)]
        open_places = [(parent, name) for parent, name, is_open in places if is_open]
        always_followed = all(map(_is_nonlinearity, users)) and layer not in wiring.read
        if layer in wiring.hidden or not calls:
            self.passed_over[layer] = "no code that could be followed shows what comes after it"
        elif not any(map(_is_nonlinearity, users)):
            if any(map(_is_nonlinearity, _downstream(users, until=_ends_the_layer))):
                self.passed_over[layer] = "something comes between it and its nonlinearity"
        elif any(map(_squashes_the_output, users)):
            self.passed_over[layer] = "its nonlinearity gives the model's output"
        elif open_places and (always_followed or len(places) > 1):
            for parent, name in open_places:
                self.in_sequences[parent].append(name)
            if always_followed and len(open_places) == len(places):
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


def _ends_the_layer(node: Node) -> bool:
    layer = node.target
    return isinstance(layer, (Weighted, *_OTHER_NORMS)) or (isinstance(layer, nn.Module) and is_batch_norm(layer))


def _has_weights(node: Node) -> bool:
    return isinstance(node.target, nn.Module) and any(True for _ in node.target.parameters())


def _squashes_the_output(node: Node) -> bool:
    """Whether this is a sigmoid or the like, with no weights after it."""
    kind = type(node.target) if isinstance(node.target, nn.Module) else node.target
    squashes = any(each in getattr(kind, "__name__", str(kind)).lower() for each in _SQUASHING)
    return squashes and not any(map(_has_weights, _downstream(node.users, until=_has_weights)))


def _downstream(nodes: list[Node], until: Callable[[Node], bool]) -> Iterator[Node]:
    waiting, seen = list(nodes), set(nodes)
    while waiting:
        yield (node := waiting.pop())
        if not until(node):
            waiting += set(node.users) - seen
            seen.update(node.users)
