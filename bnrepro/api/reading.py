"""Make figures, verdicts and the report from run folders."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from bnrepro.api import Folders, PathLike, Where, as_conditions, as_path, as_paths, given, keywords_from
from bnrepro.api.runs import find_runs
from bnrepro.claims import catalogue
from bnrepro.claims.verdicts import Judgement
from bnrepro.errors import BadInput, BnreproError
from bnrepro.files import relative
from bnrepro.plotting.drawing import Drawn, as_figure, render, save, warn_of_unused
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found, no_runs
from bnrepro.settings import look_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_UNMET_VERDICTS = {"does-not-hold": "does not hold", "inconclusive": "is inconclusive", "not-run": "has no runs"}


class VerdictFrame(pd.DataFrame):
    """The DataFrame that `verify` returns. It also holds the judgements that its rows were made from."""

    judgements: Sequence[Judgement] = ()


class UnmetRequirement(BnreproError):
    """A claim that had to hold does not. Its `judgements` are those of every claim that was judged."""

    judgements: Sequence[Judgement] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # judgements hold lambdas, so they cannot go to another process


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
    values = given(options)
    for key, value in options.items():
        if isinstance(value, tuple | list):  # ylim=(0.9, 1) stands for --ylim 0.9,1
            values[key] = ",".join(map(str, value))
    checked = PlotOptions.parse(values)
    drawn = find_and_draw(name, folders, where, reference, as_path(out), checked)
    return as_figure(drawn, checked)


def find_and_draw(
    name: str, folders: Folders, where: Where, reference: bool, out: Path | None, options: PlotOptions
) -> Drawn:
    """Find the runs, draw the figure or the table, and save it if there is an `out`.

    This is the work of `plot` and of `bnrepro plot`. The command does not call `plot`, because that would make a
    picture of a table that is only to be saved as text.
    """
    papers_own = options.paper and "paper" in look_up("figure", name, catalogue.FIGURES).takes
    if papers_own:
        found = Found()
        if where:
            warn_of_unused(["where"], "--paper")
    else:
        found = find_runs(folders, where, reference)
        if where and not found.runs:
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
) -> VerdictFrame:
    """Judge the claims, as `bnrepro verify --json` does.

    Args:
        folders: One or several to search, or results/runs.
        reference: Take the results that ship with bnrepro, in place of a folder.
        claims: The ids to judge, or all.
        require: The ids that must hold.
        where: Only the runs with these settings.

    Returns:
        A DataFrame with a row for each claim, starting with its id, verdict and what was measured.

    Raises:
        BadInput: If a claim or a folder does not exist, or two copies of a run disagree.
        BnreproError: If a required claim is not shown to hold.
    """
    chosen = _as_list(claims)
    required = _as_list(require)
    for name in required:
        look_up("claim", name, catalogue.CLAIMS)  # refuses an unknown id, before any work
    found = find_runs(folders, where, reference)
    if not (found.runs or found.results):
        log.warning("%s", no_runs("runs", "bnrepro reproduce"))

    judgements = catalogue.verify(found, chosen + required) if chosen else catalogue.verify(found)
    _check_required(judgements, required)
    verdicts = VerdictFrame([_verdict_row(judgement) for judgement in judgements])
    verdicts.judgements = judgements
    return verdicts


def _as_list(ids: str | Sequence[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids or [])


def _verdict_row(judgement: Judgement) -> dict[str, Any]:
    reading = judgement.reading
    first_columns = {
        "id": judgement.claim.id,
        "verdict": reading.verdict,
        "measured": reading.measured,
        "needs": reading.needed,
    }
    return first_columns | judgement.as_json()


def _check_required(judgements: Sequence[Judgement], required: Sequence[str]) -> None:
    """Raise UnmetRequirement unless every required claim holds."""
    verdicts = {judgement.claim.id: str(judgement.reading.verdict) for judgement in judgements}
    unmet = [f"{name} {_UNMET_VERDICTS[verdicts[name]]}" for name in required if verdicts[name] != "holds"]
    if unmet:
        error = UnmetRequirement(f"A required claim is not shown to hold: {', '.join(unmet)}.")
        error.judgements = judgements
        raise error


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

    relative_folders = [relative(folder) for folder in as_paths(folders)]  # a shared page must name no home folder
    found = find_runs(relative_folders, where, reference)
    return report.write_report(found, as_path(out), as_path(figures)).page
