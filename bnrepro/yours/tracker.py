"""Write a run folder from a training loop that is not ours."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.models.trainer import PERCENTILES, DataRecord, percentiles_of
from bnrepro.runs.folder import ACTIVATIONS, DEFAULT_RUNS, METRICS, RECORD, RunFolder
from bnrepro.runs.record import RunRecord, Status, TrackSettings
from bnrepro.runs.tables import as_logged, read_cells, to_csv
from bnrepro.runs.writer import Logs
from bnrepro.text import suggest
from bnrepro.yours.watching import Layer, Watcher, layer_names

_UNKNOWN_DATA = DataRecord(
    name="Your own data", fingerprint="unknown", classes=1, training_images=0, evaluated_images=0
)


@contextmanager
def track(
    model: nn.Module,
    out: str | Path = DEFAULT_RUNS / "tracked",
    every: int = 50,
    layers: str | Sequence[str] | None = None,
    force: bool = False,
) -> Iterator["Tracker"]:
    """Log the percentiles of each layer's input while your own loop trains the model. The model is not changed.

    Args:
        model: Any torch module.
        out: The run folder to write, which `plot` and `runs` read.
        every: Steps between rows. The first step gets one too.
        layers: Names from `model.named_modules()`. By default, every nonlinearity, be it a module or a function.
        force: Replace a run that the folder already holds.

    Yields:
        A Tracker. Call its `step()` after each update.

    Raises:
        BadInput: If a layer's name is unknown, or the folder is in use or holds a run.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise BadInput(f"track takes a torch.nn.Module that is not scripted, not a {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    layers = [layers] if isinstance(layers, str) else layers
    if layers is not None:
        layers = [str(name).replace("_orig_mod.", "") for name in layers]
    for name in layers or ():
        if name not in (names := layer_names(model).values()):
            raise BadInput(f"The model has no layer '{name}'. {suggest(name, filter(None, names))}")
    folder = RunFolder(Path(out))
    settings = TrackSettings.parse(
        {"label": folder.path.resolve().name, "model": type(model).__name__, "eval_every": every}
    )
    with folder.locked():
        if not force and (held := folder.own_files()):
            raise BadInput(f"{folder.path} already holds a {held[0]}. Choose another out, or pass force=True.")
        folder.remove_run()
        tracker = Tracker(folder, settings, Watcher(model, layers))
        try:
            yield tracker
        except BaseException as error:
            tracker.close("failed" if isinstance(error, Exception) else "interrupted", repr(error))
            raise
        tracker.close("finished")


