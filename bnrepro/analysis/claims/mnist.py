"""Section 4.1: Figure 1, and the explanation that gives the paper its title."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bnrepro.analysis.claims.measures import FIG1, gain, per_seed, speed_up, steps_needed
from bnrepro.analysis.claims.training import RATES, accuracies
from bnrepro.analysis.curves import final_accuracy
from bnrepro.analysis.drift import median_drift
from bnrepro.analysis.evidence import Evidence, Sample, Undecided, paired
from bnrepro.analysis.groups import Group
from bnrepro.analysis.run import Run
from bnrepro.analysis.verdicts import Claim, Scale, Test

HELD_OUT = 10_000
NOISE, STRONG_NOISE = 0.5, 1.0


def _has_activations(run: Run) -> bool:
    return not run.diverged and len(run.activations) > 0


def _steadier(groups: Sequence[Group], kind: str = "relative") -> Sample:
    """The first group's drift over the second's."""
    for runs in paired(groups, _has_activations)[0]:
        if len({tuple(run.activations["step"].unique()) for run in runs}) > 1:
            raise Undecided(f"{runs[0].name} and {runs[1].name} logged their activations at different steps.")
    sample = per_seed(groups, partial(median_drift, kind=kind), _has_activations)
    first, second = sample.values.T
    with np.errstate(all="ignore"):
        sample.values = first / second
    sample.ours = f"{groups[1].label}: {second.mean():.2f}. {groups[0].label}: {first.mean():.2f}."
    return sample


def at_own_best_rates(evidence: Evidence) -> list[Group]:
    """The test images play no part in the choice."""
    plain, bn = accuracies(evidence, "lr", RATES, holdout=HELD_OUT).values.mean(axis=0).argmax(axis=1)
    return evidence.cells({"bn": False, "lr": RATES[plain], "holdout": 0}, {"bn": True, "lr": RATES[bn], "holdout": 0})


def _figure_1(measure: str, compare: Callable[[Sequence[Group]], Sample], scale: Scale, effect: float) -> list[Test]:
    """A test at default settings, then the same where the paper left the settings open."""
    pairs: list[tuple[str, Callable[[Evidence], list[Group]], list[str]]] = [
        (measure, Evidence.mnist_pair, [FIG1]),
        (
            "With smaller initial weights, 0.01",
            partial(Evidence.mnist_pair, init_std=0.01),
            ["bnrepro sweep initialisation"],
        ),
        ("With a higher rate, 0.5", partial(Evidence.mnist_pair, lr=0.5), ["bnrepro sweep fig1-high-rate"]),
        (
            "Each at its own best rate, chosen on held-out training images",
            at_own_best_rates,
            ["bnrepro sweep learning-rate-holdout", "bnrepro sweep learning-rate"],
        ),
    ]

    def sample(choose: Callable[[Evidence], list[Group]], evidence: Evidence) -> Sample:
        return compare(choose(evidence))

    return [Test(text, partial(sample, choose), scale, effect, commands) for text, choose, commands in pairs]


def _noisy_trio(evidence: Evidence, noise: float) -> list[Group]:
    return evidence.cells({"bn": False, "noise": 0}, {"bn": True, "noise": 0}, {"bn": True, "noise": noise})


def _gain_lost(evidence: Evidence, noise: float = NOISE) -> Sample:
    """Above 1, noisy BN is nearer to no BN than to BN, on a logarithmic scale of steps."""
    sample, _ = steps_needed(_noisy_trio(evidence, noise))
    plain, bn, noisy = sample.values.T
    sample.values = noisy / np.sqrt(plain * bn)
    return sample


def _shift_put_back(evidence: Evidence, noise: float = NOISE) -> Sample:
    plain, _, noisy = _noisy_trio(evidence, noise)
    return _steadier([noisy, plain])


def _noisy_gain(evidence: Evidence) -> Sample:
    plain, _, noisy = _noisy_trio(evidence, NOISE)
    return gain([plain, noisy], final_accuracy)


_FASTER = _figure_1("Steps to the target, without BN over with", speed_up, "ratio", 1)
_HIGHER = _figure_1("Final accuracy, with BN minus without", partial(gain, accuracy=final_accuracy), "points", 0)
_STABLE = _figure_1("Relative drift in the last hidden layer, without BN over with", _steadier, "ratio", 1)
_NOISE_SWEEP = [FIG1, "bnrepro sweep noise"]

CLAIMS = [
    Claim(
        "mnist-faster",
        "4.1",
        "BN needs fewer steps to a given accuracy.",
        _FASTER[0],
        controls=_FASTER[1:],
        figure="fig1",
    ),
    Claim("mnist-higher", "4.1", "BN ends at a higher accuracy.", _HIGHER[0], controls=_HIGHER[1:], figure="fig1"),
    Claim(
        "mnist-stable",
        "4.1",
        "With BN, the distribution of a sigmoid's input moves less.",
        _STABLE[0],
        controls=[
            Test(
                "Drift that is not relative", lambda found: _steadier(found.mnist_pair(), "drift"), "ratio", 1, [FIG1]
            ),
            *_STABLE[1:],
        ],
        figure="activations",
    ),
    Claim(
        "shift-is-cause",
        "title, 2",
        "The gain comes from that stability: put the shift back, as noise after BN, and the gain goes.",
        Test(
            f"Steps to the target with noise of {NOISE}, over the geometric mean of those with BN and without",
            _gain_lost,
            "ratio",
            1,
            _NOISE_SWEEP,
        ),
        controls=[
            Test(
                "The shift is back: relative drift with that noise, over without BN",
                _shift_put_back,
                "ratio",
                1,
                _NOISE_SWEEP,
            ),
            Test("Final accuracy with that noise, minus without BN", _noisy_gain, "points", None, _NOISE_SWEEP),
            Test(
                f"The claim's measure with noise of {STRONG_NOISE:g}",
                partial(_gain_lost, noise=STRONG_NOISE),
                "ratio",
                1,
                _NOISE_SWEEP,
            ),
            Test(
                "Relative drift with that stronger noise, over without BN",
                partial(_shift_put_back, noise=STRONG_NOISE),
                "ratio",
                1,
                _NOISE_SWEEP,
            ),
        ],
        figure="noise",
    ),
]
