"""The kinds of comparison that several claims make."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.runs.copies import conflict, findings_disagree
from bnrepro.runs.curves import beats_guessing, fair_target, final_accuracy, steps_to_target
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import EARLY, median_drift
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided, finding, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Result, Run, read_activations_of
from bnrepro.text import counted, first_few

HELD_OUT = 10_000  # of MNIST's training images, on which rates are chosen
TRAINS = 0.95  # the final accuracy from which a run counts as having trained


def per_seed(groups: Sequence[Group], value: Callable[[Run], object], usable: Callable[[Run], object] = bool) -> Sample:
    """`values` is [seed, group], for the caller to reduce to one measure a seed."""
    seeds, notes = paired(groups, usable)
    return Sample(np.array([[value(run) for run in runs] for runs in seeds], dtype=float), groups, notes=notes)


def alone(groups: Sequence[Group], value: Callable[[Run], object], usable: Callable[[Run], object] = bool) -> Sample:
    """The one group's own values."""
    sample = per_seed(groups, value, usable)
    return replace(sample, values=sample.values.ravel())


def gain(groups: Sequence[Group], accuracy: Callable[[Run], float], usable: Callable[[Run], object] = bool) -> Sample:
    """The second group's accuracy minus the first's."""
    sample = per_seed(groups, accuracy, usable)
    first, second = sample.values.T
    sample.values = second - first
    sample.ours = f"{groups[1].label}: {second.mean():.2%}. {groups[0].label}: {first.mean():.2%}."
    return sample


def ratio(groups: Sequence[Group], value: Callable[[Run], float], usable: Callable[[Run], object] = bool) -> Sample:
    """The first group's value divided by the second's."""
    sample = per_seed(groups, value, usable)
    first, second = sample.values.T
    with np.errstate(all="ignore"):
        sample.values = first / second
    sample.ours = f"{groups[1].label}: {second.mean():.3g}. {groups[0].label}: {first.mean():.3g}."
    return sample


def has_activations(run: Run) -> bool:
    return not run.diverged and len(run.activations) > 0


def drift_ratio(groups: Sequence[Group], kind: str = "relative", start: float = EARLY) -> Sample:
    """The first group's drift divided by the second's."""
    read_activations_of(run for group in groups for run in group.runs)
    for runs in paired(groups, has_activations)[0]:
        if len({tuple(run.activations["step"].unique()) for run in runs}) > 1:
            raise Undecided(f"{runs[0].name} and {runs[1].name} logged their activations at different steps.")
    return ratio(groups, partial(median_drift, kind=kind, start=start), has_activations)


def difference_in_drops(sample: Sample, names: tuple[str, str]) -> Sample:
    """Of four groups, the drop from the third to the fourth minus that from the first to the second."""
    first, second = -np.diff(sample.values.reshape(-1, 2, 2), axis=2)[..., 0].T
    sample.values = second - first
    sample.ours = f"The drop is {100 * second.mean():.2f} points {names[1]} and {100 * first.mean():.2f} {names[0]}."
    return sample


def standalone_result(found: Found, experiment: str) -> Result:
    """Of an experiment that trains its own networks."""
    results = [result for result in found.results if result.record.experiment == experiment and result.findings]
    if not results:
        raise NotRun
    on_mnist = [result for result in results if result.record.data.fingerprint == MNIST_FINGERPRINT]
    first, *others = on_mnist or results
    for other in others:
        if findings_disagree(first, other):
            raise conflict(first, other)
    return first


def standalone_log(found: Found, experiment: str) -> pd.DataFrame:
    """Indexed by (network, seed, step), with a column for each quantity."""
    return _by_network(standalone_result(found, experiment))


@lru_cache(maxsize=8)  # a claim and its controls ask for the same log many times
def _by_network(result: Result) -> pd.DataFrame:
    log = pd.DataFrame(result.findings)
    log[["network", "seed"]] = log["condition"].str.extract(r"(\S+) seed=(\d+)")
    return log.pivot_table("value", ["network", "seed", "step"], "quantity")


def own_sample(evidence: Evidence, experiment: str, values: ArrayLike, ours: str = "") -> Sample:
    """Of an experiment that trains its own networks, which on MNIST have the plain preset."""
    return Sample(np.asarray(values), ours=ours, data=standalone_result(evidence.found, experiment).record.data.name)


def describe_own(found: Found, experiment: str) -> str:
    data, seeds = (
        standalone_result(found, experiment).record.data.name,
        standalone_log(found, experiment).index.unique("seed"),
    )
    return f"{data}, the plain preset. Lines are means of {counted(len(seeds), 'seed')}, and bands their range."


def steps_needed(groups: Sequence[Group], target: float | None = None) -> tuple[Sample, np.ndarray]:
    """Steps to the target, or else the first group's, as [seed, group], and which of those runs missed it."""
    seeds, notes = paired(groups)
    target = target or fair_target([runs[0] for runs in seeds])
    crossings = np.array([[steps_to_target(run, target) for run in runs] for runs in seeds])
    steps, missed = crossings[..., 0], crossings[..., 1].astype(bool)
    if not (steps.all() and beats_guessing(target, seeds[0][0])):
        raise Undecided(f"{groups[0].label} learned too little to set a target: it is no better than guessing.")
    if missed.any():
        names = [seeds[seed][group].name for seed, group in np.argwhere(missed)]
        notes.append(f"Missed the target, and so counted at their last step: {first_few(names)}.")
    typical = np.exp(np.log(steps).mean(axis=0))
    listed = "; ".join(f"{group.label} {count:,.0f}" for group, count in zip(groups, typical, strict=True))
    return Sample(steps, groups, f"Steps to {target:.1%} (geometric mean): {listed}.", notes), missed


def measured(groups: Sequence[Group], experiment: str, quantity: str, conditions: Sequence[str] = ("",)) -> Sample:
    """What an experiment found in each run, as [seed, group, condition]."""

    def values(run: Run) -> list[float | None]:
        return [finding(run, experiment, quantity, condition) for condition in conditions]

    return per_seed(groups, values, usable=lambda run: None not in values(run))


def accuracies(evidence: Evidence, setting: str, values: tuple[float, ...], **fixed: Any) -> Sample:
    """Final accuracy as [seed, without and with BN, value of the setting]."""
    wanted = [{"bn": bn, setting: value, **fixed} for bn in (False, True) for value in values]
    sample = per_seed(evidence.groups_at(*wanted), final_accuracy)
    sample.values = sample.values.reshape(-1, 2, len(values))
    return sample


def at_best_rates(evidence: Evidence, networks: Sequence[Mapping[str, Any]], rates: Sequence[float]) -> list[Group]:
    """Each network at the rate that is best for it on held-out training images. The test images play no part."""
    tried = evidence.groups_at(*({**network, "lr": lr, "holdout": HELD_OUT} for network in networks for lr in rates))
    best = per_seed(tried, final_accuracy).values.mean(axis=0).reshape(len(networks), -1).argmax(axis=1)
    return evidence.groups_at(
        *({**network, "lr": rates[n], "holdout": 0} for network, n in zip(networks, best, strict=True))
    )


def has_gradients(run: Run) -> bool:
    return len(run.gradients) > 0
