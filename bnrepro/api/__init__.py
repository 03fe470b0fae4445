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
    return None if path is None else Path(path).expanduser()


def as_paths(folders: Folders) -> list[Path]:
    several = [folders] if isinstance(folders, str | os.PathLike) else folders or []
    return [Path(folder).expanduser() for folder in several]


def as_conditions(where: Where) -> list[str]:
    if isinstance(where, Mapping):
        listed = {
            key: value if isinstance(value, list | tuple | range | set) else [value] for key, value in where.items()
        }
        return [f"{key}={spell(value)}" for key, values in listed.items() for value in values]
    return [where] if isinstance(where, str) else list(where or [])


def keywords_from(*models: type[Checked], leave_out: Collection[str] = ()) -> Callable[[Function], Function]:
    """Spell out a function's **keywords, for `help` and for a notebook's completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
        listed = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.annotation)
            for model in models
            for name, field in model.user_fields().items()
            if name not in (*own, *leave_out)
        ]
        function.__signature__ = signature.replace(parameters=[*own.values(), *listed])  # type: ignore[attr-defined]
        return function

    return decorate


def given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None. A loop over np.logspace gives NumPy's own numbers, which become Python's."""
    return {key: v.item() if hasattr(v, "dtype") else v for key, v in keywords.items() if v is not None}


def take_execution(values: dict[str, Any], keys: Collection[str] = tuple(Execution.model_fields)) -> Execution:
    return Execution.parse({key: values.pop(key) for key in keys if key in values})
