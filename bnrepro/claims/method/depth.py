"""Sections 1 and 3.3: gradients in a deep network of sigmoids."""

from functools import partial
from typing import Any

import pandas as pd

from bnrepro.claims.measures import difference, has_gradients, ratio
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, OneRun, describe_mnist, family_to_draw, logged_mnist
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.sweep import accuracy_figure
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
    """Return the groups of ten sigmoid layers without BN and with."""
    return evidence.mnist_pair(depth=DEEP, init_std=init_std, activation="sigmoid")


def _reach(run: Run) -> float:
    """Return the first hidden layer's gradient norm divided by the last's, at initialisation."""
    norms = run.gradients.query("step == 0")["gradient_norm"]
    return float(norms.iloc[0] / norms.iloc[-1])


def _reach_ratio(evidence: Evidence) -> Sample:
    without_bn, with_bn = _deep_pair(evidence)
    return ratio([with_bn, without_bn], _reach, has_gradients)


def _saturation_avoided(evidence: Evidence, init_std: float) -> Sample:
    """Return the share of saturated inputs without BN minus that with BN."""
    without_bn, with_bn = _deep_pair(evidence, init_std)
    return difference([with_bn, without_bn], lambda run: run.gradients["saturated"].mean(), has_gradients)


@figure("gradients", "Why a deep network stalls: each layer's gradient and saturation.", needs=_DEEP_PAIR)
def gradients_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw accuracy, gradient norms and saturation, for the networks whose depth is nearest to ten."""
    candidates = logged_mnist(found, has_gradients)
    if not candidates:
        raise NothingToDraw("runs that logged their gradients")
    groups = family_to_draw(candidates, "norm", rank=lambda group: abs(group.facts["depth"] - DEEP))

    chart = style.new_figure(options, 11, 4.1)
    accuracy, norms, saturation = chart.subplots(1, 3)
    for group, line in zip(groups, style.lines_for(groups), strict=True):
        style.draw_group(accuracy, group, line, group.title)
        _draw_start_and_end(norms, group, "gradient_norm", line)
        _draw_start_and_end(saturation, group, "saturated", line)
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
    hardly_saturated = all(group.runs[0].gradients["saturated"].max() < 0.05 for group in groups)
    if groups[0].facts["activation"] == "sigmoid" and hardly_saturated:
        about += " Hardly any is here. A gradient shrinks all the same, since a sigmoid's slope is at most a quarter."
    return style.add_caption(chart, options, about, style.describe_seeds(groups), describe_mnist(groups))


def _draw_start_and_end(axes: style.Panel, group: Group, column: str, line: dict[str, Any]) -> None:
    """Draw a column of the gradients' log against the layer: faintly at the start, and as a band at the end."""
    by_layer = [run.gradients.groupby("layer")[column] for run in group.runs]
    at_start = pd.concat([of_seed.first() for of_seed in by_layer], axis=1)
    at_end = pd.concat([of_seed.last() for of_seed in by_layer], axis=1)
    axes.plot(at_start.mean(axis=1), label=f"{group.title}, at the start", linewidth=1, alpha=0.5, **line)
    style.draw_band(axes, at_end, line | {"marker": "o", "markersize": 3.5}, f"{group.title}, at the end")


depth_figure = accuracy_figure("depth", "depth", DEPTH)

CLAIMS: list[Claim] = [
    Claim(
        id="gradient-flow",
        section="1, 3.3",
        says="With BN, gradients still reach the first layers of a deep network of sigmoids.",
        test=Test(
            "Ten layers at initialisation: the first layer's gradient norm relative to the last's, with BN / without",
            _reach_ratio,
            scale="ratio",
            effect=10,
            needs=[DEPTH],
        ),
        controls=[
            Test(
                "Final accuracy with BN minus without",
                lambda evidence: difference(_deep_pair(evidence), final_accuracy),
                id="accuracy",
                scale="points",
                effect=0,
            )
        ],
        figures=[gradients_figure, depth_figure],
    ),
    Claim(
        id="saturation",
        section="1, 3.3",
        says="BN keeps a sigmoid's input out of the flat ends, where the network without it gets stuck.",
        test=Test(
            "Ten layers: the share of inputs in the flat ends, without BN minus with",
            partial(_saturation_avoided, init_std=0.1),
            scale="points",
            effect=0,
            needs=[DEPTH],
        ),
        controls=[
            Test(
                "With initial weights ten times as large",
                partial(_saturation_avoided, init_std=1),
                id="large-weights",
                scale="points",
                effect=0,
                needs=[SATURATION],
                is_alternative=True,
            )
        ],
        figures=[gradients_figure],
    ),
]
