"""Find the runs under some folders, and choose among them with KEY=VALUE."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bnrepro.analysis.run import Result, Run
from bnrepro.errors import BadInput
from bnrepro.runs.folder import DEFAULT_RUNS, RECORD, RESULT
from bnrepro.runs.manifest import MANIFEST, Manifest
from bnrepro.runs.record import ResultRecord, RunRecord
from bnrepro.settings import SETTINGS_BY_COMMAND
from bnrepro.settings.base import dashed, spell, suggest

log = logging.getLogger(__name__)

_SETTINGS = [key for model in SETTINGS_BY_COMMAND.values() for key in model.model_fields]
WHERE_KEYS = list(dict.fromkeys([*_SETTINGS, "command", "data", "fingerprint", "numerics_version", "status", "name"]))


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    absent: list[Run] = field(default_factory=list)  # listed by a sweep, but without a folder

    def warn_of_absent(self) -> None:
        for sweep in dict.fromkeys(run.sweep for run in self.absent):
            names = [run.name for run in self.absent if run.sweep == sweep]
            log.warning(
                "The sweep %s lacks %s of its runs: %s. Copy in the missing shard, or run the sweep again.",
                *(sweep, len(names), some(names)),
            )


def some(names: Sequence[str], most: int = 4) -> str:
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def find(folders: Sequence[Path] = (), where: Sequence[str] = ()) -> Found:
    """Search the folders, or results/runs. Values given for one key are alternatives; all keys must match."""
    wanted = _parse(where)
    for folder in folders:
        if not folder.is_dir():
            raise BadInput(f"{folder} is not a folder. Give the folders that hold the runs.")
    found, runs, planned = Found(), {}, []
    for folder, files in _walk(folders or [DEFAULT_RUNS]):
        if RECORD in files:
            runs[folder] = Run(folder, RunRecord.read(folder / RECORD))
        if RESULT in files:
            found.results.append(Result(folder, ResultRecord.read(folder / RESULT)))
        if MANIFEST in files:
            planned += planned_runs(folder, Manifest.read(folder / MANIFEST))
    for run in planned:
        runs[run.folder] = replace(runs[run.folder], sweep=run.sweep) if run.folder in runs else run
    for run in runs.values():
        if all(_matches(run, key, values) for key, values in wanted.items()):
            (found.absent if run.absent else found.runs).append(run)
    return found


def _walk(folders: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    seen = set()
    for top in folders:
        for folder, children, files in os.walk(top, followlinks=True):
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
    if key not in ("status", "name") and key not in run.facts:
        return False
    actual: Any = getattr(run, key) if key in ("status", "name") else run.facts[key]
    if key == "fingerprint":
        return actual.startswith(tuple(values))
    if isinstance(actual, bool | str):
        return spell(actual).lower() in map(str.lower, values)
    try:
        return actual in map(float, values)
    except ValueError:
        raise BadInput(f"--where {dashed(key)} takes a number, not {' or '.join(values)}.") from None
