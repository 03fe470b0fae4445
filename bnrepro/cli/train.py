"""The commands that train or run a network."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import bnrepro
from bnrepro.cli.flags import Force, Json, Quiet, TensorBoard, flags_from
from bnrepro.files import relative
from bnrepro.models.inception.settings import VARIANTS, EvaluationSettings, InceptionSettings
from bnrepro.models.kinds import KINDS, Kind
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.options import UnitChoice
from bnrepro.runs.execution import Execution
from bnrepro.runs.listing import list_runs
from bnrepro.runs.run import Run
from bnrepro.settings import dashed, spell, spell_flags
from bnrepro.terminal import print_json, print_table, speaks
from bnrepro.text import printable

Given = dict[str, Any]
RunOut = Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: in results/runs.")]


def _print_outcomes(runs: Sequence[Run], out: Path | None, as_json: bool) -> None:
    runs = [replace(run, folder=run.folder if out and out.is_absolute() else relative(run.folder)) for run in runs]
    if as_json and speaks():
        listed = list_runs(runs)
        print_json(listed if len(listed) > 1 else listed[0])
    for run in runs if speaks() and not as_json else ():
        record = run.record
        accuracy = f", accuracy {record.accuracy:.2%}" if record.status == "finished" and record.accuracy else ""
        print(printable(f"{run.folder}: {record.status} at step {record.steps_done:,}{accuracy}"))


def _data_flag(command: str) -> Any:
    return typer.Option(metavar="PATH", help=KINDS[command].data_help)


def command_for(kind: Kind) -> Callable[..., None]:
    """The command of a kind of run that needs no more than its settings and its data."""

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
        from bnrepro.api.training import train_any

        run = train_any(kind.settings.command, settings, data, out, not quiet, force=force, tensorboard=tensorboard)
        _print_outcomes([run], out, as_json)

    command.__doc__ = f"{kind.summary} The same command again resumes it."
    return command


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
    from bnrepro.runs.drift import drift_by_layer

    choice = UnitChoice.parse(shown)
    runs = bnrepro.track_activations(
        data=data, out=out, force=force, tensorboard=tensorboard, progress=not quiet, **settings, **shown
    )
    _print_outcomes(runs, out, as_json)
    if as_json:
        return
    drifts, folders = drift_by_layer(runs, choice.layer, choice.unit), [relative(run.folder) for run in runs]
    rows = [[str(row.layer), row.network, f"{row.drift:.3f}", f"{row.relative:.3f}"] for row in drifts]
    which = "The median over each layer's units" if choice.unit is None else f"Unit {choice.unit}"
    print()
    to_draw = " ".join(["bnrepro plot activations", *(shlex.quote(str(each)) for each in folders), *spell_flags(shown)])
    print_table(["Layer", "Network", "Drift", "Relative drift"], rows, (2, 3), f"{which}. To draw it:\n  {to_draw}")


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
    flags = {"force": force, "tensorboard": tensorboard, "dry_run": dry_run, **settings, **execution}
    outcome = bnrepro.train_inception(name, data=data, out=out, progress=not quiet, **flags)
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
    cells = [result[key] for key in ("data", "preset", "stats")]
    cells += [f"{result[key]:,}" for key in ("models", "crops", "images")]
    cells += [f"{result[key]:.2%}" for key in ("top1", "top5")]
    print_table(["Data", "Preset", "Statistics", "Models", "Crops", "Images", "Top-1", "Top-5"], [cells], range(3, 8))
