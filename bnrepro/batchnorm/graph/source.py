"""Get at a model's code: its methods, and the syntax tree of each."""

import ast
import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import fx, nn

from bnrepro.batchnorm.graph.copies import outer_variables

Definition = ast.FunctionDef | ast.Lambda


class Unreadable(Exception):
    """Python does not have this function's source, or the source uses syntax that is not followed here."""


def is_torchs(function: Any) -> bool:
    return (function.__module__ or "").startswith("torch.") and getattr(function, "__name__", "") != "forward"


def other_methods(module: nn.Module) -> dict[str, Any]:
    """All but the forward, and those that name no layer and come from a framework's base class without a forward."""
    methods: dict[str, Any] = {}
    for kind in reversed(type(module).__mro__):
        has_a_forward = getattr(kind, "forward", nn.Module.forward) is not nn.Module.forward
        for name, value in vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if not isinstance(function, FunctionType) or is_torchs(function):
                continue
            if has_a_forward or module._modules.keys() & inspect.unwrap(function).__code__.co_names:
                methods[name] = MethodType(function, module)
    methods |= {name: value for name, value in vars(module).items() if isinstance(value, FunctionType | MethodType)}
    methods.pop("forward", None)
    return {name: method for name, method in methods.items() if name == "__call__" or not name.startswith("__")}


def attributes_used(code: CodeType) -> Iterator[tuple[str, str]]:
    """From the bytecode alone: each attribute that is fetched, and whether for a "call", a "loop" or "other" use."""
    for step, following in pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, CodeType):
            yield from attributes_used(step.argval)
        elif step.argval == "getattr":
            yield "_modules", "other"
        elif step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr):
            yield step.argval, "call"
        elif step.opname == "LOAD_ATTR" and "_IF_" not in following.opname:
            yield step.argval, "loop" if following.opname == "GET_ITER" else "other"


def tree_of(function: FunctionType) -> tuple[Definition, dict[str, Any]]:
    """The function's definition, and the outer variables that it uses."""
    tree = _parsed(function.__code__)
    return (tree, outer_variables(function)) if tree else _traced(function)


@lru_cache(maxsize=1024)
def _parsed(code: CodeType) -> Definition | None:
    try:
        definitions = _definitions("".join(inspect.findsource(code)[0]))
        [tree] = [each for start, each in definitions if start == (code.co_name, code.co_firstlineno)]
        statement = ast.copy_location(ast.Expr(tree), tree) if isinstance(tree, ast.Lambda) else tree
        compiled = [each for each in compile(ast.Module([statement], []), "", "exec").co_consts if inspect.iscode(each)]
    except (OSError, SyntaxError, ValueError):
        return None
    edited_since_import = not set(compiled[-1].co_names) <= {*code.co_names, *code.co_freevars}
    return None if edited_since_import else tree


@lru_cache(maxsize=32)
def _definitions(source: str) -> list[tuple[tuple[str, int], Definition]]:
    """Each with the name and the first line that its compiled code has."""
    return [
        ((getattr(each, "name", "<lambda>"), [*getattr(each, "decorator_list", ()), each][0].lineno), each)
        for each in ast.walk(ast.parse(source))
        if isinstance(each, Definition)
    ]


def _traced(function: FunctionType) -> tuple[Definition, dict[str, Any]]:
    """For code that was typed at a prompt, torch.fx writes the source. That is exact if there is one path."""
    steps = {step.opname for step in dis.get_instructions(function)}
    if any("_IF_" in step or (step.startswith("STORE") and "FAST" not in step) for step in steps):
        raise Unreadable
    if not all(isinstance(value, ModuleType) for value in outer_variables(function).values()):
        raise Unreadable
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    arguments = [fx.Proxy(graph.placeholder(name), tracer) for name in names]
    try:
        graph.output(tracer.create_arg(function(*arguments)))
    except Exception as error:  # other people's code, given proxies, may raise anything
        raise Unreadable from error
    written = graph.python_code("self")
    tree: Any = ast.parse(written.src).body[-1]
    del tree.args.args[: -len(names)]  # torch.fx adds a `self`, if there is none
    return tree, written.globals
