"""Copy runs into results/reference, as small as the verdicts allow: python scripts/keep_reference.py results/runs

Checkpoints, unfinished runs and the data's path stay behind. activations.csv is gzipped, and kept only where it is
read. Runs that are already there stay, so seeds can be added.
"""

import gzip
import shutil
import sys
from pathlib import Path

from bnrepro.analysis.claims.mnist import at_own_best_rates
from bnrepro.analysis.discovery import Found, find
from bnrepro.analysis.evidence import Evidence, NotRun
from bnrepro.analysis.run import Run
from bnrepro.runs.folder import ACTIVATIONS, MEASUREMENTS, METRICS, RECORD, RESULT
from bnrepro.runs.manifest import MANIFEST
from bnrepro.sweeps.sweep import SUMMARY

REFERENCE = Path("results/reference/runs")
_SWEEPS_WITH_DRIFT = ("fig1", "fig1-more-seeds", "fig1-high-rate", "noise", "activations")


def needs_activations(run: Run, best_rates: set[tuple[bool, float]]) -> bool:
    sweep = run.folder.parent.name
    if sweep == "learning-rate":
        return (run.facts["bn"], run.facts["lr"]) in best_rates
    return sweep in _SWEEPS_WITH_DRIFT or (sweep == "initialisation" and run.facts["init_std"] == 0.01)


def own_best_rates(found: Found) -> set[tuple[bool, float]]:
    try:
        return {(group.facts["bn"], group.facts["lr"]) for group in at_own_best_rates(Evidence(found))}
    except NotRun:
        return set()


def keep(source: Path) -> None:
    found = find([source])
    runs, best_rates = [run for run in found.runs if run.complete], own_best_rates(found)

    def twin(path: Path) -> Path:
        copy = REFERENCE / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return copy

    logs = [run.folder / METRICS for run in runs]
    for path in [*logs, *(path for name in (MEASUREMENTS, MANIFEST, SUMMARY) for path in source.rglob(name))]:
        shutil.copyfile(path, twin(path))
    records = [(run.folder / RECORD, run.record) for run in runs]
    for path, record in [*records, *((result.folder / RESULT, result.record) for result in found.results)]:
        record.model_copy(update={"data": record.data.model_copy(update={"path": None})}).write(twin(path))
    for run in runs:
        if needs_activations(run, best_rates):
            packed = gzip.compress((run.folder / ACTIVATIONS).read_bytes(), mtime=0)
            twin(run.folder / f"{ACTIVATIONS}.gz").write_bytes(packed)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    keep(Path(sys.argv[1]))
