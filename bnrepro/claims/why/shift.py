"""The explanation that gives the paper its title, put to the two tests of Santurkar et al. (2018, arXiv:1805.11604)."""

from functools import partial

import numpy as np

from bnrepro.claims.measures import (
    drift_ratio,
    gain,
    has_activations,
    own_sample,
    per_seed,
    standalone_log,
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
from bnrepro.runs.run import read_activations_of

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
    """Without BN, with BN, and with BN and each level of noise: those given, or all that were run."""
    tried = {group.facts["noise"] for group in evidence.groups if group.facts.get("noise_every") == every}
    levels = levels or tuple(sorted(tried - {0}))
    if not levels:
        raise NotRun
    quiet = ({"bn": bn, "noise": 0, "noise_every": 1} for bn in BOTH)
    return evidence.groups_at(*quiet, *({"bn": True, "noise": level, "noise_every": every} for level in levels))


def gain_and_drift(groups: list[Group]) -> tuple[Sample, np.ndarray]:
    """Steps to the target, and relative drift, each as [seed, group]."""
    steps, _ = steps_needed(groups)
    read_activations_of(run for group in groups for run in group.runs)
    drift = per_seed(groups, median_drift, has_activations).values
    if drift.shape != steps.values.shape:
        raise Undecided("Some of the runs with noise diverged, or lack their activations.csv.")
    return steps, drift


def _gain_lost_at_equal_drift(evidence: Evidence, every: int = 1) -> Sample:
    """Each seed's steps are interpolated, on logarithmic scales, to the noise that brings back the drift without BN."""
    sample, drift = gain_and_drift(groups := noise_series(evidence, every=every))
    shares = []
    for (plain, *steps), (plain_drift, *drifts) in zip(np.log(sample.values), np.log(drift), strict=True):
        if not min(drifts) <= plain_drift <= max(drifts) or plain <= steps[0]:
            raise Undecided("In some seed BN has no gain to lose, or no noise brings back the drift without BN.")
        order = np.argsort(drifts)
        at_equal_drift = np.interp(plain_drift, np.take(drifts, order), np.take(steps, order))
        shares.append((at_equal_drift - steps[0]) / (plain - steps[0]))
    drifts_listed = ", ".join(f"{value:.2f}" for value in drift.mean(axis=0))
    sample.values, sample.ours = np.array(shares), f"{sample.ours} Their relative drifts: {drifts_listed}."
    sample.doubt = "One level of noise is too few." if len(groups) < 4 else ""
    return sample


def _gain_lost(noise: float, evidence: Evidence) -> Sample:
    sample, _ = steps_needed(noise_series(evidence, noise))
    plain, bn, noisy = np.log(sample.values.T)
    with np.errstate(all="ignore"):
        sample.values = (noisy - bn) / (plain - bn)
    return sample


def _drift_put_back(noise: float, evidence: Evidence) -> Sample:
    plain, _, noisy = noise_series(evidence, noise)
    return drift_ratio([noisy, plain])


def _gradient_shift(quantity: str, evidence: Evidence) -> Sample:
    means = standalone_log(evidence.found, "gradient-shift")[quantity].groupby(["network", "seed"]).mean()
    plain, bn = means["no-bn"], means["bn"]
    return own_sample(
        evidence, GRADIENT_SHIFT.name, plain / bn, f"With BN: {bn.mean():.3g}. Without: {plain.mean():.3g}."
    )


@figure("noise", "BN with the shift put back: its speed against its drift.", needs=_WITH_NOISE)
def noise_figure(found: Found, options: PlotOptions) -> Drawn:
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
        drift.plot(list(map(median_drift, runs)), steps, marker, color=line["color"], markersize=4, gid=label)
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
        "A mark is one seed. If less drift were the cause of BN's speed, the circles would rise to meet the squares.",
    )


CLAIMS: list[Claim] = [
    Claim(
        "shift-is-cause",
        "title, 2",
        "BN is fast because it lessens the shift: put the shift back, as noise after BN, and the gain goes.",
        Test(
            "The share of BN's gain in log steps that is lost, once noise has brought back the drift without BN",
            _gain_lost_at_equal_drift,
            "percent",
            0.5,
            _WITH_NOISE,
        ),
        controls=[
            Test(
                "The same with noise that drifts slowly, from one draw to the next over 1,000 steps",
                partial(_gain_lost_at_equal_drift, every=SLOW),
                "percent",
                0.5,
                [FIG1_PLAIN, SLOW_NOISE],
                short_name="slow noise",
            ),
            *(
                test
                for noise in (0.5, 1)
                for test in (
                    Test(f"Noise of {noise}: relative drift / without BN", partial(_drift_put_back, noise), "ratio", 1),
                    Test(
                        f"Noise of {noise}: the share of the gain that is lost",
                        partial(_gain_lost, noise),
                        "percent",
                        0.5,
                    ),
                )
            ),
            Test(
                "Noise of 0.5: final accuracy minus without BN",
                lambda evidence: gain(noise_series(evidence, 0.5)[::2], final_accuracy),
                "points",
                None,
            ),
            Test(
                "Santurkar et al. (2018): how far a layer's gradient moves when the layers below are updated, "
                "without BN / with BN",
                partial(_gradient_shift, "distance"),
                "ratio",
                1,
                [GRADIENT_SHIFT],
            ),
            Test(
                "The same for how far it turns, as 1 - cosine",
                partial(_gradient_shift, "turn"),
                "ratio",
                1,
                [GRADIENT_SHIFT],
            ),
        ],
        figures=[noise_figure],
    ),
]