class Tracker:
    """Writes the run folder for `track`. Call `step()` after each update."""

    def __init__(self, folder: RunFolder, settings: TrackSettings, watcher: Watcher) -> None:
        self.folder = folder.path
        self.steps = 0
        self._watcher = watcher
        self._logs = Logs(folder.path, {})
        self._watch = ExitStack()  # open during the steps that get a row
        self._record = RunRecord(
            command=settings.command, numerics_version=1, status="running", settings=settings, data=_UNKNOWN_DATA
        )
        self._record.timings.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._began = time.monotonic()
        self._layers: list[Layer] = []  # in forward order
        self._columns: list[str] = []
        self._values: dict[str, float | torch.Tensor] = {}
        self._logged_step = 0
        self._warned: set[str] = set()
        self._save("running")
        if scripted := _scripted_parts(watcher):
            self._warn(f"Nonlinearities inside a scripted module cannot be seen, so none is logged in {scripted}.")
        self._watch.enter_context(watcher.watching())

    @torch.compiler.disable
    def step(self, **values: Any) -> None:
        """Count one update. Keywords, such as accuracy=0.9, are numbers for metrics.csv.

        A row has the latest value of each that was given since the row before.
        """
        for name, value in values.items():
            self._values[name] = _kept_number(name, value)
        self.steps += 1
        every = self._record.settings.eval_every
        if self.steps == 1 or self.steps % every == 0:
            self._watch.close()  # so that the steps between rows run just as they would without us
            self._log_activations()
            self._log_values()
            self._save("running")
        if (self.steps + 1) % every == 0:
            self._watch.enter_context(self._watcher.watching())

    def close(self, status: Status, error: str | None = None) -> None:
        """Stop watching, log the last values, and record how the run ended."""
        self._watch.close()
        if self.steps > self._logged_step:
            self._log_values()
        self._record.error = error
        self._save(status)
        if status == "finished" and not self.steps:
            self._warn("tracker.step() was never called, so nothing is logged.")
        elif status == "finished" and self._layers:
            logged = {layer.name for layer in self._layers}
            if unseen := [name for name in self._watcher.chosen or () if name not in logged]:
                self._warn(f"No logged step called these layers with a tensor: {', '.join(unseen)}.")

    def _log_activations(self) -> None:
        watcher = self._watcher
        seen = watcher.seen
        watcher.seen = {}
        while watcher.remarks:
            self._warn(watcher.remarks.pop(0))
        if not seen:
            what = "nonlinearity" if watcher.chosen is None else f"layer among {', '.join(watcher.chosen)}"
            self._warn(
                f"No {what} was called in a training pass, so the step logs no percentiles. A pass counts if it runs "
                "in this thread with gradients on, and either in train() or with a backward pass.",
                step=self.steps,
            )
        self._add_layers(list(seen))
        percentiles = {}
        not_finite = []
        for number, (layer, name) in enumerate(zip(self._layers, self._names(), strict=True), start=1):
            if layer in seen and np.isfinite(seen[layer].values).all():
                percentiles[number] = percentiles_of(np.ascontiguousarray(seen[layer].values.T), PERCENTILES)
            elif layer in seen:
                not_finite.append(name)
        if not_finite:
            later = f", nor of {len(not_finite) - 1} later layers" if len(not_finite) > 1 else ""
            self._warn(
                f"The input of {not_finite[0]} is not finite, so no percentiles of it are logged{later}.", self.steps
            )
        self._logs.write_activations(self.steps, percentiles)

    def _add_layers(self, called: list[Layer]) -> None:
        """A layer that is new goes after the one that ran before it, and the rows so far are numbered to match."""
        before = list(self._layers)
        place = 0
        for layer in called:
            if layer not in self._layers:
                self._layers.insert(place, layer)
            place = self._layers.index(layer) + 1
        path = self.folder / ACTIVATIONS
        if self._layers[: len(before)] != before and path.exists():
            numbers = {str(old): str(self._layers.index(layer) + 1) for old, layer in enumerate(before, start=1)}
            rows = (line.split(",", 2) for line in path.read_text().splitlines())
            write_whole(path, "".join(f"{step},{numbers.get(layer, layer)},{rest}\n" for step, layer, rest in rows))

    def _names(self) -> tuple[str, ...]:
        """Return the layers' names. The second use of a name is `name#2`."""
        uses: Counter[str] = Counter()
        names = []
        for layer in self._layers:
            uses[layer.name] += 1
            names.append(layer.name if uses[layer.name] == 1 else f"{layer.name}#{uses[layer.name]}")
        return tuple(names)

    def _log_values(self) -> None:
        """Add a row to metrics.csv. A name that is new gets a column, which is empty in the earlier rows."""
        path = self.folder / METRICS
        added = [name for name in self._values if name not in self._columns]
        if added or not self._logged_step:
            earlier = read_cells(path, ["step"]).rows if self._logged_step else []
            self._columns += added
            write_whole(
                path,
                to_csv(["step", *self._columns], [])
                + "".join(",".join(row + [""] * len(added)) + "\n" for row in earlier),
            )
        values = {name: float(value) for name, value in self._values.items()}
        cells = [as_logged(values[name]) if name in values else "" for name in self._columns]
        with path.open("ab") as file:
            file.write((",".join([str(self.steps), *cells]) + "\n").encode())
        if math.isfinite(values.get("accuracy", math.nan)):
            self._record.accuracy = values["accuracy"]
        self._values = {}
        self._logged_step = self.steps

    def _save(self, status: Status) -> None:
        record = self._record
        record.settings = record.settings.replace(steps=max(1, self.steps), layers=self._names())
        record.status = status
        record.steps_done = self.steps
        record.timings.seconds = round(time.monotonic() - self._began, 2)
        record.write(self.folder / RECORD)

    def _warn(self, message: str, step: int | None = None) -> None:
        if message not in self._warned:  # once, whatever the step
            self._warned.add(message)
            warnings.warn(f"Step {step}: {message}" if step else message, stacklevel=5)


def _kept_number(name: str, value: Any) -> float | torch.Tensor:
    """Return the value as a number to log later. Raises BadInput if it is none.

    A tensor is copied and not read, since reading makes the host wait for a GPU.
    """
    if name.lower() != "step":
        is_single = math.prod(getattr(value, "shape", [0])) == 1
        if is_single and isinstance(value, torch.Tensor) and not value.is_complex():
            return value.detach().clone()
        number = value.item() if is_single else value
        if isinstance(number, Real):
            return float(number)
    raise BadInput(f"tracker.step() takes single numbers, under any name but step. {name} is {value!r:.60}.")


def _scripted_parts(watcher: Watcher) -> str:
    """Name the outermost scripted modules, if the nonlinearities are wanted."""
    names = [name for module, name in layer_names(watcher.model).items() if isinstance(module, torch.jit.ScriptModule)]
    return ", ".join(name for name in names if watcher.chosen is None and name.rpartition(".")[0] not in names)
