"""A run as analysis sees it. Its logs are read when first needed, and pandas is imported only for their tables."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bnrepro.machine import usable_cores
from bnrepro.runs import columns as logs
from bnrepro.runs.folder import ACTIVATIONS, GRADIENTS, METRICS, QUANTILES, TIMING, RunFolder, missing_rows
from bnrepro.runs.measurements import Finding, read_findings
from bnrepro.runs.record import COMPLETE, ResultRecord, RunRecord
from bnrepro.runs.tables import unreadable_log
from bnrepro.runs.upgrade import may_start_late
from bnrepro.settings import Settings
from bnrepro.text import printable

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Run:
    """A run's record, and the logs in its folder."""

    folder: Path
    record: RunRecord
    absent: bool = False  # a sweep lists it, but it has no folder
    sweep: str | None = None
    in_race: bool = False  # as a trial or a final run, which only the race's own figure and controls read
    accuracy_unit: float = 1.0  # what its log has for a perfect accuracy, if that is to be read as a fraction
    _warnings_given: set[str] = field(default_factory=set, repr=False)

    def warn_once(self, message: str) -> None:
        """Log a warning, unless this run has already given it."""
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            log.warning("%s", message)

    @cached_property
    def name(self) -> str:
        """The name of its folder, safe to print."""
        return printable(self.folder.resolve().name)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the run in that folder."""
        return cls(folder, RunFolder(folder).read_record())

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Everything that tells this run from another: its settings, its data and its numerics."""
        return {
            "command": self.record.command,
            **self.settings.facts(),
            "data": self.record.data.name,
            "fingerprint": self.record.data.fingerprint,
            "numerics_version": self.record.numerics_version,
        }

    @cached_property
    def status(self) -> str:
        """The record's status, unless the folder shows the run to be missing, interrupted, cut-off or damaged."""
        if self.absent:
            return "missing"
        if self.record.status == "running" and not RunFolder(self.folder).is_live():
            return "interrupted"
        if self.damage:
            first_missing_step = missing_rows(self.record, self.columns["step"].tolist())[0]
            lacks_only_its_end = 0 < self.last_step < first_missing_step
            return "cut-off" if lacks_only_its_end else "damaged"
        return self.record.status

    @cached_property
    def damage(self) -> str | None:
        """What a complete run's metrics.csv lacks, and the remedy."""
        if self.record.status not in COMPLETE:
            return None
        return RunFolder(self.folder).describe_damage(self.record, self.columns["step"].tolist())

    @property
    def engine(self) -> str:
        """The engine that trained it, or the one that its settings ask for if none is recorded."""
        recorded = self.record.execution.get("engine")
        if recorded:
            return str(recorded)
        return str(self.facts.get("engine", ""))

    @property
    def complete(self) -> bool:
        """Whether it finished or diverged, and has all its rows."""
        return self.status in COMPLETE

    @property
    def diverged(self) -> bool:
        return self.record.status == "diverged"

    @cached_property
    def columns(self) -> logs.Columns:
        """The columns of metrics.csv, as arrays."""
        is_complete = self.record.status in COMPLETE
        columns = logs.read_metric_columns(self.folder / METRICS, is_complete, self.record.is_trained_by_us)
        if self.accuracy_unit != 1:
            columns["accuracy"] = columns["accuracy"] / self.accuracy_unit
        return columns

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """The table of metrics.csv, indexed by step."""
        return logs.by_step(self.columns)

    @property
    def last_step(self) -> int:
        """The last step that has a row."""
        return int(self.columns["step"].max(initial=0))

    @property
    def steps_done(self) -> int:
        """The step of its last row or of its checkpoint, whichever is later."""
        return max(self.last_step, self.record.steps_done)

    @property
    def step_size(self) -> float:
        """What one of its steps counts for, on an axis of steps."""
        return self.settings.step_size

    def curve(self, column: str = "accuracy") -> "pd.Series":
        """Return a column against steps, which for Inception are of 32 examples. It is empty if never logged."""
        values = self.metrics.reindex(columns=[column])[column].dropna()
        return values.set_axis(values.index * self.step_size)

    @property
    def activations_file(self) -> Path:
        """The path of activations.csv, or of its gzipped form if only that exists."""
        plain = self.folder / ACTIVATIONS
        packed = self.folder / f"{ACTIVATIONS}.gz"
        return packed if packed.exists() and not plain.exists() else plain

    @cached_property
    def activations(self) -> "pd.DataFrame":
        """The percentiles of each unit's input, with a row for each step, layer and unit."""
        return self.read_activations()

    def read_activations(self) -> "pd.DataFrame":
        """Read the table of `activations`, without caching it."""
        reader = logs.read_activations if self.record.is_trained_by_us else logs.read_tracked_activations
        return self._read(reader, self.activations_file)

    @cached_property
    def gradients(self) -> "pd.DataFrame":
        """The gradient's norm and the saturated share, with a row for each step and layer."""
        return self._read(logs.read_gradients, self.folder / GRADIENTS)

    @cached_property
    def quantiles(self) -> "pd.DataFrame":
        """The quantiles of one unit's input, indexed by step."""
        return self._read(logs.read_quantiles, self.folder / QUANTILES)

    @cached_property
    def timing(self) -> "pd.DataFrame":
        """The seconds of training, indexed by step."""
        return self._read(logs.read_timing, self.folder / TIMING)

    def _read(self, reader: Callable[[Path, bool], "pd.DataFrame"], path: Path) -> "pd.DataFrame":
        """Read a log beside metrics.csv. A complete run may lack it, but not a part of it."""
        table = reader(path, self.record.status in COMPLETE)
        steps = set(table["step"].unique() if "step" in table else table.index)
        first_step = min(steps, default=0) if may_start_late(path.name) else 0
        missing = [step for step in self.columns["step"].tolist() if step >= first_step and step not in steps]
        if steps and missing and self.complete and self.record.is_trained_by_us:
            raise unreadable_log(path, f"it lacks step {missing[0]:,}, which {METRICS} has")
        return table

    @cached_property
    def findings(self) -> list[Finding]:
        """The measurements that were made on the network as it now stands."""
        return [finding for finding in read_findings(self.folder) if finding.step == self.record.steps_done]

    def completeness(self) -> tuple[Any, ...]:
        """Return a key that is highest for the copy of a run that has most to show."""
        return (
            self.complete,
            not self.absent,
            self.last_step,
            self.engine == "fused",
            self.activations_file.exists(),
            len(self.findings),
            self.facts.get("all_layers", False),
        )


def read_activations_of(runs: Iterable[Run]) -> None:
    """Read the finished runs' activations on all cores, ahead of their use.

    It fills each run's cache itself, since before Python 3.12 a cached property lets in one thread at a time.
    """
    from concurrent.futures import ThreadPoolExecutor

    unread = [run for run in runs if "activations" not in vars(run) and run.status == "finished"]
    with ThreadPoolExecutor(usable_cores()) as pool:
        for run, table in zip(unread, pool.map(Run.read_activations, unread), strict=True):
            vars(run)["activations"] = table


@dataclass(frozen=True, eq=False)
class Result:
    """Measurements with a folder of their own: an ensemble's, or an experiment's."""

    folder: Path
    record: ResultRecord

    @cached_property
    def findings(self) -> list[Finding]:
        return read_findings(self.folder)
