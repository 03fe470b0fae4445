"""A row a run, for `runs` and for a sweep's summary.csv."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bnrepro.runs.groups import differing_keys
from bnrepro.runs.run import Run
from bnrepro.settings import Settings

_MOST_KEYS_IN_FULL = 4  # where more differ, a run shows only those that are not at their defaults


def outcome(run: Run) -> dict[str, Any]:
    """Return the run's status, steps and accuracies: as logged, not smoothed. A diverged run has no final one."""
    accuracy = run.columns.get("accuracy", np.empty(0))
    accuracy = accuracy[np.isfinite(accuracy)]
    return {
        "status": run.status,
        "steps_done": run.steps_done,
        "final_accuracy": float(accuracy[-1]) if len(accuracy) and not run.diverged else None,
        "best_accuracy": float(accuracy.max()) if len(accuracy) else None,
    }


def list_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return a row for each run, with its name, outcome, data and settings."""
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
    """Return, for each run, the facts in which the runs differ. What merely follows from the variant is left out."""
    differing = differing_keys([run.facts for run in runs])
    keys = [key for key in differing if key not in ("command", "layers", "label")]
    rows = []
    for run in runs:
        shown = [key for key in keys if run.facts.get(key, "") != ""]
        if "variant" in run.facts or len(keys) > _MOST_KEYS_IN_FULL:
            implied = _implied_keys(run.settings)
            shown = [key for key in shown if key not in implied]
        rows.append({key: run.facts[key] for key in shown})
    return rows


def _implied_keys(settings: Settings) -> set[str]:
    """Return the settings that are at their variant's defaults."""
    chosen = {*settings.variant_keys, "seed", "layer_digest", *settings.changes()}
    return set(type(settings).model_fields) - chosen
