"""Sections 2 and 3: why normalization belongs inside the gradient step, and what follows from the algebra."""

from functools import partial

from bnrepro.claims.measures import measured, own_sample, standalone_log, standalone_result
from bnrepro.claims.needs import FIG1_PLAIN, Experiment
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample

TOLERANCE = 1e-9  # in float64
BIAS_GROWTH = Experiment("bias-growth", "One linear layer, normalized outside the gradient step or inside it.")
ALGEBRA = Experiment(
    "algebra",
    "The exact claims of section 3, on a batch of real images.",
    suits={"norm": ["batch"], "placement": ["before"], "affine": [True]},
)
_LINES = {
    "centred-outside": "Centred outside the gradient step",
    "bn": "BN: centred and scaled inside",
    "scaled-outside": "Centred and scaled outside",
}
_PANELS = {"bias": "Norm of the bias", "loss": "Loss", "weights": "Norm of the weights"}


def _second_half(evidence: Evidence, quantity: str) -> Sample:
    by_step = standalone_log(evidence.found, "bias-growth").xs("centred-outside")[quantity].unstack("step")
    halfway, end = by_step.iloc[:, by_step.shape[1] // 2], by_step.iloc[:, -1]
    ours = f"The {quantity} is {halfway.mean():.3g} at step {halfway.name:,} and {end.mean():.3g} at step {end.name:,}."
    return own_sample(evidence, BIAS_GROWTH.name, end / halfway, ours)


def _blow_up(evidence: Evidence, quantity: str) -> Sample:
    ends = standalone_log(evidence.found, "bias-growth")[quantity].groupby(["network", "seed"]).last()
    outside, inside = ends["scaled-outside"], ends["bn"]
    ours = f"{outside.mean():.3g} outside the step, {inside.mean():.3g} inside."
    return own_sample(evidence, BIAS_GROWTH.name, outside / inside, ours)


def _unsteady_growth(evidence: Evidence) -> Sample:
    """The bias's gradient never changes, so in twice the steps it grows twice as far. That is algebra, not a result."""
    sample = _second_half(evidence, "bias")
    sample.values = abs(sample.values / 2 - 1)
    return sample


def _algebraic(name: str, section: str, says: str, measure: str) -> Claim:
    def largest_error(evidence: Evidence) -> Sample:
        sample = measured(evidence.groups_at({"bn": True}), "algebra", name)
        sample.values = sample.values.ravel()
        return sample

    return Claim(name, section, says, Test(measure, largest_error, "error", TOLERANCE, ALGEBRA.on(FIG1_PLAIN)))


@figure("bias-growth", "The bias that grows while the loss stands still.", needs=[BIAS_GROWTH])
def bias_growth_figure(found: Found, options: PlotOptions) -> Drawn:
    log = standalone_log(found, BIAS_GROWTH.name)
    chart = style.new_figure(options, 11, 3.9)
    panels = chart.subplots(1, len(_PANELS))
    for axes, (quantity, title) in zip(panels, _PANELS.items(), strict=True):
        for number, (normalization, label) in enumerate(_LINES.items()):
            seeds = log[quantity].xs(normalization).unstack("seed")
            style.draw_band(axes, seeds, style.nth_line(number), label)
        axes.set(title=title, ylim=(-0.03 * axes.get_ylim()[1], None))  # so that a line at zero shows
        style.steps_axis(axes)
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_LINES))
    data = standalone_result(found, "bias-growth").record.data.name
    return style.add_caption(
        chart,
        options,
        f"{data}. One normalized linear layer, fitted to one-hot labels by squared error with plain SGD.",
        f"Lines are means of {seeds.shape[1]} seeds, and bands their range.",
    )


CLAIMS: list[Claim] = [
    Claim(
        "bias-growth",
        "2",
        "Centre outside the gradient step, and the bias grows without bound while the loss stands still; "
        "scale there too, and the model blows up.",
        Test(
            "The largest relative error of the bias's final norm, against twice its norm at halfway",
            _unsteady_growth,
            "error",
            1e-3,  # it trains in float32
            [BIAS_GROWTH],
        ),
        controls=[
            Test("The loss at the end / at halfway", partial(_second_half, quantity="loss"), "ratio", None),
            Test("Scaled outside too: the weights' norm / BN's", partial(_blow_up, quantity="weights"), "ratio", 10),
            Test("Scaled outside too: the loss / BN's", partial(_blow_up, quantity="loss"), "ratio", None),
        ],
        figures=[bias_growth_figure],
    ),
    _algebraic(
        "identity",
        "3",
        "With gamma = sqrt(Var + eps) and beta = E, BN gives back the original activations.",
        "The largest relative error of BN(x) against x",
    ),
    _algebraic(
        "folding",
        "3.1",
        "At inference BN is one affine map, and a prediction does not depend on its batch.",
        "The largest relative change in the logits, from folding or from predicting each image alone",
    ),
    _algebraic(
        "bias-cancelled",
        "3.2",
        "A bias before BN has no effect.",
        "The largest relative change in the logits from random biases before each BN",
    ),
    _algebraic(
        "scale-invariance",
        "3.3",
        "With weights a times as large, and eps aside, the output and the input's gradient stay, "
        "and the weights' gradient is 1/a as large.",
        "The largest relative error in the output and both gradients, with weights 7 times as large",
    ),
]
