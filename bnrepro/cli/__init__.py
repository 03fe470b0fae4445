"""The commands: each parses, calls the library and prints. Heavy libraries are imported only where needed."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import bnrepro
from bnrepro.cli import plot, sweep, train, verify
from bnrepro.cli.flags import Command
from bnrepro.errors import BadInput, BnreproError, Stopped, explaining_lack_of_memory
from bnrepro.models.kinds import KINDS
from bnrepro.terminal import MessageHandler, complain

app = typer.Typer(
    help="Reproduce the Batch Normalization paper (Ioffe and Szegedy, 2015), and test its claims.",
    epilog="\b\nStart with:\n  bnrepro train-mnist --no-bn\n  bnrepro train-mnist --bn\n  bnrepro plot fig1",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's columns cut flags short at 80 characters
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(command: Callable[..., None], name: str | None = None) -> None:
    app.command(name, cls=Command, short_help=str(command.__doc__).partition(". ")[0].rstrip(".") + ".")(command)


for name, kind in KINDS.items():
    _add(getattr(train, name.replace("-", "_"), None) or train.command_for(kind), name)
for command in (plot.plot, verify.verify, verify.report, verify.reproduce, plot.runs):
    _add(command)
for command in (train.track_activations, train.evaluate, verify.check_layer):
    _add(command)
for command in (sweep.sweep, sweep.race, sweep.experiment, verify.compare):
    _add(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bnrepro {bnrepro.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for a folder's name that the encoding cannot hold
    logger = logging.getLogger("bnrepro")
    logger.setLevel(logging.INFO)
    logger.addHandler(MessageHandler())
    try:
        with explaining_lack_of_memory():
            app(prog_name="bnrepro")
    except Stopped as stop:
        complain(str(stop))
        raise
    except BnreproError as error:
        complain(f"Error: {error}")
        sys.exit(error.exit_status)
    except UnicodeEncodeError as error:
        complain(f"Error: this locale's encoding, {error.encoding}, cannot hold {error.object!a}. Set PYTHONUTF8=1.")
        sys.exit(BadInput.exit_status)
    except OSError as error:
        complain(f"Error: {error}")
        sys.exit(1)
