"""Read the source of a forward that cannot be traced, to see which modules it reaches inside."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

_LISTS_CHILDREN = ("children", "named_children", "values", "items", "_modules")
_REACHES_ANYWHERE = ("modules", "named_modules", "get_submodule", "apply")


class Use(Enum):
    CALLED = auto()  # self.block(x)
    ITERATED = auto()  # for layer in self.block: layer(x)
    INDEXED = auto()  # self.block[i](x), or a loop that counts
    OPENED = auto()  # anything else, so its layers may be used in any way
    INSPECTED = auto()  # its own attributes are read, or its layers' classes are tested


def uses_in_forward(module: nn.Module) -> list[tuple[nn.Module, Use]]:
    """Each module that the forward mentions, itself or through the methods that it calls, and how it is used."""
    if "forward" in vars(module):
        return [(module, Use.OPENED)]
    return list(_uses_in_method(module, "forward", set()))


def takes_unknown_arguments(module: nn.Module) -> bool:
    """Whether the forward uses *args or **kwargs, which may steer it in ways that no trace would try."""
    parameters = inspect.signature(module.forward).parameters.values()
    starred = {each.name for each in parameters if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    if not starred:
        return False
    tree = _parse(module.forward)
    return tree is None or any(isinstance(node, ast.Name) and node.id in starred for node in ast.walk(tree))


def _parse(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


def _uses_in_method(owner: nn.Module, name: str, seen: set[tuple[nn.Module, str]]) -> Iterator[tuple[nn.Module, Use]]:
    if (owner, name) in seen:
        return
    seen.add((owner, name))
    for kind in type(owner).__mro__:
        method = vars(kind).get(name)
        method = method.fget if isinstance(method, property) else method
        if kind is nn.Module or not inspect.isfunction(method):
            continue
        tree = _parse(method)
        if tree is None or not tree.args.args:
            yield owner, Use.OPENED
            return
        yield from _Method(owner, tree, seen).uses()
        if f"super().{name}" not in ast.unparse(tree) and f".{name}(self" not in ast.unparse(tree):
            return


class _Method:
    def __init__(self, owner: nn.Module, tree: ast.FunctionDef, seen: set[tuple[nn.Module, str]]) -> None:
        self.owner, self.tree, self.seen = owner, tree, seen
        self.parent = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def uses(self) -> Iterator[tuple[nn.Module, Use]]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "super":
                yield from self._follow(node)
            elif isinstance(node, ast.Name | ast.Attribute) and "BatchNorm" in ast.unparse(node):
                yield self.owner, Use.INSPECTED
        for node in self._mentions(self.tree.args.args[0].arg):
            yield from self._follow(node)

    def _mentions(self, variable: str) -> list[ast.AST]:
        names = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        return [node for node in names if node.id == variable and isinstance(node.ctx, ast.Load)]

    def _follow(self, node: ast.AST) -> Iterator[tuple[nn.Module, Use]]:
        """From a mention of `self`, along self.a.b to the last module that it names."""
        module = self.owner
        while isinstance(outer := self.parent[node], ast.Attribute):
            if child := [each for name, each in module._modules.items() if name == outer.attr and each is not None]:
                module, node = child[0], outer
            elif outer.attr in _LISTS_CHILDREN:
                node = self.parent[outer] if self._is_called(outer) else outer
            else:
                if outer.attr in _REACHES_ANYWHERE:
                    yield module, Use.OPENED
                elif module is not self.owner and not any(module.children()):
                    yield module, Use.INSPECTED
                held = tree_leaves(vars(module).get(outer.attr))  # a plain list may hold layers too
                yield from ((each, Use.OPENED) for each in held if isinstance(each, nn.Module))
                yield from _uses_in_method(module, outer.attr, self.seen)
                return
        yield module, self._use(node)

    def _is_called(self, node: ast.AST) -> bool:
        outer = self.parent[node]
        return isinstance(outer, ast.Call) and outer.func is node

    def _use(self, node: ast.AST) -> Use:
        outer = self.parent[node]
        if self._is_called(node) or self._is_test(node):
            return Use.CALLED
        if isinstance(outer, ast.Subscript):
            return Use.INDEXED if self._is_called(outer) else Use.OPENED
        function = ast.unparse(outer.func) if isinstance(outer, ast.Call) else None
        if function == "len" or (function == "getattr" and self._is_called(outer)):
            return Use.INDEXED
        if function in ("enumerate", "zip", "reversed"):
            return Use.OPENED if self._use(outer) is Use.OPENED else Use.INDEXED
        if isinstance(outer, ast.For | ast.comprehension) and outer.iter is node:
            variables = [each.id for each in ast.walk(outer.target) if isinstance(each, ast.Name)]
            if all(self._is_only_called_or_a_count(variable) for variable in variables):
                return Use.ITERATED
        return Use.OPENED

    def _is_test(self, node: ast.AST) -> bool:
        """As in `if self.shortcut is not None`."""
        outer = self.parent[node]
        return isinstance(outer, ast.Compare) or getattr(outer, "test", None) is node

    def _is_only_called_or_a_count(self, variable: str) -> bool:
        def is_index(node: ast.AST) -> bool:
            return isinstance(self.parent[node], ast.BinOp) or getattr(self.parent[node], "slice", None) is node

        return all(self._is_called(node) or self._is_test(node) or is_index(node) for node in self._mentions(variable))
