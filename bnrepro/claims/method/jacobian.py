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
from bnrepro.runs.evidence import Evidence, Sample, measured_value
from bnrepro.runs.run import Run

JACOBIAN = Experiment(
    "jacobian",
    "Singular values from one hidden layer to the next, on 100 test images.",
    suits={"norm": ["none", "batch"], "placement": ["before"], "depth": range(2, 101)},
)


def _distance_from_one_ratio(evidence: Evidence) -> Sample:
    """Return the mean |ln s| of the singular values s without BN, divided by that with BN."""
    sample = measured(evidence.mnist_pair(), JACOBIAN.name, "mean-abs-log", conditions=("layer=2", "layer=3"))
    without_bn, with_bn = sample.values.mean(axis=2).T
    sample.values = without_bn / with_bn
    sample.ours = f"Mean |ln s|: {with_bn.mean():.2f} with BN, {without_bn.mean():.2f} without."
    return sample


def _share_near_one(evidence: Evidence) -> Sample:
    """Return the share of BN's singular values that lie between 0.5 and 2."""

    def share(run: Run) -> float:
        values = np.array([row.value for row in run.findings if row.quantity == "singular-value"])
        return float(np.mean((values >= 0.5) & (values <= 2)))

    def is_measured(run: Run) -> bool:
        return bool(measured_value(run, JACOBIAN.name, "mean-abs-log", "layer=2"))

    sample = per_seed(evidence.mnist_pair(), share, usable=is_measured)
    without_bn, with_bn = sample.values.T
    sample.values = with_bn
    sample.ours = f"Without BN it is {without_bn.mean():.1%}."
    return sample


def _spectrum(run: Run, layer: int) -> pd.Series:
    """Return the singular values of the Jacobian that leads into this layer, by rank."""
    prefix = f"layer={layer} rank="
    by_rank = {}
    for row in run.findings:
        if row.experiment == JACOBIAN.name and row.condition.startswith(prefix):
            rank = int(row.condition.removeprefix(prefix))
            by_rank[rank] = row.value
    return pd.Series(by_rank).sort_index()


@figure("jacobian", "The singular values of the layers' Jacobians.", needs=JACOBIAN.on(FIG1_PLAIN))
def jacobian_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw the singular values against their rank, with a panel for each pair of hidden layers."""
    usable = {run for run in found.runs if JACOBIAN.has_measured(run)}
    if not usable:
        raise NothingToDraw("measured Jacobians")
    chosen = variants_to_draw(found, MNIST_PAIR, having=lambda run: run in usable)
    groups = list(chosen.values())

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
        id="jacobian",
        section="3.3",
        says="With BN, the singular values of the layers' Jacobians are less far from 1. "
        "The paper conjectures close to 1.",
        test=Test(
            "The mean |ln s| of the singular values s, without BN / with BN",
            _distance_from_one_ratio,
            scale="ratio",
            effect=1,
            needs=JACOBIAN.on(FIG1_PLAIN),
        ),
        controls=[
            Test(
                "With BN, the share of them between 0.5 and 2",
                _share_near_one,
                id="near-one",
                scale="percent",
                effect=None,
            )
        ],
        figures=[jacobian_figure],
    ),
]
