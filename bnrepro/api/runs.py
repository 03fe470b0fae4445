"""Find runs, and read their logs into one table. Only that table needs pandas, which is slow to import."""

from typing import TYPE_CHECKING

from bnrepro.api import Folders, Where, as_conditions, as_paths
from bnrepro.runs.discovery import Found, find
from bnrepro.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd


def load_runs(folders: Folders = None, *, where: Where = None, reference: bool = False) -> "pd.DataFrame":
    """Return every run's metrics.csv as one tidy table.

    Args:
        folders: One or several to search, or results/runs.
        reference: Take the results that ship with bnrepro, in place of a folder.
        where: Only the runs with these settings, as {"bn": True, "seed": [0, 1]} or ["bn=true"].

    Returns:
        A row for each logged step of each run: its name, folder and status, the logged columns, and its settings.
        A setting that is also logged, as Inception's lr is, has the suffix _setting.

    Raises:
        BadInput: If a folder or a setting does not exist, or a log cannot be read.
    """
    import pandas as pd

    tables = [_tidy_metrics(run) for run in open_runs(folders, where, reference)]
    if not tables:
        return pd.DataFrame(columns=["name", "folder", "status", "step"])
    return pd.concat(tables, ignore_index=True)


def open_runs(folders: Folders, where: Where, reference: bool) -> list[Run]:
    """Return the runs that `load_runs` and `bnrepro runs` show, with a warning for each whose log is damaged."""
    runs = find_runs(folders, where, reference).runs
    for run in runs:
        if run.damage:
            run.warn_once(run.damage)
    return runs


def find_runs(folders: Folders, where: Where, reference: bool) -> Found:
    """Search the folders, and warn of the runs that a sweep lists but that are not there."""
    found = find(as_paths(folders), as_conditions(where), reference)
    found.warn_of_absent()
    return found


def _tidy_metrics(run: Run) -> "pd.DataFrame":
    """Return the run's metrics, with its name, folder and status before them and its settings after them."""
    import pandas as pd

    metrics = run.metrics.reset_index()
    identity = {"name": run.name, "folder": str(run.folder), "status": run.status}
    values = dict(run.facts)
    for key, value in run.settings.listed().items():
        if key != "training":  # a tracked run's facts have each of those settings by itself
            values.setdefault(key, value)
    settings = {}
    for key, value in values.items():
        column = f"{key}_setting" if key in metrics else key
        settings[column] = value
    if run.settings.preset_name:
        settings["preset"] = run.settings.preset_name

    constants = pd.DataFrame([identity | settings] * len(metrics), columns=[*identity, *settings])
    metrics = metrics.rename(columns={key: f"{key}_logged" for key in identity})
    return pd.concat([constants[list(identity)], metrics, constants[list(settings)]], axis=1)
