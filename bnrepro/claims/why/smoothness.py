"""BN makes the loss smoother: the explanation of Santurkar et al. (2018, arXiv:1805.11604)."""

import numpy as np
import pandas as pd

from bnrepro import paper
from bnrepro.claims.measures import describe_own, own_sample, standalone_log
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.settings import spell

SMOOTHNESS = Experiment("smoothness", "How much the gradient changes over one step, for the step's length.")


def _by_step(found: Found, network: str, quantity: str) -> pd.DataFrame:
    """A column for each seed."""
    return standalone_log(found, SMOOTHNESS.name)[quantity][network].unstack("seed")


def _at_equal_steps(evidence: Evidence) -> Sample:
    plain, bn = (_by_step(evidence.found, network, "change").median() for network in MNIST_PAIR)
    return own_sample(
        evidence, SMOOTHNESS.name, plain / bn, f"{bn.mean():.2f} with BN, and {plain.mean():.2f} without."
    )


def _at_equal_loss(evidence: Evidence) -> Sample:
    """BN's change is interpolated, on logarithmic scales, to each loss that both networks pass through."""
    plain_loss, plain_change, bn_loss, bn_change = (
        np.log(_by_step(evidence.found, network, quantity)) for network in MNIST_PAIR for quantity in ("loss", "change")
    )
    ratios = []
    for seed in plain_loss:
        order = np.argsort(bn_loss[seed].to_numpy())
        curve = bn_loss[seed].iloc[order], bn_change[seed].iloc[order]
        ratios.append((plain_change[seed] - np.interp(plain_loss[seed], *curve, left=np.nan, right=np.nan)).median())
    return own_sample(evidence, SMOOTHNESS.name, np.exp(ratios))


@figure("smoothness", "How much the gradient changes along a step.", needs=[SMOOTHNESS])
def smoothness_figure(found: Found, options: PlotOptions) -> Drawn:
    chart = style.new_figure(options, 10, 4.3)
    by_step, by_loss = chart.subplots(1, 2, sharey=True)
    for network in MNIST_PAIR:
        loss, change = (_by_step(found, network, quantity) for quantity in ("loss", "change"))
        line, label = style.variant_line(network), paper.VARIANT_TITLES[network]
        style.draw_band(by_step, change, line, label)
        by_loss.plot(loss.stack(), change.stack(), ".", color=line["color"], markersize=3, alpha=0.5, gid=label)
    by_step.set(title="(a) Over training", ylabel="The gradient's change / the step's length", ylim=(0, None))
    by_step.legend()
    style.steps_axis(by_step)
    by_loss.set(title="(b) Against the loss", xlabel="Training loss", xscale="log")
    by_loss.set_xticks(ticks := [0.05, 0.1, 0.2, 0.5, 1, 2], map(spell, ticks))
    by_loss.minorticks_off()
    about = "Lower is smoother. Both gradients are taken on one batch. In (b), a dot is one seed at one step."
    return style.add_caption(chart, options, describe_own(found, SMOOTHNESS.name), about)


CLAIMS: list[Claim] = [
    Claim(
        "smoother-loss",
        "later work",
        "With BN, the gradient changes less along a step.",
        Test(
            "The gradient's change over a step, for the step's length: its median without BN / with BN",
            _at_equal_steps,
            "ratio",
            1,
            [SMOOTHNESS],
        ),
        controls=[Test("At equal training loss", _at_equal_loss, "ratio", 1, short_name="at equal loss")],
        figures=[smoothness_figure],
        is_papers_result=False,
    )
]
