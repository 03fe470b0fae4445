"""The JSON files: run.json, result.json and sweep.json, which say what the other files in a folder hold."""

import json
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_serializer, field_validator, model_validator

import bnrepro
from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.machine import describe_hardware
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.kinds import KINDS
from bnrepro.models.trainer import DataRecord
from bnrepro.runs.upgrade import upgraded
from bnrepro.settings import EvalEvery, Seed, Settings, Steps, describe_validation_error

FORMAT_VERSION = 1

Status = Literal["running", "interrupted", "finished", "diverged", "failed"]
COMPLETE: tuple[Status, ...] = ("finished", "diverged")


class TrackSettings(Settings):
    """The settings of a run that the user's own code trains, as `bnrepro.track` writes them."""

    command: ClassVar[str] = "track"
    numerics_version: ClassVar[int] = 1
    variant_keys: ClassVar[tuple[str, ...]] = ("label", "model", "layers")

    label: str = Field(description="The folder's name.")
    model: str = Field(description="Its class.")
    layers: tuple[str, ...] = Field(default=(), strict=False, description="The names of layers 1, 2 and so on.")
    steps: Steps = 1
    seed: Seed = 0
    eval_every: EvalEvery = 50
    training: dict[str, bool | int | float | str] | None = Field(
        default=None, description="The user's own settings. Without them, no two runs are averaged."
    )

    @property
    def variant_name(self) -> str:
        return "track"

    @property
    def title(self) -> str:
        return f"{self.label} ({self.model})" if self.training is None else self.model

    def facts(self) -> dict[str, Any]:
        if self.training is None:
            return self.model_dump(exclude={"training"})
        return {**self.training, "seed": self.seed}

    def changes(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return all of the user's own settings if there are any, since nobody knows their defaults."""
        return super().changes(defaults) if self.training is None else dict(self.training)


SETTINGS_MODELS: dict[str, type[Settings]] = {kind.settings.command: kind.settings for kind in KINDS.values()}
SETTINGS_MODELS[TrackSettings.command] = TrackSettings


def library_versions() -> dict[str, str]:
    """Return the versions of the libraries that this process computes with."""
    versions = {"bnrepro": bnrepro.__version__, "python": platform.python_version()}
    for name in ("numpy", "numba", "torch"):
        if name in sys.modules:
            versions[name] = str(sys.modules[name].__version__)
    return versions


class JsonFile(BaseModel):
    """A JSON file that says what the other files in its folder hold."""

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file, as this release would have written it. Raises BadInput if it is damaged or too new."""
        try:
            content = json.loads(path.read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise BadInput(
                    f"{path} has format_version {version}, newer than the {FORMAT_VERSION} that this "
                    "bnrepro reads. Upgrade bnrepro."
                )
            return cls.model_validate(upgraded(content))
        except (OSError, ValueError, RecursionError) as error:
            cause = describe_validation_error(error) if isinstance(error, ValidationError) else error
            raise BadInput(f"Cannot read {path}: {cause}. Restore the file, or move its folder away.") from None

    def write(self, path: Path) -> None:
        """Write the file whole, or not at all."""
        write_whole(path, json.dumps(self.model_dump(), indent=2) + "\n")


class Record(JsonFile):
    """What a run and a result both record: the data, the libraries and the machine."""

    data: DataRecord
    versions: dict[str, str] = Field(default_factory=library_versions)
    hardware: dict[str, str | int] = Field(default_factory=describe_hardware)


class Timings(BaseModel):
    """When a run started, and how long it has taken."""

    started: str = ""
    seconds: float = 0.0  # in the loop, summed over resumptions
    training_seconds: float | None = None  # the part of those up to the checkpoint that went into updates


class RunRecord(Record):
    """run.json: a run's settings, and how far it has come."""

    command: str
    numerics_version: int
    status: Status
    steps_done: int = 0
    accuracy: float | None = None  # at the latest evaluation
    error: str | None = None
    settings: Settings
    execution: dict[str, str | int] = {}
    timings: Timings = Field(default_factory=Timings)

    @model_validator(mode="before")
    @classmethod
    def _read_settings_by_command(cls, content: Any) -> Any:
        """Validate the settings with the model of the record's command."""
        if not isinstance(content, dict) or not isinstance(content.get("settings"), dict):
            return content
        command = str(content.get("command"))
        if command not in SETTINGS_MODELS:
            raise ValueError(f"the command {command!r} is not one of this bnrepro's")
        return content | {"settings": SETTINGS_MODELS[command].model_validate(content["settings"])}

    @field_serializer("settings")
    def _list_settings(self, settings: Settings) -> dict[str, Any]:
        return settings.listed()

    @property
    def precisions(self) -> set[str]:
        """Every precision that the run has been trained in."""
        return {str(self.execution[key]) for key in ("precision", "earlier_precision") if key in self.execution}

    @property
    def is_trained_by_us(self) -> bool:
        """Whether our own loop trained it, which logs an accuracy and a loss at known steps. Not so if tracked."""
        return self.command in KINDS


class Member(BaseModel):
    """One network of an ensemble."""

    name: str
    steps_done: int
    settings: dict[str, Any]

    @field_validator("settings")
    @classmethod
    def _fill_in_defaults(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return InceptionSettings.model_validate(stored).model_dump()


class ResultRecord(Record):
    """result.json: measurements that belong to no single run, such as an ensemble's."""

    experiment: str
    members: list[Member] = []

    @property
    def subject(self) -> tuple[object, ...]:
        """What was measured."""
        return self.experiment, self.members, self.data.fingerprint


class PlannedRun(BaseModel):
    """One run of a sweep, which may not have been trained yet."""

    name: str
    settings: dict[str, Any]
    fingerprint: str


class Manifest(JsonFile):
    """sweep.json: every run of a sweep, so that the missing ones can be named.

    Every shard writes the same bytes, so it holds no path, time or machine.
    """

    name: str
    command: str
    numerics_version: int
    varying: list[str]
    data: list[DataRecord]
    runs: list[PlannedRun]
