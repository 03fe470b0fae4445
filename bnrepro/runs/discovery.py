"""Find the runs under some folders, and choose among them with KEY=VALUE."""

import logging
import os
import shlex
from collections.abc import Hashable, Iterable, Iterator, Sequence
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


def _where_keys() -> list[str]:
    """Return the keys that --where takes: every command's settings, and then a run's other facts."""
    keys: list[str] = []
    for model in SETTINGS_MODELS.values():
        keys += [*model.user_fields(), *model.model_fields]
    keys += ["command", "data", "fingerprint", "numerics_version", "status", "name"]
    return list(dict.fromkeys(keys))


WHERE_KEYS = _where_keys()


class Need(Protocol):
    """Runs or measurements that a claim or a figure rests on."""

    @property
    def id(self) -> Hashable:
        """A key that is the same for two needs that one command would meet."""

    def remedy(self, found: "Found") -> str:
        """Return the command that makes them, where the same search will find them."""


@dataclass
class Found:
    """What a search of some folders has found, and what a command needs in order to add to it."""

    runs: list[Run] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    absent: list[Run] = field(default_factory=list)  # listed by a sweep, but without a folder
    races: list[Path] = field(default_factory=list)
    sweeps: dict[str, Path] = field(default_factory=dict)
    home: Path = DEFAULT_RUNS  # where a new run must go for the same search to find it
    search: list[str] = field(default_factory=list)  # the words of a command that finds the same runs
    photographs: Path | None = None  # for new runs, in place of those that these runs had

    def runs_of(self, command: str) -> list[Run]:
        """Return one command's runs, but for a race's."""
        return [run for run in self.runs if run.record.command == command and not run.in_race]

    def sweep_folder(self, name: str) -> Path:
        """Return where the sweep of that name was found, or else where it is to go."""
        return self.sweeps.get(name, self.home / name)

    def command(self, words: str, out: Path, on_photographs: bool = False, usual_out: str = "") -> str:
        """Return `bnrepro WORDS`, with the flags that make it add to these runs.

        `usual_out` is where the command writes by itself, within results/runs. It then needs no --out.
        """
        photographs = self._photographs_for_new_runs() if on_photographs else None
        flags = {
            "data": relative(photographs) if photographs else None,
            "out": None if out == DEFAULT_RUNS / usual_out else relative(out),
        }
        return " ".join(["bnrepro", words, *spell_flags(flags)])

    def _photographs_for_new_runs(self) -> Path | str | None:
        if self.photographs:
            return self.photographs
        for run in self.runs:
            takes_photographs = not run.settings.default_fingerprint
            if takes_photographs and run.record.data.path:
                return run.record.data.path
        return None

    def warn_of_absent(self) -> None:
        """Warn of each sweep that lists runs which have no folder."""
        for sweep in dict.fromkeys(run.sweep for run in self.absent):
            names = [run.name for run in self.absent if run.sweep == sweep]
            log.warning(
                "The sweep %s lacks %s of its runs: %s. Copy in the missing shard, or run the sweep again.",
                sweep,
                len(names),
                first_few(names),
            )


def no_runs(what: str, *commands: str) -> str:
    """Return the message that `what` was not found, with the commands that make it."""
    listed = "".join(f"\n  {command}" for command in commands)
    return f"Found no {what}. To see our own results, add --reference. To make yours:{listed}"


def reference_folder() -> Path:
    """Return the folder of our own runs. A wheel holds them, and in a checkout they lie beside the package."""
    package = Path(bnrepro.__file__).parent
    if (package / "reference").is_dir():
        return package / "reference"
    return package.parent / "results/reference/runs"


def find(folders: Sequence[Path] = (), where: Sequence[str] = (), reference: bool = False) -> Found:
    """Search the folders, or results/runs. Values given for one key are alternatives; all keys must match."""
    folders = [Path(folder) for folder in folders]
    if reference and folders:
        raise BadInput("--reference takes the place of a folder. Give one or the other.")
    for folder in folders:
        if not folder.is_dir():
            raise BadInput(f"{folder} is not a folder. Give the folders that hold the runs.")

    if folders:
        found = _read_folders(folders)
        found.home = _home(folders[0])
    elif reference:
        found = _read_folders([reference_folder()])
        found.sweeps.clear()  # nobody adds to the package's own runs
    else:
        found = _read_folders([DEFAULT_RUNS])
    wanted = _parse_where(where, known_keys(found.runs))
    found.search = _search_words(folders, where, reference)
    found.runs = [run for run in found.runs if _matches_all(run, wanted)]
    found.absent = [run for run in found.absent if _matches_all(run, wanted)]
    return found


def _read_folders(folders: Sequence[Path]) -> Found:
    """Return every run, result, sweep and race under the folders."""
    found = Found()
    runs = {}
    planned = []
    for folder, files in _walk(folders):
        if RECORD in files:
            runs[folder] = Run(folder, RunRecord.read(folder / RECORD))
        if RESULT in files:
            found.results.append(Result(folder, ResultRecord.read(folder / RESULT)))
        if MANIFEST in files:
            manifest = Manifest.read(folder / MANIFEST)
            planned += planned_runs(folder, manifest)
            found.sweeps.setdefault(manifest.name, folder)
        if RACE in files:
            found.races.append(folder)
    found.results.sort(key=lambda result: result.folder.resolve())

    for run in planned:
        if run.folder in runs:
            runs[run.folder] = _as_planned(runs[run.folder], run)
        else:
            runs[run.folder] = run
    race_folders = set()
    for race in found.races:
        race_folders |= {race / TRIALS, race / FINALS}
    for run in runs.values():
        if run.folder.parent in race_folders:
            run = replace(run, in_race=True)
        if run.absent:
            found.absent.append(run)
        else:
            found.runs.append(run)
    return found


