"""run.json: what a run is, and how far it has come."""

import json
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, ValidationError, field_validator, model_validator

import bnrepro
from bnrepro.errors import BadInput
from bnrepro.files import write_whole
from bnrepro.kinds import KINDS, kind_of
from bnrepro.machine import describe_hardware
from bnrepro.runs.upgrade import stored_data, stored_settings
from bnrepro.settings import InceptionSettings, Settings
from bnrepro.settings.base import explain

if TYPE_CHECKING:
    from bnrepro.data.digits.images import Digits

FORMAT_VERSION = 1

Status = Literal["running", "interrupted", "finished", "diverged", "failed"]
COMPLETE: tuple[Status, ...] = ("finished", "diverged")


def library_versions() -> dict[str, str]:
    """The versions of the libraries that this process computes with."""
    loaded = (name for name in ("numpy", "numba", "torch") if name in sys.modules)
    libraries: dict[str, str] = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"bnrepro": bnrepro.__version__, "python": platform.python_version(), **libraries}


class DataRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str
    path: str | None = None
    classes: int = Field(gt=0)
    training_images: int
    evaluated_images: int
    skipped_images: int = 0
    skipped: list[str] = []  # the first hundred, relative to the path
    is_imagenette: bool = False  # it has Imagenette's ten classes, so the paper's target suits it

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, content: Any) -> Any:
        return stored_data(content)

    @field_validator("name")
    @classmethod
    def _as_text(cls, name: str) -> str:
        """A folder's name need not be UTF-8, and the first release recorded it as it was."""
        return name.encode(errors="backslashreplace").decode()

    @classmethod
    def of_digits(cls, digits: "Digits", training_images: int, evaluated_images: int) -> Self:
        return cls(
            name=digits.name,
            fingerprint=digits.fingerprint,
            path=str(digits.folder) if digits.folder else None,
            classes=digits.classes,
            training_images=training_images,
            evaluated_images=evaluated_images,
        )


class JsonFile(BaseModel):
    """A JSON file that says what the other files in its folder hold."""

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise BadInput(
                    f"{path} has format_version {version}, newer than the {FORMAT_VERSION} that this "
                    "bnrepro reads. Upgrade bnrepro."
                )
            return cls.model_validate(content)
        except (OSError, ValueError, RecursionError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise BadInput(f"Cannot read {path}: {cause}. Restore the file, or move its folder away.") from None

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(self.model_dump(), indent=2) + "\n")


class Record(JsonFile):
    data: DataRecord
    versions: dict[str, str] = Field(default_factory=library_versions)
    hardware: dict[str, str | int] = Field(default_factory=describe_hardware)


class Timings(BaseModel):
    started: str = ""
    seconds: float = 0.0  # in the loop, summed over resumptions
    training_seconds: float | None = None  # the part of those up to the checkpoint that went into updates


class RunRecord(Record):
    command: str
    numerics_version: int
    status: Status
    steps_done: int = 0
    accuracy: float | None = None  # at the latest evaluation
    error: str | None = None
    settings: SerializeAsAny[Settings]
    execution: dict[str, str | int] = {}
    timings: Timings = Field(default_factory=Timings)

    @model_validator(mode="before")
    @classmethod
    def _read_settings_by_command(cls, content: Any) -> Any:
        if not isinstance(content, dict) or not isinstance(content.get("settings"), dict):
            return content
        command = str(content.get("command"))
        if command not in KINDS:
            raise ValueError(f"the command {command!r} is not one of this bnrepro's")
        settings = stored_settings(command, content["settings"])
        return content | {"settings": kind_of(command).settings.model_validate(settings)}


class Member(BaseModel):
    name: str
    steps_done: int
    settings: dict[str, Any]

    @field_validator("settings")
    @classmethod
    def _in_full(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return InceptionSettings.model_validate(stored_settings(InceptionSettings.command, stored)).model_dump()


class ResultRecord(Record):
    """result.json: measurements that belong to no single run, such as an ensemble's."""

    experiment: str
    members: list[Member] = []

    @property
    def subject(self) -> tuple[object, ...]:
        """What was measured."""
        return self.experiment, self.members, self.data.fingerprint
