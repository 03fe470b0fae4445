"""Sections 1 and 3.3: gradients in a deep network of sigmoids."""

from functools import partial

import pandas as pd

from bnrepro.claims.measures import gain, has_gradients, ratio
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, OneRun, describe_mnist, family_to_draw, logged_mnist
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.sweep import against
from bnrepro.runs.curves import final_accuracy
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run

DEEP = 10
DEPTH = plain_sweep(
    "depth",
    "Sigmoid networks with and without BN, over the depth, with their gradients.",
    {"bn": BOTH, "depth": [1, 3, 5, 10, 20]},
    steps=10_000,
    gradients=True,
)
SATURATION = plain_sweep(
    "saturation",
    "Ten sigmoid layers with weights large enough to saturate them.",
    {"bn": BOTH},
    steps=10_000,
    gradients=True,
    depth=10,
    init_std=1,
)
_DEEP_PAIR = [OneRun(MnistSettings(preset="plain", bn=bn, depth=DEEP, steps=10_000, gradients=True)) for bn in BOTH]


def _deep_pair(evidence: Evidence, init_std: float = 0.1) -> list[Group]:
    return evidence.mnist_pair(depth=DEEP, init_std=init_std, activation="sigmoid")


def _reach(run: Run) -> float:
    """At initialisation, the first hidden layer's gradient norm divided by the last's."""
    norms = run.gradients.query("step == 0")["gradient_norm"]
    return float(norms.iloc[0] / norms.iloc[-1])


def _less_saturated(init_std: float, evidence: Evidence) -> Sample:
    plain, bn = _deep_pair(evidence, init_std)
    return gain([bn, plain], lambda run: run.gradients["saturated"].mean(), has_gradients)


@figure("gradients", "Why a deep network stalls: each layer's gradient and saturation.", needs=_DEEP_PAIR)
def gradients_figure(found: Found, options: PlotOptions) -> Drawn:
    if not (candidates := logged_mnist(found, has_gradients)):
        raise NothingToDraw("runs that logged their gradients")
    groups = family_to_draw(candidates, "norm", rank=lambda group: abs(group.facts["depth"] - DEEP))
    chart = style.new_figure(options, 11, 4.1)
    accuracy, norms, saturation = chart.subplots(1, 3)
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
    saturation.yaxis.set_major_formatter(style.percent)
    for axes in (norms, saturation):
        axes.set_xlabel("Hidden layer, from the input")
        axes.locator_params("x", integer=True)
    about = (
        "(b, c) are taken on one training batch. An input is saturated where the slope is under a tenth of its largest."
    )
    if groups[0].facts["activation"] == "sigmoid" and all(
        g.runs[0].gradients["saturated"].max() < 0.05 for g in groups
    ):
        about += " Hardly any is here. A gradient shrinks all the same, since a sigmoid's slope is at most a quarter."
    return style.add_caption(chart, options, about, style.describe_seeds(groups), describe_mnist(groups))


def _by_layer(group: Group, column: str, when: str) -> pd.DataFrame:
    """A column for each seed."""
    return pd.concat([run.gradients.groupby("layer")[column].agg(when) for run in group.runs], axis=1)


depth_figure = against("depth", "depth", DEPTH)

CLAIMS: list[Claim] = [
    Claim(
        "gradient-flow",
        "1, 3.3",
        "With BN, gradients still reach the first layers of a deep network of sigmoids.",
        Test(
            "Ten layers at initialisation: the first layer's gradient norm relative to the last's, with BN / without",
            lambda evidence: ratio(_deep_pair(evidence)[::-1], _reach, has_gradients),
            "ratio",
            10,
            [DEPTH],
        ),
        controls=[
            Test(
                "Final accuracy with BN minus without",
                lambda evidence: gain(_deep_pair(evidence), final_accuracy),
                "points",
                0,
            )
        ],
        figures=[gradients_figure, depth_figure],
    ),
    Claim(
        "saturation",
        "1, 3.3",
        "BN keeps a sigmoid's input out of the flat ends, where the network without it gets stuck.",
        Test(
            "Ten layers: the share of inputs in the flat ends, without BN minus with",
            partial(_less_saturated, 0.1),
            "points",
            0,
            [DEPTH],
        ),
        controls=[
            Test(
                "With initial weights ten times as large",
                partial(_less_saturated, 1),
                "points",
                0,
                [SATURATION],
                short_name="large weights",
            )
        ],
        figures=[gradients_figure],
    ),
]
