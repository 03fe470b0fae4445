"""Both sides tuned: each network's best learning rate and initial scale, chosen on held-out training images.

A network is tuned for what is compared: for its steps to the target, or for its final accuracy.
"""

import itertools
from collections.abc import Mapping, Sequence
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
_FOR_SPEED = {"steps": 10_000, "eval_every": 100}  # tuned networks need few steps, so they are evaluated often

Choices = Sequence[tuple[Network, Tuning]]


def _all_choices(networks: Sequence[Network], rates: Sequence[float]) -> Choices:
    choices = []
    for network in networks:
        scales = [0.1] if network is FROM_DATA else _SCALES  # which undoes any scale
        choices += [(network, Tuning(lr, scale)) for lr, scale in itertools.product(rates, scales)]
    return choices


def _sweep(name: str, purpose: str, choices: Choices, seeds: Sequence[int], **settings: Any) -> Sweep:
    cases = [network.settings | tuning._asdict() for network, tuning in choices]
    return Sweep(name, purpose, {"preset": "plain", **settings}, {"seed": seeds}, cases=cases)


_SPEED_CHOICES = _all_choices(NETWORKS, RATES)
_ACCURACY_CHOICES = _all_choices([WITHOUT_BN, WITH_BN], rates=(0.3, 1, 3, 10, 30))
SPEED_TRIALS = _sweep(
    "speed-trials",
    "Which rate and initial scale are fastest, for BN and for each part of it? On held-out images.",
    _SPEED_CHOICES,
    _TRIAL_SEEDS,
    holdout=HELD_OUT,
    steps=10_000,
    eval_every=250,
)
ACCURACY_TRIALS = _sweep(
    "accuracy-trials",
    "Which rate and initial scale end highest, without BN and with? On held-out images.",
    _ACCURACY_CHOICES,
    _TRIAL_SEEDS,
    holdout=HELD_OUT,
    eval_every=2500,
)


def groups_of(sweep: Sweep, evidence: Evidence, cases: Sequence[Mapping[str, Any]]) -> list[Group]:
    """Return the group of each of these cases, with the settings that the sweep's runs share."""
    shared = {key: value for key, value in sweep.settings.items() if key != "preset"}
    return evidence.groups_at(*[{"holdout": 0, **shared, **case} for case in cases])


def trial_runs(sweep: Sweep, evidence: Evidence) -> dict[Network, dict[Tuning, list[Run]]]:
    """Return the runs of SPEED_TRIALS or ACCURACY_TRIALS, by network and by what was tried."""
    choices = _SPEED_CHOICES if sweep is SPEED_TRIALS else _ACCURACY_CHOICES
    seeds, _notes = paired(groups_of(sweep, evidence, sweep.cases))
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


def fastest(evidence: Evidence, networks: Sequence[Network]) -> list[Group]:
    """Return each network's final runs, at the settings that were fastest in the trials."""
    winners = choose_fastest(evidence)
    cases = [{"holdout": 0, **_FOR_SPEED, **network.settings, **winners[network]._asdict()} for network in networks]
    return evidence.groups_at(*cases)
