"""The commands that train or run a network."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import bnrepro
from bnrepro.cli.flags import Force, Json, Quiet, TensorBoard, flags_from
from bnrepro.files import relative
from bnrepro.models.inception.settings import VARIANTS, EvaluationSettings, InceptionSettings
from bnrepro.models.kinds import KINDS, Kind
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.options import UnitChoice
from bnrepro.runs.execution import Execution
from bnrepro.runs.listing import list_runs
from bnrepro.runs.run import Run
from bnrepro.settings import dashed, spell, spell_flags
from bnrepro.terminal import is_main_process
from bnrepro.terminal.results import print_json, print_table
from bnrepro.text import printable

Given = dict[str, Any]  # the flags that the user gave
RunOut = Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: in results/runs.")]


def training_commands() -> dict[str, Callable[..., None]]:
    """Return a command for each kind of run, by name. Only Inception's is written by hand."""
    commands: dict[str, Callable[..., None]] = {}
    for name, kind in KINDS.items():
        commands[name] = imagenet_variant if name == InceptionSettings.command else _command_for(kind)
    return commands


def _data_flag(command: str) -> Any:
    return typer.Option(metavar="PATH", help=KINDS[command].data_help)


def _command_for(kind: Kind) -> Callable[..., None]:
    """Make the command of a kind of run that needs no more than its settings and its data."""

    @flags_from("settings", kind.settings)
    def command(
        settings: Given,
        data: Annotated[Path | None, _data_flag(kind.settings.command)] = None,
        out: RunOut = None,
        force: Force = False,
        tensorboard: TensorBoard = False,
        quiet: Quiet = False,
        as_json: Json = False,
    ) -> None:
        train = _training_function(kind.settings.command)
        run = train(data=data, out=out, force=force, tensorboard=tensorboard, progress=not quiet, **settings)
        _print_outcomes([run], out, as_json)

    command.__doc__ = f"{kind.summary} The same command again resumes it."
    return command


def _training_function(command: str) -> Callable[..., Run]:
    """Return the public function of a training command. A new kind of run, which has none, gets the general one."""
    if command == MnistSettings.command:
        return bnrepro.train_mnist
    if command == LstmSettings.command:
        return bnrepro.train_lstm
    from bnrepro.api.training import train_any

    return partial(train_any, command)


def _print_outcomes(runs: Sequence[Run], out: Path | None, as_json: bool) -> None:
    """Print where each run is and how it ended. Its folder is relative, unless --out was absolute."""
    if not is_main_process():
        return
    if not (out and out.is_absolute()):
        runs = [replace(run, folder=relative(run.folder)) for run in runs]
    if as_json:
        listed = list_runs(runs)
        print_json(listed if len(listed) > 1 else listed[0])
        return
    for run in runs:
        record = run.record
        line = f"{run.folder}: {record.status} at step {record.steps_done:,}"
        if record.status == "finished" and record.accuracy:
            line += f", accuracy {record.accuracy:.2%}"
        print(printable(line))


@flags_from("shown", UnitChoice)
@flags_from("settings", MnistSettings, leave_out=("bn", "all_layers", "unit"))
def track_activations(
    settings: Given,
    shown: Given,
    data: Annotated[Path | None, _data_flag(MnistSettings.command)] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The pair's parent. Default: results/runs.")] = None,
    force: Force = False,
    tensorboard: TensorBoard = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train both MNIST networks alike, log every hidden layer, and compare their drift."""
    choice = UnitChoice.parse(shown)
    runs = bnrepro.track_activations(
        data=data, out=out, force=force, tensorboard=tensorboard, progress=not quiet, **settings, **shown
    )
    _print_outcomes(runs, out, as_json)
    if not as_json:
        _print_drift(runs, choice, spell_flags(shown))


def _print_drift(runs: Sequence[Run], choice: UnitChoice, plot_flags: Sequence[str]) -> None:
    """Print each layer's drift, and the command that draws it."""
    from bnrepro.runs.drift import drift_by_layer

    drifts = drift_by_layer(runs, choice.layer, choice.unit)
    rows = [[str(row.layer), row.network, f"{row.drift:.3f}", f"{row.relative:.3f}"] for row in drifts]
    units = "The median over each layer's units" if choice.unit is None else f"Unit {choice.unit}"
    folders = [shlex.quote(str(relative(run.folder))) for run in runs]
    plot_command = " ".join(["bnrepro plot activations", *folders, *plot_flags])
    note = f"{units}. To draw it:\n  {plot_command}"
    print()
    print_table(["Layer", "Network", "Drift", "Relative drift"], rows, right=(2, 3), note=note)


@flags_from("execution", Execution)
@flags_from("settings", InceptionSettings, leave_out=("variant",))
def imagenet_variant(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of: {', '.join(VARIANTS)}.")],
    settings: Given,
    execution: Given,
    data: Annotated[Path | None, _data_flag(InceptionSettings.command)] = None,
    out: RunOut = None,
    force: Force = False,
    tensorboard: TensorBoard = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the settings and the parameter count.")] = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train an Inception variant of Figures 2 and 3. The same command again resumes it."""
    outcome = bnrepro.train_inception(
        name,
        data=data,
        out=out,
        force=force,
        tensorboard=tensorboard,
        dry_run=dry_run,
        progress=not quiet,
        **settings,
        **execution,
    )
    if not dry_run:
        _print_outcomes([outcome], out, as_json)
    elif as_json:
        print_json(outcome)
    else:
        outcome["parameters"] = f"{outcome['parameters']:,}"
        print_table(["Setting", "Value"], [[dashed(key), spell(value)] for key, value in outcome.items()])


@flags_from("execution", Execution, leave_out=("engine",))
@flags_from("protocol", EvaluationSettings)
def evaluate(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS", help="One Inception run, or several for an ensemble.")],
    protocol: Given,
    execution: Given,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="The images. Default: where they last were.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An ensemble's folder. Default: beside the runs.")
    ] = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Top-1 and top-5 accuracy of a run or an ensemble, saved for Figure 4."""
    result = bnrepro.evaluate(runs, data=data, out=out, progress=not quiet, **protocol, **execution)
    if as_json:
        print_json(result)
        return
    cells = {
        "Data": result["data"],
        "Preset": result["preset"],
        "Statistics": result["stats"],
        "Models": f"{result['models']:,}",
        "Crops": f"{result['crops']:,}",
        "Images": f"{result['images']:,}",
        "Top-1": f"{result['top1']:.2%}",
        "Top-5": f"{result['top5']:.2%}",
    }
    print_table(list(cells), [list(cells.values())], right=range(3, len(cells)))
