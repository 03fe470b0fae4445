"""Read a sweep file, and expand its grid into checked jobs."""

import itertools
import math
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bnrepro.errors import BadInput
from bnrepro.kinds import Kind, kind_of, trainable_kinds
from bnrepro.settings import Execution, Settings
from bnrepro.settings.base import dashed, spell, spell_all, suggest

MOST_RUNS = 10_000
MOST_FILE_BYTES = 1_000_000
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.toml"))}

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
        execution = self.execution.model_dump(exclude_defaults=True) if self.kind.chooses_backend else {}
        return self.settings.command_line(self.data, **execution, **more)

    @property
    def kind(self) -> Kind:
        return kind_of(self.settings.command)


@dataclass(frozen=True)
class Grid:
    name: str
    jobs: list[Job]
    varying: list[str]
    slurm: dict[str, Any]


def read_grid(file: str | Path, data: Path | None = None) -> Grid:
    """`file` is a path, or the name of a shipped sweep. `data` takes the place of the file's own."""
    path = Path(file) if Path(file).is_file() else SHIPPED.get(str(file).removesuffix(".toml"))
    if path is None:
        raise BadInput(f"'{file}' is neither a file nor a shipped sweep. {suggest(str(file), SHIPPED)}")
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


def purpose(shipped: Path) -> str:
    return shipped.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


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
    if not isinstance(command, str) or command not in trainable_kinds():
        raise BadInput(
            f'It must start with a line like command = "train-mnist". {suggest(str(command), trainable_kinds())}'
        )
    kind = kind_of(command)
    model = kind.settings
    known = [*model.model_fields, "data", *(Execution.model_fields if kind.chooses_backend else ())]
    known = [key for key in known if key not in ("processes", "layer_digest")]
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
    fields = Execution.model_fields | model.model_fields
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
    execution = {key: values.pop(key) for key in list(values) if key not in model.model_fields}
    settings = model.from_user(values)
    if settings.is_light:
        # Threads change the rounding, and a run must not depend on how many others ran beside it.
        execution.setdefault("threads", 1)
    return Job(settings, Path(data).expanduser().resolve() if data else None, Execution.parse(execution))
