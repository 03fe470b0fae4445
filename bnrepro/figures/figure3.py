"""Figure 3: each variant's steps to the target, beside the paper's own."""

from statistics import mean, median

from bnrepro import paper
from bnrepro.figures.steps_table import Target, VariantRow, choose_target, counted_runs, rows_for
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, variants_to_draw
from bnrepro.plotting.drawing import figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.curves import best_accuracy, smoothed, steps_to_target
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found

MODEL_COLUMN = Column("model", "Model")
_PAPERS_COLUMNS = [
    Column("paper_steps_to_target", f"Paper: steps\nto {paper.TARGET_ACCURACY:.1%}", "{:,.0f}"),
    Column("paper_speed_up", "Paper:\nspeed-up", "{:.1f}x"),
    Column("paper_best_accuracy", "Paper:\nbest", "{:.1%}"),
]


@figure("fig3", "The table of steps to 72.2%.", ("target", "paper"))
def fig3_figure(found: Found, options: PlotOptions) -> Table:
    """Return the table with a row for each variant: our steps, speed-up and best accuracy, and then the paper's."""
    if options.paper:
        return _published_table()
    try:
        chosen = variants_to_draw(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    except NothingToDraw as error:
        raise NothingToDraw(f"{error.what} (for the published table alone, add --paper)", *error.commands) from None
    target = choose_target(chosen, options.target)
    rows = rows_for(chosen, target)
    data = describe_data(chosen.values())

    columns = [MODEL_COLUMN, *our_columns(target), *_PAPERS_COLUMNS]
    cells = [our_cells(row, target) + _papers_cells(variant) for variant, row in rows.items()]
    notes = [row.note for row in rows.values() if row.note]
    sentences = [
        f"Ours: {data}.",
        f"The target is {target.origin}." if target else "There is no target without Inception or --target.",
        "Steps are of 32 examples. They are geometric means over the seeds, by a running median of three.",
        *notes,
        "The paper's columns are on ImageNet.",
    ]
    about = (("target", target.accuracy if target else ""), ("data", data))
    return Table("Figure 3", columns, cells, " ".join(sentences), about)


def _published_table() -> Table:
    cells = [[paper.VARIANT_TITLES[variant], *_papers_cells(variant)] for variant in paper.FIGURE_3]
    caption = "The paper's published values, on ImageNet. Nothing here was measured by bnrepro."
    return Table("Figure 3, as published", [MODEL_COLUMN, *_PAPERS_COLUMNS], cells, caption)


def our_columns(target: Target | None) -> list[Column]:
    """Return the columns of our own results, after the model's name."""
    steps_title = f"Steps to\n{target.accuracy:.1%}" if target else "Steps to\ntarget"
    return [
        Column("seeds", "Seeds"),
        Column("steps_to_target", steps_title, "{:,.0f}"),
        Column("speed_up", "Speed-up", "{:.1f}x"),
        Column("speed_up_low", "95%\nfrom", "{:.1f}x"),
        Column("speed_up_high", "95%\nto", "{:.1f}x"),
        Column("best_accuracy", "Best\naccuracy", "{:.1%}"),
        Column("best_step", "At step", "{:,.0f}"),
    ]


def our_cells(row: VariantRow, target: Target | None) -> list[str | float | None]:
    """Return the model's name, and a cell for each of our own columns."""
    steps = _steps_cell(row, target)
    label = row.group.label
    all_finished = all(run.status == "finished" for run in row.group.runs)
    if not all_finished and steps != "diverged":
        label += f" ({style.describe_unfinished(row.group.runs)})"
    speed_up, low, high = row.speed_up if row.speed_up else (None, None, None)

    runs = counted_runs(row.group)
    logged_runs = [run for run in runs if len(run.metrics)]
    best = None
    best_step = None
    if logged_runs:
        best = mean(best_accuracy(run) for run in logged_runs)
        best_step = median(float(smoothed(run).idxmax()) for run in logged_runs)
    return [label, len(runs), steps, speed_up, low, high, best, best_step]


def _steps_cell(row: VariantRow, target: Target | None) -> float | str:
    """Return the steps to the table's target, or words that say why there is no such number."""
    runs = counted_runs(row.group)
    if row.steps is not None and row.lowered_target is None:
        return row.steps
    if all(run.diverged for run in runs):
        return "diverged"
    if target is None:
        return "no target"
    if row.lowered_target is not None:
        return f"{row.steps:,.0f} to {row.lowered_target:.1%}"
    misses = [run for run in runs if steps_to_target(run, target.accuracy).missed]
    if len(misses) < len(runs):
        return f"{len(misses)} of {len(runs)} miss"
    longest = max(run.last_step * run.step_size for run in runs)
    return f"not within {longest:,.0f} steps"


def _papers_cells(variant: str) -> list[str | float | None]:
    """Return the published steps, speed-up and best accuracy. Of a control, the paper only says how it fared."""
    if variant in paper.CONTROLS:
        return [paper.CONTROLS[variant], None, None]
    row = paper.FIGURE_3[variant]
    steps = row.steps_to_target if row.steps_to_target else "never"
    return [steps, paper.speed_up(variant), row.best_accuracy]
