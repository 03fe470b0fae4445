"""The explanation that gives the paper its title, put to the two tests of Santurkar et al. (2018, arXiv:1805.11604)."""

from functools import partial

import numpy as np

from bnrepro.claims.measures import (
    drift_ratio,
    gain,
    has_activations,
    per_seed,
    read_activations,
    standalone_log,
    standalone_sample,
    steps_needed,
)
from bnrepro.claims.needs import BOTH, FIG1_PLAIN, Experiment, plain_sweep
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.choice import MNIST_PAIR, NothingToDraw, accuracy_floor, describe_mnist, logged_mnist
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.choosing import choose, families, plain_preset_first
from bnrepro.runs.curves import fair_target, final_accuracy, steps_to_target
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import median_drift
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.runs.groups import Group

NOISE = plain_sweep(
    "noise", "BN with the shift put back, as noise that changes every step.", {"noise": [0.125, 0.25, 0.5, 1]}, bn=True
)
SLOW = 1000
SLOW_NOISE = plain_sweep(
    "slow-noise", "BN with the shift put back, as noise that drifts.", {"noise": [0.5, 1, 2]}, bn=True, noise_every=SLOW
)
GRADIENT_SHIFT = Experiment("gradient-shift", "A layer's gradient, before and after the layers below it are updated.")
_WITH_NOISE = [FIG1_PLAIN, NOISE]


def noise_series(evidence: Evidence, *levels: float, every: int = 1) -> list[Group]:
    """Return the groups without BN, with BN, and with BN at each level of noise: those given, or all that were run."""
    if not levels:
        tried = {group.facts["noise"] for group in evidence.groups if group.facts.get("noise_every") == every}
        levels = tuple(sorted(tried - {0}))
    if not levels:
        raise NotRun
    quiet = [{"bn": bn, "noise": 0, "noise_every": 1} for bn in BOTH]
    noisy = [{"bn": True, "noise": level, "noise_every": every} for level in levels]
    return evidence.groups_at(*quiet, *noisy)


def _steps_and_drift(groups: list[Group]) -> tuple[Sample, np.ndarray]:
    """Return the steps to the target and the relative drift, each as [seed, group]."""
    steps = steps_needed(groups)
    read_activations(groups)
    drift = per_seed(groups, median_drift, has_activations).values
    if drift.shape != steps.values.shape:
        raise Undecided("Some of the runs with noise diverged, or lack their activations.csv.")
    return steps, drift


def _gain_lost_at_equal_drift(evidence: Evidence, every: int = 1) -> Sample:
    """Return the share of BN's gain in log steps that is lost at the noise that brings back the drift without BN."""
    groups = noise_series(evidence, every=every)
    sample, drift = _steps_and_drift(groups)
    shares = []
    for log_steps, log_drifts in zip(np.log(sample.values), np.log(drift), strict=True):
        shares.append(_interpolate_gain_lost(log_steps, log_drifts))
    drifts_listed = ", ".join(f"{value:.2f}" for value in drift.mean(axis=0))
    sample.values = np.array(shares)
    sample.ours += f" Their relative drifts: {drifts_listed}."
    _without_bn, _with_bn, *noisy = groups
    if len(noisy) < 2:
        sample.doubt = "One level of noise is too few."
    return sample


def _interpolate_gain_lost(log_steps: np.ndarray, log_drifts: np.ndarray) -> float:
    """Return one seed's share of the gain that is lost, from its values in the order of `noise_series`."""
    steps_without_bn, *steps_with_bn = log_steps
    drift_without_bn, *drifts_with_bn = log_drifts
    steps_without_noise = steps_with_bn[0]
    drift_comes_back = min(drifts_with_bn) <= drift_without_bn <= max(drifts_with_bn)
    if not drift_comes_back or steps_without_bn <= steps_without_noise:
        raise Undecided("In some seed BN has no gain to lose, or no noise brings back the drift without BN.")
    by_drift = np.argsort(drifts_with_bn)
    at_equal_drift = np.interp(drift_without_bn, np.take(drifts_with_bn, by_drift), np.take(steps_with_bn, by_drift))
    return (at_equal_drift - steps_without_noise) / (steps_without_bn - steps_without_noise)


def _gain_lost(noise: float, evidence: Evidence) -> Sample:
    """Return the share of BN's gain in log steps that is lost at this level of noise."""
    sample = steps_needed(noise_series(evidence, noise))
    without_bn, with_bn, noisy = np.log(sample.values.T)
    with np.errstate(all="ignore"):
        sample.values = (noisy - with_bn) / (without_bn - with_bn)
    return sample


def _drift_put_back(noise: float, evidence: Evidence) -> Sample:
    without_bn, _with_bn, noisy = noise_series(evidence, noise)
    return drift_ratio([noisy, without_bn])


def _accuracy_gain_with_noise(noise: float, evidence: Evidence) -> Sample:
    without_bn, _with_bn, noisy = noise_series(evidence, noise)
    return gain([without_bn, noisy], final_accuracy)


