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

from bnrepro.introspection.exceptions import Notices
from bnrepro.introspection.kinds import (
    NONLINEARITIES,
    Weighted,
    calls_its_children_whole,
    computes_as,
    has_hooks,
    is_layer,
)
from bnrepro.introspection.nodes import (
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
from bnrepro.introspection.paths import InnerFunction, Paths
from bnrepro.introspection.source import attributes_used, is_frameworks, is_torchs, other_methods, tree_of
from bnrepro.introspection.variables import outer_variables

_LIST_CHILDREN = ("children", "named_children", "values", "items", "keys")
_LIST_ALL = ("modules", "named_modules", "get_submodule")
_COUNT = (len, enumerate, zip, reversed)  # built-ins whose results depend on the layers' positions
_DEEPEST_RECURSION = 2
# torchvision's IntermediateLayerGetter drops the layers after the last that it names, so the names are fixed.
_FIXED_SETTING = ("IntermediateLayerGetter", "return_layers")


class Wiring:
    """The calls of each layer on every path through every method, in eval mode or in both modes."""

    def __init__(self, model: nn.Module, also_training: bool = False) -> None:
        self.calls: dict[nn.Module, list[Node]] = defaultdict(list)
        self.hidden: set[nn.Module] = set()  # also called by code that is not followed
        self.read: set[nn.Module] = set()  # used in other ways than by a call
        self.indexed: set[nn.Module] = set()  # containers whose layers are picked by position
        self._unreadable: set[str] = set()  # the names of functions
        self._weights: set[tuple[nn.Module, Node]] = set()  # a layer, and a value that stands for its weights
        self._class_tests: set[tuple[nn.Module, Any]] = set()  # the arguments of isinstance
        self._also_training = also_training
        self._reached: set[nn.Module] = set()  # called at all
        self._entered: set[nn.Module] = set()  # followed as if unseen code had called them
        self._followed: set[Any] = set()  # functions
        self._call_stack: list[Any] = []
        self._path: dict[object, object] = {}  # the side taken at each fork so far

        self._enter_forwards(model)
        self._enter_other_methods(model)
        self.read |= {layer for layer, weight in self._weights if consumers(weight)}

    def users_of(self, layer: nn.Module) -> list[Node]:
        """Return the nodes that use the layer's output, over all its calls."""
        users = []
        for call in self.calls.get(layer, []):
            users += consumers(call)
        return users

    def tells_apart(self, old: nn.Module, new: nn.Module) -> bool:
        """Return whether the model tests the class of this layer, and would get another answer for the new one."""
        return any(isinstance(old, kind) != isinstance(new, kind) for layer, kind in self._class_tests if layer is old)

    def name_the_unreadable(self, notices: Notices) -> None:
        """Note the functions whose code could not be followed, if there are any."""
        if self._unreadable:
            names = ", ".join(sorted(self._unreadable))
            notices.add(f"Could not follow code that has no source, or uses syntax such as yield: {names}.")

    def _enter_forwards(self, model: nn.Module) -> None:
        """Follow the model's forward, and then each part that it does not run, such as an auxiliary head."""
        for module in model.modules():
            if module is model or not (is_layer(module) or self._reached.intersection(module.modules())):
                self._enter(module)

    def _enter_other_methods(self, model: nn.Module) -> None:
        """Follow each method, other than a forward, that a user may call on the model or on a part of it."""
        for module in model.modules():
            is_public = module is model or not type(module).__name__.startswith("_")
            if not is_public or is_layer(module) or calls_its_children_whole(module):
                continue
            for name, method in sorted(other_methods(module).items(), reverse=True):  # private names come last
                is_a_helper = name.startswith("_") and getattr(method, "__func__", method) in self._followed
                if not is_a_helper:
                    self._enter_method(method)

    def _enter(self, module: nn.Module) -> None:
        """Take in a module that unseen code calls."""
        if is_layer(module):
            self.hidden.update(module.modules())
        elif module not in self._entered:
            self._entered.add(module)
            with self.taking("entry", module):
                Node("output", self.call(module, [Node()], {}))

    def _enter_method(self, method: MethodType) -> None:
        """Follow a method that unseen code calls.

        If it needs no input or returns no data, as with init_weights, only its calls of layers count.
        """
        findings: list[set[Any]] = [self.hidden, self.read, self._weights, self._class_tests, self._entered]
        findings_before = [set(finding) for finding in findings]
        entered_before = set(self._entered)
        with self.taking("entry", method):
            output = self.call(method, [], {})
            Node("output", output)

        parameters = inspect.signature(method).parameters.values()
        needs_input = any(parameter.default is parameter.empty for parameter in parameters)
        returns_data = not isinstance(output, nn.Module | None)
        if needs_input and returns_data:
            return
        handed_over = self._entered - entered_before
        if handed_over:
            for calls in self.calls.values():
                calls[:] = [call for call in calls if call.path["entry"] not in handed_over]
        for finding, before in zip(findings, findings_before, strict=True):
            finding.intersection_update(before)

    # `Paths` follows the statements, and asks the next six methods about each step. `paths.Effects` documents them.

    @contextmanager
    def taking(self, fork: object, side: object) -> Iterator[None]:
        before = self._path
        self._path = before | {fork: side}
        try:
            yield
        finally:
            self._path = before

    def hand_over(self, function: Any, *args: Any) -> Node:
        for layer in layers_in(args):
            self.indexed.add(layer)
            exposed = [layer]
            if isinstance(layer, CONTAINERS):
                exposed += layer.children()
            for module in exposed:
                self._enter(module)
                self.read.add(module)
        for argument in args:
            if isinstance(argument, InnerFunction | MethodType | partial):
                Node("output", self.call(argument, [], {}))
        return Node(function, *args)

    def attribute(self, owner: Any, name: str, counting: bool = False) -> Any:
        if isinstance(owner, Node | tuple):
            found = [self.attribute(layer, name) for layer in layers_in(owner)]
            return Node() if name in METADATA else Node("part", owner, *found)
        if isinstance(owner, nn.Module):
            if name == "training":
                return Node() if self._also_training else False
            if isinstance(owner, Weighted) and name != "forward":
                weight = Node()
                self._weights.add((owner, weight))
                is_a_setting = isinstance(vars(owner).get(name), int | tuple | str)
                return Node() if is_a_setting else weight
            if is_layer(owner) and name != "forward":
                return self.hand_over(None, owner)
            class_attribute = getattr(type(owner), name, None)
            property_getter = getattr(class_attribute, "fget", None)
            if isinstance(property_getter, FunctionType):
                return self.call(property_getter, [owner], {})
        value = getattr(owner, name, None)
        is_a_count = counting and type(value) is int
        if is_a_count or (type(owner).__name__, name) == _FIXED_SETTING:
            return value
        return structure(value)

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
        inside: list[nn.Module] = []
        for layer in layers:
            if isinstance(layer, CONTAINERS):
                inside += layer.children()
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
                nonlinearity = function.target if function.target in NONLINEARITIES else None  # as in nn.ReLU()(x)
                return self.hand_over(nonlinearity, *given)
            case partial():
                return self.call(function.func, [*map(structure, function.args), *args], keywords)
            case _ if _lists_children(function) and not given:
                return tuple(function())
            case MethodType(__self__=nn.Module() as owner, __name__=name):
                return self._call_method_of_module(owner, name, function.__func__, args, keywords)
            case _ if function is checkpoint:
                return self.call(args[0], args[1:], {})
            case FunctionType() if "__wrapped__" in vars(function) and not is_torchs(inspect.unwrap(function)):
                return self._call_through_unseen_code(vars(function)["__wrapped__"], args, keywords)
            case FunctionType() if not is_torchs(function):
                defaults = _layers_among_defaults(function)
                if defaults or _may_reach_layers(function, given):
                    return self._follow(function, args, defaults | keywords)
            case InnerFunction():
                return self._follow(function, args, keywords)
        return self._call_builtin(function, *args, *keywords.items())

    def _call_method_of_module(
        self, owner: nn.Module, name: str, function: Any, args: list[Any], keywords: dict[str, Any]
    ) -> Any:
        if is_layer(owner):
            return self._call_module(owner, args, keywords)
        if name in _LIST_ALL:
            return Node("part", *owner.modules())
        if name in ("parameters", "named_parameters"):
            weights = Node("weights")
            self._weights |= {(module, weights) for module in owner.modules()}
            return weights
        if function is getattr(nn.Module, name, None):
            return self.hand_over(None, *args, *keywords.values())
        return self.call(function, [owner, *args], keywords)

    def _call_builtin(self, function: Any, *args: Any) -> Any:
        """Return the result of a function that is not followed. Only a few of Python's own are understood."""
        if function is isinstance:
            return self._test_class(args[0], args[1])
        if function is next:
            return self.item(args[0], Node())
        if function is getattr and isinstance(args[1], str):
            return self.attribute(args[0], args[1])
        if function is hasattr and isinstance(args[1], str):
            found = self.attribute(args[0], args[1])
            return True if isinstance(found, nn.Module) else Node("other", found)
        if function is getattr and isinstance(args[0], nn.Module):
            written_names = possible_texts(args[1])
            names = written_names if written_names else args[0]._modules  # else it may be any child
            return Node("part", *(self.attribute(args[0], name) for name in names))
        if function not in (*_COUNT, range, list, tuple, super, str):
            return self.hand_over(function, *args)

        if function in _COUNT:
            self.indexed |= layers_in(args)
        if function is str and not is_known(args):
            return Node()
        try:
            result = function(*args)
            return result if function in (len, super, str) else tuple(result)
        except TypeError:  # as it is for a Node
            return Node() if function is len else Node("part", *args)

    def _test_class(self, value: Any, classes: Any) -> bool | Node:
        """Return the result of isinstance, and note which layers it tests. An unknown class may be the layer's own."""
        for layer in layers_in(value):
            tested = classes if is_known(classes) else type(layer)
            self._class_tests.add((layer, tested))
        if isinstance(value, nn.Module) and is_known(classes):
            return isinstance(value, classes)
        return Node()

    def _call_module(self, module: nn.Module, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Record the call of a layer, or follow the forward of a module that is made of layers."""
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
        call.keywords = keywords
        call.path = self._path
        call.may_be = set()  # a layer's output is data
        self.calls[module].append(call)
        return call

    def _call_through_unseen_code(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Node:
        """Follow a function behind a hook or a decorator, which may do anything with what goes in and comes out."""

        def changed(value: Any) -> Any:
            return value if isinstance(value, nn.Module) else Node("other", value)

        keywords = {name: changed(value) for name, value in keywords.items()}
        return Node("other", self.call(function, list(map(changed, args)), keywords))

    def _follow(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Follow a function's source, or assume the worst if that cannot be read."""
        self._followed.add(function)
        frame = (function, layers_in(tuple(args)))
        self._call_stack.append(frame)
        try:
            if self._call_stack.count(frame) > _DEEPEST_RECURSION:
                return Node("other", *args, *keywords.values())
            if isinstance(function, InnerFunction):
                return function(*args, **keywords)
            tree, outer = tree_of(function)
            variables = {name: structure(value) for name, value in outer.items()}
            return Paths(self, variables).result(tree, args, keywords)
        except Exception:  # Unreadable, or whatever other people's objects raise when they are looked at
            if isinstance(function, InnerFunction):
                raise
            if args and is_frameworks(function, args[0]):
                return self.hand_over(None, *args[1:], *keywords.values())
            return self._assume_the_worst(function, *args, *keywords.values())
        finally:
            self._call_stack.pop()

    def _assume_the_worst(self, function: FunctionType, *given: Any) -> Node:
        """Note that unreadable code may do anything with the layers it names, unless it only calls or loops on them."""
        self._unreadable.add(function.__qualname__)
        outer = [structure(value) for value in outer_variables(function).values()]
        owners = self.hand_over(None, *given, *outer).may_be
        for name, use in attributes_used(function.__code__):
            values = [self.attribute(owner, name) for owner in owners if hasattr(owner, name)]
            for value in values:
                if use == "call" and isinstance(value, nn.Module):
                    self._enter(value)
                elif use == "call":
                    self.hand_over(None, self.call(value, [], {}))
                elif use == "loop":
                    self.hand_over(None, value)
                else:
                    inside: list[nn.Module] = []
                    for layer in layers_in(value):
                        inside += layer.modules()
                    self.hand_over(None, value, *inside)
        return Node()


def _lists_children(method: Any) -> bool:
    return isinstance(getattr(method, "__self__", None), nn.Module | dict) and method.__name__ in _LIST_CHILDREN


def _layers_among_defaults(function: FunctionType) -> dict[str, Any]:
    """Return the default arguments that are modules or methods, by name."""
    defaults = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, nn.Module | MethodType):
            defaults[name] = parameter.default
    return defaults


def _may_reach_layers(function: FunctionType, given: tuple[Any, ...]) -> bool:
    """Return whether the function may get at a layer, through its arguments or its outer variables."""
    outer = tuple(outer_variables(function).values())
    return bool(layers_in((given, outer)) or function.__closure__ or any(map(callable, given)))
