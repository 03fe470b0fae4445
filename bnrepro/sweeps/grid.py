"""Read a sweep file, and expand its grid into checked jobs."""

import itertools
import math
import re
import tomllib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.kinds import KINDS, Kind
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import Found
from bnrepro.runs.execution import Execution
from bnrepro.settings import Settings, dashed, spell, spell_all
from bnrepro.text import suggest

MOST_RUNS = 10_000
MOST_FILE_BYTES = 1_000_000

_TABLES = ("settings", "grid", "slurm")
_NOT_IN_A_GRID = {"steps": "runs that differ only in length share a folder"} | dict.fromkeys(
    Execution.model_fields, "it does not change what a run computes"
)
_QUOTED_OR_MISTYPED = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(\b(?:true|false)\b)|\xa0""", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    settings: Settings
    data: Path | None
    execution: Execution

    def command_line(self, **more: object) -> str:
        execution = self.execution.model_dump(include=set(self.kind.execution_keys), exclude_defaults=True)
        return self.settings.command_line(self.data, **execution, **more)

    @property
    def kind(self) -> Kind:
        return KINDS[self.settings.command]


@dataclass(frozen=True)
class Grid:
    name: str
    jobs: list[Job]
    varying: list[str]
    slurm: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Sweep:
    """One that ships with bnrepro. It has the parts of a sweep file."""

    name: str
    purpose: str
    settings: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    command: str = MnistSettings.command

    @property
    def on_photographs(self) -> bool:
        return self.command == InceptionSettings.command

    def expanded(self, data: Path | None = None) -> Grid:
        grid = {key: list(values) for key, values in self.grid.items()}
        return _expand(self.name, {"command": self.command, "settings": self.settings, "grid": grid}, data)

    @property
    def id(self) -> Hashable:
        return "sweep", self.name

    def remedy(self, found: Found) -> str:
        return found.command(f"sweep {self.name}", found.sweep_folder(self.name), self.on_photographs, self.name)


def read_grid(path: Path, data: Path | None = None) -> Grid:
    """`data` takes the place of the file's own."""
    if path.stat().st_size > MOST_FILE_BYTES:
        raise BadInput(f"{path} is over {MOST_FILE_BYTES:,} bytes, so it is no sweep file.")
    try:
        return _expand(path.stem, _parse(path.read_text(encoding="utf-8-sig")), data)
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise BadInput(f"Cannot read {path} as TOML: it is nested too deeply to be a sweep file.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise BadInput(f"Cannot read {path} as TOML: {error}.") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    """TOML, but with Python's True, a web page's no-break spaces, and names at the top in any letter case."""
    content = tomllib.loads(_QUOTED_OR_MISTYPED.sub(lambda found: found[1] or (found[2] or " ").lower(), text))
    return _with_plain_keys(content)


def _with_plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    named = {}
    for written, value in table.items():
        if (key := re.sub("[- ]", "_", written.lower())) in named:
            raise BadInput(f"'{dashed(key)}' is given twice. Keep one.")
        named[key] = value
    return named


def _expand(name: str, content: dict[str, Any], data: Path | None) -> Grid:
    command = content.pop("command", None)
    for key, table in content.items():
        if key not in _TABLES or not isinstance(table, dict):
            hint = "Settings go under [settings] or [grid]." if not isinstance(table, dict) else ""
            raise BadInput(f"'{key}' does not belong at the top. {suggest(key, ['command', *_TABLES])} {hint}".strip())
    if not isinstance(command, str) or command not in KINDS:
        raise BadInput(f'It must start with a line like command = "train-mnist". {suggest(str(command), KINDS)}')
    kind = KINDS[command]
    model = kind.settings
    known = [*model.user_fields(), "data", *kind.execution_keys]
    fixed, grid = (_read_table(content.get(table, {}), known, model) for table in ("settings", "grid"))
    _check_grid(grid, fixed, model)
    shared = {key: values[0] for key, values in fixed.items()}
    if data:
        shared["data"] = str(data)
        grid.pop("data", None)

    jobs = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        try:
            jobs.append(_job(model, shared | point))
        except BadInput as error:
            raise BadInput(f"at {spell_all(point)}: {error}" if point else str(error)) from None
    return Grid(name, jobs, [key for key, values in grid.items() if len(values) > 1], content.get("slurm", {}))


def _read_table(table: dict[str, Any], known: list[str], model: type[Settings]) -> dict[str, list[Any]]:
    """A list of values for each setting, whether or not they were written in square brackets."""
    fields = Execution.model_fields | model.user_fields()
    lists = {}
    for key, value in _with_plain_keys(table).items():
        if key not in known:
            hint = suggest(dashed(key).lstrip("-").removeprefix("no-"), map(dashed, known))
            raise BadInput(f"There is no setting '{dashed(key)}'. {hint}")
        values = value if isinstance(value, list) else [value]
        lists[key] = [_as_type(each, fields[key].annotation) for each in values] if key in fields else values
    return lists


def _as_type(value: Any, annotation: Any) -> Any:
    """0.1 for "0.1", 10000 for 1e4, and relu for "ReLU". What does not fit is left for the settings to refuse."""
    if isinstance(value, str | float):
        for spelling in (value, str(value).strip().lower()):
            with suppress(ValidationError):
                return TypeAdapter(annotation).validate_python(spelling)
    return value


def _check_grid(grid: dict[str, list[Any]], fixed: dict[str, list[Any]], model: type[Settings]) -> None:
    for key, values in fixed.items():
        if len(values) != 1:
            raise BadInput(f"'{dashed(key)}' under [settings] takes one value. Move the list to [grid].")
    for key, values in grid.items():
        if key in fixed:
            raise BadInput(f"'{dashed(key)}' is under both [settings] and [grid]. Keep one.")
        if len(values) > 1 and (key == "steps" or (key in _NOT_IN_A_GRID and key not in model.model_fields)):
            raise BadInput(f"'{key}' cannot be a grid key: {_NOT_IN_A_GRID[key]}. Move it to [settings].")
        if not values:
            raise BadInput(f"'{dashed(key)}' under [grid] takes a list of one or more values, in square brackets.")
        if len(set(map(spell, values))) < len(values):
            raise BadInput(f"'{dashed(key)}' lists a value twice. Keep one.")
    if (size := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise BadInput(f"The grid has {size:,} runs, and the limit is {MOST_RUNS:,}. Split it into several files.")


def _job(model: type[Settings], values: dict[str, Any]) -> Job:
    data = values.pop("data", None)
    if not isinstance(data, str | None):
        raise BadInput(f"data is {data!r}, but should be a folder's path in quotes.")
    execution = {key: values.pop(key) for key in list(values) if key not in model.user_fields()}
    settings = model.from_user(values)
    if settings.is_light:
        # Threads change the rounding, and a run must not depend on how many others ran beside it.
        execution.setdefault("threads", 1)
    return Job(settings, Path(data).expanduser().resolve() if data else None, Execution.parse(execution))
