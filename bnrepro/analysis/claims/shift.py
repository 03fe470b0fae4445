"""The explanation that gives the paper its title, put to the two tests of Santurkar et al. (2018, arXiv:1805.11604)."""

from functools import partial

import numpy as np

from bnrepro.analysis.claims.measures import (
    FIG1_PLAIN,
    drift_ratio,
    gain,
    has_activations,
    per_seed,
    standalone_log,
    standalone_result,
    steps_needed,
)
from bnrepro.analysis.curves import final_accuracy
from bnrepro.analysis.drift import median_drift
from bnrepro.analysis.evidence import Evidence, NotRun, Sample, Undecided
from bnrepro.analysis.groups import Group
from bnrepro.analysis.verdicts import Claim, Test

_NOISE_SWEEP, _GRADIENT_SHIFT = [FIG1_PLAIN, "bnrepro sweep noise"], ["bnrepro experiment gradient-shift"]


def noise_series(evidence: Evidence, *levels: float) -> list[Group]:
    """Without BN, with BN, and with BN and each level of noise: those given, or all that were run."""
    levels = levels or tuple(sorted({group.facts.get("noise", 0) for group in evidence.groups} - {0}))
    if not levels:
        raise NotRun
    return evidence.groups_at({"bn": False, "noise": 0}, *({"bn": True, "noise": level} for level in (0, *levels)))


def gain_and_drift(groups: list[Group]) -> tuple[Sample, np.ndarray]:
    """Steps to the target, and relative drift, each as [seed, group]."""
    steps, _ = steps_needed(groups)
    drift = per_seed(groups, median_drift, has_activations).values
    if drift.shape != steps.values.shape:
        raise Undecided("Some of the runs with noise diverged, or lack their activations.csv.")
    return steps, drift


def _gain_lost_at_equal_drift(evidence: Evidence) -> Sample:
    """Each seed's steps are interpolated, on logarithmic scales, to the noise that brings back the drift without BN."""
    sample, drift = gain_and_drift(groups := noise_series(evidence))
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
    data = standalone_result(evidence.found, "gradient-shift").record.data.name
    return Sample(np.asarray(plain / bn), ours=f"With BN: {bn.mean():.3g}. Without: {plain.mean():.3g}.", data=data)


CLAIMS = [
    Claim(
        "shift-is-cause",
        "title, 2",
        "The gain comes from that stability: put the shift back, as noise after BN, and the gain goes.",
        Test(
            "The share of BN's gain in log steps that is lost, once noise has brought back the drift without BN",
            _gain_lost_at_equal_drift,
            "percent",
            0.5,
            _NOISE_SWEEP,
        ),
        controls=[
            *(
                test
                for noise in (0.5, 1)
                for test in (
                    Test(
                        f"Noise of {noise}: relative drift / without BN",
                        partial(_drift_put_back, noise),
                        "ratio",
                        1,
                        _NOISE_SWEEP,
                    ),
                    Test(
                        f"Noise of {noise}: the share of the gain that is lost",
                        partial(_gain_lost, noise),
                        "percent",
                        0.5,
                        _NOISE_SWEEP,
                    ),
                )
            ),
            Test(
                "Noise of 0.5: final accuracy minus without BN",
                lambda evidence: gain(noise_series(evidence, 0.5)[::2], final_accuracy),
                "points",
                None,
                _NOISE_SWEEP,
            ),
            Test(
                "Santurkar et al. (2018): how far a layer's gradient moves when the layers below are updated, "
                "without BN / with BN",
                partial(_gradient_shift, "distance"),
                "ratio",
                1,
                _GRADIENT_SHIFT,
            ),
            Test(
                "The same for how far it turns, as 1 - cosine",
                partial(_gradient_shift, "turn"),
                "ratio",
                1,
                _GRADIENT_SHIFT,
            ),
        ],
        figure="noise",
    ),
]
