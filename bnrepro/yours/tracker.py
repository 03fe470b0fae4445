"""Write a run folder from a training loop that is not ours."""

import math
import re
import time
import warnings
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
from bnrepro.runs.folder import DEFAULT_RUNS, METRICS, RECORD, RunFolder
from bnrepro.runs.logs import Logs
from bnrepro.runs.record import DataRecord, RunRecord, Status
from bnrepro.runs.tables import read_cells, to_csv
from bnrepro.settings.base import suggest
from bnrepro.yours.kind import TrackSettings
from bnrepro.yours.watching import Watcher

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
    """Log the percentiles of each layer's input while your own loop trains the model. Training is not changed.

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
    for name in layers or ():
        if name not in (names := dict(model.named_modules())):
            raise BadInput(f"The model has no layer '{name}'. {suggest(str(name), filter(None, names))}")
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
    def __init__(self, folder: RunFolder, settings: TrackSettings, watcher: Watcher) -> None:
        self.folder, self.steps = folder.path, 0
        self._watcher, self._logs, self._hooks = watcher, Logs(folder.path, {}), ExitStack()
        self._record = RunRecord(
            command=settings.command, numerics_version=1, status="running", settings=settings, data=_UNKNOWN_DATA
        )
        self._record.timings.started, self._began = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the layers, which the first step that shows any decides
        self._columns: list[str] = []
        self._values: dict[str, float] = {}
        self._logged_step, self._warned = 0, set[str]()
        self._save("running")
        self._hooks.enter_context(watcher.watching())

    def step(self, **values: Any) -> None:
        """Count one update. Keywords, such as accuracy=0.9, are numbers for metrics.csv.

        A row has the latest value of each that was given since the row before.
        """
        for name, value in values.items():
            number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
            if name.lower() == "step" or not isinstance(number, Real):
                raise BadInput(
                    f"tracker.step() takes single numbers, under any name but step. {name} is {value!r:.60}."
                )
            self._values[name] = float(number)
        self.steps += 1
        every = self._record.settings.eval_every
        if self.steps == 1 or self.steps % every == 0:
            self._hooks.close()  # so that the steps between rows run just as they would without us
            self._log_activations(self._watcher.seen)
            self._log_values()
            self._save("running")
        if (self.steps + 1) % every == 0:
            self._hooks.enter_context(self._watcher.watching())

    def close(self, status: Status, error: str | None = None) -> None:
        self._hooks.close()
        if self.steps > self._logged_step:
            self._log_values()
        self._record.error = error
        self._save(status)
        if status == "finished" and not self.steps:
            self._warn("tracker.step() was never called, so nothing is logged.")

    def _log_activations(self, seen: dict[str, np.ndarray]) -> None:
        if not self._shapes:
            self._shapes = {name: units.shape for name, units in seen.items()}
            unseen = [name for name in self._watcher.layers or () if name not in seen]
            if unseen or not seen:
                what = (
                    f"These layers were not called with a tensor: {', '.join(unseen)}"
                    if unseen
                    else "No nonlinearity was called"
                )
                self._warn(
                    f"{what} in step {self.steps}, with gradients on. Call the model itself, or name its layers."
                )
        if any(name not in seen or seen[name].shape != shape for name, shape in self._shapes.items()):
            self._warn(f"Step {self.steps} did not call every layer as the first did. Such steps log no percentiles.")
        elif not all(np.isfinite(seen[name]).all() for name in self._shapes):
            self._warn(f"In step {self.steps} a layer's input is not finite. Such steps log no percentiles.")
        else:
            self._logs.write_activations(self.steps, {n: seen[name] for n, name in enumerate(self._shapes, start=1)})
            if later := [name for name in seen if name not in self._shapes]:
                self._warn(f"Only the first step's layers are logged, which leaves out {', '.join(later)}.")

    def _log_values(self) -> None:
        path, added = self.folder / METRICS, [name for name in self._values if name not in self._columns]
        if added or not self._logged_step:
            earlier = read_cells(path, ["step"]).rows if self._logged_step else []
            self._columns += added
            write_whole(
                path,
                to_csv(["step", *self._columns], [])
                + "".join(",".join(row + [""] * len(added)) + "\n" for row in earlier),
            )
        cells = [f"{self._values[name]:.7g}" if name in self._values else "" for name in self._columns]
        with path.open("ab") as file:
            file.write((",".join([str(self.steps), *cells]) + "\n").encode())
        if math.isfinite(self._values.get("accuracy", math.nan)):
            self._record.accuracy = self._values["accuracy"]
        self._values, self._logged_step = {}, self.steps

    def _save(self, status: Status) -> None:
        record = self._record
        record.settings = record.settings.replace(steps=max(1, self.steps), layers=tuple(self._shapes))
        record.status, record.steps_done = status, self.steps
        record.timings.seconds = round(time.monotonic() - self._began, 2)
        record.write(self.folder / RECORD)

    def _warn(self, message: str) -> None:
        if (kind := re.sub(r"\d+", "", message)) not in self._warned:  # once, whatever the step
            self._warned.add(kind)
            warnings.warn(message, stacklevel=4)
