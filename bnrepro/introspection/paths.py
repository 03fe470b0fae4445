"""Follow one function's code without running it, down every path that some input or setting could take.

Layers, functions and the code's own constants stand for themselves. Any other value is a `Node`.
"""

import ast
import builtins
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol

from torch import nn

from bnrepro.introspection.nodes import Node, either, layers_in, members
from bnrepro.introspection.source import Definition, Unreadable

Variables = dict[str, Any] | None  # None on a path that has ended

_TURNS = 3  # of a loop of unknown length: enough for a value to come round again
_COLLECTED = "[]"  # the variable in which a comprehension gathers its items. No real one can have this name


class Effects(Protocol):
    """Says what each step of the code gives, and notes what it does to the model's layers."""

    def taking(self, fork: object, side: object) -> AbstractContextManager[None]:
        """Within this, the steps lie on one side of a fork."""

    def hand_over(self, function: Any, *args: Any) -> Node:
        """Return the result of code that is not followed, which may use the layers and functions that it is given."""

    def attribute(self, owner: Any, name: str, counting: bool = False) -> Any:
        """Return `owner.name`. A setting may be changed later, so it is unknown, unless `counting` a loop's turns."""

    def item(self, container: Any, index: Any) -> Any:
        """Return `container[index]`."""

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Return `function(*args, **keywords)`."""

    def call_method(self, owner: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Return `owner.name(*args, **keywords)`."""


