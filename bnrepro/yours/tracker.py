"""Write a run folder from a training loop that is not ours."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, Self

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
from bnrepro.yours.own_settings import recorded_training
from bnrepro.yours.watching import Layer, Watcher, layer_names

_UNKNOWN_DATA = DataRecord(
    name="Your own data", fingerprint="unknown", classes=1, training_images=0, evaluated_images=0
)


def track(
    model: nn.Module,
    out: str | Path = DEFAULT_RUNS / "tracked",
    every: int = 50,
    layers: str | Sequence[str] | None = None,
    force: bool = False,
    *,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> "Tracker":
    """Log the percentiles of each layer's input while your own loop trains the model. The model is not changed.

    Args:
        model: Any torch module.
        out: The run folder to write, which `plot` and `runs` read.
        every: Steps between rows. The first step gets one too.
        layers: Names from `model.named_modules()`. By default, every nonlinearity, be it a module or a function.
        force: Replace a run that the folder already holds.
        settings: What you trained, such as {"norm": "group", "lr": 0.1}. Runs with equal settings are averaged.
        seed: Tells such runs apart. It is only recorded, so seed your own generators.

    Returns:
        A Tracker. Call its `step()` after each update. Use it in a `with`, or call its `close()` at the end.

    Raises:
        BadInput: If a layer's name is unknown, or the folder is in use or holds a run.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise BadInput(f"track takes a torch.nn.Module that is not scripted, not a {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if layers is not None:
        layers = _checked_layer_names(model, layers)
    folder = RunFolder(Path(out))
    described = {"label": folder.path.resolve().name, "model": type(model).__name__, "eval_every": every}
    run_settings = TrackSettings.parse(described | recorded_training(settings, seed))
    with ExitStack() as lock:
        lock.enter_context(folder.locked())
        if not force:
            held = folder.own_files()
            if held:
                raise BadInput(f"{folder.path} already holds a {held[0]}. Choose another out, or pass force=True.")
        folder.remove_run()
        tracker = Tracker(folder, run_settings, Watcher(model, layers))
        tracker.cleanup.enter_context(lock.pop_all())
        return tracker


def _checked_layer_names(model: nn.Module, layers: str | Sequence[str]) -> list[str]:
    """Return the names without the level that torch.compile adds. Raises BadInput if the model lacks one."""
    if isinstance(layers, str):
        layers = [layers]
    names = [str(name).replace("_orig_mod.", "") for name in layers]
    known = layer_names(model).values()
    for name in names:
        if name not in known:
            raise BadInput(f"The model has no layer '{name}'. {suggest(name, filter(None, known))}")
    return names


