"""Figure 2: the variants' validation accuracy, marked where each reaches the target."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bnrepro import paper
from bnrepro.analysis.discovery import Found
from bnrepro.analysis.groups import describe_data
from bnrepro.analysis.paper_match import papers_curve
from bnrepro.analysis.papers_race import race
from bnrepro.figures import style
from bnrepro.figures.choice import choose_variants
from bnrepro.settings.plot import PlotOptions

_ACCURACY = "Top-1 validation accuracy, one crop"
_CREDIT = "on ImageNet, read from Figure 2 of Ioffe and Szegedy (2015)"


def draw(found: Found, options: PlotOptions) -> Figure:
    if options.paper:
        figure = style.new_figure(options, 10, 5.2)
        _draw_papers(figure.subplots(), alone=True)
        figure.legend(loc="outside right upper")
        return style.add_caption(figure, options, f"The paper's own curves, {_CREDIT}. Nothing here is ours.")
    chosen = choose_variants(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    target, origin, entries = race(chosen, options.target)
    figure = style.new_figure(options, 13 if options.overlay else 10, 5.2)
    axes, *papers = figure.subplots(1, 1 + options.overlay, sharey=True, squeeze=False)[0]
    for variant, entry in entries.items():
        line = style.variant_line(variant)
        style.draw_group(axes, entry.group, line, entry.group.label)
        if entry.steps is not None and target is not None:
            axes.plot(entry.steps, target, "D", color=line["color"], markeredgecolor="white", markersize=8, zorder=5)
    if target is not None:
        axes.axhline(target, color=style.GREY, linewidth=0.8, zorder=1, label=f"Target, {target:.1%}")
    held_out = any(group.facts["holdout"] for group in chosen.values())
    axes.set(ylabel=_ACCURACY.replace("validation", "held-out") if held_out else _ACCURACY, ylim=(0, None))
    style.steps_axis(axes, "Steps of 32 examples")
    figure.legend(loc="outside right upper")
    if options.overlay:  # on axes of their own, since the paper trained a thousand times as long
        axes.set_title("Ours")
        _draw_papers(papers[0], alone=False)
        papers[0].legend(loc="lower right")
        axes.set_ylim(0, max(0.8, axes.get_ylim()[1]))
    groups = list(chosen.values())
    marks = f"A diamond marks where a line first reaches the target, which is {origin}." if target is not None else ""
    grey = f"Grey: the paper's own curves, {_CREDIT}." * options.overlay
    return style.add_caption(figure, options, f"{describe_data(groups)}.", style.describe_seeds(groups), marks, grey)


def _draw_papers(axes: Axes, alone: bool) -> None:
    for variant, grey in zip(paper.FIGURE_3, ("0.15", "0.6", "0.7", "0.35", "0.5"), strict=True):
        line: dict[str, Any] = style.variant_line(variant) | ({} if alone else {"color": grey})
        axes.plot(
            papers_curve("fig2", variant)["accuracy"], label=f"The paper, {paper.VARIANT_TITLES[variant]}", **line
        )
    axes.set_title("The paper, on ImageNet")
    if alone:
        axes.set_ylabel(_ACCURACY)
    style.steps_axis(axes, "Steps of 32 examples")
