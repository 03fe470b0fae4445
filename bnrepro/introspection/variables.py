"""The variables that a Python function takes from outside itself. Nothing here imports torch."""

import dis
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


def outer_variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that the function takes from its module and from the functions around it."""
    names = _global_names(function.__code__) & function.__globals__.keys()
    variables = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> set[str]:
    """Return the global names that this code or the functions inside it read."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner_names = [_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    return names.union(*inner_names)
