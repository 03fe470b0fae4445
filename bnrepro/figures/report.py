"""One self-contained HTML page: the verdicts, their figures, and where we depart from the paper."""

import base64
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

import bnrepro
from bnrepro import paper
from bnrepro.analysis.claims import verify
from bnrepro.analysis.discovery import Found, find
from bnrepro.analysis.groups import describe_data, group_runs
from bnrepro.analysis.verdicts import HOLM_NOTE, Judgement
from bnrepro.departures import DEPARTURES
from bnrepro.errors import BadInput
from bnrepro.figures import plot
from bnrepro.figures.chart import table_to_show
from bnrepro.figures.choice import NothingToDraw
from bnrepro.figures.table import Table
from bnrepro.settings.base import spell_flags
from bnrepro.settings.plot import PlotOptions

DEFAULT_REPORT = Path("results/report.html")


@dataclass(frozen=True)
class Report:
    page: Path
    figures: list[Path]
    judgements: list[Judgement]


def write_report(
    folders: Sequence[Path] = (),
    out: Path | None = None,
    where: Sequence[str] = (),
    figures: Path | None = None,
    reference: bool = False,
) -> Report:
    """Judge every claim and draw every figure that the runs allow. `figures` is a folder to save those in too."""
    if out and Path(out).is_dir():
        raise BadInput(f"{out} is a folder. --out takes the page's name, such as {Path(out) / 'report.html'}.")
    found = find(folders, where, reference)
    found.warn_of_absent()
    if not (found.runs or found.results):
        raise NothingToDraw("runs to report on", "bnrepro reproduce")
    judgements = verify(found)
    wanted = {name: (name, PlotOptions()) for judgement in judgements for name in judgement.claim.figures}
    wanted["fig1"] = "fig1", PlotOptions(overlay=True)
    with _without_hints():
        exhibits = {key: shown for key, drawing in wanted.items() if (shown := _exhibit(key, *drawing, found, figures))}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bnrepro.figures", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        judgements=judgements,
        tally=Counter(judgement.reading.verdict for judgement in judgements),
        exhibits=exhibits,
        compute=_compute(found),
        names=sorted({run.name for run in found.runs}),
        departures=DEPARTURES,
        holm_note=HOLM_NOTE,
        citation=paper.CITATION,
        version=bnrepro.__version__,
    )
    saved = [figures / f"{name}.png" for name, exhibit in exhibits.items() if figures and "problem" not in exhibit]
    return Report(plot.save(out or DEFAULT_REPORT, page), saved, judgements)


@contextmanager
def _without_hints() -> Iterator[None]:
    """The page itself says what is missing, and how to make it."""
    logger = logging.getLogger("bnrepro.figures")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _exhibit(key: str, name: str, options: PlotOptions, found: Found, folder: Path | None) -> dict[str, Any] | None:
    exhibit: dict[str, Any] = {"command": " ".join(["bnrepro plot", name, *spell_flags(options.given)])}
    try:
        drawn = plot.draw(name, found, options)
    except NothingToDraw:
        return None
    except BadInput as problem:
        return exhibit | {"problem": str(problem)}
    picture = plot.render(drawn, ".png", options)
    table = table_to_show(drawn)
    if not isinstance(drawn, Table):
        exhibit |= {"picture": base64.b64encode(picture).decode(), "caption": " ".join(drawn.get_supxlabel().split())}
    if folder:
        plot.save(folder / f"{key}.png", picture)
    if folder and table:
        plot.save(folder / f"{key}.csv", table.csv())
    return exhibit | ({"table": table} if table else {})


def _compute(found: Found) -> list[dict[str, Any]]:
    by_data: dict[str, list[Any]] = {}
    for group in group_runs(found.runs):
        by_data.setdefault(describe_data([group]), []).extend(run.record for run in group.runs)
    return [
        {
            "data": data,
            "runs": len(records),
            "steps": sum(record.steps_done for record in records),
            "minutes": sum(record.timings.seconds for record in records) / 60,
            "hardware": sorted({str(r.execution.get("device_name") or r.hardware.get("processor")) for r in records}),
            "precision": sorted({str(record.execution.get("precision", "")) for record in records}),
        }
        for data, records in by_data.items()
    ]
