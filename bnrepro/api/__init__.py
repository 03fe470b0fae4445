"""A function for each command, which takes its flags as keywords. The commands call these, and print."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bnrepro.runs.execution import Execution
from bnrepro.settings import Checked, spell

PathLike = str | os.PathLike[str]
Folders = PathLike | Sequence[PathLike] | None
Where = str | Sequence[str] | Mapping[str, Any] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def as_path(path: PathLike | None) -> Path | None:
    """Return the path with its ~ expanded, or None for None."""
    return None if path is None else Path(path).expanduser()


def as_paths(folders: Folders) -> list[Path]:
    """Return no folder, one or several as a list of paths."""
    if isinstance(folders, str | os.PathLike):
        folders = [folders]
    return [Path(folder).expanduser() for folder in folders or []]


def as_conditions(where: Where) -> list[str]:
    """Return `where` as the command line has it: a list of KEY=VALUE."""
    if isinstance(where, str):
        return [where]
    if not isinstance(where, Mapping):
        return list(where or [])
    conditions = []
    for key, wanted in where.items():
        values = wanted if isinstance(wanted, list | tuple | range | set) else [wanted]
        conditions += [f"{key}={spell(value)}" for value in values]
    return conditions


def keywords_from(*models: type[Checked], leave_out: Collection[str] = ()) -> Callable[[Function], Function]:
    """Return a decorator that shows the models' fields in a signature, in place of its **keywords.

    That is for `help`, and for a notebook's completion.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD
        ]
        skipped = {parameter.name for parameter in parameters} | set(leave_out)
        for model in models:
            for name, field in model.user_fields().items():
                if name not in skipped:
                    parameters.append(_optional_keyword(name, field.annotation))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


def _optional_keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are not None. NumPy's numbers, as from a loop over np.logspace, become Python's."""
    values = {}
    for key, value in keywords.items():
        if value is not None:
            values[key] = value.item() if hasattr(value, "dtype") else value
    return values


def take_execution(values: dict[str, Any], keys: Collection[str] = tuple(Execution.model_fields)) -> Execution:
    """Remove the keywords that say how to run, such as `device`, from `values`, and return them checked."""
    return Execution.parse({key: values.pop(key) for key in keys if key in values})
