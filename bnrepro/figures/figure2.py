"""Figure 2: the variants' validation accuracy, against steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from bnrepro import paper
from bnrepro.figures.steps_table import Target, VariantRow, choose_target, rows_for
from bnrepro.paper import papers_curve
from bnrepro.plotting import style
from bnrepro.plotting.choice import variants_to_draw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.groups import Group

_ACCURACY = "Top-1 validation accuracy, one crop"
_HELD_OUT_ACCURACY = "Top-1 held-out accuracy, one crop"
_STEPS = "Steps of 32 examples"
_GREYS = ("0.15", "0.6", "0.7", "0.35", "0.5")  # for the paper's curves, in the order of its Figure 3
_DIAMOND_SIZE = 9  # points
_HIDING_SHARE = 0.006  # of the axis. A diamond this near to another would hide it
_CREDIT = "on ImageNet, read from Figure 2 of Ioffe and Szegedy (2015)"


@figure("fig2", "The variants' validation accuracy.", ("target", "paper", "overlay"))
def fig2_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw each variant's accuracy, with a diamond where it reaches the target."""
    if options.paper:
        chart = style.new_figure(options, 10, 5.2)
        _draw_papers_curves(chart.subplots(), alone=True)
        chart.legend(loc="outside right upper")
        return style.add_caption(chart, options, f"The paper's own curves, {_CREDIT}. Nothing here is ours.")

    chosen = variants_to_draw(found, list(paper.FIGURE_3), list(paper.CONTROLS))
    target = choose_target(chosen, options.target)
    if options.overlay:  # the paper's curves get axes of their own, since it trained a thousand times as long
        chart = style.new_figure(options, 13, 5.2)
        our_axes, papers_axes = chart.subplots(1, 2, sharey=True)
    else:
        chart = style.new_figure(options, 10, 5.2)
        our_axes = chart.subplots()
    _draw_our_curves(our_axes, chosen, target)
    chart.legend(loc="outside right upper")  # before the paper's curves, which have their own legend
    if options.overlay:
        our_axes.set_title("Ours")
        _draw_papers_curves(papers_axes, alone=False)
        papers_axes.legend(loc="lower right")
        _, top = our_axes.get_ylim()
        our_axes.set_ylim(0, max(0.8, top))
    return style.add_caption(chart, options, *_caption(list(chosen.values()), target, options))


def _draw_our_curves(axes: style.Panel, groups: Mapping[str, Group], target: Target | None) -> None:
    lines = {variant: style.variant_line(variant) for variant in groups}
    draw_curves(axes, rows_for(groups, target), lines, target)
    held_out = any(group.facts["holdout"] for group in groups.values())
    axes.set(ylabel=_HELD_OUT_ACCURACY if held_out else _ACCURACY, ylim=(0, None))
    style.steps_axis(axes, _STEPS)


def draw_curves(
    axes: style.Panel, rows: Mapping[str, VariantRow], lines: Mapping[str, dict[str, Any]], target: Target | None
) -> None:
    """Draw each row's accuracy in the line that has its key, with the target and a diamond where it is reached."""
    for key, row in rows.items():
        style.draw_group(axes, row.group, lines[key], row.group.label)
    if target is None:
        return
    label = f"Target, {target.accuracy:.1%}"
    axes.axhline(target.accuracy, color=style.GREY, linewidth=0.8, zorder=1, label=label)

    left, right = axes.get_xlim()
    hiding_distance = _HIDING_SHARE * (right - left)
    marked_steps: list[float] = []
    for key, row in rows.items():
        if row.steps is None or row.lowered_target is not None:
            continue
        covered = sum(abs(row.steps - steps) < hiding_distance for steps in marked_steps)
        size = _DIAMOND_SIZE / (1 + covered)  # so that the diamonds under it still show
        color = lines[key]["color"]
        axes.plot(row.steps, target.accuracy, "D", color=color, markeredgecolor="white", markersize=size, zorder=5)
        marked_steps.append(row.steps)


def _draw_papers_curves(axes: style.Panel, alone: bool) -> None:
    """Draw the published curves: in colour if they are `alone`, and in grey if they stand beside ours."""
    for variant, grey in zip(paper.FIGURE_3, _GREYS, strict=True):
        line: dict[str, Any] = dict(style.variant_line(variant))
        if not alone:
            line["color"] = grey
        accuracy = papers_curve("fig2", variant)["accuracy"]
        axes.plot(accuracy, label=f"The paper, {paper.VARIANT_TITLES[variant]}", **line)
    axes.set_title("The paper, on ImageNet")
    if alone:
        axes.set_ylabel(_ACCURACY)
    style.steps_axis(axes, _STEPS)


def _caption(groups: Sequence[Group], target: Target | None, options: PlotOptions) -> list[str]:
    sentences = [f"{describe_data(groups)}.", style.describe_seeds(groups)]
    if target:
        sentences.append(f"A diamond marks Figure 3's steps to the target, which is {target.origin}.")
    if options.overlay:
        sentences.append(f"Grey: the paper's own curves, {_CREDIT}.")
    return sentences
