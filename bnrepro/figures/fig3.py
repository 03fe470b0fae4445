"""Figure 3: steps to the target and best accuracy, with the paper's values in columns of their own."""

from bnrepro import paper
from bnrepro.analysis.curves import beats_guessing
from bnrepro.analysis.discovery import Found
from bnrepro.analysis.groups import describe_data
from bnrepro.analysis.papers_race import Entry, race, speed_up_interval
from bnrepro.figures.choice import NothingToDraw, choose_variants
from bnrepro.figures.style import describe_unfinished
from bnrepro.figures.table import Column, Table
from bnrepro.settings.plot import PlotOptions

_MODEL = Column("model", "Model")
_PAPERS = [
    Column("paper_steps_to_target", f"Paper: steps\nto {paper.TARGET_ACCURACY:.1%}", "{:,.0f}"),
    Column("paper_speed_up", "Paper:\nspeed-up", "{:.1f}x"),
    Column("paper_best_accuracy", "Paper:\nbest", "{:.1%}"),
]


def draw(found: Found, options: PlotOptions) -> Table:
    if options.paper:
        rows = [[paper.VARIANT_TITLES[variant], *_published(variant)] for variant in paper.FIGURE_3]
        caption = "The paper's published values, on ImageNet. Nothing here was measured by bnrepro."
        return Table("Figure 3, as published", [_MODEL, *_PAPERS], rows, caption)
    try:
        chosen = choose_variants(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    except NothingToDraw as error:
        error.args = (f"{error}\nFor the published table alone, add --paper.",)
        raise
    target, origin, entries = race(chosen, options.target)
    baseline = entries.get("inception")
    no_ratio = ""
    if (
        baseline
        and baseline.steps is not None
        and target is not None
        and not beats_guessing(target, chosen["inception"].runs[0])
    ):
        baseline, no_ratio = None, " There is no speed-up, because the target is no better than chance."
    data = describe_data(chosen.values())
    columns = [
        _MODEL,
        Column("seeds", "Seeds"),
        Column("steps_to_target", "Steps to\ntarget" if target is None else f"Steps to\n{target:.1%}", "{:,.0f}"),
        Column("speed_up", "Speed-up", "{:.1f}x"),
        Column("speed_up_low", "95%\nfrom", "{:.1f}x"),
        Column("speed_up_high", "95%\nto", "{:.1f}x"),
        Column("best_accuracy", "Best\naccuracy", "{:.1%}"),
        Column("best_step", "At step", "{:,.0f}"),
    ]
    rows = [[*_measured(entry, target, baseline), *_published(variant)] for variant, entry in entries.items()]
    rule = f"The target is {origin}."
    caption = (
        f"Ours: {data}. {rule if target is not None else 'There is no target without Inception or --target.'} "
        "Steps are of 32 examples, read off the mean curve of the seeds. An interval is a bootstrap over the seeds. "
        "The paper's columns are on ImageNet."
    ) + no_ratio
    return Table("Figure 3", columns + _PAPERS, rows, caption, (("target", target or ""), ("data", data)))


def _measured(entry: Entry, target: float | None, baseline: Entry | None) -> list[str | float | None]:
    runs, curve = entry.group.runs, entry.curve
    label = entry.group.label
    if any(run.status != "finished" for run in runs) and entry.outcome != "diverged":
        label += f" ({describe_unfinished(runs)})"
    outcome = entry.outcome if target is not None or entry.outcome == "diverged" else "no target"
    speed_up: list[float | None] = [None] * 3
    if baseline and baseline.steps and entry.steps:
        speed_up = [baseline.steps / entry.steps, *speed_up_interval(baseline, entry)]
    best = [float(curve.max()), float(curve.idxmax())] if len(curve) else [None, None]
    return [label, entry.curves.shape[1], outcome, *speed_up, *best]


def _published(variant: str) -> list[str | float | None]:
    if variant in paper.CONTROLS:
        return [paper.CONTROLS[variant], None, None]
    row = paper.FIGURE_3[variant]
    return [row.steps_to_target or "never", paper.speed_up(variant), row.best_accuracy]