def _controls_at(noise: float, name: str) -> list[Test]:
    """Return the controls at one level of noise: that it brings the drift back, and that the gain goes."""
    return [
        Test(
            f"Jitter of {noise}: relative drift / without BN",
            partial(_drift_put_back, noise),
            id=f"{name}-drift",
            scale="ratio",
            effect=1,
            needs=_WITH_NOISE,
        ),
        Test(
            f"Jitter of {noise}: the share of the gain that is lost",
            partial(_gain_lost, noise),
            id=f"{name}-gain-lost",
            scale="percent",
            effect=0.5,
            needs=_WITH_NOISE,
        ),
    ]


def _gradient_shift(quantity: str, evidence: Evidence) -> Sample:
    """Return the mean shift of a layer's gradient without BN, divided by that with BN."""
    means = standalone_log(evidence.found, GRADIENT_SHIFT.name)[quantity].groupby(["network", "seed"]).mean()
    without_bn = means["no-bn"]
    with_bn = means["bn"]
    ours = f"With BN: {with_bn.mean():.3g}. Without: {without_bn.mean():.3g}."
    return standalone_sample(evidence, GRADIENT_SHIFT.name, without_bn / with_bn, ours)


@figure("noise", "BN with the shift put back: its speed against its drift.", needs=_WITH_NOISE)
def noise_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw the accuracy at each level of noise, and each run's steps to the target against its drift."""
    alike = families([group for group in logged_mnist(found) if group.variant in MNIST_PAIR], "norm", "noise")
    with_noise = [family for family in alike if any(group.facts["noise"] for group in family)]
    groups = choose(with_noise, "this comparison", ("norm", "noise"), plain_preset_first)
    if not groups:
        raise NothingToDraw("runs with noise")
    groups.sort(key=lambda group: (group.facts["norm"] == "batch", group.facts["noise"]))

    chart = style.new_figure(options, 10, 4.2)
    accuracy, drift = chart.subplots(1, 2, width_ratios=(3, 2))
    labels = [f"BN, noise {group.facts['noise']:g}" if group.facts["noise"] else group.title for group in groups]
    target = fair_target(groups[0].runs)
    for place, (group, label) in enumerate(zip(groups, labels, strict=True)):
        line = style.nth_line(place) if group.facts["noise"] else style.variant_line(group.variant)
        style.draw_group(accuracy, group, line, label)
        runs = [run for run in group.runs if len(run.activations)]
        steps = [steps_to_target(run, target).steps for run in runs]
        marker = "o" if group.variant == "bn" else "s"
        drifts = [median_drift(run) for run in runs]
        drift.plot(drifts, steps, marker, color=line["color"], markersize=4, gid=label)
    accuracy.set(title="Test accuracy, with the noise off", ylim=(accuracy_floor(groups), 1))
    accuracy.legend(loc="lower right")
    style.steps_axis(accuracy)
    drift.set(
        title=f"Steps to {target:.1%}", xlabel="Relative drift, with the noise on", xlim=(0, None), ylim=(0, None)
    )
    drift.yaxis.set_major_formatter(style.short_count)
    return style.add_caption(
        chart,
        options,
        describe_mnist(groups, ["noise"]),
        style.describe_seeds(groups),
        "A mark is one seed. If less drift made BN fast, a circle would be as high as a square of equal drift.",
    )


CLAIMS: list[Claim] = [
    Claim(
        id="shift-is-cause",
        section="title, 2",
        says="BN is fast because it lessens the shift: put the shift back, as noise after BN, and the gain goes.",
        test=Test(
            "The share of BN's gain in log steps that is lost, once slow noise has brought back the drift without BN",
            partial(_gain_lost_at_equal_drift, every=SLOW),
            scale="percent",
            effect=0.5,
            needs=[FIG1_PLAIN, SLOW_NOISE],
        ),
        controls=[
            Test(
                "The same with jitter, which is drawn anew every step, and is off when accuracy is measured",
                _gain_lost_at_equal_drift,
                id="jitter",
                scale="percent",
                effect=0.5,
                needs=_WITH_NOISE,
                is_alternative=True,
            ),
            *_controls_at(0.5, name="half-noise"),
            *_controls_at(1, name="full-noise"),
            Test(
                "Jitter of 0.5: final accuracy minus without BN",
                partial(_accuracy_gain_with_noise, 0.5),
                id="accuracy",
                scale="points",
                effect=None,
                needs=_WITH_NOISE,
            ),
            Test(
                "Santurkar et al. (2018): how far a layer's gradient moves when the layers below are updated, "
                "without BN / with BN",
                partial(_gradient_shift, "distance"),
                id="gradient-distance",
                scale="ratio",
                effect=1,
                needs=[GRADIENT_SHIFT],
            ),
            Test(
                "The same for how far it turns, as 1 - cosine",
                partial(_gradient_shift, "turn"),
                id="gradient-turn",
                scale="ratio",
                effect=1,
                needs=[GRADIENT_SHIFT],
            ),
        ],
        figures=[noise_figure],
    ),
]
