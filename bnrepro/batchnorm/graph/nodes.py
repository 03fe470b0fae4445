"""The graph of the values that a model computes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
METADATA = ("shape", "size", "dim", "ndim", "dtype", "device", "is_cuda", "is_floating_point")


class Node:
    """A value that is not known until the model runs: `target`, a layer, a function or a name, applied to `args`."""

    def __init__(self, target: Any = None, *args: Any) -> None:
        self.target: Any = target if isinstance(target, Hashable) else None
        self.args = args
        self.keywords: dict[str, Any] = {}  # their values are also among the args
        self.path: dict[object, object] = {}  # the side taken at each fork before a call
        self.users: list[Node] = []
        self.may_be = layers_in(args)  # the layers that this value may be, or may hold
        for each in _parts(args):
            if isinstance(each, Node):
                each.users.append(self)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)
    else:
        yield value


def structure(value: Any) -> Any:
    """The value if it is a layer, code or a collection of those. For data and settings, a Node."""
    if isinstance(value, ModuleType | nn.Module | type):
        return value
    held = [each for each in tree_leaves([value, getattr(value, "__dict__", None)]) if isinstance(each, nn.Module)]
    if callable(value) and not held:
        return value
    if isinstance(value, list | tuple) and any(map(callable, value)):
        return tuple(map(structure, value))
    if isinstance(value, dict) and any(map(callable, value.values())):
        return {key: structure(each) for key, each in value.items()}
    return Node("part", *held)


def is_known(value: Any) -> bool:
    return not any(isinstance(each, Node) for each in _parts(value))


def layers_in(value: Any) -> set[nn.Module]:
    parts = list(_parts(value))
    layers = {each for each in parts if isinstance(each, nn.Module)}
    return layers.union(*(each.may_be for each in parts if isinstance(each, Node)))


def possible_texts(value: Any) -> set[str] | None:
    """The strings that the value may be or hold, if they are all written in the code."""
    if isinstance(value, Node) and value.target in ("either", "item"):
        value = value.args if value.target == "either" else value.args[:1]
    if not isinstance(value, tuple):
        return {value} if isinstance(value, str) else None
    found = [possible_texts(each) for each in value]
    return set().union(*filter(None, found)) if all(found) else None


def members(value: Any) -> Any:
    """What a loop over this value goes through, or None if that is not known."""
    return tuple(value) if isinstance(value, (tuple, dict, *CONTAINERS)) else None


def either(values: list[Any]) -> Any:
    """The value where several paths meet."""
    first, *rest = values
    if all(each is first for each in rest):
        return first
    if all(isinstance(each, tuple) and len(each) == len(first) for each in values):
        return tuple(either(list(each)) for each in zip(*values, strict=True))
    return Node("either", *values)


def consumers(node: Node) -> list[Node]:
    """The nodes that use this one's value, on any path."""
    return _beyond_meetings(node.users, lambda each: each.users)


def producers(node: Node) -> list[Node]:
    """The nodes that may make this one's first input."""
    return _beyond_meetings(node.args[:1] or [None], lambda each: each.args)


def on_one_path(first: Node, second: Node) -> bool:
    return all(second.path.get(fork, side) == side for fork, side in first.path.items())


def _beyond_meetings(nodes: Iterable[Any], neighbours: Callable[[Node], Iterable[Any]]) -> list[Node]:
    found, waiting = {}, list(nodes)
    while waiting:
        node = waiting.pop()
        node = node if isinstance(node, Node) else Node()
        if node not in found and node.target == "either":
            waiting += neighbours(node)
        found[node] = node.target != "either"
    return [node for node, wanted in found.items() if wanted]
