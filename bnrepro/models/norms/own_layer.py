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
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from bnrepro.errors import BadInput
from bnrepro.introspection.variables import outer_variables
from bnrepro.models.norms import NORMS, OwnLayer

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class _Statement(NamedTuple):
    """A statement at the top level of a module."""

    module: str
    node: ast.stmt


def own_layer(norm: str) -> partial[Any]:
    """Import what `module:Name(alpha=2)` names, and return it ready to be called with the number of features."""
    try:
        layer = OwnLayer.parse(norm)
    except ValueError as error:
        cause = error if ":" in norm else "should be module:Name, such as mine:RmsNorm for a class in mine.py"
        raise BadInput(f"The layer is {norm!r}, but {cause}.") from None
    working_folder = str(Path.cwd())
    if working_folder not in sys.path:  # as `python -m` has it
        sys.path.insert(0, working_folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(layer.module)
        return partial(getattr(module, layer.name), **layer.keywords())
    except Exception as error:  # a user's code can raise anything
        raise BadInput(
            f"Cannot import {norm}: {type(error).__name__}: {error}. It needs {layer.name} in "
            f"{layer.module.replace('.', '/')}.py, in the working folder or an installed package."
        ) from error


def source_digest(norm: str) -> str:
    """Import a user's layer, and return a digest of its code. For a built-in norm, return "".

    The digest also covers what the layer uses in its package or in the user's own files. Comments, docstrings, layout
    and definitions that the layer does not use make no difference.
    """
    if norm in NORMS:
        return ""
    own_layer(norm)  # imports the module, or refuses
    layer = OwnLayer.parse(norm)
    imported = getattr(sys.modules[layer.module], layer.name)
    code = _used_source(layer.module, layer.name, imported)
    if not code:  # it has no source file, as in a notebook
        code = _bytecode(imported)
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _bytecode(defined: object, within: tuple[object, ...] = ()) -> str:
    """Return the compiled code of a class or a function as text, with its constants, defaults and helpers.

    `within` holds the functions that led here, so that one which calls itself is taken once.
    """
    if inspect.isclass(defined):
        return "".join(_bytecode(method, within) for method in _methods_from_own_module(defined))
    if inspect.isfunction(defined):
        if defined in within:
            return ""
        parts = [defined.__code__, *(defined.__defaults__ or ()), *_helpers_of(defined)]
        return "".join(_bytecode(part, (*within, defined)) for part in parts)
    if isinstance(defined, CodeType):
        constants = [_bytecode(constant) for constant in defined.co_consts]
        return repr([defined.co_code, defined.co_names, *constants])
    if isinstance(defined, int | float | str | tuple):
        return repr(defined)
    return ""


def _helpers_of(function: FunctionType) -> list[object]:
    """Return the constants, and the functions and classes of its own module, that a function takes from outside."""
    helpers = []
    for name, value in sorted(outer_variables(function).items()):
        is_constant = isinstance(value, int | float | str)
        is_own_code = getattr(value, "__module__", None) == function.__module__ and name != "__class__"
        if is_constant or is_own_code:
            helpers.append(value)
    return helpers


def _methods_from_own_module(layer_class: type) -> list[object]:
    """Return a class's methods, and those of its bases that are defined in the same module."""
    methods: list[object] = []
    for base in layer_class.__mro__:
        if base.__module__ == layer_class.__module__:
            methods += [member for member in vars(base).values() if inspect.isfunction(member)]
    return methods


@cache
def _used_source(module: str, name: str, imported: object) -> str:
    """Return the source of every top-level statement that the layer needs, directly or through another.

    It is cached for what was `imported`, since that is the code which runs until Python imports the file again.
    """
    packages = _defining_packages(module, imported)
    unused = {module: _top_level_statements(module)}
    used = []
    names = {name}
    # A statement that is used mentions more names and may import more modules, so repeat until nothing is added.
    while needed := _needed_statements(unused, names):
        for statement in needed:
            unused[statement.module].remove(statement.node)
            used.append(statement)
            for node in ast.walk(statement.node):
                names |= _names_mentioned(node)
                for other in _modules_imported(node, statement.module):
                    if other in unused:
                        continue
                    if _top_package(other) in packages or _is_users_module(other):
                        unused[other] = _top_level_statements(other)
    used.sort(key=lambda statement: (statement.module, statement.node.lineno, statement.node.col_offset))
    return "\n".join(ast.unparse(statement.node) for statement in used)


def _top_package(module: str) -> str:
    return module.partition(".")[0]


def _defining_packages(module: str, imported: object) -> set[str]:
    """Return the packages that name the layer, define it or define its bases. They count even if installed."""
    packages = {_top_package(module)}
    definitions = imported.__mro__ if inspect.isclass(imported) else (imported,)
    for definition in definitions:
        defining_module = getattr(definition, "__module__", None)
        if defining_module:
            packages.add(_top_package(defining_module))
    return packages - {"torch", "bnrepro", *sys.stdlib_module_names}


def _top_level_statements(module: str) -> list[ast.stmt]:
    """Parse a module's file into statements, without docstrings and with one name to an import."""
    file = _file_of(module)
    if file is None or file.suffix != ".py":
        return []
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
    statements: list[ast.stmt] = []
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single_import = copy.copy(statement)
                single_import.names = [alias]
                statements.append(single_import)
        else:
            statements.append(statement)
    return statements


def _needed_statements(nodes_by_module: dict[str, list[ast.stmt]], names: set[str]) -> list[_Statement]:
    needed = []
    for module, nodes in nodes_by_module.items():
        needed += [_Statement(module, node) for node in nodes if _is_needed(node, names)]
    return needed


def _is_needed(statement: ast.stmt, names: set[str]) -> bool:
    """Return whether code that mentions these names may depend on the statement.

    One that only defines a name is needed if that name is. Any other may change anything.
    """
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name, decorator_list=[]):
            return name in names
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in names
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            if alias.name == "*":
                return True
            bound_name = alias.asname if alias.asname else _top_package(alias.name)
            return bound_name in names
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) != "__name__ == '__main__'"
    return True


