"""The kinds of comparison that several claims make."""

import itertools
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
from bnrepro.runs.evidence import Evidence, NotRun, Sample, Undecided, measured_value, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Result, Run, read_activations_of
from bnrepro.text import counted, first_few

HELD_OUT = 10_000  # of MNIST's training images, on which rates are chosen
TRAINS = 0.95  # the final accuracy from which a run counts as having trained


def per_seed(groups: Sequence[Group], value: Callable[[Run], object], usable: Callable[[Run], object] = bool) -> Sample:
    """Take a value from each run, as [seed, group], for the caller to reduce to one measure a seed.

    A seed counts only if its run is complete and `usable` in every group.
    """
    seeds, notes = paired(groups, usable)
    rows = []
    for runs in seeds:
        rows.append([value(run) for run in runs])
    return Sample(np.array(rows, dtype=float), groups, notes=notes)


def alone(groups: Sequence[Group], value: Callable[[Run], object], usable: Callable[[Run], object] = bool) -> Sample:
    """Take a value from each seed of a single group, which is compared with nothing."""
    sample = per_seed(groups, value, usable)
    return replace(sample, values=sample.values.ravel())


def require_learning(groups: Sequence[Group]) -> None:
    """Raise Undecided if the first group, the baseline, ends no better than guessing. A lead over it says nothing."""
    seeds, _notes = paired(groups)
    baseline_runs = [runs[0] for runs in seeds]
    median_accuracy = float(np.median([final_accuracy(run) for run in baseline_runs]))
    if not beats_guessing(median_accuracy, baseline_runs[0]):
        raise Undecided(f"{groups[0].label} learned too little to compare with: it is no better than guessing.")


def gain(groups: Sequence[Group], accuracy: Callable[[Run], float], usable: Callable[[Run], object] = bool) -> Sample:
    """Return the second group's accuracy minus the first's, for each seed. The first must have learned something."""
    sample = difference(groups, accuracy, usable)
    require_learning(groups)
    return sample


def difference(
    groups: Sequence[Group], value: Callable[[Run], float], usable: Callable[[Run], object] = bool
) -> Sample:
    """Return the second group's value minus the first's, for each seed. It suits a claim about failing to learn."""
    sample = per_seed(groups, value, usable)
    first, second = sample.values.T
    sample.values = second - first
    sample.ours = f"{groups[1].label}: {second.mean():.2%}. {groups[0].label}: {first.mean():.2%}."
    return sample


def ratio(groups: Sequence[Group], value: Callable[[Run], float], usable: Callable[[Run], object] = bool) -> Sample:
    """Return the first group's value divided by the second's, for each seed."""
    sample = per_seed(groups, value, usable)
    first, second = sample.values.T
    with np.errstate(all="ignore"):
        sample.values = first / second
    sample.ours = f"{groups[1].label}: {second.mean():.3g}. {groups[0].label}: {first.mean():.3g}."
    return sample


def has_activations(run: Run) -> bool:
    """Say whether the run logged its activations, and did not diverge."""
    return not run.diverged and len(run.activations) > 0


def has_gradients(run: Run) -> bool:
    return len(run.gradients) > 0


def read_activations(groups: Sequence[Group]) -> None:
    """Read the activations of all the groups' runs together, which is faster than one by one."""
    read_activations_of(itertools.chain.from_iterable(group.runs for group in groups))


def drift_ratio(groups: Sequence[Group], kind: str = "relative", start: float = EARLY) -> Sample:
    """Return the first group's drift divided by the second's, from the share `start` of training on."""
    read_activations(groups)
    seeds, _notes = paired(groups, has_activations)
    for runs in seeds:
        logged_steps = {tuple(run.activations["step"].unique()) for run in runs}
        if len(logged_steps) > 1:
            raise Undecided(f"{runs[0].name} and {runs[1].name} logged their activations at different steps.")
    for group in groups:
        require_learning([group])
    return ratio(groups, partial(median_drift, kind=kind, start=start), has_activations)


def extra_drop_with_bn(sample: Sample) -> Sample:
    """Return how much further accuracy drops with BN than without, from a usual condition to a hard one.

    The sample has four accuracies a seed: the usual and the hard one without BN, and then both with BN.
    """
    require_learning(sample.groups)
    usual_without_bn, hard_without_bn, usual_with_bn, hard_with_bn = sample.values.reshape(-1, 4).T
    drop_without_bn = usual_without_bn - hard_without_bn
    drop_with_bn = usual_with_bn - hard_with_bn
    sample.values = drop_with_bn - drop_without_bn
    sample.ours = (
        f"The drop is {100 * drop_with_bn.mean():.2f} points with BN and {100 * drop_without_bn.mean():.2f} without."
    )
    return sample


