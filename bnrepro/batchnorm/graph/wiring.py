"""Where each layer of a model gets its input, and where its output goes, as read from the model's code."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from bnrepro.batchnorm.exceptions import Notices
from bnrepro.batchnorm.graph.copies import outer_variables
from bnrepro.batchnorm.graph.kinds import NONLINEARITIES, calls_its_children_whole, computes_as, has_hooks, is_layer
from bnrepro.batchnorm.graph.nodes import (
    CONTAINERS,
    METADATA,
    Node,
    consumers,
    is_known,
    layers_in,
    members,
    possible_texts,
    structure,
)
from bnrepro.batchnorm.graph.paths import InnerFunction, Paths
from bnrepro.batchnorm.graph.source import attributes_used, is_torchs, other_methods, tree_of
from bnrepro.batchnorm.layers import Weighted

_LIST_CHILDREN = ("children", "named_children", "values", "items", "keys")
_LIST_ALL = ("modules", "named_modules", "get_submodule")
_COUNT = (len, enumerate, zip, reversed)
_DEEPEST_RECURSION = 2
_FIXED_SETTING = ("IntermediateLayerGetter", "return_layers")


class Wiring:
    """The calls of each layer on every path through every method, in eval mode or in both modes."""

    def __init__(self, model: nn.Module, also_training: bool = False) -> None:
        self.calls: dict[nn.Module, list[Node]] = defaultdict(list)
        self.hidden: set[nn.Module] = set()  # also called by code that is not followed
        self.read: set[nn.Module] = set()  # used in other ways than by a call
        self.indexed: set[nn.Module] = set()  # containers whose layers are picked by position
        self._unreadable: set[str] = set()
        self._weights: set[tuple[nn.Module, Node]] = set()
        self._class_tests: set[tuple[nn.Module, Any]] = set()
        self._also_training = also_training
        self._reached: set[nn.Module] = set()
        self._entered: set[nn.Module] = set()
        self._followed: set[Any] = set()
        self._running: list[Any] = []
        self._path: dict[object, object] = {}

        for module in model.modules():  # what the forward does not run, such as an auxiliary head, may run alone
            if module is model or not (is_layer(module) or self._reached.intersection(module.modules())):
                self._enter(module)
        for module in model.modules():
            is_public = module is model or not type(module).__name__.startswith("_")
            if is_public and not (is_layer(module) or calls_its_children_whole(module)):
                for name, method in sorted(other_methods(module).items(), reverse=True):  # private names come last
                    is_a_helper = name.startswith("_") and getattr(method, "__func__", method) in self._followed
                    if not is_a_helper:
                        self._enter_method(method)
        self.read |= {layer for layer, weight in self._weights if consumers(weight)}

    def tells_apart(self, old: nn.Module, new: nn.Module) -> bool:
        """Whether the model tests the class of this layer, and would get another answer for the new one."""
        return any(isinstance(old, kind) != isinstance(new, kind) for layer, kind in self._class_tests if layer is old)

    def name_the_unreadable(self, notices: Notices) -> None:
        if names := ", ".join(sorted(self._unreadable)):
            notices.add(f"Could not follow code that was typed at a prompt, or uses syntax such as yield: {names}.")

    def _enter(self, module: nn.Module) -> None:
        """Take in a module that unseen code calls."""
        if is_layer(module):
            self.hidden.update(module.modules())
        elif module not in self._entered:
            self._entered.add(module)
            with self.taking("entry", module):
                Node("output", self.call(module, [Node()], {}))

    def _enter_method(self, method: MethodType) -> None:
        """Of a method that needs no input or returns no data, such as init_weights, only its calls of layers count."""
        findings: list[set[Any]] = [self.hidden, self.read, self._weights, self._class_tests, self._entered]
        before = [set(each) for each in findings]
        with self.taking("entry", method):
            Node("output", output := self.call(method, [], {}))
        needs_input = any(each.default is each.empty for each in inspect.signature(method).parameters.values())
        if not needs_input or isinstance(output, nn.Module | None):
            handed_over = self._entered - before[-1]
            for calls in self.calls.values() if handed_over else ():
                calls[:] = [call for call in calls if call.path["entry"] not in handed_over]
            for each, earlier in zip(findings, before, strict=True):
                each &= earlier

    # `Paths` follows the statements, and asks these methods what each step does to the layers.

    @contextmanager
    def taking(self, fork: object, side: object) -> Iterator[None]:
        before, self._path = self._path, self._path | {fork: side}
        try:
            yield
        finally:
            self._path = before

    def hand_over(self, function: Any, *args: Any) -> Node:
        """The result of code that is not followed, which may use the layers and the functions that it is given."""
        for layer in layers_in(args):
            self.indexed.add(layer)
            for each in (layer, *(layer.children() if isinstance(layer, CONTAINERS) else ())):
                self._enter(each)
                self.read.add(each)
        for each in args:
            if isinstance(each, InnerFunction | MethodType | partial):
                Node("output", self.call(each, [], {}))
        return Node(function, *args)

    def attribute(self, owner: Any, name: str, counting: bool = False) -> Any:
        """A setting may be changed later, so it is unknown, unless it is `counting` the turns of a loop."""
        if isinstance(owner, Node | tuple):
            found = [self.attribute(layer, name) for layer in layers_in(owner)]
            return Node() if name in METADATA else Node("part", owner, *found)
        if isinstance(owner, nn.Module):
            if name == "training":
                return Node() if self._also_training else False
            if isinstance(owner, Weighted) and name != "forward":
                self._weights.add((owner, weight := Node()))
                return Node() if isinstance(vars(owner).get(name), int | tuple | str) else weight
            if is_layer(owner) and name != "forward":
                return self.hand_over(None, owner)
            if isinstance(getter := getattr(getattr(type(owner), name, None), "fget", None), FunctionType):
                return self.call(getter, [owner], {})
        value = getattr(owner, name, None)
        # torchvision's IntermediateLayerGetter drops the layers after the last that it names, so the names are fixed.
        is_fixed = (counting and type(value) is int) or (type(owner).__name__, name) == _FIXED_SETTING
        return value if is_fixed else structure(value)

    def item(self, container: Any, index: Any) -> Any:
        if getattr(container, "target", None) == "weights":
            return container
        layers = layers_in(container) if isinstance(container, Node | nn.Module) else set()
        self.indexed |= layers
        if members(container) is not None and isinstance(index, int | str | slice):
            with suppress(LookupError):
                return container[index]
        if isinstance(index, Node) and index.target is slice:
            return Node("item", container)
        inside = [each for layer in layers if isinstance(layer, CONTAINERS) for each in layer.children()]
        return Node("item", container, index, *inside)

    def call_method(self, owner: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
        if not isinstance(owner, Node | tuple) or name in METADATA:
            return self.call(self.attribute(owner, name), args, keywords)
        for layer in layers_in(owner):
            Node("output", self.call(self.attribute(layer, name), [], {}))
        return self.hand_over(name, owner, *args, *keywords.items())

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        given = (*args, *keywords.values())
        if "**" in keywords:
            self.hand_over(None, keywords["**"])
        match function:
            case nn.Module():
                return self._call_module(function, args, keywords)
            case Node():
                for layer in function.may_be:
                    self._enter(layer)
                Node("other", function)
                return self.hand_over(function.target if function.target in NONLINEARITIES else None, *given)
            case partial():
                return self.call(function.func, [*map(structure, function.args), *args], keywords)
            case _ if _lists_children(function) and not given:
                return tuple(function())
            case MethodType(__self__=nn.Module() as owner, __name__=name):
                if is_layer(owner):
                    return self._call_module(owner, args, keywords)
                if name in _LIST_ALL:
                    return Node("part", *owner.modules())
                if name in ("parameters", "named_parameters"):
                    weights = Node("weights")
                    self._weights |= {(each, weights) for each in owner.modules()}
                    return weights
                if function.__func__ is getattr(nn.Module, name, None):
                    return self.hand_over(None, *given)
                return self.call(function.__func__, [owner, *args], keywords)
            case _ if function is checkpoint:
                return self.call(args[0], args[1:], {})
            case FunctionType() if "__wrapped__" in vars(function) and not is_torchs(inspect.unwrap(function)):
                return self._call_through_unseen_code(vars(function)["__wrapped__"], args, keywords)
            case FunctionType() if not is_torchs(function):
                defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
                bound = {name: each for name, each in defaults.items() if isinstance(each, nn.Module | MethodType)}
                outer = tuple(outer_variables(function).values())
                if bound or layers_in((given, outer)) or function.__closure__ or any(map(callable, given)):
                    return self._follow(function, args, bound | keywords)
            case InnerFunction():
                return self._follow(function, args, keywords)
        return self._call_builtin(function, *args, *keywords.items())

    def _call_builtin(self, function: Any, *args: Any) -> Any:
        if function is isinstance:
            self._class_tests |= {(each, args[1] if is_known(args[1]) else type(each)) for each in layers_in(args[0])}
            return isinstance(*args) if isinstance(args[0], nn.Module) and is_known(args) else Node()
        if function is next:
            return self.item(args[0], Node())
        if function in (getattr, hasattr) and isinstance(args[1], str):
            found = self.attribute(args[0], args[1])
            return found if function is getattr else isinstance(found, nn.Module) or Node("other", found)
        if function is getattr and isinstance(args[0], nn.Module):
            names = possible_texts(args[1]) or args[0]._modules
            return Node("part", *(self.attribute(args[0], name) for name in names))
        if function not in (*_COUNT, range, list, tuple, super, str):
            return self.hand_over(function, *args)
        if function in _COUNT:
            self.indexed |= layers_in(args)
        with suppress(TypeError):  # as it is for a Node
            result: Any = function(*args) if function is not str or is_known(args) else Node()
            return result if function in (len, super, str) else tuple(result)
        return Node() if function is len else Node("part", *args)

    def _call_module(self, module: nn.Module, args: list[Any], keywords: dict[str, Any]) -> Any:
        self._reached.add(module)
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not is_torchs(hook):
                Node("output", self.call(structure(hook), [module], {}))
        if computes_as(module, nn.Identity) and not has_hooks(module) and args:
            return args[0]
        if is_layer(module):
            self.hidden.update(list(module.modules())[1:])
        elif calls_its_children_whole(module):
            for child in module.children():
                self._enter(child)
        elif has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
            return self._call_through_unseen_code(module.forward, args, keywords)
        else:
            return self.call(module.forward, args, keywords)
        call = Node(module, *args, *keywords.values())
        call.keywords, call.path, call.may_be = keywords, self._path, set()
        self.calls[module].append(call)
        return call

    def _call_through_unseen_code(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Node:
        """A hook or a decorator may do anything with what goes in and what comes out."""

        def changed(value: Any) -> Any:
            return value if isinstance(value, nn.Module) else Node("other", value)

        keywords = {name: changed(value) for name, value in keywords.items()}
        return Node("other", self.call(function, list(map(changed, args)), keywords))

    def _follow(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        self._followed.add(function)
        self._running.append((function, layers_in(tuple(args))))
        try:
            if self._running.count(self._running[-1]) > _DEEPEST_RECURSION:
                return Node("other", *args, *keywords.values())
            if isinstance(function, InnerFunction):
                return function(*args, **keywords)
            tree, outer = tree_of(function)
            return Paths(self, {name: structure(each) for name, each in outer.items()}).result(tree, args, keywords)
        except Exception:  # Unreadable, or whatever other people's objects raise when they are looked at
            if isinstance(function, InnerFunction):
                raise
            return self._assume_the_worst(function, *args, *keywords.values())
        finally:
            self._running.pop()

    def _assume_the_worst(self, function: FunctionType, *given: Any) -> Node:
        """Unreadable code may do anything with the layers that it names, unless it only calls or loops over them."""
        self._unreadable.add(function.__qualname__)
        owners = self.hand_over(None, *given, *map(structure, outer_variables(function).values())).may_be
        for name, use in attributes_used(function.__code__):
            for value in [self.attribute(owner, name) for owner in owners if hasattr(owner, name)]:
                if use == "call" and isinstance(value, nn.Module):
                    self._enter(value)
                elif use == "other":
                    self.hand_over(None, value, *(each for layer in layers_in(value) for each in layer.modules()))
                else:
                    self.hand_over(None, self.call(value, [], {}) if use == "call" else value)
        return Node()


def _lists_children(method: Any) -> bool:
    return isinstance(getattr(method, "__self__", None), nn.Module | dict) and method.__name__ in _LIST_CHILDREN
