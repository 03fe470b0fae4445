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

_KIND = [Column("evaluation", "Evaluation"), Column("crops", "Crops")]
_PAPERS = [
    Column("paper_models", "Paper:\nmodels"),
    Column("paper_top1_error", "Paper:\ntop-1 error", paper.as_printed),
    Column("paper_top5_error", "Paper:\ntop-5 error", paper.as_printed),
]
_OURS = [
    Column("models", "Models"),
    Column("top1_error", "Top-1\nerror", "{:.1%}"),
    Column("top5_error", "Top-5\nerror", "{:.1%}"),
]


@figure("fig4", "The error with one crop, with many, and of an ensemble.", ("paper",))
def fig4_figure(found: Found, options: PlotOptions) -> Table:
    if options.paper:
        rows: list[list[str | float | None]] = [[kind, *row] for kind, row in paper.FIGURE_4.items()]
        caption = "The paper's published values, on ImageNet's validation set. Nothing here was measured by bnrepro."
        return Table("Figure 4, as published", _KIND + _PAPERS, rows, caption)
    comparison = best_comparison(found)
    if comparison is None:
        raise NothingToDraw("evaluations", "bnrepro evaluate RUN...", "bnrepro evaluate RUN... --crops 144")
    _suggest_the_rest(comparison)

    members = len(comparison.members)
    rows = [_row("single crop" if crops == 1 else "multicrop", 1, each) for crops, each in comparison.single.items()]
    rows += [_row("ensemble", members, [each]) for _, each in sorted(comparison.ensemble.items())]
    data, networks = describe_data(comparison.groups), ", ".join(group.label for group in comparison.groups)
    means = f" A row of one model is the mean of the {members} networks." if members > 1 else ""
    held = "held-out training" if comparison.members[0].facts["holdout"] else "validation"
    caption = (
        f"Ours: {networks} on {data}. Every row is on the same {comparison.images:,} {held} images, with "
        f"{comparison.stats} statistics.{means} The paper's columns are on ImageNet."
    )
    return Table("Figure 4", _KIND + _OURS + _PAPERS, rows, caption, (("images", comparison.images), ("data", data)))


def _row(kind: str, models: int, evaluations: list[Evaluation]) -> list[str | float | None]:
    crops, published = evaluations[0].crops, paper.FIGURE_4[kind]
    errors = [1 - mean(each.top1 for each in evaluations), 1 - mean(each.top5 for each in evaluations)]
    return [kind, crops, models, *errors, *(published[1:] if published.crops == crops else [None] * 3)]


def _suggest_the_rest(comparison: Comparison) -> None:
    folders = [shlex.quote(str(run.folder)) for run in comparison.members]
    flags = f"--limit {comparison.images} --stats {comparison.stats}"
    wanted = [1] * (1 not in comparison.single) + [144] * (144 not in comparison.ensemble)
    runs = " ".join(folders if len(folders) > 1 else [*folders, "OTHER_RUN..."])
    if wanted:
        commands = "".join(f"\n  bnrepro evaluate {runs} --crops {crops} {flags}" for crops in wanted)
        log.warning("Some of the paper's rows are missing. To add them:%s", commands)
