"""Find the runs under some folders, and choose among them with KEY=VALUE."""

import logging
import os
import shlex
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import bnrepro
from bnrepro.errors import BadInput
from bnrepro.files import relative
from bnrepro.models.norms import NORMS
from bnrepro.runs.folder import DEFAULT_RUNS, FINALS, MANIFEST, RACE, RECORD, RESULT, TRIALS
from bnrepro.runs.record import SETTINGS_MODELS, Manifest, ResultRecord, RunRecord
from bnrepro.runs.run import Result, Run
from bnrepro.settings import NORM_OF_BN, dashed, spell, spell_flags
from bnrepro.text import first_few, suggest

log = logging.getLogger(__name__)

_SETTINGS = [key for model in SETTINGS_MODELS.values() for key in (*model.user_fields(), *model.model_fields)]
WHERE_KEYS = list(dict.fromkeys([*_SETTINGS, "command", "data", "fingerprint", "numerics_version", "status", "name"]))


class Need(Protocol):
    """Runs or measurements that a claim or a figure rests on."""

    @property
    def id(self) -> Hashable:
        """The same for two needs that one command would meet."""

    def remedy(self, found: "Found") -> str:
        """The command that makes them, where the same search will find them."""


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    absent: list[Run] = field(default_factory=list)  # listed by a sweep, but without a folder
    races: list[Path] = field(default_factory=list)
    sweeps: dict[str, Path] = field(default_factory=dict)
    home: Path = DEFAULT_RUNS  # where a new run must go for the same search to find it
    search: list[str] = field(default_factory=list)  # the words of a command that finds the same runs
    photographs: Path | None = None  # for new runs, in place of those that these runs had

    def of(self, command: str) -> list[Run]:
        """One command's runs, but for a race's."""
        return [run for run in self.runs if run.record.command == command and not run.in_race]

    def sweep_folder(self, name: str) -> Path:
        return self.sweeps.get(name, self.home / name)

    def command(self, words: str, out: Path, on_photographs: bool = False, usual_out: str = "") -> str:
        """With the flags that make it add to these runs. `usual_out` is where it goes by itself, in results/runs."""
        paths = (run.record.data.path for run in self.runs if not run.settings.default_fingerprint)
        data = (self.photographs or next(filter(None, paths), None)) if on_photographs else None
        flags = {"data": data, "out": None if out == DEFAULT_RUNS / usual_out else out}
        return " ".join(["bnrepro", words, *spell_flags({key: path and relative(path) for key, path in flags.items()})])

    def warn_of_absent(self) -> None:
        for sweep in dict.fromkeys(run.sweep for run in self.absent):
            names = [run.name for run in self.absent if run.sweep == sweep]
            log.warning(
                "The sweep %s lacks %s of its runs: %s. Copy in the missing shard, or run the sweep again.",
                *(sweep, len(names), first_few(names)),
            )


def no_runs(what: str, *commands: str) -> str:
    listed = "".join(f"\n  {command}" for command in commands)
    return f"Found no {what}. To see our own results, add --reference. To make yours:{listed}"


def reference_folder() -> Path:
    """A wheel holds the runs of results/reference. In a checkout they lie beside the package."""
    package = Path(bnrepro.__file__).parent
    return package / "reference" if (package / "reference").is_dir() else package.parent / "results/reference/runs"


