"""The commands: each parses, calls the library and prints. Heavy libraries are imported only where needed."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import bnrepro
from bnrepro.cli import checks, plot, runs, sweep, train, verify
from bnrepro.cli.command import Command
from bnrepro.errors import BadInput, BnreproError, Stopped, explaining_lack_of_memory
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

# In the order of --help.
_COMMANDS: dict[str, Callable[..., None]] = {
    **train.training_commands(),
    "plot": plot.plot,
    "verify": verify.verify,
    "report": verify.report,
    "reproduce": verify.reproduce,
    "runs": runs.runs,
    "track-activations": train.track_activations,
    "evaluate": train.evaluate,
    "check-layer": checks.check_layer,
    "sweep": sweep.sweep,
    "race": sweep.race,
    "experiment": sweep.experiment,
    "compare": checks.compare,
}


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0].rstrip(".") + "."


for name, command in _COMMANDS.items():
    app.command(name, cls=Command, short_help=_first_sentence(str(command.__doc__)))(command)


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
    """Run the command line. An expected failure becomes one message and an exit status."""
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
