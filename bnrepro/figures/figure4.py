"""Figure 4: the error with one crop, with many, and of an ensemble (section 4.2.3)."""

import logging
import shlex
from statistics import mean

from bnrepro import paper
from bnrepro.figures.evaluations import Comparison, Evaluation, best_comparison
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found

log = logging.getLogger(__name__)

_KIND_COLUMNS = [Column("evaluation", "Evaluation"), Column("crops", "Crops")]
_PAPERS_COLUMNS = [
    Column("paper_models", "Paper:\nmodels"),
    Column("paper_top1_error", "Paper:\ntop-1 error", paper.as_printed),
    Column("paper_top5_error", "Paper:\ntop-5 error", paper.as_printed),
]
_OUR_COLUMNS = [
    Column("models", "Models"),
    Column("top1_error", "Top-1\nerror", "{:.1%}"),
    Column("top5_error", "Top-5\nerror", "{:.1%}"),
]


@figure("fig4", "The error with one crop, with many, and of an ensemble.", ("paper",))
def fig4_figure(found: Found, options: PlotOptions) -> Table:
    """Return the table with a row for each kind of evaluation that `evaluate` has saved, beside the paper's."""
    if options.paper:
        return _published_table()
    comparison = best_comparison(found)
    if comparison is None:
        raise NothingToDraw("evaluations", "bnrepro evaluate RUN...", "bnrepro evaluate RUN... --crops 144")
    _suggest_missing_rows(comparison)

    rows = []
    for crops, evaluations in comparison.single.items():
        kind = "single crop" if crops == 1 else "multicrop"
        rows.append(_row(kind, 1, evaluations))
    for crops in sorted(comparison.ensemble):
        rows.append(_row("ensemble", len(comparison.members), [comparison.ensemble[crops]]))
    data = describe_data(comparison.groups)
    columns = _KIND_COLUMNS + _OUR_COLUMNS + _PAPERS_COLUMNS
    about = (("images", comparison.images), ("data", data))
    return Table("Figure 4", columns, rows, _caption(comparison, data), about)


def _published_table() -> Table:
    rows: list[list[str | float | None]] = [[kind, *row] for kind, row in paper.FIGURE_4.items()]
    caption = "The paper's published values, on ImageNet's validation set. Nothing here was measured by bnrepro."
    return Table("Figure 4, as published", _KIND_COLUMNS + _PAPERS_COLUMNS, rows, caption)


def _caption(comparison: Comparison, data: str) -> str:
    networks = ", ".join(group.label for group in comparison.groups)
    split = "held-out training" if comparison.members[0].facts["holdout"] else "validation"
    sentences = [
        f"Ours: {networks} on {data}.",
        f"Every row is on the same {comparison.images:,} {split} images, with {comparison.stats} statistics.",
    ]
    if len(comparison.members) > 1:
        sentences.append(f"A row of one model is the mean of the {len(comparison.members)} networks.")
    sentences.append("The paper's columns are on ImageNet, so its top-5 error is among 1,000 classes.")
    return " ".join(sentences)


def _row(kind: str, models: int, evaluations: list[Evaluation]) -> list[str | float | None]:
    """Return the evaluations' mean errors, and the paper's if it took as many crops."""
    crops = evaluations[0].crops
    top1_error = 1 - mean(evaluation.top1 for evaluation in evaluations)
    top5_error = 1 - mean(evaluation.top5 for evaluation in evaluations)
    ours: list[str | float | None] = [kind, crops, models, top1_error, top5_error]
    published = paper.FIGURE_4[kind]
    if published.crops != crops:
        return [*ours, None, None, None]
    return [*ours, published.models, published.top1_error, published.top5_error]


def _suggest_missing_rows(comparison: Comparison) -> None:
    """Warn of the paper's rows that have not been evaluated, with the commands that add them."""
    missing_crops = []
    if 1 not in comparison.single:
        missing_crops.append(1)
    if 144 not in comparison.ensemble:
        missing_crops.append(144)
    if not missing_crops:
        return
    folders = [shlex.quote(str(run.folder)) for run in comparison.members]
    if len(folders) == 1:
        folders.append("OTHER_RUN...")
    runs = " ".join(folders)
    flags = f"--limit {comparison.images} --stats {comparison.stats}"
    commands = "".join(f"\n  bnrepro evaluate {runs} --crops {crops} {flags}" for crops in missing_crops)
    log.warning("Some of the paper's rows are missing. To add them:%s", commands)