def find(folders: Sequence[Path] = (), where: Sequence[str] = (), reference: bool = False) -> Found:
    """Search the folders, or results/runs. Values given for one key are alternatives; all keys must match."""
    wanted, folders = _parse(where), [Path(folder) for folder in folders]
    if reference and folders:
        raise BadInput("--reference takes the place of a folder. Give one or the other.")
    for folder in folders:
        if not folder.is_dir():
            raise BadInput(f"{folder} is not a folder. Give the folders that hold the runs.")
    found, runs, planned = Found(home=_home(folders[0]) if folders else DEFAULT_RUNS), {}, []
    found.search = [shlex.quote(str(relative(folder))) for folder in folders]
    found.search += [f"--where {shlex.quote(condition)}" for condition in where]
    if reference:
        found.search.append("--reference")
    for folder, files in _walk(folders or [reference_folder() if reference else DEFAULT_RUNS]):
        if RECORD in files:
            runs[folder] = Run(folder, RunRecord.read(folder / RECORD))
        if RESULT in files:
            found.results.append(Result(folder, ResultRecord.read(folder / RESULT)))
        if MANIFEST in files:
            planned += planned_runs(folder, manifest := Manifest.read(folder / MANIFEST))
            if not reference:  # nobody adds to the package's own runs
                found.sweeps.setdefault(manifest.name, folder)
        if RACE in files:
            found.races.append(folder)
    for run in planned:
        runs[run.folder] = _as_planned(runs[run.folder], run) if run.folder in runs else run
    of_races = {race / part for race in found.races for part in (TRIALS, FINALS)}
    runs |= {folder: replace(run, in_race=True) for folder, run in runs.items() if folder.parent in of_races}
    found.results.sort(key=lambda result: result.folder.resolve())
    for run in runs.values():
        if all(_matches(run, key, values) for key, values in wanted.items()):
            (found.absent if run.absent else found.runs).append(run)
    return found


def _home(searched: Path) -> Path:
    return searched / "runs" if (searched / "runs").is_dir() else searched


def _as_planned(run: Run, planned: Run) -> Run:
    """When a sweep is made longer, so are its runs: also those that have diverged, or have yet to go on."""
    record, longer = run.record, planned.settings
    if run.settings.steps < longer.steps and run.settings.replace(steps=longer.steps) == longer:
        status = "interrupted" if record.status == "finished" else record.status
        record = record.model_copy(update={"settings": longer, "status": status})
    return replace(run, record=record, sweep=planned.sweep)


def _warn_of_unreadable(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # as results/runs is, before the first run
        log.warning("Skipping %s, which cannot be read: %s.", error.filename, error.strerror)


def _walk(folders: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    seen = set()
    for top in folders:
        for folder, children, files in os.walk(top, onerror=_warn_of_unreadable, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(name for name in children if not name.startswith(".") and name != "__MACOSX")
            yield Path(folder), files


def planned_runs(folder: Path, manifest: Manifest) -> list[Run]:
    data = {record.fingerprint: record for record in manifest.data}
    shared = {"command": manifest.command, "numerics_version": manifest.numerics_version, "status": "interrupted"}
    try:
        records = [
            RunRecord.model_validate(shared | {"settings": run.settings, "data": data[run.fingerprint], "hardware": {}})
            for run in manifest.runs
        ]
    except (KeyError, ValueError):
        raise BadInput(f"{folder / MANIFEST} lists a run that makes no sense. Run the sweep again.") from None
    return [
        Run(folder / run.name, record, True, manifest.name) for run, record in zip(manifest.runs, records, strict=True)
    ]


def _parse(where: Sequence[str]) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for condition in where:
        key, equals, value = (part.strip() for part in condition.partition("="))
        if not equals:
            raise BadInput(f"--where takes KEY=VALUE, such as lr=0.1, not '{condition}'.")
        wanted.setdefault(known_key(key, WHERE_KEYS), []).append(value)
    return wanted


def known_key(key: str, known: Sequence[str]) -> str:
    if key.replace("-", "_") not in known:
        raise BadInput(f"Runs have no '{key}'. {suggest(key, map(dashed, known))}")
    return key.replace("-", "_")


def _matches(run: Run, key: str, values: list[str]) -> bool:
    if key == "preset":
        return any(run.settings.has_preset(value.lower()) for value in values)
    if key == "bn":
        return any(
            run.facts.get("norm") == norm and spell(bn) in map(str.lower, values) for bn, norm in NORM_OF_BN.items()
        )
    if key not in ("status", "name") and key not in run.facts:
        return False
    actual: Any = getattr(run, key) if key in ("status", "name") else run.facts[key]
    if key == "layer_digest" and run.facts["norm"] in NORMS:  # it chooses among the versions of a user's layer
        return True
    if key == "fingerprint":
        return actual.startswith(tuple(values))
    if isinstance(actual, bool | str):
        return spell(actual).lower() in map(str.lower, values)
    try:
        return actual in map(float, values)
    except ValueError:
        raise BadInput(f"--where {dashed(key)} takes a number, not {' or '.join(values)}.") from None
