"""Section 4.1: the three things that Figure 1 shows."""

from collections.abc import Callable, Sequence
from functools import partial

from bnrepro.analysis.claims.measures import drift_ratio, gain, speed_up
from bnrepro.analysis.claims.training import RATES, accuracies
from bnrepro.analysis.curves import final_accuracy
from bnrepro.analysis.drift import LATE
from bnrepro.analysis.evidence import Evidence, Sample
from bnrepro.analysis.groups import Group
from bnrepro.analysis.verdicts import Claim, Scale, Test
from bnrepro.settings.mnist import PRESETS

HELD_OUT = 10_000
FIG1 = "bnrepro sweep fig1"
_FITTED = "at settings fitted to the paper's Figure 1"


def at_own_best_rates(evidence: Evidence) -> list[Group]:
    """The test images play no part in the choice."""
    plain, bn = accuracies(evidence, "lr", RATES, holdout=HELD_OUT).values.mean(axis=0).argmax(axis=1)
    return evidence.groups_at(
        {"bn": False, "lr": RATES[plain], "holdout": 0}, {"bn": True, "lr": RATES[bn], "holdout": 0}
    )


def _default_pair(evidence: Evidence) -> list[Group]:
    return evidence.mnist_pair(plain=False)


def _tests(measure: str, compare: Callable[[Sequence[Group]], Sample], scale: Scale, effect: float) -> list[Test]:
    """A test at the fitted settings, then the same at settings that no fit has touched."""

    def by_default(evidence: Evidence) -> Sample:
        sample = compare(groups := _default_pair(evidence))
        if not groups[0].is_current:
            sample.notes.append("No pair of runs has the default preset, so these decide.")
        return sample

    def control(text: str, choose: Callable[[Evidence], list[Group]], *sweeps: str) -> Test:
        commands = [f"bnrepro sweep {name}" for name in sweeps]
        return Test(text, lambda evidence: compare(choose(evidence)), scale, effect, commands)

    return [
        Test(measure, by_default, scale, effect, [FIG1]),
        control("With the plain preset", partial(Evidence.mnist_pair, **PRESETS["plain"]), "fig1-plain"),
        control(
            "Plain, with smaller initial weights, 0.01", partial(Evidence.mnist_pair, init_std=0.01), "initialisation"
        ),
        control("Plain, with a higher rate, 0.5", partial(Evidence.mnist_pair, lr=0.5), "fig1-high-rate"),
        control(
            "Tuned: each at its own best rate, chosen on held-out training images",
            at_own_best_rates,
            *("learning-rate-holdout", "learning-rate", "tuned-rates"),
        ),
    ]


_FASTER = _tests("Steps to the target without BN / with BN", speed_up, "ratio", 1)
_HIGHER = _tests("Final accuracy with BN minus without", partial(gain, accuracy=final_accuracy), "points", 0)
_STABLE = _tests("Relative drift without BN / with BN, from 1% of training on", drift_ratio, "ratio", 1)

CLAIMS = [
    Claim(
        "mnist-faster",
        "4.1",
        f"BN needs fewer steps to a given accuracy, {_FITTED}.",
        _FASTER[0],
        controls=_FASTER[1:],
        figure="fig1",
        more_figures=("fit",),
    ),
    Claim(
        "mnist-higher",
        "4.1",
        f"BN ends at a higher accuracy, {_FITTED}.",
        _HIGHER[0],
        controls=_HIGHER[1:],
        figure="fig1",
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
        figure="drift",
        more_figures=("activations", "histogram"),
    ),
]