def _search_words(folders: Sequence[Path], where: Sequence[str], reference: bool) -> list[str]:
    """Return the arguments by which a command repeats this search."""
    words = [shlex.quote(str(relative(folder))) for folder in folders]
    words += [f"--where {shlex.quote(condition)}" for condition in where]
    if reference:
        words.append("--reference")
    return words


def _home(searched: Path) -> Path:
    """Return where a new run must go, for a search of that folder to find it."""
    return searched / "runs" if (searched / "runs").is_dir() else searched


def _as_planned(run: Run, planned: Run) -> Run:
    """Return the run as a part of the sweep that planned it.

    When a sweep is made longer, so are its runs: also those that have diverged, or have yet to go on.
    """
    record = run.record
    is_shorter = run.settings.steps < planned.settings.steps
    if is_shorter and run.settings.replace(steps=planned.settings.steps) == planned.settings:
        status = "interrupted" if record.status == "finished" else record.status
        record = record.model_copy(update={"settings": planned.settings, "status": status})
    return replace(run, record=record, sweep=planned.sweep)


def _warn_of_unreadable(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # as results/runs is, before the first run
        log.warning("Skipping %s, which cannot be read: %s.", error.filename, error.strerror)


def _walk(folders: Sequence[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder and the names of its files, in order. One that several links lead to comes once."""
    seen = set()
    for top in folders:
        for folder, children, files in os.walk(top, onerror=_warn_of_unreadable, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen:
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(name for name in children if not name.startswith(".") and name != "__MACOSX")
            yield Path(folder), files


def planned_runs(folder: Path, manifest: Manifest) -> list[Run]:
    """Return an absent run for each that the sweep in this folder lists."""
    data_by_fingerprint = {data.fingerprint: data for data in manifest.data}
    runs = []
    for planned in manifest.runs:
        try:
            content = {
                "command": manifest.command,
                "numerics_version": manifest.numerics_version,
                "status": "interrupted",
                "settings": planned.settings,
                "data": data_by_fingerprint[planned.fingerprint],
                "hardware": {},
            }
            record = RunRecord.model_validate(content)
        except (KeyError, ValueError):
            raise BadInput(f"{folder / MANIFEST} lists a run that makes no sense. Run the sweep again.") from None
        runs.append(Run(folder / planned.name, record, absent=True, sweep=manifest.name))
    return runs


def known_keys(runs: Iterable[Run]) -> list[str]:
    """Return the keys that --where takes, with those that users gave to these tracked runs."""
    keys = list(WHERE_KEYS)
    for run in runs:
        if not run.record.is_trained_by_us:
            keys += run.facts
    return list(dict.fromkeys(keys))


def _parse_where(where: Sequence[str], known: Sequence[str]) -> dict[str, list[str]]:
    """Return the values that the KEY=VALUE conditions give for each key."""
    wanted: dict[str, list[str]] = {}
    for condition in where:
        typed_key, equals, value = condition.partition("=")
        if not equals:
            raise BadInput(f"--where takes KEY=VALUE, such as lr=0.1, not '{condition}'.")
        key = known_key(typed_key.strip(), known)
        wanted.setdefault(key, []).append(value.strip())
    return wanted


def known_key(key: str, known: Sequence[str]) -> str:
    """Return the key with underscores for its dashes. Raises BadInput, with a suggestion, if it is not known."""
    if key.replace("-", "_") not in known:
        raise BadInput(f"Runs have no '{key}'. {suggest(key, map(dashed, known))}")
    return key.replace("-", "_")


def _matches_all(run: Run, wanted: dict[str, list[str]]) -> bool:
    return all(has_value(run, key, values) for key, values in wanted.items())


def has_value(run: Run, key: str, values: list[str]) -> bool:
    """Return whether the run has one of these values, as the user typed them, for the key."""
    lower_values = [value.lower() for value in values]
    if key == "preset":
        return any(run.settings.has_preset(value) for value in lower_values)
    if key == "bn" and key not in run.facts:
        wanted_norms = [norm for bn, norm in NORM_OF_BN.items() if spell(bn) in lower_values]
        return run.facts.get("norm") in wanted_norms

    actual: Any
    if key == "status":
        actual = run.status
    elif key == "name":
        actual = run.name
    elif key in run.facts:
        actual = run.facts[key]
    else:
        return False

    if key == "layer_digest" and run.facts["norm"] in NORMS:  # it chooses among the versions of a user's layer
        return True
    if key == "fingerprint":
        return actual.startswith(tuple(values))
    if isinstance(actual, bool | str):
        return spell(actual).lower() in lower_values
    try:
        return any(actual == float(value) for value in values)
    except ValueError:
        if not run.record.is_trained_by_us:  # a user's key may be a number in one run, and a word in another
            return spell(actual) in values
        raise BadInput(f"--where {dashed(key)} takes a number, not {' or '.join(values)}.") from None
