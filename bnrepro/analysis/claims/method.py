"""Sections 2 and 3: why normalization belongs inside the gradient step, and what follows from the algebra."""

from functools import partial

import numpy as np

from bnrepro.analysis.claims.measures import FIG1_PLAIN, measured, standalone_log, standalone_result
from bnrepro.analysis.evidence import Evidence, Sample
from bnrepro.analysis.verdicts import Claim, Test

TOLERANCE = 1e-9  # in float64
_BIAS_GROWTH = ["bnrepro experiment bias-growth"]


def _data(evidence: Evidence) -> str:
    return standalone_result(evidence.found, "bias-growth").record.data.name


def _second_half(evidence: Evidence, quantity: str) -> Sample:
    by_step = standalone_log(evidence.found, "bias-growth").xs("centred-outside")[quantity].unstack("step")
    halfway, end = by_step.iloc[:, by_step.shape[1] // 2], by_step.iloc[:, -1]
    ours = f"The {quantity} is {halfway.mean():.3g} at step {halfway.name:,} and {end.mean():.3g} at step {end.name:,}."
    return Sample((end / halfway).to_numpy(), ours=ours, data=_data(evidence))


def _blow_up(evidence: Evidence, quantity: str) -> Sample:
    ends = standalone_log(evidence.found, "bias-growth")[quantity].groupby(["network", "seed"]).last()
    outside, inside = ends["scaled-outside"], ends["bn"]
    return Sample(
        np.asarray(outside / inside),
        ours=f"{outside.mean():.3g} outside the step, {inside.mean():.3g} inside.",
        data=_data(evidence),
    )


def _algebraic(name: str, section: str, says: str, measure: str) -> Claim:
    def largest_error(evidence: Evidence) -> Sample:
        sample = measured(evidence.groups_at({"bn": True}), "algebra", name)
        sample.values = sample.values.ravel()
        return sample

    commands = [FIG1_PLAIN, "bnrepro experiment algebra results/runs/fig1-plain"]
    return Claim(name, section, says, Test(measure, largest_error, "error", TOLERANCE, commands))


CLAIMS = [
    Claim(
        "bias-growth",
        "2",
        "Centre outside the gradient step, and the bias grows without bound while the loss stands still; "
        "scale there too, and the model blows up.",
        # Steady growth gives 2, and a bias that has settled gives 1.
        Test(
            "The bias's norm at the end / at halfway",
            partial(_second_half, quantity="bias"),
            "ratio",
            1.5,
            _BIAS_GROWTH,
        ),
        controls=[
            Test(
                "The loss at the end / at halfway",
                partial(_second_half, quantity="loss"),
                "ratio",
                None,
                _BIAS_GROWTH,
            ),
            Test(
                "Scaled outside too: the weights' norm / BN's",
                partial(_blow_up, quantity="weights"),
                "ratio",
                10,
                _BIAS_GROWTH,
            ),
            Test(
                "Scaled outside too: the loss / BN's",
                partial(_blow_up, quantity="loss"),
                "ratio",
                None,
                _BIAS_GROWTH,
            ),
        ],
        figure="bias-growth",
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
