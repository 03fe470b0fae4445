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
_QUOTED_OR_MISTYPED = re.compile(
    r"""(?P<quoted>"[^"\n]*"|'[^'\n]*')|(?P<boolean>\b(?:true|false)\b)|\xa0""", re.IGNORECASE
)


@dataclass(frozen=True)
class Job:
    """One point of a grid: what to train, on which data, and how."""

    settings: Settings
    data: Path | None
    execution: Execution

    def command_line(self, **more: object) -> str:
        """Return the command that trains this job alone, with `more` as further flags."""
        execution = self.execution.model_dump(include=set(self.kind.execution_keys), exclude_defaults=True)
        return self.settings.command_line(self.data, **execution, **more)

    @property
    def kind(self) -> Kind:
        return KINDS[self.settings.command]


@dataclass(frozen=True)
class Grid:
    """A sweep, expanded into its jobs."""

    name: str
    jobs: list[Job]
    varying: list[str]  # the settings that have several values
    slurm: dict[str, Any]  # the file's [slurm] table


@dataclass(frozen=True, eq=False)
class Sweep:
    """A sweep that ships with bnrepro. It has the parts of a sweep file, and a claim can name it as a need."""

    name: str
    purpose: str
    settings: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    command: str = MnistSettings.command
    cases: Sequence[Mapping[str, Any]] = ({},)  # values that belong together. Each case gets the whole grid

    @property
    def on_photographs(self) -> bool:
        return self.command == InceptionSettings.command

    def expanded(self, data: Path | None = None) -> Grid:
        """Return its grid of checked jobs, on `data` if that is given."""
        grid = {key: list(values) for key, values in self.grid.items()}
        jobs = []
        varying = [key for key in self.cases[0] if len({case[key] for case in self.cases}) > 1]
        for case in self.cases:
            content = {"command": self.command, "settings": {**self.settings, **case}, "grid": grid}
            of_case = _expand(self.name, content, data)
            jobs += of_case.jobs
        return Grid(self.name, jobs, varying + of_case.varying, slurm={})

    @property
    def id(self) -> Hashable:
        return "sweep", self.name

    def remedy(self, found: Found) -> str:
        return found.command(f"sweep {self.name}", found.sweep_folder(self.name), self.on_photographs, self.name)


def read_grid(path: Path, data: Path | None = None) -> Grid:
    """Read a sweep file, and return its grid of checked jobs. `data` takes the place of the file's own."""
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
    """Parse TOML, but forgive Python's True, a web page's no-break spaces, and names at the top in any case."""
    content = tomllib.loads(_QUOTED_OR_MISTYPED.sub(_corrected, text))
    return _with_plain_keys(content)


def _corrected(match: re.Match[str]) -> str:
    """Return quoted text as it is, a boolean in lower case, and a plain space for a no-break one."""
    if match["quoted"]:
        return match["quoted"]
    if match["boolean"]:
        return match["boolean"].lower()
    return " "


def _with_plain_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table with its keys in lower case, and with underscores for dashes and spaces."""
    plain = {}
    for written, value in table.items():
        key = re.sub("[- ]", "_", written.lower())
        if key in plain:
            raise BadInput(f"'{dashed(key)}' is given twice. Keep one.")
        plain[key] = value
    return plain


def _expand(name: str, content: dict[str, Any], data: Path | None) -> Grid:
    """Check a sweep file's content, and make a job for each combination of the values under [grid]."""
    command = content.pop("command", None)
    _check_tables(content)
    if not isinstance(command, str) or command not in KINDS:
        raise BadInput(f'It must start with a line like command = "train-mnist". {suggest(str(command), KINDS)}')
    kind = KINDS[command]
    model = kind.settings
    known = [*model.user_fields(), "data", *kind.execution_keys]
    fixed = _read_table(content.get("settings", {}), known, model)
    grid = _read_table(content.get("grid", {}), known, model)
    _check_grid(grid, fixed, model)
    shared = {key: values[0] for key, values in fixed.items()}
    if data:
        shared["data"] = str(data)
        grid.pop("data", None)

    jobs = []
    for combination in itertools.product(*grid.values()):
        point = dict(zip(grid, combination, strict=True))
        try:
            jobs.append(_make_job(model, shared | point))
        except BadInput as error:
            raise BadInput(f"at {spell_all(point)}: {error}" if point else str(error)) from None
    varying = [key for key, values in grid.items() if len(values) > 1]
    return Grid(name, jobs, varying, content.get("slurm", {}))


