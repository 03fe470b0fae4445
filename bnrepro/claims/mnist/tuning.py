"""Both sides tuned: each network's best learning rate and initial scale, chosen on held-out training images.

A network is tuned for what is compared: for its steps to the target, or for its final accuracy.
"""

import itertools
from collections.abc import Sequence
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

from bnrepro.claims.measures import HELD_OUT
from bnrepro.claims.method.rates import RATES
from bnrepro.runs.curves import fair_target, final_accuracy, steps_to_target
from bnrepro.runs.evidence import Evidence, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run
from bnrepro.sweeps.grid import Sweep


class Network(NamedTuple):
    """Figure 1's network, with all of BN, a part of it, or none."""

    title: str
    norm: str
    init: str = "gaussian"

    @property
    def settings(self) -> dict[str, Any]:
        return {"norm": self.norm, "init": self.init}


class Tuning(NamedTuple):
    """The two settings that are tuned."""

    lr: float
    init_std: float


WITHOUT_BN = Network("No normalization", "none")
FROM_DATA = Network("--init data", "none", init="data")
CENTRE = Network("--norm centre", "centre")
SCALE = Network("--norm scale", "scale")
FIXED = Network("--norm fixed", "fixed")
WITH_BN = Network("BN", "batch")
NETWORKS = (WITHOUT_BN, FROM_DATA, CENTRE, SCALE, FIXED, WITH_BN)

_SCALES = (0.01, 0.03, 0.1, 0.3, 1)
_TRIAL_SEEDS = (100, 101)  # no final run has them, so their luck does not count

Choices = Sequence[tuple[Network, Tuning]]


def _all_choices(networks: Sequence[Network], rates: Sequence[float]) -> Choices:
    choices = []
    for network in networks:
        scales = [0.1] if network is FROM_DATA else _SCALES  # which undoes any scale
        choices += [(network, Tuning(lr, scale)) for lr, scale in itertools.product(rates, scales)]
    return choices


def _cases(choices: Choices) -> list[dict[str, Any]]:
    return [network.settings | tuning._asdict() for network, tuning in choices]


def _sweep(name: str, purpose: str, choices: Choices, seeds: Sequence[int], **settings: Any) -> Sweep:
    return Sweep(name, purpose, {"preset": "plain", **settings}, {"seed": seeds}, cases=_cases(choices))


_SPEED_CHOICES = _all_choices(NETWORKS, RATES)
_ACCURACY_CHOICES = _all_choices([WITHOUT_BN, WITH_BN], rates=(0.3, 1, 3, 10, 30))
SPEED_TRIALS: Sweep = _sweep(
    "speed-trials",
    "Which rate and initial scale are fastest, for BN and for each part of it? On held-out images.",
    _SPEED_CHOICES,
    _TRIAL_SEEDS,
    holdout=HELD_OUT,
    steps=10_000,
    eval_every=250,
)
ACCURACY_TRIALS: Sweep = _sweep(
    "accuracy-trials",
    "Which rate and initial scale end highest, without BN and with? On held-out images.",
    _ACCURACY_CHOICES,
    _TRIAL_SEEDS,
    holdout=HELD_OUT,
    eval_every=2500,
)

# What those trials chose. No winner lies at an edge of what was tried.
FASTEST = {
    WITHOUT_BN: Tuning(lr=3, init_std=0.1),
    FROM_DATA: Tuning(lr=1, init_std=0.1),
    CENTRE: Tuning(lr=3, init_std=0.1),
    SCALE: Tuning(lr=0.3, init_std=0.03),
    FIXED: Tuning(lr=0.1, init_std=0.03),
    WITH_BN: Tuning(lr=3, init_std=0.1),
}
MOST_ACCURATE = {WITHOUT_BN: Tuning(lr=1, init_std=0.1), WITH_BN: Tuning(lr=1, init_std=0.1)}
TUNED_FOR_SPEED: Sweep = _sweep(
    "tuned-for-speed",
    "BN and each part of it, at the rate and initial scale that were fastest in speed-trials.",
    list(FASTEST.items()),
    seeds=range(10),
    steps=10_000,
    eval_every=100,  # since they need few steps
)
TUNED_FOR_ACCURACY: Sweep = _sweep(
    "tuned-for-accuracy",
    "Without BN and with, at the rate and initial scale that ended highest in accuracy-trials.",
    list(MOST_ACCURATE.items()),
    seeds=range(5, 15),  # learning-rate has the first five
)
PARTS: Sweep = Sweep(
    "parts",
    "Figure 1's network with a part of BN, on the seeds of fig1.",
    {},
    {"seed": range(10)},
    cases=[network.settings for network in (FROM_DATA, CENTRE, SCALE, FIXED)],
)


def at_default_preset(evidence: Evidence, networks: Sequence[Network]) -> list[Group]:
    """Return each network's group at the default rate and initial scale."""
    return evidence.groups_at(*[network.settings for network in networks], plain=False)


def fastest(evidence: Evidence, networks: Sequence[Network] = (WITHOUT_BN, WITH_BN)) -> list[Group]:
    """Return these networks' final runs, each tuned for its steps to the target."""
    return _groups_of(TUNED_FOR_SPEED, evidence, [(network, FASTEST[network]) for network in networks])


def most_accurate(evidence: Evidence) -> list[Group]:
    """Return the final runs without BN and with, each tuned for its final accuracy."""
    return _groups_of(TUNED_FOR_ACCURACY, evidence, list(MOST_ACCURATE.items()))


def _groups_of(sweep: Sweep, evidence: Evidence, choices: Choices) -> list[Group]:
    """Return the group of each of these choices, with the settings that the sweep's runs share, at any length."""
    shared = {key: value for key, value in sweep.settings.items() if key not in ("preset", "steps")}
    return evidence.groups_at(*[{"holdout": 0, **shared, **case} for case in _cases(choices)])


def trial_runs(sweep: Sweep, evidence: Evidence) -> dict[Network, dict[Tuning, list[Run]]]:
    """Return the runs of SPEED_TRIALS or ACCURACY_TRIALS, by network and by what was tried."""
    choices = _SPEED_CHOICES if sweep is SPEED_TRIALS else _ACCURACY_CHOICES
    seeds, _notes = paired(_groups_of(sweep, evidence, choices))
    trials: dict[Network, dict[Tuning, list[Run]]] = {}
    for (network, tuning), runs in zip(choices, zip(*seeds, strict=True), strict=True):
        trials.setdefault(network, {})[tuning] = list(runs)
    return trials


def choose_fastest(evidence: Evidence) -> dict[Network, Tuning]:
    """Return each network's trial with the fewest steps. The most accurate trial without BN sets the target."""
    trials = trial_runs(SPEED_TRIALS, evidence)
    target = max(fair_target(runs) for runs in trials[WITHOUT_BN].values())

    def slowness(runs: Sequence[Run]) -> tuple[float, float]:
        steps = geometric_mean(steps_to_target(run, target).steps for run in runs)
        return steps, -mean(map(final_accuracy, runs))  # in a tie, the more accurate wins

    return {network: min(tried, key=lambda tuning: slowness(tried[tuning])) for network, tried in trials.items()}


def choose_most_accurate(evidence: Evidence) -> dict[Network, Tuning]:
    """Return the trials that end highest, without BN and with."""
    winners = {}
    for network, tried in trial_runs(ACCURACY_TRIALS, evidence).items():
        accuracies = {tuning: mean(map(final_accuracy, runs)) for tuning, runs in tried.items()}
        winners[network] = max(accuracies, key=accuracies.__getitem__)
    return winners
