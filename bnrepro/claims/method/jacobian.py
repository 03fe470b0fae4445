"""Section 3.3's conjecture: the Jacobian from one layer to the next has singular values near 1."""

import numpy as np
import pandas as pd

from bnrepro.claims.measures import measured, per_seed
from bnrepro.claims.needs import FIG1_PLAIN, Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR, NothingToDraw, describe_mnist, variants_to_draw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample, finding
from bnrepro.runs.run import Run

JACOBIAN = Experiment(
    "jacobian",
    "Singular values from one hidden layer to the next, on 100 test images.",
    suits={"norm": ["none", "batch"], "placement": ["before"], "depth": range(2, 101)},
)


def _jacobian(evidence: Evidence) -> Sample:
    sample = measured(evidence.mnist_pair(), "jacobian", "mean-abs-log", ("layer=2", "layer=3"))
    plain, bn = sample.values.mean(axis=2).T
    sample.values, sample.ours = plain / bn, f"Mean |ln s|: {bn.mean():.2f} with BN, {plain.mean():.2f} without."
    return sample


def _share_near_one(evidence: Evidence) -> Sample:
    def share(run: Run) -> float:
        values = np.array([each.value for each in run.findings if each.quantity == "singular-value"])
        return float(np.mean((values >= 0.5) & (values <= 2)))

    sample = per_seed(evidence.mnist_pair(), share, lambda run: finding(run, "jacobian", "mean-abs-log", "layer=2"))
    plain, bn = sample.values.T
    sample.values, sample.ours = bn, f"Without BN it is {plain.mean():.1%}."
    return sample


def _spectrum(run: Run, layer: int) -> pd.Series:
    prefix = f"layer={layer} rank="
    of_layer = [each for each in run.findings if each.experiment == "jacobian" and each.condition.startswith(prefix)]
    return pd.Series({int(each.condition.removeprefix(prefix)): each.value for each in of_layer}).sort_index()


@figure("jacobian", "The singular values of the layers' Jacobians.", needs=JACOBIAN.on(FIG1_PLAIN))
def jacobian_figure(found: Found, options: PlotOptions) -> Drawn:
    usable = {run for run in found.runs if any(finding.experiment == "jacobian" for finding in run.findings)}
    if not usable:
        raise NothingToDraw("measured Jacobians")
    groups = list(variants_to_draw(found, MNIST_PAIR, having=usable.__contains__).values())
    chart = style.new_figure(options, 9, 4.1)
    panels = chart.subplots(1, 2, sharey=True)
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
    return style.add_caption(chart, options, describe_mnist(groups), about, style.describe_seeds(groups))


CLAIMS: list[Claim] = [
    Claim(
        "jacobian",
        "3.3",
        "With BN, the singular values of the layers' Jacobians are less far from 1. The paper conjectures close to 1.",
        Test(
            "The mean |ln s| of the singular values s, without BN / with BN",
            _jacobian,
            "ratio",
            1,
            JACOBIAN.on(FIG1_PLAIN),
        ),
        controls=[
            Test(
                "With BN, the share of them between 0.5 and 2",
                _share_near_one,
                "percent",
                None,
                short_name="from 0.5 to 2",
            )
        ],
        figures=[jacobian_figure],
    ),
]