class Paths:
    """An interpreter for one call of one function, which takes both sides wherever a condition is unknown."""

    def __init__(self, effects: Effects, variables: dict[str, Any]) -> None:
        self.effects = effects
        self.variables: Any = variables
        self._returned: list[Any] = []
        self._jumps: dict[type, list[Variables]] = {}  # the paths that left by a break, a continue or a raise
        self._counting = False  # within the arguments of range()

    def result(self, function: Definition, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Follow the function, and return what it may return."""
        self._bind(function.args, args, keywords)
        if isinstance(function, ast.Lambda):
            self._run([ast.Return(function.body)])
        else:
            self._run(function.body)
        return either(self._returned) if self._returned else None

    def _bind(self, signature: ast.arguments, args: list[Any], keywords: dict[str, Any]) -> None:
        """Give each parameter its argument. One that is not given may be anything."""
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        named = positional + [parameter.arg for parameter in signature.kwonlyargs]
        self.variables |= {name: keywords.get(name, Node()) for name in named}
        self.variables |= zip(positional, args, strict=False)
        self._first_argument = args[0] if args else None
        if signature.vararg:
            further_args = tuple(args[len(positional) :])
            self.variables[signature.vararg.arg] = further_args if further_args else Node()
        if signature.kwarg:
            further_keywords = [keywords[name] for name in keywords.keys() - named]
            self.variables[signature.kwarg.arg] = Node("dict", *further_keywords)

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.variables is not None:
                self._step(statement)

    def _step(self, statement: ast.stmt) -> None:
        """Follow one statement. Raises Unreadable for syntax that is not followed here."""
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
                for item in items:
                    variable = item.optional_vars if item.optional_vars else ast.Name("_")
                    self._run([ast.Assign([variable], item.context_expr)])
                self._run(body)
            case ast.Try(body, handlers, otherwise, []):
                self._try([*body, *otherwise], handlers)
            case ast.FunctionDef(name):
                self.variables[name] = InnerFunction(statement, self)
            case ast.Pass() | ast.Delete() | ast.Import() | ast.ImportFrom():
                pass
            case _:
                raise Unreadable

    def _try(self, statements: list[ast.stmt], handlers: list[ast.ExceptHandler]) -> None:
        """Follow a try statement, whose handlers may take over before or after any of its statements."""
        interrupted: list[Variables] = [dict(self.variables)]
        for statement in statements:
            self._run([statement])
            if self.variables is not None:
                interrupted.append(dict(self.variables))
        for handler in handlers:
            finished = self.variables
            self.variables = _joined(interrupted)
            self._run(handler.body)
            self.variables = _joined([finished, self.variables])

    def _choose(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Take one side if the condition is known, and else both. Return the value that results."""
        if not isinstance(condition, Node):
            return if_true() if condition else if_false()
        fork = object()
        before = self.variables
        after = []
        values = []
        for side in (if_true, if_false):
            self.variables = dict(before)
            with self.effects.taking(fork, side):
                values.append(side())
            after.append(self.variables)
        self.variables = _joined(after)
        return either(values)

    def _loop(self, target: ast.expr, iterable: Any, body: list[ast.stmt]) -> None:
        """Follow a loop: once for each item if they are known, and else for a few turns."""
        items = members(iterable)
        length_is_unknown = items is None
        if length_is_unknown:
            items = [self.effects.item(iterable, Node()) for _ in range(_TURNS)]
        outer_jumps = self._jumps
        self._jumps = {ast.Break: []}
        for item in items:
            if self.variables is None:
                break
            if length_is_unknown:  # it may end before any turn
                self._jumps[ast.Break].append(dict(self.variables))
            self._assign(target, item)
            self._run(body)
            self.variables = _joined([self.variables, *self._jumps.pop(ast.Continue, [])])
        self.variables = _joined([self.variables, *self._jumps[ast.Break]])
        self._jumps = outer_jumps

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                items_are_known = isinstance(value, tuple) and len(value) == len(targets)
                for position, inner_target in enumerate(targets):
                    item = value[position] if items_are_known else Node("unpack", value)
                    self._assign(inner_target, item)
            case _:  # stored where other code can read it
                self.effects.hand_over(None, value)

    def _value(self, expression: ast.AST | None) -> Any:
        """Follow one expression, and return its value."""
        match expression:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self.variables.get(name, vars(builtins).get(name, Node()))
            case ast.Attribute(owner, name):
                return self.effects.attribute(self._value(owner), name, self._counting)
            case ast.Subscript(container, index):
                return self.effects.item(self._value(container), self._value(index))
            case ast.Call(ast.Name("super"), []):
                return super(self.variables["__class__"], self._first_argument)
            case ast.Call(ast.Attribute(owner, name)):
                return self.effects.call_method(self._value(owner), name, *self._arguments(expression))
            case ast.Call(function):
                return self.effects.call(self._value(function), *self._arguments(expression))
            case ast.Tuple(parts):
                return tuple(self._values(parts))
            case ast.List(parts):  # a list may change, so only one of layers is taken at its word
                values = self._values(parts)
                if values and all(map(layers_in, values)):
                    return tuple(values)
                return Node("list", *values)
            case ast.IfExp(test, first, second):
                return self._choose(self._value(test), partial(self._value, first), partial(self._value, second))
            case ast.BoolOp(operation, [first, *rest]):
                return self._short_circuit(operation, first, rest)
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
                return self._comprehension(element, loops)
            case ast.Yield() | ast.YieldFrom() | ast.NamedExpr() | ast.SetComp():
                raise Unreadable
        return Node("other", *(self._value(part) for part in ast.iter_child_nodes(expression)))

    def _short_circuit(self, operation: ast.boolop, first: ast.expr, rest: list[ast.expr]) -> Any:
        """Follow an `and` or an `or`, where the first value decides whether the rest is looked at."""
        value = self._value(first)
        if not rest:
            return value
        go_on = partial(self._value, ast.BoolOp(operation, rest))
        if isinstance(operation, ast.And):
            return self._choose(value, if_true=go_on, if_false=lambda: value)
        return self._choose(value, if_true=lambda: value, if_false=go_on)

    def _values(self, expressions: list[ast.expr]) -> list[Any]:
        """Return the expressions' values, with the starred ones unpacked."""
        values: list[Any] = []
        for expression in expressions:
            if not isinstance(expression, ast.Starred):
                values.append(self._value(expression))
                continue
            starred = self._value(expression.value)
            items = members(starred)
            if items is None:
                values.append(Node("unpack", starred))
            else:
                values.extend(items)
        return values

    def _arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        self._counting = getattr(call.func, "id", None) == "range"
        args = self._values(call.args)
        self._counting = False
        keywords = {}
        for keyword in call.keywords:
            name = "**" if keyword.arg is None else keyword.arg
            keywords[name] = self._value(keyword.value)
        return args, keywords

    def _comprehension(self, element: ast.expr, loops: list[ast.comprehension]) -> Any:
        """Follow a comprehension as the loops that it is short for, and return its items."""
        collected = ast.Name(_COLLECTED)
        append = ast.Assign([collected], ast.List([ast.Starred(collected), element]))  # items = [*items, element]
        body: list[ast.stmt] = [append]
        for loop in reversed(loops):
            condition = ast.BoolOp(ast.And(), [ast.Constant(True), *loop.ifs])
            body = [ast.For(loop.target, loop.iter, [ast.If(condition, body, [])], [])]
        inner = Paths(self.effects, self.variables | {_COLLECTED: ()})
        inner._run(body)
        return inner.variables[_COLLECTED]


class InnerFunction:
    """A lambda or a function that is defined inside the one being followed."""

    def __init__(self, tree: Definition, outer: Paths) -> None:
        self._tree = tree
        self._outer = outer
        self._variables_when_defined = outer.variables

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        variables = self._outer.variables
        if not variables:  # the outer function has returned
            variables = self._variables_when_defined
        return Paths(self._outer.effects, dict(variables)).result(self._tree, list(args), keywords)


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
    """Return the operation's result if its operands are simple and known, and else a Node."""
    if operation and all(isinstance(operand, int | str | dict | nn.Module | type | None) for operand in operands):
        with suppress(TypeError):
            return operation(*operands)
    return Node(operation, *operands)


def _joined(paths: list[Variables]) -> Variables:
    """Return the variables where these paths meet, each of which may have the value from any path."""
    going_on = [variables for variables in paths if variables is not None]
    if not going_on:
        return None
    if len(going_on) == 1:
        return going_on[0]
    joined = {}
    for name in set().union(*going_on):
        joined[name] = either([variables[name] for variables in going_on if name in variables])
    return joined
