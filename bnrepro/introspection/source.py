"""Get at a model's code: its methods, and the syntax tree of each."""

import ast
import dis
import inspect
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import fx, nn

from bnrepro.introspection.variables import outer_variables

Definition = ast.FunctionDef | ast.Lambda


class Unreadable(Exception):
    """Python does not have this function's source, or the source uses syntax that is not followed here."""


def is_torchs(function: Any) -> bool:
    """Return whether this is one of torch's own functions, other than a module's forward."""
    package = function.__module__ or ""
    return package.startswith("torch.") and getattr(function, "__name__", "") != "forward"


def other_methods(module: nn.Module) -> dict[str, Any]:
    """Return the module's methods and properties by name, apart from its forward.

    Those of a base class without a forward, such as a framework's, count only if they name one of the layers.
    """
    methods: dict[str, Any] = {}
    for kind in reversed(type(module).__mro__):
        for name, value in vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if not isinstance(function, FunctionType) or is_torchs(function):
                continue
            if _has_a_forward(kind) or _names_a_child(function, module):
                methods[name] = MethodType(function, module)
    methods |= {name: value for name, value in vars(module).items() if isinstance(value, FunctionType | MethodType)}
    methods.pop("forward", None)
    return {name: method for name, method in methods.items() if name == "__call__" or not name.startswith("__")}


def is_frameworks(function: Any, module: Any) -> bool:
    """Return whether this is a method of a library's base class that has no forward, and so knows no layers.

    Lightning's `log` is one. Such code may list all modules, but it runs none.
    """
    if not isinstance(module, nn.Module) or _names_a_child(function, module):
        return False
    for kind in type(module).__mro__:
        if function.__qualname__ == f"{kind.__qualname__}.{function.__name__}":
            is_installed = Path(function.__code__.co_filename).is_relative_to(sysconfig.get_path("purelib"))
            return not _has_a_forward(kind) and (is_installed or "forward" in vars(kind))
    return False


def _has_a_forward(kind: type) -> bool:
    """Return whether the class has a forward, other than one that only hands on to nn.Module's."""
    for base in kind.__mro__:
        forward = vars(base).get("forward")
        only_hands_on = isinstance(forward, FunctionType) and forward.__code__.co_names == ("super", "forward")
        if forward is not None and base is not nn.Module and not only_hands_on:
            return True
    return False


def _names_a_child(function: FunctionType, module: nn.Module) -> bool:
    names = inspect.unwrap(function).__code__.co_names
    return any(name in module._modules for name in names)


def attributes_used(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yield each attribute that the bytecode fetches, and whether for a "call", a "loop" or "other" use."""
    for step, following in pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, CodeType):
            yield from attributes_used(step.argval)
        elif step.argval == "getattr" or _loads_eval(step):
            yield "_modules", "other"
        elif step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr):
            yield step.argval, "call"
        elif step.opname == "LOAD_ATTR" and "_IF_" not in following.opname:
            yield step.argval, "loop" if following.opname == "GET_ITER" else "other"


def _loads_eval(step: dis.Instruction) -> bool:
    """Return whether the instruction fetches Python's eval or exec, with which code can reach any layer unseen."""
    return step.opname == "LOAD_GLOBAL" and step.argval in ("eval", "exec")


def tree_of(function: FunctionType) -> tuple[Definition, dict[str, Any]]:
    """Return the function's definition, and the outer variables that it uses. Raises Unreadable."""
    if any(map(_loads_eval, dis.get_instructions(function))):
        raise Unreadable
    tree = _parsed(function.__code__)
    if tree is None:
        return _traced(function)
    return tree, outer_variables(function)


@lru_cache(maxsize=1024)
def _parsed(code: CodeType) -> Definition | None:
    """Return the definition from the source file, or None if it is not there, or was edited since its import."""
    try:
        lines, _ = inspect.findsource(code)
        definitions = _definitions("".join(lines))
        [tree] = definitions.get((code.co_name, code.co_firstlineno), [])
        statement = ast.copy_location(ast.Expr(tree), tree) if isinstance(tree, ast.Lambda) else tree
        module_code = compile(ast.Module([statement], []), "", "exec")
    except (OSError, SyntaxError, ValueError):
        return None
    recompiled = [constant for constant in module_code.co_consts if inspect.iscode(constant)][-1]
    edited_since_import = not set(recompiled.co_names) <= {*code.co_names, *code.co_freevars}
    return None if edited_since_import else tree


@lru_cache(maxsize=32)
def _definitions(source: str) -> dict[tuple[str, int], list[Definition]]:
    """Return a file's functions and lambdas, by the name and the first line that their compiled code has."""
    definitions: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            definitions.setdefault((node.name, first_line), []).append(node)
    return definitions


def _traced(function: FunctionType) -> tuple[Definition, dict[str, Any]]:
    """Have torch.fx write the source of code that was typed at a prompt. That is exact if there is one path."""
    steps = {step.opname for step in dis.get_instructions(function)}
    branches = any("_IF_" in step for step in steps)
    stores_elsewhere = any(step.startswith("STORE") and "FAST" not in step for step in steps)
    if branches or stores_elsewhere:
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
