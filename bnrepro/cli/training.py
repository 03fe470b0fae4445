"""The commands that train or run a network."""

import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bnrepro.cli.flags import Force, Json, TensorBoard, flags_from
from bnrepro.cli.terminal import print_json, print_table, progress_display, speaks
from bnrepro.errors import BadInput
from bnrepro.kinds import Kind
from bnrepro.settings import Execution, InceptionSettings, MnistSettings
from bnrepro.settings.base import dashed, spell, spell_flags
from bnrepro.settings.inception import VARIANTS, Protocol
from bnrepro.settings.plot import UnitChoice

log = logging.getLogger(__name__)

Given = dict[str, Any]
DigitData = Annotated[Path | None, typer.Option(metavar="PATH", help="Digits of your own. Default: bundled MNIST.")]
RunOut = Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: in results/runs.")]


def _print_outcome(folder: Path) -> None:
    from bnrepro.runs.folder import RunFolder

    if speaks():
        record = RunFolder(folder).read_record()
        scored = record.status == "finished" and record.accuracy is not None
        accuracy = f", accuracy {record.accuracy:.2%}" if scored else ""
        print(f"{folder}: {record.status} at step {record.steps_done:,}{accuracy}")


def command_for(kind: Kind) -> Callable[..., None]:
    """The command of a kind of run that needs no more than its settings and its data."""
    data_flag = typer.Option(metavar="PATH", help=kind.data_help)

    @flags_from("settings", kind.settings, "Settings")
    def train(
        settings: Given,
        data: Annotated[Path | None, data_flag] = None,
        out: RunOut = None,
        force: Force = False,
        tensorboard: TensorBoard = False,
    ) -> None:
        checked = kind.settings.from_user(settings)
        with progress_display() as progress:
            folder = kind.train(checked, data, out, force=force, progress=progress, tensorboard=tensorboard)
        _print_outcome(folder)

    train.__doc__ = f"{kind.summary} The same command again resumes it."
    return train


@flags_from("shown", UnitChoice)
@flags_from("settings", MnistSettings, leave_out=("bn", "all_layers", "unit"))
def track_activations(
    settings: Given,
    shown: Given,
    data: DigitData = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The pair's parent. Default: results/runs.")] = None,
    force: Force = False,
    tensorboard: TensorBoard = False,
) -> None:
    """Train both MNIST networks alike, log every hidden layer, and compare their drift."""
    choice = UnitChoice.parse(shown)
    if settings.get("norm") == "none":
        raise BadInput("One of the two networks has no normalization already. --norm names the other's.")
    checked = MnistSettings.from_user({"norm": "batch", "unit": choice.unit or 0} | settings)
    if (choice.layer or 0) > checked.depth:
        raise BadInput(f"layer is {choice.layer}, but should be at most the depth, {checked.depth}.")
    from bnrepro import mnist
    from bnrepro.analysis.discovery import find
    from bnrepro.analysis.drift import drift_by_layer

    with progress_display() as progress:
        folders = mnist.track_activations(checked, data, out, force, progress, tensorboard)
    for folder in folders:
        _print_outcome(folder)
    drifts = drift_by_layer(find(folders).runs, choice.layer, choice.unit)
    rows = [[str(row.layer), row.network, f"{row.drift:.3f}", f"{row.relative:.3f}"] for row in drifts]
    which = "The median over each layer's units" if choice.unit is None else f"Unit {choice.unit}"
    print()
    to_draw = " ".join(["bnrepro plot activations", *(shlex.quote(str(each)) for each in folders), *spell_flags(shown)])
    print_table(["Layer", "Network", "Drift", "Relative drift"], rows, (2, 3), f"{which}. To draw it:\n  {to_draw}")


@flags_from("execution", Execution)
@flags_from("settings", InceptionSettings, ("variant", "processes"))
def imagenet_variant(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of: {', '.join(VARIANTS)}.")],
    settings: Given,
    execution: Given,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds train/ and val/. Default: Imagenette.")
    ] = None,
    out: RunOut = None,
    force: Force = False,
    tensorboard: TensorBoard = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the settings and the parameter count.")] = False,
) -> None:
    """Train an Inception variant of Figures 2 and 3. The same command again resumes it."""
    from bnrepro.inception import train

    checked = InceptionSettings.from_user(settings | {"variant": name, "processes": train.launched_processes()})
    how = Execution.parse(execution)
    if checked.decay_steps and "fast_decay" in settings:
        log.warning("--decay-steps sets the whole schedule, so --fast-decay and --no-fast-decay have no effect.")
    if dry_run:
        classes, parameters = train.network_size(checked, data)
        rows = [[dashed(key), spell(value)] for key, value in checked.model_dump().items()]
        print_table(["Setting", "Value"], [*rows, ["classes", str(classes)], ["parameters", f"{parameters:,}"]])
        return
    with progress_display() as progress:
        folder = train.train_inception(checked, data, out, how, force, progress, tensorboard)
    _print_outcome(folder)


@flags_from("execution", Execution, leave_out=("engine",))
@flags_from("protocol", Protocol)
def evaluate(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS", help="One Inception run, or several for an ensemble.")],
    protocol: Given,
    execution: Given,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="The images. Default: where they last were.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An ensemble's folder. Default: beside the runs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Top-1 and top-5 accuracy of a run or an ensemble, saved for Figure 4."""
    checked, how = Protocol.parse(protocol), Execution.parse(execution)
    from bnrepro.inception import evaluate as evaluation

    with progress_display() as progress:
        result = evaluation.evaluate(runs, checked, data, out, how, progress)
    if as_json:
        print_json(result)
        return
    counts = [f"{result[key]:,}" for key in ("models", "crops", "images")]
    print_table(
        ["Data", "Preset", "Statistics", "Models", "Crops", "Images", "Top-1", "Top-5"],
        [
            [
                result["data"],
                result["preset"],
                result["stats"],
                *counts,
                f"{result['top1']:.2%}",
                f"{result['top5']:.2%}",
            ]
        ],
        right=range(3, 8),
    )
