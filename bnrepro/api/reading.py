"""Read run folders into DataFrames and figures."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnrepro.analysis.discovery import Found, find
from bnrepro.settings.base import spell
from bnrepro.settings.plot import PlotOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
Where = str | Sequence[str] | Mapping[str, Any] | None


def load_runs(folders: Folders = None, *, where: Where = None, reference: bool = False) -> pd.DataFrame:
    """Every run's metrics.csv as one tidy table.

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
    tables = []
    for run in _find(folders, where, reference).runs:
        if run.damage:
            run.warn_once(run.damage)
        logged = run.metrics.reset_index()
        about = {"name": run.name, "folder": str(run.folder), "status": run.status}
        settings = {f"{key}_setting" if key in logged else key: value for key, value in run.facts.items()}
        settings |= {"preset": run.settings.preset_name} if run.settings.preset_name else {}
        constants = pd.DataFrame([about | settings] * len(logged), columns=[*about, *settings])
        logged = logged.rename(columns={key: f"{key}_logged" for key in about})
        tables.append(pd.concat([constants[list(about)], logged, constants[list(settings)]], axis=1))
    return (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["name", "folder", "status", "step"])
    )


def plot(
    name: str,
    folders: Folders = None,
    *,
    where: Where = None,
    reference: bool = False,
    out: str | os.PathLike[str] | None = None,
    paper: bool = False,
    overlay: bool = False,
    layer: int | None = None,
    unit: int | None = None,
    column: str = "accuracy",
    x: str | None = None,
    by: str | None = None,
    best: bool = False,
    target: float | None = None,
    ylim: str | tuple[float, float] | None = None,
    size: str | tuple[float, float] | None = None,
    font_scale: float = 1.0,
    caption: bool = True,
) -> "Figure":
    """Draw what `bnrepro plot NAME` draws. The keywords are that command's flags.

    Args:
        name: Such as "fig1", "gradients" or "curves".
        folders: One or several to search, or results/runs.
        reference: Take the results that ship with bnrepro, in place of a folder.
        where: Only the runs with these settings.
        out: A file to save it in too.

    Returns:
        A matplotlib Figure, which a notebook shows inline.

    Raises:
        BadInput: If there is no such figure or no runs for it. The message says how to make them.
    """
    from bnrepro.figures import plot as plotting

    ylim, size = (",".join(map(str, pair)) if isinstance(pair, tuple | list) else pair for pair in (ylim, size))
    options = PlotOptions.parse({key: value for key, value in locals().items() if key in PlotOptions.model_fields})
    if out is None:
        drawn = plotting.find_and_draw(name, _paths(folders), _conditions(where), options, reference)
    else:
        _, drawn = plotting.plot(name, _paths(folders), Path(out), _conditions(where), options, reference)
    return plotting.as_figure(drawn, options)


def verify(
    folders: Folders = None, *, claims: str | Sequence[str] = (), where: Where = None, reference: bool = False
) -> pd.DataFrame:
    """Judge the claims, as `bnrepro verify --json` does.

    Args:
        folders: One or several to search, or results/runs.
        reference: Take the results that ship with bnrepro, in place of a folder.
        claims: The ids to judge, or all.
        where: Only the runs with these settings.

    Returns:
        A row a claim, starting with its id, verdict and what was measured.

    Raises:
        BadInput: If a claim or a folder does not exist, or two copies of a run disagree.
    """
    from bnrepro.analysis import claims as judging

    judgements = judging.verify(_find(folders, where, reference), [claims] if isinstance(claims, str) else claims)
    first = [
        {"id": j.claim.id, "verdict": j.reading.verdict, "measured": j.reading.measured, "needs": j.reading.needed}
        for j in judgements
    ]
    return pd.DataFrame([row | judgement.as_json() for row, judgement in zip(first, judgements, strict=True)])


def _find(folders: Folders, where: Where, reference: bool) -> Found:
    found = find(_paths(folders), _conditions(where), reference)
    found.warn_of_absent()
    return found


def _paths(folders: Folders) -> list[Path]:
    several = [folders] if isinstance(folders, str | os.PathLike) else folders or []
    return [Path(folder).expanduser() for folder in several]


def _conditions(where: Where) -> list[str]:
    if isinstance(where, Mapping):
        listed = {
            key: value if isinstance(value, list | tuple | range | set) else [value] for key, value in where.items()
        }
        return [f"{key}={spell(value)}" for key, values in listed.items() for value in values]
    return [where] if isinstance(where, str) else list(where or [])
