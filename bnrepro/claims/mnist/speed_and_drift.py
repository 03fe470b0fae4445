"""Section 4.1: the three things that Figure 1 shows."""

from collections.abc import Callable, Sequence
from functools import partial

from bnrepro.claims.measures import HELD_OUT, at_best_rates, drift_ratio, gain
from bnrepro.claims.method.rates import INITIALISATION, LEARNING_RATE, RATES
from bnrepro.claims.mnist.activations import activations_figure, drift_figure, histogram_figure
from bnrepro.claims.mnist.fit import fit_figure
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, plain_sweep
from bnrepro.claims.verdicts import Claim, Scale, Test
from bnrepro.figures.figure1 import fig1_figure
from bnrepro.models.mnist.settings import PRESETS
from bnrepro.runs.curves import final_accuracy
from bnrepro.runs.drift import LATE
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.runs.speed_up import speed_up
from bnrepro.sweeps.grid import Sweep

FIG1 = Sweep("fig1", "Figure 1, on ten seeds that the fit never saw.", {}, {"bn": BOTH, "seed": range(10)})
FIG1_HIGH_RATE = plain_sweep(
    "fig1-high-rate", "Figure 1 at a higher learning rate, which the paper leaves open.", {"bn": BOTH}, lr=0.5
)
LEARNING_RATE_HOLDOUT = plain_sweep(
    "learning-rate-holdout",
    "The rates of learning-rate, judged on held-out training images, to choose each network's best.",
    {"bn": BOTH, "lr": RATES},
    holdout=HELD_OUT,
    eval_every=2500,
)
TUNED_RATES = Sweep(
    "tuned-rates",
    "Each network at its best rate, 3. With learning-rate's, these are thirty seeds.",
    {"preset": "tuned"},
    {"bn": BOTH, "seed": range(5, 30)},
)
_FITTED = "at settings fitted to the paper's Figure 1"


def at_own_best_rates(evidence: Evidence) -> list[Group]:
    return at_best_rates(evidence, [{"bn": False}, {"bn": True}], RATES)


def _default_pair(evidence: Evidence) -> list[Group]:
    return evidence.mnist_pair(plain=False)


def _speed_up(pair: Sequence[Group]) -> Sample:
    without_bn, with_bn = pair
    return speed_up(without_bn, with_bn).as_sample()


def _tests(measure: str, compare: Callable[[Sequence[Group]], Sample], scale: Scale, effect: float) -> list[Test]:
    """A test at the fitted settings, then the same at settings that no fit has touched."""

    def by_default(evidence: Evidence) -> Sample:
        sample = compare(groups := _default_pair(evidence))
        if not groups[0].is_current:
            sample.notes.append("No pair of runs has the default preset, so these decide.")
        return sample

    def control(text: str, choose: Callable[[Evidence], list[Group]], *sweeps: Sweep) -> Test:
        return Test(text, lambda evidence: compare(choose(evidence)), scale, effect, sweeps)

    return [
        Test(measure, by_default, scale, effect, [FIG1]),
        control("With the plain preset", partial(Evidence.mnist_pair, **PRESETS["plain"]), FIG1_PLAIN),
        control(
            "Plain, with smaller initial weights, 0.01", partial(Evidence.mnist_pair, init_std=0.01), INITIALISATION
        ),
        control("Plain, with a higher rate, 0.5", partial(Evidence.mnist_pair, lr=0.5), FIG1_HIGH_RATE),
        control(
            "Tuned: each at its own best rate, chosen on held-out training images",
            at_own_best_rates,
            *(LEARNING_RATE_HOLDOUT, LEARNING_RATE, TUNED_RATES),
        ),
    ]


_FASTER = _tests("Steps to the target without BN / with BN", _speed_up, "ratio", 1)
_HIGHER = _tests("Final accuracy with BN minus without", partial(gain, accuracy=final_accuracy), "points", 0)
_STABLE = _tests("Relative drift without BN / with BN, from 1% of training on", drift_ratio, "ratio", 1)

CLAIMS: list[Claim] = [
    Claim(
        "mnist-faster",
        "4.1",
        f"BN needs fewer steps to a given accuracy, {_FITTED}.",
        _FASTER[0],
        controls=_FASTER[1:],
        figures=[fig1_figure, fit_figure],
    ),
    Claim(
        "mnist-higher",
        "4.1",
        f"BN ends at a higher accuracy, {_FITTED}.",
        _HIGHER[0],
        controls=_HIGHER[1:],
        figures=[fig1_figure],
    ),
    Claim(
        "mnist-stable",
        "4.1",
        f"With BN, the distribution of a sigmoid's input moves less, {_FITTED}.",
        _STABLE[0],
        controls=[
            Test(
                "Drift that is not relative",
                lambda found: drift_ratio(_default_pair(found), "drift"),
                "ratio",
                1,
                [FIG1],
            ),
            *_STABLE[1:],
            Test(
                "From 10% of training on, which is step 5,000",
                lambda found: drift_ratio(_default_pair(found), start=LATE),
                "ratio",
                1,
                [FIG1],
                short_name="from 10% on",
            ),
        ],
        figures=[drift_figure, activations_figure, histogram_figure],
    ),
]
