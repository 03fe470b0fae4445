"""Make a command's flags from the fields of its settings models."""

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
    """Replace a command's parameter by a flag for each field. It gets a dict of those that were given."""
    leave_out = (*leave_out, "layer_digest")  # which training records
    fields = {name: field for name, field in model.user_fields().items() if name not in leave_out}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            given = {name: value for name in fields if (value := values.pop(name)) is not None}
            command(**values, **{parameter: given})

        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.name != parameter]
        flags = [_flag(name, field) for name, field in fields.items()]
        with_flags.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in own + flags}
        return with_flags

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """The model checks the value, so that flags and sweep files are refused in the same words."""
    kind: Any = field.annotation
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    sentences = [field.description or ""]
    if choices := typing.get_args(kind):
        kind = type(choices[0])
        sentences.append(f"One of: {', '.join(map(str, choices))}.")
    if not field.is_required() and field.default not in (None, ""):
        default = spell_flags({name: field.default})[0] if kind is bool else spell(field.default)
        sentences.append(f"Default: {default}.")
    spelled = f"--{dashed(name)}/--no-{dashed(name)}" if kind is bool else f"--{dashed(name)}"
    option = typer.Option(spelled, help=" ".join(sentences), metavar=_METAVARS.get(kind), show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
