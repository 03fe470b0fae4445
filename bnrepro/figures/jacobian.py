"""Section 3.3: the singular values of the layers' Jacobians."""

import pandas as pd
from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found
from bnrepro.analysis.run import Run
from bnrepro.figures import style
from bnrepro.figures.choice import MNIST_PAIR, choose_variants, nothing_to_draw
from bnrepro.figures.fig1 import describe_mnist
from bnrepro.settings.plot import PlotOptions


def _spectrum(run: Run, layer: int) -> pd.Series:
    prefix = f"layer={layer} rank="
    of_layer = [each for each in run.findings if each.experiment == "jacobian" and each.condition.startswith(prefix)]
    return pd.Series({int(each.condition.removeprefix(prefix)): each.value for each in of_layer}).sort_index()


def draw(found: Found, options: PlotOptions) -> Figure:
    measured = {run for run in found.runs if any(finding.experiment == "jacobian" for finding in run.findings)}
    if not measured:
        raise nothing_to_draw(found, "measured Jacobians", "bnrepro sweep fig1-plain", "bnrepro experiment jacobian")
    groups = list(choose_variants(found, MNIST_PAIR, having=measured.__contains__).values())
    figure = style.new_figure(options, 9, 4.1)
    panels = figure.subplots(1, 2, sharey=True)
    for layer, axes in enumerate(panels, start=2):
        for group in groups:
            seeds = pd.concat([_spectrum(run, layer) for run in group.runs], axis=1)
            style.draw_band(axes, seeds, style.variant_line(group.variant), group.title)
        axes.axhspan(0.5, 2, color=style.GREY, alpha=0.1, linewidth=0)
        axes.set(title=f"From hidden layer {layer - 1} to {layer}", xlabel="Rank")
        style.log_y_axis(axes)
    panels[0].set_ylabel("Singular value")
    panels[0].legend(loc="lower left")
    about = "Geometric means over test images, after training. The grey strip is from 0.5 to 2."
    return style.add_caption(figure, options, describe_mnist(groups), about, style.describe_seeds(groups))
