"""Train one run, or evaluate it."""

import logging
from pathlib import Path
from typing import Any

from bnrepro.api import Folders, PathLike, as_path, as_paths, given, keywords_from, take_execution
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import EvaluationSettings, InceptionSettings
from bnrepro.models.kinds import KINDS
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.execution import Execution
from bnrepro.runs.loop import train
from bnrepro.runs.run import Run
from bnrepro.terminal import progress_display

log = logging.getLogger(__name__)


@keywords_from(MnistSettings)
def train_mnist(
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train the network of Figure 1, or one like it, as `bnrepro train-mnist` does.

    The same call again resumes the run, or returns it at once if it is finished.

    Args:
        data: Your own, in place of the default.
        out: The run's folder. By default, one in results/runs that is named after the settings.
        force: Replace the run that the folder holds.
        tensorboard: Also write live curves.
        progress: Show a bar and messages.
        **settings: The command's flags, with underscores for dashes.

    Returns:
        The Run. Its `metrics`, `activations`, `gradients` and `timing` are DataFrames, beside its `folder`,
        `settings` and `status`. A run that diverges is returned too.

    Raises:
        BadInput: If a setting or the data is wrong, or the folder holds another run.
        RunFailed: If training could not go on. What was done is kept.
    """
    return train_any(
        MnistSettings.command, data=data, out=out, force=force, tensorboard=tensorboard, progress=progress, **settings
    )


@keywords_from(LstmSettings)
def train_lstm(
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train an LSTM that reads a digit row by row, as `bnrepro train-lstm` does. The rest is as in `train_mnist`."""
    return train_any(
        LstmSettings.command, data=data, out=out, force=force, tensorboard=tensorboard, progress=progress, **settings
    )


@keywords_from(InceptionSettings, Execution)
def train_inception(
    variant: str,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    dry_run: bool = False,
    **settings: Any,
) -> Any:
    """Train an Inception variant, such as "bn-x5", as `bnrepro imagenet-variant` does.

    The rest is as in `train_mnist`. A dry run returns a dict of the settings, the classes and the parameter count.
    """
    from bnrepro.models.inception.preparing import launched_processes

    values = given({"variant": variant, "processes": launched_processes(), **settings})
    if values.get("decay_steps") and "fast_decay" in values:
        log.warning("--decay-steps sets the whole schedule, so --fast-decay and --no-fast-decay have no effect.")
    if dry_run:
        return _describe_inception(values, as_path(data))
    return train_any(
        InceptionSettings.command, data=data, out=out, force=force, tensorboard=tensorboard, progress=progress, **values
    )


def _describe_inception(values: dict[str, Any], data: Path | None) -> dict[str, Any]:
    """Return what a dry run shows: the settings, and the numbers of classes and of parameters."""
    from bnrepro.models.inception.preparing import network_size

    take_execution(values)  # they are checked, though a dry run has no use for them
    settings = InceptionSettings.from_user(values)
    classes, parameters = network_size(settings, data)
    return settings.listed() | {"classes": classes, "parameters": parameters}


def train_any(
    command: str,
    /,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    **keywords: Any,
) -> Run:
    """Train a run of the kind that `command` names, such as "train-mnist". The rest is as in `train_mnist`."""
    kind = KINDS[command]
    values = given(keywords)
    execution = take_execution(values, kind.execution_keys)
    settings = kind.settings.from_user(values)
    with progress_display(progress) as show:
        folder = train(
            settings, as_path(data), as_path(out), execution, force=force, progress=show, tensorboard=tensorboard
        )
        return Run.open(folder.absolute())


@keywords_from(MnistSettings, leave_out=("bn", "all_layers"))
def track_activations(
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    layer: int | None = None,
    **settings: Any,
) -> list[Run]:
    """Train the MNIST network without BN and with it, logging every hidden layer, as `bnrepro track-activations` does.

    It returns the two runs, and `out` is their parent. `plot("activations", layer=...)` draws a layer.
    """
    if settings.get("norm") == "none":
        raise BadInput("One of the two networks has no normalization already. --norm names the other's.")
    checked = MnistSettings.from_user({"norm": "batch"} | given(settings))
    if layer is not None and not 1 <= layer <= checked.depth:
        raise BadInput(f"layer is {layer}, but should be from 1 to the depth, {checked.depth}.")
    from bnrepro.claims.mnist.activations import train_pair

    with progress_display(progress) as show:
        folders = train_pair(checked, as_path(data), as_path(out), force=force, progress=show, tensorboard=tensorboard)
    return [Run.open(folder.absolute()) for folder in folders]


@keywords_from(EvaluationSettings, Execution, leave_out=("engine",))
def evaluate(
    runs: Folders, *, data: PathLike | None = None, out: PathLike | None = None, progress: bool = True, **flags: Any
) -> dict[str, Any]:
    """Return the top-1 and top-5 accuracy of an Inception run or an ensemble, as `bnrepro evaluate --json` does."""
    values = given(flags)
    execution = take_execution(values)
    protocol = EvaluationSettings.parse(values)
    from bnrepro.figures import evaluate as evaluation

    with progress_display(progress) as show:
        return evaluation.evaluate(as_paths(runs), protocol, as_path(data), as_path(out), execution, show)
