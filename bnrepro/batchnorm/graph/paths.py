"""Follow one function's code without running it, down every path that some input or setting could take.

Layers, functions and the code's own constants stand for themselves. Any other value is a `Node`.
"""

import ast
import builtins
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from bnrepro.batchnorm.graph.nodes import Node, either, layers_in, members
from bnrepro.batchnorm.graph.source import Definition, Unreadable

if TYPE_CHECKING:
    from bnrepro.batchnorm.graph.wiring import Wiring

Variables = dict[str, Any] | None  # None on a path that has ended
_TURNS = 3  # of a loop of unknown length: enough for a value to come round again


class Paths:
    def __init__(self, wiring: "Wiring", variables: dict[str, Any]) -> None:
        self.wiring = wiring
        self.variables: Any = variables
        self._returned: list[Any] = []
        self._jumps: dict[type, list[Variables]] = {}
        self._counting = False

    def result(self, function: Definition, args: list[Any], keywords: dict[str, Any]) -> Any:
        """What the function returns. An argument that is not given may be anything."""
        signature = function.args
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        named = positional + [each.arg for each in signature.kwonlyargs]
        self.variables |= {name: keywords.get(name, Node()) for name in named}
        self.variables |= zip(positional, args, strict=False)
        self._first_argument = next(iter(args), None)
        if signature.vararg:
            self.variables[signature.vararg.arg] = tuple(args[len(positional) :]) or Node()
        if signature.kwarg:
            self.variables[signature.kwarg.arg] = Node("dict", *(keywords[name] for name in keywords.keys() - named))
        self._run([ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body)
        return either(self._returned) if self._returned else None

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.variables is not None:
                self._step(statement)

    def _step(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value) | ast.Assert(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, given):
                self._assign(target, self._value(given))
            case ast.AugAssign(target, operation, value):
                self._assign(target, self._value(ast.BinOp(target, operation, value)))
            case ast.Return(given):
                self._returned.append(self._value(given))
                self.variables = None
            case ast.Raise() | ast.Break() | ast.Continue():
                self._jumps.setdefault(type(statement), []).append(self.variables)
                self.variables = None
            case ast.If(test, body, otherwise):
                self._choose(self._value(test), partial(self._run, body), partial(self._run, otherwise))
            case ast.For(target, items, body, []):
                self._loop(target, self._value(items), body)
            case ast.While(test, body, []):
                self._loop(ast.Name("_"), Node(), [ast.Expr(test), *body])
            case ast.With(items, body):
                self._run([ast.Assign([each.optional_vars or ast.Name("_")], each.context_expr) for each in items])
                self._run(body)
            case ast.Try(body, handlers, otherwise, []):
                interrupted: list[Variables] = [dict(self.variables)]
                for each in (*body, *otherwise):
                    self._run([each])
                    interrupted.append(self.variables and dict(self.variables))
                for handler in handlers:
                    finished, self.variables = self.variables, _joined(interrupted)
                    self._run(handler.body)
                    self.variables = _joined([finished, self.variables])
            case ast.FunctionDef(name):
                self.variables[name] = InnerFunction(statement, self)
            case ast.Pass() | ast.Delete() | ast.Import() | ast.ImportFrom():
                pass
            case _:
                raise Unreadable

    def _choose(self, condition: Any, *sides: Callable[[], Any]) -> Any:
        """Take the first side or the second if the condition is known, and else both."""
        if not isinstance(condition, Node):
            return sides[not condition]()
        before, after, values, fork = self.variables, [], [], object()
        for side in sides:
            self.variables = dict(before)
            with self.wiring.taking(fork, side):
                values.append(side())
            after.append(self.variables)
        self.variables = _joined(after)
        return either(values)

    def _loop(self, target: ast.expr, items: Any, body: list[ast.stmt]) -> None:
        known, outer_jumps, self._jumps = members(items), self._jumps, {ast.Break: []}
        for item in [self.wiring.item(items, Node()) for _ in range(_TURNS)] if known is None else known:
            if self.variables is None:
                break
            if known is None:
                self._jumps[ast.Break].append(dict(self.variables))
            self._assign(target, item)
            self._run(body)
            self.variables = _joined([self.variables, *self._jumps.pop(ast.Continue, [])])
        self.variables, self._jumps = _joined([self.variables, *self._jumps[ast.Break]]), outer_jumps

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                whole = isinstance(value, tuple) and len(value) == len(targets)
                for place, each in enumerate(targets):
                    self._assign(each, value[place] if whole else Node("unpack", value))
            case _:  # stored where other code can read it
                self.wiring.hand_over(None, value)

    def _value(self, expression: ast.AST | None) -> Any:
        match expression:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self.variables.get(name, vars(builtins).get(name, Node()))
            case ast.Attribute(owner, name):
                return self.wiring.attribute(self._value(owner), name, self._counting)
            case ast.Subscript(container, index):
                return self.wiring.item(self._value(container), self._value(index))
            case ast.Call(ast.Name("super"), []):
                return super(self.variables["__class__"], self._first_argument)
            case ast.Call(ast.Attribute(owner, name)):
                return self.wiring.call_method(self._value(owner), name, *self._arguments(expression))
            case ast.Call(function):
                return self.wiring.call(self._value(function), *self._arguments(expression))
            case ast.Tuple(parts):
                return tuple(self._values(parts))
            case ast.List(parts):  # a list may change, so only one of layers is taken at its word
                values = self._values(parts)
                return tuple(values) if values and all(map(layers_in, values)) else Node("list", *values)
            case ast.IfExp(test, first, second):
                return self._choose(self._value(test), partial(self._value, first), partial(self._value, second))
            case ast.BoolOp(operation, [first, *rest]):
                value = self._value(first)
                sides: list[Any] = [partial(self._value, ast.BoolOp(operation, rest)), lambda: value]
                return self._choose(value, *sides[:: 1 if isinstance(operation, ast.And) else -1]) if rest else value
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return _computed(_OPERATORS.get(type(operation)), self._value(left), self._value(right))
            case ast.UnaryOp(operation, operand):
                return _computed(_OPERATORS.get(type(operation)), self._value(operand))
            case ast.Slice(lower, upper, step):
                return _computed(slice, *map(self._value, (lower, upper, step)))
            case ast.JoinedStr(parts):
                return _computed(lambda *pieces: "".join(map(str, pieces)), *self._values(parts))
            case ast.FormattedValue(value, -1, None):
                return self._value(value)
            case ast.Lambda():
                return InnerFunction(expression, self)
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops) | ast.DictComp(_, element, loops):
                return self._collected(element, loops)
            case ast.Yield() | ast.YieldFrom() | ast.NamedExpr() | ast.SetComp():
                raise Unreadable
        return Node("other", *(self._value(part) for part in ast.iter_child_nodes(expression)))

    def _values(self, expressions: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for each in expressions:
            if isinstance(each, ast.Starred):
                starred = self._value(each.value)
                values += [Node("unpack", starred)] if members(starred) is None else members(starred)
            else:
                values.append(self._value(each))
        return values

    def _arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        self._counting = getattr(call.func, "id", None) == "range"
        args = self._values(call.args)
        self._counting = False
        return args, {each.arg or "**": self._value(each.value) for each in call.keywords}

    def _collected(self, element: ast.expr, loops: list[ast.comprehension]) -> Any:
        """A comprehension, as the loops that it is short for."""
        body: list[ast.stmt] = [ast.Assign([ast.Name("[]")], ast.List([ast.Starred(ast.Name("[]")), element]))]
        for loop in reversed(loops):
            body = [ast.For(loop.target, loop.iter, [ast.If(ast.BoolOp(ast.And(), [_TRUE, *loop.ifs]), body, [])], [])]
        inner = Paths(self.wiring, self.variables | {"[]": ()})
        inner._run(body)
        return inner.variables["[]"]


class InnerFunction:
    """A lambda or a function that is defined inside the one being followed."""

    def __init__(self, tree: Definition, outer: Paths) -> None:
        self._tree, self._outer, self._variables = tree, outer, outer.variables

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        variables = dict(self._outer.variables or self._variables)
        return Paths(self._outer.wiring, variables).result(self._tree, list(args), keywords)


_TRUE = ast.Constant(True)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, collection: item in collection,
}


def _computed(operation: Callable[..., Any] | None, *operands: Any) -> Any:
    if operation and all(isinstance(each, int | str | dict | nn.Module | type | None) for each in operands):
        with suppress(TypeError):
            return operation(*operands)
    return Node(operation, *operands)


def _joined(paths: list[Variables]) -> Variables:
    going = [variables for variables in paths if variables is not None]
    if len(going) < 2:
        return next(iter(going), None)
    return {name: either([each[name] for each in going if name in each]) for name in set().union(*going)}
