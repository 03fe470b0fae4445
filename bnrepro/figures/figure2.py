"""Figure 2: the variants' validation accuracy, against steps."""

from typing import Any

from bnrepro import paper
from bnrepro.figures.steps_table import choose_target, rows_for
from bnrepro.paper import papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import variants_to_draw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found

_ACCURACY = "Top-1 validation accuracy, one crop"
_CREDIT = "on ImageNet, read from Figure 2 of Ioffe and Szegedy (2015)"


@figure("fig2", "The variants' validation accuracy.", ("target", "paper", "overlay"))
def fig2_figure(found: Found, options: PlotOptions) -> Drawn:
    if options.paper:
        chart = style.new_figure(options, 10, 5.2)
        _draw_papers(chart.subplots(), alone=True)
        chart.legend(loc="outside right upper")
        return style.add_caption(chart, options, f"The paper's own curves, {_CREDIT}. Nothing here is ours.")
    chosen = variants_to_draw(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    target = choose_target(chosen, options.target)
    chart = style.new_figure(options, 13 if options.overlay else 10, 5.2)
    axes, *papers = chart.subplots(1, 1 + options.overlay, sharey=True, squeeze=False)[0]
    for variant, row in rows_for(chosen, target).items():
        line = style.variant_line(variant)
        style.draw_group(axes, row.group, line, row.group.label)
        if target and row.steps is not None and row.lowered_target is None:
            diamond: dict[str, Any] = {"color": line["color"], "markeredgecolor": "white", "markersize": 8}
            axes.plot(row.steps, target.accuracy, "D", zorder=5, **diamond)
    if target:
        label = f"Target, {target.accuracy:.1%}"
        axes.axhline(target.accuracy, color=style.GREY, linewidth=0.8, zorder=1, label=label)
    held_out = any(group.facts["holdout"] for group in chosen.values())
    axes.set(ylabel=_ACCURACY.replace("validation", "held-out") if held_out else _ACCURACY, ylim=(0, None))
    style.steps_axis(axes, "Steps of 32 examples")
    chart.legend(loc="outside right upper")
    if options.overlay:  # on axes of their own, since the paper trained a thousand times as long
        axes.set_title("Ours")
        _draw_papers(papers[0], alone=False)
        papers[0].legend(loc="lower right")
        axes.set_ylim(0, max(0.8, axes.get_ylim()[1]))
    groups = list(chosen.values())
    sentences = [f"{describe_data(groups)}.", style.describe_seeds(groups)]
    if target:
        sentences.append(f"A diamond marks Figure 3's steps to the target, which is {target.origin}.")
    if options.overlay:
        sentences.append(f"Grey: the paper's own curves, {_CREDIT}.")
    return style.add_caption(chart, options, *sentences)


def _draw_papers(axes: style.Panel, alone: bool) -> None:
    for variant, grey in zip(paper.FIGURE_3, ("0.15", "0.6", "0.7", "0.35", "0.5"), strict=True):
        line: dict[str, Any] = style.variant_line(variant) | ({} if alone else {"color": grey})
        axes.plot(
            papers_curve("fig2", variant)["accuracy"], label=f"The paper, {paper.VARIANT_TITLES[variant]}", **line
        )
    axes.set_title("The paper, on ImageNet")
    if alone:
        axes.set_ylabel(_ACCURACY)
    style.steps_axis(axes, "Steps of 32 examples")
