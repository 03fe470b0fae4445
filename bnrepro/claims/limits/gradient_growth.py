"""In a deep network with BN, gradients grow towards the input (Yang et al., 2019)."""

import math
from functools import partial

import numpy as np

from bnrepro.claims.measures import alone, has_gradients
from bnrepro.claims.needs import BOTH, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.run import Run

GROWTH_DEPTH = 30
PREDICTED_GROWTH = math.sqrt(math.pi / (math.pi - 1))
GROWTH_MARGIN = 0.05
GRADIENT_GROWTH = plain_sweep(
    "gradient-growth",
    "Thirty ReLU layers at initialisation, with He's scale of weights.",
    {"bn": BOTH},
    steps=1,
    gradients=True,
    depth=GROWTH_DEPTH,
    activation="relu",
    init_std=0.1414,
    batch_size=512,
    lr=0.001,
)


def _growth_a_layer(run: Run) -> float:
    """Return the factor by which the first gradient's norm grows from a layer to the one below.

    It comes from a line through the logarithms. The first layer is left out, since its input has another size.
    """
    at_start = run.gradients.query("step == 0 and layer > 1")
    slope, _intercept = np.polyfit(at_start["layer"], np.log(at_start["gradient_norm"]), deg=1)
    return float(np.exp(-slope))


def _growth(evidence: Evidence, bn: bool) -> Sample:
    groups = evidence.groups_at({"bn": bn, "activation": "relu", "depth": GROWTH_DEPTH})
    return alone(groups, _growth_a_layer, has_gradients)


CLAIMS: list[Claim] = [
    Claim(
        id="gradient-growth",
        section="later work",
        says=f"In a deep ReLU network with BN, at initialisation, gradients grow by "
        f"{PREDICTED_GROWTH:.3f} a layer towards the input.",
        test=Test(
            f"The growth of the gradient's norm a layer, over {GROWTH_DEPTH} layers",
            partial(_growth, bn=True),
            scale="ratio",
            effect=PREDICTED_GROWTH - GROWTH_MARGIN,
            needs=[GRADIENT_GROWTH],
            ceiling=PREDICTED_GROWTH + GROWTH_MARGIN,
        ),
        controls=[Test("The same without BN", partial(_growth, bn=False), id="without-bn", scale="ratio", effect=None)],
        is_papers_result=False,
    ),
]
