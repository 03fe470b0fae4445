"""Why a deep network stalls: its accuracy, beside each layer's gradient and saturation."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bnrepro.analysis.claims.design import DEEP, has_gradients
from bnrepro.analysis.discovery import Found
from bnrepro.analysis.groups import Group
from bnrepro.figures import style
from bnrepro.figures.choice import logged_mnist, nothing_to_draw, simplest_family
from bnrepro.figures.fig1 import describe_mnist
from bnrepro.settings.plot import PlotOptions

_COMMANDS = [
    f"bnrepro train-mnist --{bn} --preset plain --depth {DEEP} --steps 10000 --gradients" for bn in ("no-bn", "bn")
]


def draw(found: Found, options: PlotOptions) -> Figure:
    if not (candidates := logged_mnist(found, has_gradients)):
        raise nothing_to_draw(found, "runs that logged their gradients", *_COMMANDS)
    groups = simplest_family(candidates, "norm", rank=lambda group: abs(group.facts["depth"] - DEEP))
    figure = style.new_figure(options, 11, 4.1)
    accuracy, norms, saturation = figure.subplots(1, 3)
    for group, line in zip(groups, style.lines_for(groups), strict=True):
        style.draw_group(accuracy, group, line, group.title)
        for axes, column in ((norms, "gradient_norm"), (saturation, "saturated")):
            start = {"linewidth": 1, "alpha": 0.5}
            axes.plot(
                _by_layer(group, column, "first").mean(axis=1), label=f"{group.title}, at the start", **line, **start
            )
            dots = {"marker": "o", "markersize": 3.5}
            style.draw_band(axes, _by_layer(group, column, "last"), line | dots, f"{group.title}, at the end")
    accuracy.set(title="(a) Accuracy", ylim=(0, 1))
    accuracy.legend(loc="center right")
    style.steps_axis(accuracy)
    norms.set_title("(b) Gradient norm of a layer's weights")
    style.log_y_axis(norms)
    norms.legend(loc="best", fontsize="small")
    saturation.set(title="(c) Saturated inputs", ylim=(-0.02, 1.02))
    saturation.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (norms, saturation):
        axes.set_xlabel("Hidden layer, from the input")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    about = (
        "(b, c) are taken on one training batch. An input is saturated where the slope is under a tenth of its largest."
    )
    if groups[0].facts["activation"] == "sigmoid" and all(
        g.runs[0].gradients["saturated"].max() < 0.05 for g in groups
    ):
        about += " Hardly any is here. A gradient shrinks all the same, since a sigmoid's slope is at most a quarter."
    return style.add_caption(figure, options, about, style.describe_seeds(groups), describe_mnist(groups))


def _by_layer(group: Group, column: str, when: str) -> pd.DataFrame:
    """A column for each seed."""
    return pd.concat([run.gradients.groupby("layer")[column].agg(when) for run in group.runs], axis=1)
