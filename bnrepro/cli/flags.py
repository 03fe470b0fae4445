"""The flags that several commands share, and those that are made from the fields of a command's settings."""

import functools
import inspect
import logging
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from bnrepro.settings import Checked, dashed, spell, spell_flags

_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "WORD"}


def _only_warn(quiet: bool) -> bool:
    """Act on --quiet as soon as it is parsed, so that no command has to."""
    if quiet:
        logging.getLogger("bnrepro").setLevel(logging.WARNING)
    return quiet


Folders = Annotated[
    list[Path] | None, typer.Argument(metavar="FOLDER", help="Folders to search for runs. Default: results/runs.")
]
Where = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only the runs with this setting. Repeatable.")
]
Reference = Annotated[bool, typer.Option("--reference", help="Our own results, in place of a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", callback=_only_warn, help="Show no progress, and only warnings.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the run that is in the folder.")]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Also write live curves, in the run's folder.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", min=1, max=1024, help="Runs at a time. Default: one a core.")]


def flags_from(
    parameter: str, model: type[Checked], leave_out: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command a flag for each field of `model`.

    The flags take the place of the command's `parameter`, which receives a dict of those that the user gave.
    """
    leave_out = (*leave_out, "layer_digest")  # which training records
    fields = {name: field for name, field in model.user_fields().items() if name not in leave_out}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            given = {}
            for name in fields:
                value = values.pop(name)
                if value is not None:
                    given[name] = value
            values[parameter] = given
            command(**values)

        # typer reads a command's flags from its signature and its annotations.
        signature = inspect.signature(command)
        arguments = [argument for name, argument in signature.parameters.items() if name != parameter]
        arguments += [_flag(name, field) for name, field in fields.items()]
        with_flags.__signature__ = signature.replace(parameters=arguments)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {argument.name: argument.annotation for argument in arguments}
        return with_flags

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the parameter that makes typer offer a field as a flag.

    The model checks the value, so that flags and sweep files are refused in the same words.
    """
    value_type: Any = field.annotation
    if type(None) in typing.get_args(value_type):  # X | None
        value_type = typing.get_args(value_type)[0]
    choices = typing.get_args(value_type)  # of a Literal
    if choices:
        value_type = type(choices[0])

    sentences = [field.description or ""]
    if choices:
        sentences.append(f"One of: {', '.join(map(str, choices))}.")
    if not field.is_required() and field.default not in (None, ""):
        default = spell_flags({name: field.default})[0] if value_type is bool else spell(field.default)
        sentences.append(f"Default: {default}.")

    spelling = f"--{dashed(name)}"
    if value_type is bool:
        spelling += f"/--no-{dashed(name)}"
    option = typer.Option(spelling, help=" ".join(sentences), metavar=_METAVARS.get(value_type), show_default=False)
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
