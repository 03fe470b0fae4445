"""A command's flags: made from the fields of its settings, and shown under headings in --help."""

import functools
import inspect
import logging
import os
import re
import sys
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from bnrepro.settings import Checked, dashed, spell, spell_flags

_STATUS_OF_A_CLOSED_PIPE = 141  # as a shell reports SIGPIPE
_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "WORD"}
# A flag that is not listed here stands under "More".
_HEADINGS = {
    "Start with": "bn preset steps seed lr data out reference suite claim require",
    "The network": "norm depth width activation placement affine init init_std init_gain initial_beta image_size "
    "per_activation_bn side_tower lrn lrn_alpha pixel_unit statistics",
    "Training": "batch_size optimizer warmup dropout weight_decay fast_decay decay_steps thorough_shuffle distortion "
    "staleness noise train_size holdout classes_per_batch",
    "What is logged or shown": "eval_every percentiles layer unit all_layers gradients tensorboard where paper overlay "
    "panel target column x by best",
    "The picture": "size font_scale caption ylim",
    "Where it runs": "jobs shard launcher slurm engine device precision threads workers",
    "For scripts": "force dry_run quiet as_json",
}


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


def _names_for(command: str | None) -> dict[str, list[tuple[str, str]]]:
    """Those that the command's argument takes. Finding them is slow, so it waits until help is asked for."""
    if command not in ("plot", "experiment"):
        return {}
    from bnrepro.claims.catalogue import by_heading
    from bnrepro.claims.needs import Experiment
    from bnrepro.plotting.drawing import Drawing

    if command == "plot":
        return {name: [(each.name, each.shows) for each in part] for name, part in by_heading(Drawing).items()}
    return {name: [(each.name, each.purpose) for each in part] for name, part in by_heading(Experiment).items()}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        heading_of = {name: heading for heading, names in _HEADINGS.items() for name in names.split()}
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], **_names_for(self.name)}
        sections |= {heading: [] for heading in (*_HEADINGS, "More")}
        places = {name: place for place, name in enumerate(heading_of)}
        for each in sorted(self.get_params(ctx), key=lambda each: places.get(str(each.name), len(places))):
            if record := each.get_help_record(ctx):
                is_argument = each.param_type_name == "argument"
                sections["Arguments" if is_argument else heading_of.get(str(each.name), "More")].append(record)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def get_help(self, ctx: Any) -> str:
        """Without the Python types that typer puts after an argument."""
        return re.sub(r"<(str|path|list\[\w+\])>", lambda found: " " * len(found[0]), super().get_help(ctx))

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # the reader has gone. typer would exit with 1, which says that a check failed
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_STATUS_OF_A_CLOSED_PIPE)
        except KeyboardInterrupt as interrupt:  # typer would drop the message that says how to resume
            raise interrupt.__cause__ or interrupt from None
