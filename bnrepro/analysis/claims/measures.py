"""The kinds of comparison that several claims make."""

from collections.abc import Callable, Sequence

import numpy as np

from bnrepro.analysis.curves import fair_target, steps_to_target
from bnrepro.analysis.discovery import some
from bnrepro.analysis.evidence import Sample, Undecided, finding, paired
from bnrepro.analysis.groups import Group
from bnrepro.analysis.run import Run

FIG1 = "bnrepro sweep fig1"


def per_seed(groups: Sequence[Group], value: Callable[[Run], float], usable: Callable[[Run], object] = bool) -> Sample:
    """`values` is [seed, group], for the caller to reduce to one measure a seed."""
    seeds, notes = paired(groups, usable)
    return Sample(np.array([[value(run) for run in runs] for runs in seeds], dtype=float), groups, notes=notes)


def gain(groups: Sequence[Group], accuracy: Callable[[Run], float]) -> Sample:
    """The second group's accuracy minus the first's."""
    sample = per_seed(groups, accuracy)
    first, second = sample.values.T
    sample.values = second - first
    sample.ours = f"{groups[1].label}: {second.mean():.2%}. {groups[0].label}: {first.mean():.2%}."
    return sample


def steps_needed(groups: Sequence[Group]) -> tuple[Sample, np.ndarray]:
    """Steps to the first group's target as [seed, group], and which of those runs missed it."""
    seeds, notes = paired(groups)
    target = fair_target([runs[0] for runs in seeds])
    crossings = np.array([[steps_to_target(run, target) for run in runs] for runs in seeds])
    steps, missed = crossings[..., 0], crossings[..., 1].astype(bool)
    if not steps.all():
        raise Undecided(f"{groups[0].label} learned too little to set a target: an untrained network meets it.")
    if missed.any():
        names = [seeds[seed][group].name for seed, group in np.argwhere(missed)]
        notes.append(f"Missed the target, and so counted at their last step: {some(names)}.")
    typical = np.exp(np.log(steps).mean(axis=0))
    listed = "; ".join(f"{group.label} {count:,.0f}" for group, count in zip(groups, typical, strict=True))
    return Sample(steps, groups, f"Steps to {target:.1%} (geometric mean): {listed}.", notes), missed


def speed_up(groups: Sequence[Group]) -> Sample:
    """The first group's steps to its own target, over the second's."""
    sample, missed = steps_needed(groups)
    sample.values, sample.flattered = sample.values[:, 0] / sample.values[:, 1], bool(missed[:, 1].any())
    return sample


def measured(groups: Sequence[Group], experiment: str, quantity: str, conditions: Sequence[str] = ("",)) -> Sample:
    """What an experiment found in each run, as [seed, group, condition]."""

    def values(run: Run) -> list[float | None]:
        return [finding(run, experiment, quantity, condition) for condition in conditions]

    seeds, notes = paired(groups, usable=lambda run: None not in values(run))
    return Sample(np.array([[values(run) for run in runs] for runs in seeds], dtype=float), groups, notes=notes)
