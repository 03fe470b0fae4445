"""BN makes the loss smoother: the explanation of Santurkar et al. (2018, arXiv:1805.11604)."""

import numpy as np
import pandas as pd

from bnrepro import paper
from bnrepro.claims.measures import describe_standalone, standalone_log, standalone_sample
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
    """Return a quantity with a row for each step and a column for each seed."""
    return standalone_log(found, SMOOTHNESS.name)[quantity][network].unstack("seed")


def _at_equal_steps(evidence: Evidence) -> Sample:
    """Return the gradient's median change over training without BN, divided by that with BN."""
    without_bn = _by_step(evidence.found, "no-bn", "change").median()
    with_bn = _by_step(evidence.found, "bn", "change").median()
    ours = f"{with_bn.mean():.2f} with BN, and {without_bn.mean():.2f} without."
    return standalone_sample(evidence, SMOOTHNESS.name, without_bn / with_bn, ours)


def _at_equal_loss(evidence: Evidence) -> Sample:
    """Return the median ratio of the gradient's change without BN to that with BN, at equal training loss.

    BN's change is interpolated, on logarithmic scales, to each loss that both networks pass through.
    """
    loss_without_bn = np.log(_by_step(evidence.found, "no-bn", "loss"))
    change_without_bn = np.log(_by_step(evidence.found, "no-bn", "change"))
    loss_with_bn = np.log(_by_step(evidence.found, "bn", "loss"))
    change_with_bn = np.log(_by_step(evidence.found, "bn", "change"))
    log_ratios = []
    for seed in loss_without_bn:
        by_loss = np.argsort(loss_with_bn[seed].to_numpy())
        losses = loss_with_bn[seed].iloc[by_loss]
        changes = change_with_bn[seed].iloc[by_loss]
        at_equal_loss = np.interp(loss_without_bn[seed], losses, changes, left=np.nan, right=np.nan)
        log_ratios.append((change_without_bn[seed] - at_equal_loss).median())
    return standalone_sample(evidence, SMOOTHNESS.name, np.exp(log_ratios))


@figure("smoothness", "How much the gradient changes along a step.", needs=[SMOOTHNESS])
def smoothness_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw the gradient's change against the step, and against the training loss."""
    chart = style.new_figure(options, 10, 4.3)
    by_step, by_loss = chart.subplots(1, 2, sharey=True)
    for network in MNIST_PAIR:
        loss = _by_step(found, network, "loss")
        change = _by_step(found, network, "change")
        line = style.variant_line(network)
        label = paper.VARIANT_TITLES[network]
        style.draw_band(by_step, change, line, label)
        by_loss.plot(loss.stack(), change.stack(), ".", color=line["color"], markersize=3, alpha=0.5, gid=label)
    by_step.set(title="(a) Over training", ylabel="The gradient's change / the step's length", ylim=(0, None))
    by_step.legend()
    style.steps_axis(by_step)
    by_loss.set(title="(b) Against the loss", xlabel="Training loss", xscale="log")
    ticks = [0.05, 0.1, 0.2, 0.5, 1, 2]
    by_loss.set_xticks(ticks, map(spell, ticks))
    by_loss.minorticks_off()
    about = "Lower is smoother. Both gradients are taken on one batch. In (b), a dot is one seed at one step."
    return style.add_caption(chart, options, describe_standalone(found, SMOOTHNESS.name), about)


CLAIMS: list[Claim] = [
    Claim(
        id="smoother-loss",
        section="later work",
        says="With BN, the gradient changes less along a step.",
        test=Test(
            "The gradient's change over a step, for the step's length: its median without BN / with BN",
            _at_equal_steps,
            scale="ratio",
            effect=1,
            needs=[SMOOTHNESS],
        ),
        controls=[
            Test(
                "At equal training loss, as a median over all losses",
                _at_equal_loss,
                id="equal-loss",
                scale="ratio",
                effect=1,
                is_alternative=True,
            )
        ],
        figures=[smoothness_figure],
        is_papers_result=False,
    )
]
