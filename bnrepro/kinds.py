"""The kinds of run. Each declares itself in a `kind.py`, which imports its settings and nothing heavier."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bnrepro.lazy import load

if TYPE_CHECKING:
    from bnrepro.runs.record import DataRecord
    from bnrepro.settings import Execution, Settings

KINDS = {
    "train-mnist": "bnrepro.mnist.kind",
    "imagenet-variant": "bnrepro.inception.kind",
    "train-lstm": "bnrepro.lstm.kind",
    "track": "bnrepro.yours.kind",
}


@dataclass(frozen=True)
class Kind:
    """Functions are named as `module:name`, so that reading a run never imports what trains it."""

    settings: "type[Settings]"
    summary: str  # for --help
    # (settings, data, out, force=, progress=, tensorboard=) -> the run's folder. Empty if users' own code trains it
    trains: str
    checks: str  # (settings, data, opened) -> DataRecord. `opened` is a dict to keep loaded data in
    seconds_a_step: float  # roughly, on one core at the defaults; for forecasts alone
    data_help: str = ""
    chooses_backend: str | None = None  # (execution, settings) -> what has a `device`. Then `trains` takes `execution`
    downloads: bool = False  # its default data

    def train(self, settings: "Settings", data: Path | None, out: Path | None, **options: Any) -> Path:
        return load(self.trains)(settings, data, out, **options)

    def check(self, settings: "Settings", data: Path | None, opened: dict[Any, Any]) -> "DataRecord":
        """Refuse what training would refuse, without training."""
        return load(self.checks)(settings, data, opened)

    def device_for(self, execution: "Execution", settings: "Settings") -> str:
        """Such as cpu or cuda:0. It refuses what this machine cannot do."""
        return str(load(self.chooses_backend)(execution, settings).device) if self.chooses_backend else "cpu"


def kind_of(command: str) -> Kind:
    return load(f"{KINDS[command]}:KIND")


def trainable_kinds() -> dict[str, Kind]:
    return {command: kind_of(command) for command in KINDS if kind_of(command).trains}
