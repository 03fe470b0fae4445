"""A user's own layer: import it, and take a digest of its source."""

import ast
import copy
import hashlib
import importlib
import importlib.util
import inspect
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.models.norms import NORMS, OwnLayer

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def own_layer(norm: str) -> partial[Any]:
    """What `module:Name(alpha=2)` names, still to be called with the number of features."""
    try:
        layer = OwnLayer.parse(norm)
    except ValueError as error:
        cause = error if ":" in norm else "should be module:Name, such as mine:RmsNorm for a class in mine.py"
        raise BadInput(f"The layer is {norm!r}, but {cause}.") from None
    if (here := str(Path.cwd())) not in sys.path:  # as `python -m` has it
        sys.path.insert(0, here)
    importlib.invalidate_caches()
    try:
        return partial(getattr(importlib.import_module(layer.module), layer.name), **layer.keywords())
    except Exception as error:  # a user's code can raise anything
        raise BadInput(
            f"Cannot import {norm}: {type(error).__name__}: {error}. It needs {layer.name} in "
            f"{layer.module.replace('.', '/')}.py, in the working folder or an installed package."
        ) from error


def source_digest(norm: str) -> str:
    """It changes with the layer's code, and with what that uses in its package or in the user's own files.

    A built-in norm has "".
    Comments, docstrings, layout and definitions that the layer does not use make no difference. It imports the layer.
    """
    if norm in NORMS:
        return ""
    own_layer(norm)
    layer = OwnLayer.parse(norm)
    imported = getattr(sys.modules[layer.module], layer.name)
    code = _used_source(layer.module, layer.name, imported) or _bytecode(imported)
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _bytecode(defined: object) -> str:
    """For a layer without a source file, as in a notebook: its own methods, and those of its bases there."""
    if inspect.isclass(defined):
        bases = [base for base in defined.__mro__ if base.__module__ == defined.__module__]
        return "".join(_bytecode(each) for base in bases for each in vars(base).values() if inspect.isfunction(each))
    if inspect.isfunction(defined):
        return _bytecode(defined.__code__) + "".join(map(_bytecode, defined.__defaults__ or ()))
    if isinstance(defined, CodeType):
        return repr([defined.co_code, defined.co_names, *map(_bytecode, defined.co_consts)])
    return repr(defined) if isinstance(defined, int | float | str | tuple) else ""


@cache
def _used_source(module: str, name: str, imported: object) -> str:
    """Cached for what was `imported`, since that is the code which runs until Python imports the file again."""
    packages = _packages_behind(module, imported)
    unused, used, names = {module: _statements(module)}, [], {name}
    while found := [(home, each) for home in unused for each in unused[home] if _is_needed(each, names)]:
        for home, statement in found:
            unused[home].remove(statement)
            used.append((home, statement))
            for node in ast.walk(statement):
                # Strings count as names, for getattr's sake.
                names |= {value for _, value in ast.iter_fields(node) if isinstance(value, str)}
                for other in _modules_imported(node, home):
                    if other not in unused and (other.partition(".")[0] in packages or _is_users(other)):
                        unused[other] = _statements(other)
    used.sort(key=lambda each: (each[0], each[1].lineno, each[1].col_offset))
    return "\n".join(ast.unparse(statement) for _, statement in used)


def _packages_behind(module: str, imported: object) -> set[str]:
    """Those that name the layer, define it, or define its bases. They count as its source, even if installed."""
    definitions = imported.__mro__ if inspect.isclass(imported) else (imported,)
    modules = [module, *(getattr(definition, "__module__", None) or module for definition in definitions)]
    return {name.partition(".")[0] for name in modules} - {"torch", "bnrepro", *sys.stdlib_module_names}


def _statements(module: str) -> list[ast.stmt]:
    """Those at the top of its file, without docstrings, and with one name to an import."""
    file = _file_of(module)
    tree = ast.parse(file.read_bytes() if file and file.suffix == ".py" else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
    statements: list[ast.stmt] = []
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                statements.append(single := copy.copy(statement))
                single.names = [alias]
        else:
            statements.append(statement)
    return statements


def _is_needed(statement: ast.stmt, names: set[str]) -> bool:
    """A statement that only defines a name is needed if that name is. Any other may change anything."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name, decorator_list=[]):
            return name in names
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in names
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return alias.name == "*" or (alias.asname or alias.name.partition(".")[0]) in names
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) != "__name__ == '__main__'"
    return True


def _modules_imported(node: ast.AST, home: str) -> Iterator[str]:
    """Every name in an import statement that may be a module."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        start = []
        if isinstance(node, ast.ImportFrom):
            is_package = (file := _file_of(home)) and file.stem == "__init__"
            package = home if is_package else home.rpartition(".")[0]
            with suppress(ImportError):
                start = importlib.util.resolve_name("." * node.level + (node.module or ""), package).split(".")
        for alias in node.names:
            parts = [*start, *alias.name.split(".")]
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def _is_users(module: str) -> bool:
    top = module.partition(".")[0]
    if top == "bnrepro" or top in sys.stdlib_module_names:
        return False
    file = _file_of(top) or _file_of(module)  # a folder without an __init__.py has no file of its own
    return bool(file and not any(map(file.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])))


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    with suppress(ImportError, ValueError):  # the name is not a module's
        file = file or getattr(importlib.util.find_spec(module), "origin", None)
    return Path(file) if file else None
