"""A row a run, for `runs` and for a sweep's summary.csv."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bnrepro.runs.groups import differing_keys
from bnrepro.runs.run import Run


def outcome(run: Run) -> dict[str, Any]:
    """The accuracies are as logged, not smoothed. A diverged run has no final one."""
    accuracy = run.columns.get("accuracy", np.empty(0))
    accuracy = accuracy[np.isfinite(accuracy)]
    return {
        "status": run.status,
        "steps_done": run.steps_done,
        "final_accuracy": float(accuracy[-1]) if len(accuracy) and not run.diverged else None,
        "best_accuracy": float(accuracy.max()) if len(accuracy) else None,
    }


def list_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    return [
        {
            "name": run.name,
            "folder": str(run.folder),
            "command": run.record.command,
            **outcome(run),
            "data": run.facts["data"],
            "settings": run.settings.listed(),
        }
        for run in runs
    ]


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, the facts in which the runs differ. What merely follows from the variant is left out."""
    keys = [key for key in differing_keys([run.facts for run in runs]) if key not in ("command", "layers", "label")]
    rows = []
    for run in runs:
        settings = run.settings
        implied = set[str]()
        if "variant" in run.facts or len(keys) > 4:
            implied = set(type(settings).model_fields) - {
                *settings.variant_keys,
                "seed",
                "layer_digest",
                *settings.changes(),
            }
        rows.append({key: run.facts[key] for key in keys if run.facts.get(key, "") != "" and key not in implied})
    return rows
