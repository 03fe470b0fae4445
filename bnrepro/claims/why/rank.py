"""Without BN, a deep network maps all inputs to nearly one direction (Daneshmand et al., 2020, arXiv:2003.01652)."""

from functools import partial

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

RANK_DEPTH = 30
RANK = Experiment("rank", "How many directions each layer of a deep, untrained network spreads 1,000 digits over.")


def _ranks(found: Found, network: str, activation: str) -> pd.DataFrame:
    """Return a network's ranks, with a row for each layer and a column for each seed."""
    by_layer = standalone_log(found, RANK.name).xs(f"{network}@{activation}").droplevel("step").T
    return by_layer.rename(lambda quantity: int(quantity.removeprefix("layer-"))).sort_index()


def _rank_kept(activation: str, evidence: Evidence) -> Sample:
    """Return the last layer's rank with BN divided by that without."""
    without_bn = _ranks(evidence.found, "no-bn", activation).iloc[-1]
    with_bn = _ranks(evidence.found, "bn", activation).iloc[-1]
    ours = f"{with_bn.mean():.2f} with BN, and {without_bn.mean():.2f} without."
    return standalone_sample(evidence, RANK.name, with_bn / without_bn, ours)


def _rank_without_bn(evidence: Evidence) -> Sample:
    return standalone_sample(evidence, RANK.name, _ranks(evidence.found, "no-bn", "relu").iloc[-1])


@figure("rank", "The rank of each layer's output, before any training.", needs=[RANK])
def rank_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw the rank against the layer, with a panel for each activation."""
    chart = style.new_figure(options, 9.5, 4.2)
    panels = chart.subplots(1, 2, sharey=True)
    for axes, (activation, title) in zip(panels, {"relu": "ReLU", "sigmoid": "Sigmoids"}.items(), strict=True):
        for network in MNIST_PAIR:
            ranks = _ranks(found, network, activation)
            style.draw_band(axes, ranks, style.variant_line(network), paper.VARIANT_TITLES[network])
        axes.set(title=title, xlabel="Hidden layer, from the input")
    panels[0].set(ylabel="Rank", ylim=(0, None))
    panels[1].legend()
    about = "The networks are untrained, with He's scale of weights. A rank of 1 means that all digits point one way."
    return style.add_caption(chart, options, describe_standalone(found, RANK.name), about)


CLAIMS: list[Claim] = [
    Claim(
        id="rank-collapse",
        section="later work",
        says="Without BN, a deep network maps all inputs to nearly one direction. BN prevents that.",
        test=Test(
            f"The rank of ReLU layer {RANK_DEPTH} before training, with BN / without",
            partial(_rank_kept, "relu"),
            scale="ratio",
            effect=2,
            needs=[RANK],
        ),
        controls=[
            Test(
                "That rank without BN, which is at least 1",
                _rank_without_bn,
                id="without-bn",
                scale="number",
                effect=0,
                ceiling=1.5,
            ),
            Test("The ratio with sigmoids", partial(_rank_kept, "sigmoid"), id="sigmoid", scale="ratio", effect=2),
        ],
        figures=[rank_figure],
        is_papers_result=False,
    )
]
