"""Our own claim, that late gradients widen BN's lead. docs/inception.md has the protocol."""

from statistics import geometric_mean

import numpy as np

from bnrepro.claims.inception.staleness import StalenessSetup, common_target, find_setups, staleness_figure
from bnrepro.claims.inception.sweeps import STALE_9, STALE_CONTROL, STALEST
from bnrepro.claims.measures import per_seed
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.evidence import Evidence, NotRun, Sample
from bnrepro.runs.groups import Group
from bnrepro.runs.speed_up import speed_up


def _pair(setups: list[StalenessSetup], staleness: int, is_control: bool = False) -> tuple[Group, Group]:
    """Return a setup's Inception and its BN-x5."""
    for setup in setups:
        if (setup.staleness, setup.is_control) == (staleness, is_control) and "bn-x5" in setup.groups:
            return setup.inception, setup.groups["bn-x5"]
    raise NotRun


def lead_with_late_gradients(evidence: Evidence) -> Sample:
    """Return Inception's steps divided by BN-x5's, as `plot staleness` has them at the highest staleness."""
    groups = evidence.narrowed(command=InceptionSettings.command).groups
    setups = find_setups(groups)
    inception, bn_x5 = _pair(setups, STALEST)
    target = common_target(groups, setups)
    return speed_up(inception, bn_x5, target.accuracy).as_sample()


def _lead_over_control(evidence: Evidence) -> Sample:
    """Return BN-x5's lead with late gradients, divided by its lead in the control, seed by seed."""
    groups = evidence.narrowed(command=InceptionSettings.command).groups
    setups = find_setups(groups)
    late_pair = _pair(setups, STALEST)
    control_pair = _pair(setups, 0, is_control=True)
    sample = per_seed([*late_pair, *control_pair], best_accuracy)
    target = common_target(groups, setups).accuracy

    # Only the late Inception's miss is the baseline's. A miss of the control's Inception would flatter the claim.
    best_accuracies = sample.values
    if best_accuracies[:, 1:].min() < target:
        sample.counts_a_miss = True
        missed = f"A run misses {target:.1%}"
        target = float(best_accuracies.min())
        sample.notes.append(f"{missed}, so this is to {target:.1%}, the highest target that every run reaches.")

    late = speed_up(*late_pair, target)
    control = speed_up(*control_pair, target)
    late_ratios = late.ratios[np.isin(late.seeds, control.seeds)]
    control_ratios = control.ratios[np.isin(control.seeds, late.seeds)]
    sample.values = late_ratios / control_ratios
    sample.notes += late.notes_on_misses + control.notes_on_misses
    sample.ours = (
        f"To {target:.1%}, BN-x5's lead is {geometric_mean(late_ratios):.1f}x with late gradients, "
        f"and {geometric_mean(control_ratios):.1f}x in the control."
    )
    return sample


CLAIMS: list[Claim] = [
    Claim(
        id="asynchrony",
        section="4.2",
        says="BN-x5's lead is larger when gradients come late.",
        test=Test(
            f"BN-x5's lead at a staleness of {STALEST} / its lead at 0, with the same rates and schedules",
            _lead_over_control,
            scale="ratio",
            effect=1,
            needs=[STALE_9, STALE_CONTROL],
        ),
        figures=[staleness_figure],
        is_papers_result=False,
    ),
]
