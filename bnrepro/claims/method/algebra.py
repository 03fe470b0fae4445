"""Sections 2 and 3: why normalization belongs inside the gradient step, and what follows from the algebra."""

from functools import partial

from bnrepro.claims.measures import measured, standalone_log, standalone_result, standalone_sample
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


def _growth_in_second_half(evidence: Evidence, quantity: str) -> Sample:
    """Return a quantity at the end divided by that at halfway, in the layer that is centred outside the step."""
    centred_outside = standalone_log(evidence.found, BIAS_GROWTH.name).xs("centred-outside")
    by_step = centred_outside[quantity].unstack("step")
    halfway_step = by_step.columns[len(by_step.columns) // 2]
    last_step = by_step.columns[-1]
    halfway = by_step[halfway_step]
    end = by_step[last_step]
    ours = (
        f"The {quantity} is {halfway.mean():.3g} at step {halfway_step:,} and {end.mean():.3g} at step {last_step:,}."
    )
    return standalone_sample(evidence, BIAS_GROWTH.name, end / halfway, ours)


def _blow_up(evidence: Evidence, quantity: str) -> Sample:
    """Return a quantity's last value when the layer is scaled outside the step, divided by that with BN."""
    by_step = standalone_log(evidence.found, BIAS_GROWTH.name)[quantity]
    at_end = by_step.groupby(["network", "seed"]).last()
    outside = at_end["scaled-outside"]
    inside = at_end["bn"]
    ours = f"{outside.mean():.3g} outside the step, {inside.mean():.3g} inside."
    return standalone_sample(evidence, BIAS_GROWTH.name, outside / inside, ours)


def _error_of_steady_growth(evidence: Evidence) -> Sample:
    """Return the relative error of the bias's final norm, against twice its norm at halfway.

    The bias's gradient never changes, so in twice the steps it grows twice as far. That is algebra, not a result.
    """
    sample = _growth_in_second_half(evidence, "bias")
    sample.values = abs(sample.values / 2 - 1)
    return sample


def _exact_claim(claim_id: str, section: str, says: str, measure: str) -> Claim:
    """Declare an exact claim. The algebra experiment saves its error under the claim's id."""

    def errors(evidence: Evidence) -> Sample:
        sample = measured(evidence.groups_at({"bn": True}), ALGEBRA.name, quantity=claim_id)
        sample.values = sample.values.ravel()
        return sample

    test = Test(measure, errors, scale="error", effect=TOLERANCE, needs=ALGEBRA.on(FIG1_PLAIN))
    return Claim(claim_id, section, says, test)


@figure("bias-growth", "The bias that grows while the loss stands still.", needs=[BIAS_GROWTH])
def bias_growth_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw the bias, the loss and the weights over training, with a line for each way to normalize."""
    log = standalone_log(found, BIAS_GROWTH.name)
    chart = style.new_figure(options, 11, 3.9)
    panels = chart.subplots(1, len(_PANELS))
    for axes, (quantity, title) in zip(panels, _PANELS.items(), strict=True):
        for number, (normalization, label) in enumerate(_LINES.items()):
            seeds = log[quantity].xs(normalization).unstack("seed")
            style.draw_band(axes, seeds, style.nth_line(number), label)
        _bottom, top = axes.get_ylim()
        axes.set(title=title, ylim=(-0.03 * top, None))  # so that a line at zero shows
        style.steps_axis(axes)
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_LINES))
    data = standalone_result(found, BIAS_GROWTH.name).record.data.name
    return style.add_caption(
        chart,
        options,
        f"{data}. One normalized linear layer, fitted to one-hot labels by squared error with plain SGD.",
        f"Lines are means of {len(seeds.columns)} seeds, and bands their range.",
    )


CLAIMS: list[Claim] = [
    Claim(
        id="bias-growth",
        section="2",
        says="Centre outside the gradient step, and the bias grows at a steady pace, without bound. "
        "The paper also expects a blow-up if the scaling is outside too, which a control tests.",
        test=Test(
            "The largest relative error of the bias's final norm, against twice its norm at halfway",
            _error_of_steady_growth,
            scale="error",
            effect=1e-3,  # it trains in float32
            needs=[BIAS_GROWTH],
        ),
        controls=[
            Test(
                "The loss at the end / at halfway",
                partial(_growth_in_second_half, quantity="loss"),
                id="loss-stands-still",
                scale="ratio",
                effect=None,
            ),
            Test(
                "Scaled outside too: the weights' norm / BN's",
                partial(_blow_up, quantity="weights"),
                id="weights-blow-up",
                scale="ratio",
                effect=10,
            ),
            Test(
                "Scaled outside too: the loss / BN's",
                partial(_blow_up, quantity="loss"),
                id="loss-blows-up",
                scale="ratio",
                effect=None,
            ),
        ],
        figures=[bias_growth_figure],
    ),
    _exact_claim(
        claim_id="identity",
        section="3",
        says="With gamma = sqrt(Var + eps) and beta = E, BN gives back the original activations.",
        measure="The largest relative error of BN(x) against x",
    ),
    _exact_claim(
        claim_id="folding",
        section="3.1",
        says="At inference BN is one affine map, and a prediction does not depend on its batch.",
        measure="The largest relative change in the logits, from folding or from predicting each image alone",
    ),
    _exact_claim(
        claim_id="bias-cancelled",
        section="3.2",
        says="A bias before BN has no effect.",
        measure="The largest relative change in the logits from random biases before each BN",
    ),
    _exact_claim(
        claim_id="scale-invariance",
        section="3.3",
        says="With weights a times as large, and eps aside, the output and the input's gradient stay, "
        "and the weights' gradient is 1/a as large.",
        measure="The largest relative error in the output and both gradients, with weights 7 times as large",
    ),
]
