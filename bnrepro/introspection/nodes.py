"""The graph of the values that a model computes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
METADATA = ("shape", "size", "dim", "ndim", "dtype", "device", "is_cuda", "is_floating_point")


class Node:
    """A value that is not known until the model runs: `target`, a layer, a function or a name, applied to `args`.

    Making a node adds it to the `users` of its arguments. So `Node("output", value)` alone records a use of it.
    """

    def __init__(self, target: Any = None, *args: Any) -> None:
        self.target: Any = target if isinstance(target, Hashable) else None
        self.args = args
        self.keywords: dict[str, Any] = {}  # their values are also among the args
        self.path: dict[object, object] = {}  # the side taken at each fork before a call
        self.users: list[Node] = []
        self.may_be = layers_in(args)  # the layers that this value may be, or may hold
        for argument in _leaves(args):
            if isinstance(argument, Node):
                argument.users.append(self)


def _leaves(value: Any) -> Iterator[Any]:
    """Yield all that nested tuples and dicts hold, or else the value itself."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def structure(value: Any) -> Any:
    """Return the value if it is a layer, code or a collection of those. Data and settings become a Node."""
    if isinstance(value, ModuleType | nn.Module | type):
        return value
    contents = tree_leaves([value, getattr(value, "__dict__", None)])
    held = [item for item in contents if isinstance(item, nn.Module)]
    if callable(value) and not held:
        return value
    if isinstance(value, list | tuple) and any(map(callable, value)):
        return tuple(map(structure, value))
    if isinstance(value, dict) and any(map(callable, value.values())):
        return {key: structure(item) for key, item in value.items()}
    return Node("part", *held)


def is_known(value: Any) -> bool:
    """Return whether all of the value is known without running the model."""
    return not any(isinstance(leaf, Node) for leaf in _leaves(value))


def layers_in(value: Any) -> set[nn.Module]:
    """Return the layers that the value may be or hold."""
    layers = set()
    for leaf in _leaves(value):
        if isinstance(leaf, nn.Module):
            layers.add(leaf)
        elif isinstance(leaf, Node):
            layers |= leaf.may_be
    return layers


def possible_texts(value: Any) -> set[str] | None:
    """Return the strings that the value may be or hold, or None unless they are all written in the code."""
    if isinstance(value, str):
        return {value}
    if isinstance(value, tuple):
        options = value
    elif isinstance(value, Node) and value.target == "either":
        options = value.args
    elif isinstance(value, Node) and value.target == "item":
        options = value.args[:1]  # the container
    else:
        return None

    texts: set[str] = set()
    for option in options:
        found = possible_texts(option)
        if not found:
            return None
        texts |= found
    return texts


def members(value: Any) -> Any:
    """Return what a loop over this value goes through, or None if that is not known."""
    return tuple(value) if isinstance(value, (tuple, dict, *CONTAINERS)) else None


def either(values: list[Any]) -> Any:
    """Return one value that stands for all of these, for where their paths meet."""
    first, *rest = values
    if all(value is first for value in rest):
        return first
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return tuple(either(list(items)) for items in zip(*values, strict=True))
    return Node("either", *values)


def consumers(node: Node) -> list[Node]:
    """Return the nodes that use this one's value, on any path."""
    return _past_eithers(node.users, lambda meeting: meeting.users)


def producers(node: Node) -> list[Node]:
    """Return the nodes that may make this one's first input."""
    first_input = node.args[0] if node.args else None
    return _past_eithers([first_input], lambda meeting: meeting.args)


def on_one_path(first: Node, second: Node) -> bool:
    """Return whether both calls can happen in one pass, since no fork has them on different sides."""
    return all(second.path.get(fork, side) == side for fork, side in first.path.items())


def _past_eithers(nodes: Iterable[Any], neighbours: Callable[[Node], Iterable[Any]]) -> list[Node]:
    """Return the nodes, with each "either" replaced by its neighbours. A known value becomes a Node of no origin."""
    found = []
    seen = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, Node):
            node = Node()
        if node in seen:
            continue
        seen.add(node)
        if node.target == "either":
            waiting += neighbours(node)
        else:
            found.append(node)
    return found
