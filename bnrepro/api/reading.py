"""Read run folders into DataFrames and figures."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnrepro.api import Folders, PathLike, Where, as_conditions, as_path, as_paths, given, keywords_from
from bnrepro.claims import catalogue
from bnrepro.claims.verdicts import Judgement
from bnrepro.errors import BadInput, BnreproError
from bnrepro.files import relative
from bnrepro.plotting.drawing import Drawn, as_figure, render, save, warn_of_unused
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found, find, no_runs
from bnrepro.settings import named

log = logging.getLogger(__name__)

_UNMET = {"does-not-hold": "does not hold", "inconclusive": "is inconclusive", "not-run": "has no runs"}

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    for run in find_runs(folders, where, reference).runs:
        if run.damage:
            run.warn_once(run.damage)
        logged = run.metrics.reset_index()
        about = {"name": run.name, "folder": str(run.folder), "status": run.status}
        settings = {
            f"{key}_setting" if key in logged else key: value
            for key, value in (run.facts | run.settings.listed()).items()
        }
        settings |= {"preset": run.settings.preset_name} if run.settings.preset_name else {}
        constants = pd.DataFrame([about | settings] * len(logged), columns=[*about, *settings])
        logged = logged.rename(columns={key: f"{key}_logged" for key in about})
        tables.append(pd.concat([constants[list(about)], logged, constants[list(settings)]], axis=1))
    return (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["name", "folder", "status", "step"])
    )


@keywords_from(PlotOptions)
def plot(
    name: str,
    folders: Folders = None,
    *,
    where: Where = None,
    reference: bool = False,
    out: PathLike | None = None,
    **options: Any,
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
    pairs = {key: ",".join(map(str, pair)) for key, pair in options.items() if isinstance(pair, tuple | list)}
    checked = PlotOptions.parse(given(options) | pairs)
    return as_figure(find_and_draw(name, folders, where, reference, as_path(out), checked), checked)


def find_and_draw(
    name: str, folders: Folders, where: Where, reference: bool, out: Path | None, options: PlotOptions
) -> Drawn:
    if options.paper and "paper" in named("figure", name, catalogue.FIGURES).takes:
        warn_of_unused(["where"] if where else [], "--paper")
        found = Found()
    elif not (found := find_runs(folders, where, reference)).runs and where:
        conditions = " ".join(as_conditions(where))
        raise BadInput(f"No run matches --where {conditions}. `bnrepro runs` lists the runs and their settings.")
    drawn = catalogue.draw(name, found, options)
    if out:
        save(out, render(drawn, out.suffix.lower(), options))
    return drawn


def verify(
    folders: Folders = None,
    *,
    claims: str | Sequence[str] = (),
    require: str | Sequence[str] = (),
    where: Where = None,
    reference: bool = False,
) -> pd.DataFrame:
    """Judge the claims, as `bnrepro verify --json` does.

    Args:
        folders: One or several to search, or results/runs.
        reference: Take the results that ship with bnrepro, in place of a folder.
        claims: The ids to judge, or all.
        require: The ids that must hold.
        where: Only the runs with these settings.

    Returns:
        A row a claim, starting with its id, verdict and what was measured.

    Raises:
        BadInput: If a claim or a folder does not exist, or two copies of a run disagree.
        BnreproError: If a required claim is not shown to hold.
    """
    shown, required = ([ids] if isinstance(ids, str) else ids for ids in (claims, require))
    check_required(judgements := judge_claims(folders, shown, required, where, reference), required)
    first = [
        {"id": j.claim.id, "verdict": j.reading.verdict, "measured": j.reading.measured, "needs": j.reading.needed}
        for j in judgements
    ]
    return pd.DataFrame([row | judgement.as_json() for row, judgement in zip(first, judgements, strict=True)])


def judge_claims(
    folders: Folders, shown: Sequence[str], required: Sequence[str], where: Where, reference: bool
) -> list[Judgement]:
    for name in required:
        named("claim", name, catalogue.CLAIMS)
    found = find_runs(folders, where, reference)
    if not (found.runs or found.results):
        log.warning("%s", no_runs("runs", "bnrepro reproduce"))
    return catalogue.verify(found, [*shown, *required] if shown else [])


def check_required(judgements: Sequence[Judgement], required: Sequence[str]) -> None:
    verdicts = {each.claim.id: each.reading.verdict for each in judgements}
    if unmet := [f"{name} {_UNMET[str(verdicts[name])]}" for name in required if verdicts[name] != "holds"]:
        raise BnreproError(f"A required claim is not shown to hold: {', '.join(unmet)}.")


def write_report(
    folders: Folders = None,
    *,
    where: Where = None,
    reference: bool = False,
    out: PathLike | None = None,
    figures: PathLike | None = None,
) -> Path:
    """Write the verdicts and figures as one HTML page, as `bnrepro report` does, and return its path."""
    from bnrepro.claims import report

    nearby = [relative(folder) for folder in as_paths(folders)]  # the page is shared, so it names no home folder
    return report.write_report(find_runs(nearby, where, reference), as_path(out), as_path(figures)).page


def find_runs(folders: Folders, where: Where, reference: bool) -> Found:
    found = find(as_paths(folders), as_conditions(where), reference)
    found.warn_of_absent()
    return found