def standalone_result(found: Found, experiment: str) -> Result:
    """Return the saved result of an experiment that trains its own networks.

    One on MNIST comes before those on other data. Copies that disagree are refused.
    """
    results = [result for result in found.results if result.record.experiment == experiment and result.findings]
    if not results:
        raise NotRun
    on_mnist = [result for result in results if result.record.data.fingerprint == MNIST_FINGERPRINT]
    first, *others = on_mnist if on_mnist else results
    for other in others:
        if findings_disagree(first, other):
            raise conflict(first, other)
    return first


def standalone_log(found: Found, experiment: str) -> pd.DataFrame:
    """Return the findings of an experiment that trains its own networks.

    The table is indexed by (network, seed, step), and has a column for each quantity.
    """
    return _findings_as_table(standalone_result(found, experiment))


@lru_cache(maxsize=8)  # a claim and its controls ask for the same log many times
def _findings_as_table(result: Result) -> pd.DataFrame:
    log = pd.DataFrame(result.findings)
    log[["network", "seed"]] = log["condition"].str.extract(r"(\S+) seed=(\d+)")
    return log.pivot_table(values="value", index=["network", "seed", "step"], columns="quantity")


def standalone_sample(evidence: Evidence, experiment: str, values: ArrayLike, ours: str = "") -> Sample:
    """Make a sample from the values of an experiment that trains its own networks, and so has no groups of runs."""
    data = standalone_result(evidence.found, experiment).record.data.name
    return Sample(np.asarray(values), ours=ours, data=data)


def describe_standalone(found: Found, experiment: str) -> str:
    """Return a caption's sentences on the data and the seeds of an experiment that trains its own networks."""
    data = standalone_result(found, experiment).record.data.name
    seeds = standalone_log(found, experiment).index.unique("seed")
    return f"{data}, the plain preset. Lines are means of {counted(len(seeds), 'seed')}, and bands their range."


def steps_needed(groups: Sequence[Group]) -> Sample:
    """Return each run's steps to the target that the first group sets, as [seed, group]."""
    seeds, notes = paired(groups)
    baseline_runs = [runs[0] for runs in seeds]
    target = fair_target(baseline_runs)
    rows = []
    missed = []
    for runs in seeds:
        crossings = [steps_to_target(run, target) for run in runs]
        rows.append([crossing.steps for crossing in crossings])
        missed += [run.name for run, crossing in zip(runs, crossings, strict=True) if crossing.missed]
    steps = np.array(rows, dtype=float)
    if (steps == 0).any() or not beats_guessing(target, baseline_runs[0]):
        raise Undecided(f"{groups[0].label} learned too little to set a target: it is no better than guessing.")
    if missed:
        notes.append(f"Missed the target, and so counted at their last step: {first_few(missed)}.")
    geometric_means = np.exp(np.log(steps).mean(axis=0))
    listed = "; ".join(f"{group.label} {count:,.0f}" for group, count in zip(groups, geometric_means, strict=True))
    return Sample(steps, groups, f"Steps to {target:.1%} (geometric mean): {listed}.", notes)


def measured(groups: Sequence[Group], experiment: str, quantity: str, conditions: Sequence[str] = ("",)) -> Sample:
    """Return what an experiment found in each run, as [seed, group, condition]."""

    def values(run: Run) -> list[float | None]:
        return [measured_value(run, experiment, quantity, condition) for condition in conditions]

    return per_seed(groups, values, usable=lambda run: None not in values(run))


def accuracies(evidence: Evidence, setting: str, values: tuple[float, ...], **fixed: Any) -> Sample:
    """Return the final accuracy at each value of a setting, as [seed, without and with BN, value]."""
    wanted = [{"bn": bn, setting: value, **fixed} for bn, value in itertools.product((False, True), values)]
    sample = per_seed(evidence.groups_at(*wanted), final_accuracy)
    sample.values = sample.values.reshape(-1, 2, len(values))
    return sample


def at_best_rates(evidence: Evidence, networks: Sequence[Mapping[str, Any]], rates: Sequence[float]) -> list[Group]:
    """Return each network's group at its best rate. Held-out training images choose it, and never the test images."""
    trials = [{**network, "lr": lr, "holdout": HELD_OUT} for network, lr in itertools.product(networks, rates)]
    trial_accuracies = per_seed(evidence.groups_at(*trials), final_accuracy).values
    by_network_and_rate = trial_accuracies.mean(axis=0).reshape(len(networks), len(rates))
    winners = []
    for network, by_rate in zip(networks, by_network_and_rate, strict=True):
        winners.append({**network, "lr": rates[by_rate.argmax()], "holdout": 0})
    return evidence.groups_at(*winners)
