"""Section 4.1: the three things that Figure 1 shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bnrepro.claims.measures import HELD_OUT, drift_ratio, gain
from bnrepro.claims.method.rates import INITIALISATION, RATES
from bnrepro.claims.mnist.activations import activations_figure, drift_figure, histogram_figure
from bnrepro.claims.mnist.fit import fit_figure
from bnrepro.claims.mnist.tuning import TUNED_FOR_ACCURACY, TUNED_FOR_SPEED, fastest, most_accurate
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
LEARNING_RATE_HOLDOUT: Sweep = plain_sweep(
    "learning-rate-holdout",
    "The rates of learning-rate, judged on held-out training images, for the preset tuned.",
    {"bn": BOTH, "lr": RATES},
    holdout=HELD_OUT,
    eval_every=2500,
)
_FITTED = "at settings fitted to the paper's Figure 1"


def _default_pair(evidence: Evidence) -> list[Group]:
    return evidence.mnist_pair(plain=False)


def _speed_up(pair: Sequence[Group]) -> Sample:
    without_bn, with_bn = pair
    return speed_up(without_bn, with_bn).as_sample()


def _absolute_drift_ratio(evidence: Evidence) -> Sample:
    return drift_ratio(_default_pair(evidence), kind="drift")


def _late_drift_ratio(evidence: Evidence) -> Sample:
    return drift_ratio(_default_pair(evidence), start=LATE)


@dataclass(frozen=True)
class PairMeasure:
    """A way to compare the networks without BN and with, which is tested at several settings."""

    measure: str
    compare: Callable[[Sequence[Group]], Sample]
    scale: Scale
    effect: float
    tuned_pair: Callable[[Evidence], list[Group]] = fastest
    tuned_sweep: Sweep = TUNED_FOR_SPEED

    def test(self) -> Test:
        """Return the test at the default settings, which were fitted to the paper's Figure 1."""
        return Test(self.measure, self._at_default_settings, self.scale, self.effect, needs=[FIG1])

    def controls(self) -> list[Test]:
        """Return the same test at settings that no fit has touched."""
        return [
            self._control(
                "plain",
                "With the plain preset",
                lambda evidence: evidence.mnist_pair(**PRESETS["plain"]),
                needs=[FIG1_PLAIN],
            ),
            self._control(
                "smaller-weights",
                "Plain, with smaller initial weights, 0.01",
                lambda evidence: evidence.mnist_pair(init_std=0.01),
                needs=[INITIALISATION],
            ),
            self._control(
                "higher-rate",
                "Plain, with a higher rate, 0.5",
                lambda evidence: evidence.mnist_pair(lr=0.5),
                needs=[FIG1_HIGH_RATE],
            ),
            self._control(
                "tuned",
                "Tuned: each at its own best rate and initial scale, chosen on held-out training images",
                self.tuned_pair,
                needs=[self.tuned_sweep],
            ),
        ]

    def _at_default_settings(self, evidence: Evidence) -> Sample:
        pair = _default_pair(evidence)
        sample = self.compare(pair)
        if not pair[0].is_current:
            sample.notes.append("No pair of runs has the default preset, so these decide.")
        return sample

    def _control(
        self, control_id: str, measure: str, find_pair: Callable[[Evidence], list[Group]], needs: Sequence[Sweep]
    ) -> Test:
        def sample(evidence: Evidence) -> Sample:
            return self.compare(find_pair(evidence))

        return Test(measure, sample, self.scale, self.effect, needs, id=control_id)


_FASTER = PairMeasure("Steps to the target without BN / with BN", _speed_up, scale="ratio", effect=1)
_HIGHER = PairMeasure(
    "Final accuracy with BN minus without",
    partial(gain, accuracy=final_accuracy),
    scale="points",
    effect=0,
    tuned_pair=most_accurate,
    tuned_sweep=TUNED_FOR_ACCURACY,
)
_STABLE = PairMeasure(
    "Relative drift without BN / with BN, from 1% of training on", drift_ratio, scale="ratio", effect=1
)

CLAIMS: list[Claim] = [
    Claim(
        id="mnist-faster",
        section="4.1",
        says=f"BN needs fewer steps to a given accuracy, {_FITTED}.",
        test=_FASTER.test(),
        controls=_FASTER.controls(),
        figures=[fig1_figure, fit_figure],
    ),
    Claim(
        id="mnist-higher",
        section="4.1",
        says=f"BN ends at a higher accuracy, {_FITTED}.",
        test=_HIGHER.test(),
        controls=_HIGHER.controls(),
        figures=[fig1_figure],
    ),
    Claim(
        id="mnist-stable",
        section="4.1",
        says=f"With BN, the distribution of a sigmoid's input moves less, {_FITTED}.",
        test=_STABLE.test(),
        controls=[
            Test(
                "Drift that is not relative",
                _absolute_drift_ratio,
                id="absolute-drift",
                scale="ratio",
                effect=1,
                needs=[FIG1],
            ),
            *_STABLE.controls(),
            Test(
                "From 10% of training on, which is step 5,000",
                _late_drift_ratio,
                id="late-start",
                scale="ratio",
                effect=1,
                needs=[FIG1],
                is_alternative=True,
            ),
        ],
        figures=[drift_figure, activations_figure, histogram_figure],
    ),
]