class Tracker:
    """Writes the run folder for `track`. Call `step()` after each update."""

    def __init__(self, folder: RunFolder, settings: TrackSettings, watcher: Watcher) -> None:
        self.folder = folder.path
        self.steps = 0
        self.cleanup = ExitStack()  # closed when the run ends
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
        scripted = _scripted_parts(watcher)
        if scripted:
            self._warn(f"Nonlinearities inside a scripted module cannot be seen, so none is logged in {scripted}.")
        self._watch.enter_context(watcher.watching())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._end("finished")
        else:
            self._end("failed" if isinstance(error, Exception) else "interrupted", repr(error))

    @torch.compiler.disable
    def step(self, **values: Any) -> None:
        """Count one update. Keywords, such as accuracy=0.9, are numbers for metrics.csv.

        A row has the latest value of each that was given since the row before.
        """
        if self._record.status != "running":
            raise BadInput(f"The run in {self.folder} has ended, so it takes no more steps.")
        for name, value in values.items():
            self._values[name] = _number_to_log(name, value)
        self.steps += 1
        every = self._record.settings.eval_every
        if self.steps == 1 or self.steps % every == 0:
            self._watch.close()  # so that the steps between rows run just as they would without us
            self._log_activations()
            self._log_values()
            self._save("running")
        if (self.steps + 1) % every == 0:
            self._watch.enter_context(self._watcher.watching())

    def close(self) -> None:
        """End the run as finished. A `with` does this by itself."""
        self._end("finished")

    def _end(self, status: Status, error: str | None = None) -> None:
        """Stop watching, log the last values, and record how the run ended. A second call does nothing."""
        if self._record.status != "running":
            return
        with self.cleanup:
            self._watch.close()
            if self.steps > self._logged_step:
                self._log_values()
            self._record.error = error
            self._save(status)
        if status == "finished" and not self.steps:
            self._warn("tracker.step() was never called, so nothing is logged.")
        elif status == "finished" and self._layers and self._watcher.chosen:
            logged = {layer.name for layer in self._layers}
            unseen = [name for name in self._watcher.chosen if name not in logged]
            if unseen:
                self._warn(f"No logged step called these layers with a tensor: {', '.join(unseen)}.")

    def _log_activations(self) -> None:
        """Write the percentiles of each layer's input in this step, and warn of those that cannot be written."""
        watcher = self._watcher
        seen = watcher.seen
        watcher.seen = {}
        while watcher.remarks:
            self._warn(watcher.remarks.pop(0), is_in_step=True)
        if not seen:
            what = "nonlinearity" if watcher.chosen is None else f"layer among {', '.join(watcher.chosen)}"
            self._warn(
                f"No {what} was called in a training pass, so the step logs no percentiles. A pass counts if it runs "
                "in this thread with gradients on, and either in train() or with a backward pass.",
                is_in_step=True,
            )
        self._add_layers(list(seen))
        percentiles = {}
        not_finite = []
        for number, (layer, name) in enumerate(zip(self._layers, self._unique_names(), strict=True), start=1):
            if layer not in seen:
                continue
            values = seen[layer].values
            if np.isfinite(values).all():
                percentiles[number] = percentiles_of(np.ascontiguousarray(values.T), PERCENTILES)
            else:
                not_finite.append(name)
        if not_finite:
            later = f", nor of {len(not_finite) - 1} later layers" if len(not_finite) > 1 else ""
            self._warn(
                f"The input of {not_finite[0]} is not finite, so no percentiles of it are logged{later}.",
                is_in_step=True,
            )
        self._logs.write_activations(self.steps, percentiles)

    def _add_layers(self, called: list[Layer]) -> None:
        """Put each layer that is new after the one that ran before it, and renumber the rows so far to match."""
        before = list(self._layers)
        place = 0
        for layer in called:
            if layer not in self._layers:
                self._layers.insert(place, layer)
            place = self._layers.index(layer) + 1
        if self._layers[: len(before)] != before:
            self._renumber_activations(before)

    def _renumber_activations(self, before: list[Layer]) -> None:
        """Rewrite the layers' numbers in the rows so far, which follow the order `before`."""
        path = self.folder / ACTIVATIONS
        if not path.exists():
            return
        new_numbers = {}
        for old_number, layer in enumerate(before, start=1):
            new_numbers[str(old_number)] = str(self._layers.index(layer) + 1)
        lines = []
        for line in path.read_text().splitlines():
            step, number, rest = line.split(",", 2)
            number = new_numbers.get(number, number)  # the header stays as it is
            lines.append(f"{step},{number},{rest}\n")
        write_whole(path, "".join(lines))

    def _unique_names(self) -> tuple[str, ...]:
        """Return the layers' names. The second use of a name is `name#2`."""
        uses: Counter[str] = Counter()
        names = []
        for layer in self._layers:
            uses[layer.name] += 1
            use = uses[layer.name]
            names.append(layer.name if use == 1 else f"{layer.name}#{use}")
        return tuple(names)

    def _log_values(self) -> None:
        """Add a row to metrics.csv. A name that is new gets a column, which is empty in the earlier rows."""
        path = self.folder / METRICS
        added = [name for name in self._values if name not in self._columns]
        if added or not self._logged_step:
            self._add_columns(added)
        values = {name: float(value) for name, value in self._values.items()}
        cells = [as_logged(values[name]) if name in values else "" for name in self._columns]
        line = ",".join([str(self.steps), *cells]) + "\n"
        with path.open("ab") as file:
            file.write(line.encode())
        if math.isfinite(values.get("accuracy", math.nan)):
            self._record.accuracy = values["accuracy"]
        self._values = {}
        self._logged_step = self.steps

    def _add_columns(self, added: list[str]) -> None:
        """Write metrics.csv anew, with these further columns."""
        path = self.folder / METRICS
        earlier_rows = read_cells(path, ["step"]).rows if self._logged_step else []
        self._columns += added
        header = to_csv(["step", *self._columns], [])
        empty_cells = [""] * len(added)
        lines = [",".join(row + empty_cells) + "\n" for row in earlier_rows]
        write_whole(path, header + "".join(lines))

    def _save(self, status: Status) -> None:
        """Bring the run's record up to date, and write it."""
        record = self._record
        record.settings = record.settings.replace(steps=max(1, self.steps), layers=self._unique_names())
        record.status = status
        record.steps_done = self.steps
        record.timings.seconds = round(time.monotonic() - self._began, 2)
        record.write(self.folder / RECORD)

    def _warn(self, message: str, is_in_step: bool = False) -> None:
        """Give this warning, unless it has been given at any step before."""
        if message in self._warned:
            return
        self._warned.add(message)
        if is_in_step:
            message = f"Step {self.steps}: {message}"
        # The user's line is one frame further up from step(), which torch.compiler.disable wraps.
        warnings.warn(message, stacklevel=5 if is_in_step else 4)


def _number_to_log(name: str, value: Any) -> float | torch.Tensor:
    """Return the value as a number to log later. Raises BadInput if it is none.

    A tensor is copied and not read, since reading makes the host wait for a GPU.
    """
    if name.lower() != "step":
        is_single = hasattr(value, "shape") and math.prod(value.shape) == 1
        if is_single and isinstance(value, torch.Tensor) and not value.is_complex():
            return value.detach().clone()
        number = value.item() if is_single else value
        if isinstance(number, Real):
            return float(number)
    raise BadInput(f"tracker.step() takes single numbers, under any name but step. {name} is {value!r:.60}.")


def _scripted_parts(watcher: Watcher) -> str:
    """Return the names of the outermost scripted modules, or "" if the user has chosen the layers."""
    if watcher.chosen is not None:
        return ""
    names = layer_names(watcher.model)
    scripted = [name for module, name in names.items() if isinstance(module, torch.jit.ScriptModule)]
    outermost = []
    for name in scripted:
        parent, _, _ = name.rpartition(".")
        if parent not in scripted:
            outermost.append(name)
    return ", ".join(outermost)