def _check_tables(content: dict[str, Any]) -> None:
    """Refuse anything at the top of a sweep file that is not one of its three tables."""
    for key, value in content.items():
        is_table = isinstance(value, dict)
        if is_table and key in _TABLES:
            continue
        message = f"'{key}' does not belong at the top. {suggest(key, ['command', *_TABLES])}"
        if not is_table:
            message += " Settings go under [settings] or [grid]."
        raise BadInput(message)


def _read_table(table: dict[str, Any], known: list[str], model: type[Settings]) -> dict[str, list[Any]]:
    """Return a list of values for each setting, whether or not they were written in square brackets."""
    fields = Execution.model_fields | model.user_fields()
    lists = {}
    for key, written in _with_plain_keys(table).items():
        if key not in known:
            hint = suggest(dashed(key).lstrip("-").removeprefix("no-"), map(dashed, known))
            raise BadInput(f"There is no setting '{dashed(key)}'. {hint}")
        values = written if isinstance(written, list) else [written]
        if key in fields:
            values = [_as_type(value, fields[key].annotation) for value in values]
        lists[key] = values
    return lists


def _as_type(value: Any, annotation: Any) -> Any:
    """Convert a value to its setting's type: "0.1" to 0.1, 1e4 to 10000, and "ReLU" to "relu".

    What does not fit is left for the settings to refuse.
    """
    if isinstance(value, str | float):
        for spelling in (value, str(value).strip().lower()):
            with suppress(ValidationError):
                return TypeAdapter(annotation).validate_python(spelling)
    return value


def _check_grid(grid: dict[str, list[Any]], fixed: dict[str, list[Any]], model: type[Settings]) -> None:
    """Refuse a list under [settings], and a [grid] that repeats a run or is too large."""
    for key, values in fixed.items():
        if len(values) != 1:
            raise BadInput(f"'{dashed(key)}' under [settings] takes one value. Move the list to [grid].")
    for key, values in grid.items():
        if key in fixed:
            raise BadInput(f"'{dashed(key)}' is under both [settings] and [grid]. Keep one.")
        if len(values) > 1:
            _check_may_vary(key, model)
        if not values:
            raise BadInput(f"'{dashed(key)}' under [grid] takes a list of one or more values, in square brackets.")
        if len(set(map(spell, values))) < len(values):
            raise BadInput(f"'{dashed(key)}' lists a value twice. Keep one.")
    size = math.prod(len(values) for values in grid.values())
    if size > MOST_RUNS:
        raise BadInput(f"The grid has {size:,} runs, and the limit is {MOST_RUNS:,}. Split it into several files.")


def _check_may_vary(key: str, model: type[Settings]) -> None:
    """Refuse a grid key whose values would not give different runs."""
    if key == "steps":
        reason = "runs that differ only in length share a folder"
    elif key in Execution.model_fields and key not in model.model_fields:
        reason = "it does not change what a run computes"
    else:
        return
    raise BadInput(f"'{key}' cannot be a grid key: {reason}. Move it to [settings].")


def _make_job(model: type[Settings], values: dict[str, Any]) -> Job:
    """Sort one point's values into its settings, its data and how it runs."""
    data = values.pop("data", None)
    if not isinstance(data, str | None):
        raise BadInput(f"data is {data!r}, but should be a folder's path in quotes.")
    fields = model.user_fields()
    settings = model.from_user({key: value for key, value in values.items() if key in fields})
    execution = {key: value for key, value in values.items() if key not in fields}
    if settings.is_light:
        # Threads change the rounding, and a run must not depend on how many others ran beside it.
        execution.setdefault("threads", 1)
    data_path = Path(data).expanduser().resolve() if data else None
    return Job(settings, data_path, Execution.parse(execution))
