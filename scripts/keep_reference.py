"""Copy runs into the reference, as small as the verdicts allow: python -m scripts.keep_reference results/runs [TARGET]

Checkpoints, unfinished runs and the data's path stay behind, and each other log is kept only where something reads it.
Runs that are already there stay, so seeds can be added.
"""

import gzip
import shutil
import sys
from pathlib import Path

from bnrepro.claims.method.depth import DEEP
from bnrepro.race.results import tuned_races
from bnrepro.runs.discovery import Found, find
from bnrepro.runs.folder import (
    ACTIVATIONS,
    GRADIENTS,
    MANIFEST,
    MEASUREMENTS,
    METRICS,
    QUANTILES,
    RACE,
    RECORD,
    RESULT,
    TIMING,
)
from bnrepro.runs.record import Record
from bnrepro.runs.run import Run

REFERENCE = Path("results/reference/runs")
_SEEDS_WITH_DRIFT_OF_A_PART = 3
_SWEEPS_WITH_DRIFT = (
    "fig1",
    "fig1-plain",
    "fig1-high-rate",
    "noise",
    "slow-noise",
    "activations",
    "placement",
    "scale-and-shift",
)


def logs_to_keep(run: Run) -> list[str]:
    """Name the run's logs that some claim or figure reads."""
    sweep = run.folder.parent.name
    facts = run.facts
    is_read = {
        METRICS: True,
        MEASUREMENTS: True,
        ACTIVATIONS: sweep in _SWEEPS_WITH_DRIFT
        or (sweep in ("parts", "tuned-for-speed") and facts["seed"] < _SEEDS_WITH_DRIFT_OF_A_PART)
        or (sweep == "tuned-for-speed" and facts["norm"] in ("none", "batch") and facts["init"] != "data")
        or (sweep == "initialisation" and facts["init_std"] == 0.01),
        GRADIENTS: facts.get("depth", 0) >= DEEP and not (sweep == "depth" and facts["depth"] > DEEP),
        QUANTILES: sweep == "fig1" and facts["seed"] == 0,
        TIMING: run.in_race and sweep == "finals",
    }
    return [name for name, read in is_read.items() if read and (run.folder / name).exists()]


def awaiting_more(found: Found) -> set[Path]:
    """Return the trials that an undecided race may take further, which it could not do without their checkpoints."""
    awaiting = set()
    for race in tuned_races(found):
        if race.record.winners:
            continue
        settings = race.record.settings
        for entry in race.record.trials:
            trial = race.runs.get(race.folder / entry.run)
            if trial is None or entry.hopeless:
                continue
            # Only a target that the trials set can rise, and so start a trial again that had stopped.
            has_stopped = settings.target and trial.last_step != settings.review_step
            if not has_stopped and trial.last_step < settings.steps:
                awaiting.add(trial.folder)
    return awaiting


def keep(source: Path, target: Path = REFERENCE) -> None:
    """Copy the complete runs, the results and the plans of sweeps and races from `source` into `target`."""
    found = find([source])
    left_out = awaiting_more(found)

    def destination(path: Path) -> Path:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy

    def keep_record(record: Record, path: Path) -> None:
        copy = destination(path)
        if not copy.exists() or record.data.path or copy.read_bytes() != path.read_bytes():
            data_without_path = record.data.model_copy(update={"path": None})
            record.model_copy(update={"data": data_without_path}).write(copy)

    for run in found.runs:
        if not run.complete or run.folder in left_out:
            continue
        for name in logs_to_keep(run):
            path = run.folder / name
            if name == ACTIVATIONS:
                compressed = gzip.compress(path.read_bytes(), mtime=0)
                destination(path.with_suffix(".csv.gz")).write_bytes(compressed)
            else:
                shutil.copyfile(path, destination(path))
        keep_record(run.record, run.folder / RECORD)
    for result in found.results:
        if result.findings:
            shutil.copyfile(result.folder / MEASUREMENTS, destination(result.folder / MEASUREMENTS))
            keep_record(result.record, result.folder / RESULT)
    for name in (MANIFEST, RACE):
        for path in source.rglob(name):
            shutil.copyfile(path, destination(path))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    keep(*map(Path, sys.argv[1:]))