def _names_mentioned(node: ast.AST) -> set[str]:
    """Return the identifiers in the node itself. Strings count too, since getattr may use them."""
    return {value for _, value in ast.iter_fields(node) if isinstance(value, str)}


def _modules_imported(node: ast.AST, importer: str) -> Iterator[str]:
    """Yield every name in an import statement that may be a module: a, a.b and a.b.c for `from a.b import c`."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    prefix = _resolve_from_clause(node, importer) if isinstance(node, ast.ImportFrom) else []
    for alias in node.names:
        parts = [*prefix, *alias.name.split(".")]
        for length in range(1, len(parts) + 1):
            yield ".".join(parts[:length])


def _resolve_from_clause(node: ast.ImportFrom, importer: str) -> list[str]:
    """Return the parts of the absolute name after `from`, or none if a relative one leads outside its package."""
    file = _file_of(importer)
    is_package = file is not None and file.stem == "__init__"
    package = importer if is_package else importer.rpartition(".")[0]
    written_name = "." * node.level + (node.module or "")
    try:
        return importlib.util.resolve_name(written_name, package).split(".")
    except ImportError:
        return []


def _is_users_module(module: str) -> bool:
    """Return whether the module is in the user's own files: not Python's, not ours, and not installed."""
    package = _top_package(module)
    if package == "bnrepro" or package in sys.stdlib_module_names:
        return False
    file = _file_of(package)
    if file is None:  # a folder without an __init__.py has no file of its own
        file = _file_of(module)
    if file is None:
        return False
    install_folders = [*site.getsitepackages(), site.getusersitepackages()]
    return not any(file.is_relative_to(folder) for folder in install_folders)


def _file_of(module: str) -> Path | None:
    """Return the file that a module was imported from, or would be."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file:
        with suppress(ImportError, ValueError):  # the name is not a module's
            file = getattr(importlib.util.find_spec(module), "origin", None)
    return Path(file) if file else None
