"""One self-contained HTML page: the verdicts, their figures, and where we depart from the paper."""

import base64
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

import bnrepro
from bnrepro import paper
from bnrepro.claims.answer import answer
from bnrepro.claims.catalogue import draw, verify
from bnrepro.claims.verdicts import HOLM_NOTE, Judgement
from bnrepro.errors import BadInput
from bnrepro.paper.departures import DEPARTURES
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import render, save, table_to_show
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Table
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.groups import group_runs
from bnrepro.runs.record import RunRecord
from bnrepro.settings import spell_flags

DEFAULT_REPORT = Path("results/report.html")


@dataclass(frozen=True)
class Report:
    """The files that a report wrote, and the verdicts and tables in them."""

    page: Path
    figures: list[Path]
    judgements: list[Judgement]
    tables: dict[str, Table]  # by the figure's name


def write_report(found: Found, out: Path | None = None, figures: Path | None = None) -> Report:
    """Judge every claim and draw every figure that the runs allow. `figures` is a folder to save those in too."""
    if out and Path(out).is_dir():
        raise BadInput(f"{out} is a folder. --out takes the page's name, such as {Path(out) / 'report.html'}.")
    if not (found.runs or found.results):
        raise NothingToDraw("runs to report on", "bnrepro reproduce")
    judgements = verify(found)
    exhibits = _exhibits(judgements, found, figures)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bnrepro.claims", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        answer=answer(judgements),
        parts=_parts(judgements),
        exhibits=exhibits,
        compute=_compute_used(found),
        names=sorted({run.name for run in found.runs}),
        departures=DEPARTURES,
        holm_note=HOLM_NOTE,
        citation=paper.CITATION,
        version=bnrepro.__version__,
    )
    saved = [figures / f"{name}.png" for name, exhibit in exhibits.items() if figures and "problem" not in exhibit]
    tables = {name: exhibit["table"] for name, exhibit in exhibits.items() if "table" in exhibit}
    return Report(save(out or DEFAULT_REPORT, page), saved, judgements, tables)


def _parts(judgements: Sequence[Judgement]) -> dict[str, list[Judgement]]:
    """Sort the claims under the page's headings. Algebra cannot fail as a result can, so it stands apart."""
    exact = [judgement for judgement in judgements if judgement.claim.test.scale == "error"]
    measured = [judgement for judgement in judgements if judgement.claim.test.scale != "error"]
    return {
        "The paper's results": [judgement for judgement in measured if judgement.claim.is_papers_result],
        "The paper's algebra, checked exactly": exact,
        "Beyond the paper": [judgement for judgement in measured if not judgement.claim.is_papers_result],
    }


def _exhibits(judgements: Sequence[Judgement], found: Found, folder: Path | None) -> dict[str, dict[str, Any]]:
    """Draw each of the claims' figures that the runs allow, and return them by name."""
    wanted = {}
    for judgement in judgements:
        for drawing in judgement.claim.figures:
            wanted[drawing.name] = PlotOptions()
    wanted["fig1"] = PlotOptions(overlay=True)
    exhibits = {}
    with without_hints():  # the page itself says what is missing, and how to make it
        for name, options in wanted.items():
            exhibit = _exhibit(name, options, found, folder)
            if exhibit is not None:
                exhibits[name] = exhibit
    return exhibits


@contextmanager
def without_hints() -> Iterator[None]:
    """Silence the warnings in which figures say what they lack."""
    loggers = [logging.getLogger(f"bnrepro.{name}") for name in ("plotting", "figures", "claims", "race")]
    with ExitStack() as held:
        for logger in loggers:
            held.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _exhibit(name: str, options: PlotOptions, found: Found, folder: Path | None) -> dict[str, Any] | None:
    """Draw one figure, save it in any `folder`, and return what the page shows of it. Without its runs, return None."""
    exhibit: dict[str, Any] = {"command": " ".join(["bnrepro plot", name, *found.search, *spell_flags(options.given)])}
    try:
        drawn = draw(name, found, options)
    except NothingToDraw:
        return None
    except BadInput as problem:
        return exhibit | {"problem": str(problem)}
    picture = render(drawn, ".png", options)
    table = table_to_show(drawn)
    if not isinstance(drawn, Table):
        exhibit["picture"] = base64.b64encode(picture).decode()
        exhibit["caption"] = " ".join(drawn.get_supxlabel().split())
    if table:
        exhibit["table"] = table
    if folder:
        save(folder / f"{name}.png", picture)
    if folder and table:
        save(folder / f"{name}.csv", table.csv())
    return exhibit


def _compute_used(found: Found) -> list[dict[str, Any]]:
    """Add up the runs, their steps and their minutes, with a row for each data set."""
    by_data: dict[str, list[Any]] = {}
    for group in group_runs(found.runs):
        by_data.setdefault(describe_data([group]), []).extend(run.record for run in group.runs)
    return [
        {
            "data": data,
            "runs": len(records),
            "steps": sum(record.steps_done for record in records),
            "minutes": sum(record.timings.seconds for record in records) / 60,
            "hardware": sorted({_device_or_processor(record) for record in records}),
            "precision": sorted({str(record.execution.get("precision", "")) for record in records}),
        }
        for data, records in by_data.items()
    ]


def _device_or_processor(record: RunRecord) -> str:
    device = record.execution.get("device_name")
    return str(device if device else record.hardware.get("processor"))
