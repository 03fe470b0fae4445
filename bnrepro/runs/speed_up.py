"""The one estimator of how many times fewer steps a network needs than its baseline.

Each seed's steps to the target are read off the running median of three evaluations. The speed-up is the geometric
mean of the seeds' ratios, and its interval is the t-interval of their logarithms.
"""

from dataclasses import dataclass
from statistics import geometric_mean, median

import numpy as np

from bnrepro.runs.curves import beats_guessing, best_accuracy, fair_target, steps_to_target
from bnrepro.runs.evidence import Sample, Undecided, paired
from bnrepro.runs.groups import Group
from bnrepro.runs.intervals import RatioEstimate, ratio_with_interval
from bnrepro.text import counted


@dataclass(frozen=True)
class SpeedUp:
    """The steps that a baseline and a contender take to one target, seed by seed."""

    baseline: Group
    contender: Group
    target: float  # lower than the one asked for, if the contender missed that
    seeds: list[int]  # that both have
    baseline_steps: np.ndarray  # for each of the seeds
    contender_steps: np.ndarray
    baseline_misses: int  # of `target`. They count at their last step
    contender_misses: int  # of the target that was asked for
    notes_on_seeds: list[str]  # those that are left out, or diverged
    notes_on_misses: list[str]

    @property
    def ratios(self) -> np.ndarray:
        """Each seed's speed-up."""
        return self.baseline_steps / self.contender_steps

    @property
    def estimate(self) -> RatioEstimate:
        """The geometric mean of the seeds' speed-ups, with its interval."""
        return ratio_with_interval(self.ratios)

    def as_sample(self) -> Sample:
        """Return the seeds' speed-ups in the form that a verdict takes."""
        ours = (
            f"Steps to {self.target:.1%} (geometric mean): "
            f"{self.baseline.label} {geometric_mean(self.baseline_steps):,.0f}; "
            f"{self.contender.label} {geometric_mean(self.contender_steps):,.0f}."
        )
        groups = [self.baseline, self.contender]
        notes = self.notes_on_seeds + self.notes_on_misses
        return Sample(self.ratios, groups, ours, notes, counts_a_miss=self.contender_misses > 0)


def speed_up(baseline: Group, contender: Group, target: float | None = None) -> SpeedUp:
    """Compare the groups seed by seed. The default target is a point under the baseline's median best.

    A baseline's miss counts at its last step, which can only understate the speed-up. A contender's miss would
    overstate it, so then both take the highest target that all their runs reach.

    Raises:
        Undecided: If the runs are incomplete, or learned too little to compare.
    """
    pairs, notes_on_seeds = paired([baseline, contender])
    notes = []
    baseline_runs = [baseline_run for baseline_run, _ in pairs]
    contender_runs = [contender_run for _, contender_run in pairs]
    if target is None:
        target = fair_target(baseline_runs)

    contender_misses = sum(steps_to_target(run, target).missed for run in contender_runs)
    baselines_best = median(map(best_accuracy, baseline_runs))
    if not beats_guessing(baselines_best, baseline_runs[0]):
        raise Undecided(f"{baseline.label} learned too little to compare with: it is no better than guessing.")
    if contender_misses:
        missed = f"{contender.label} misses {target:.1%} in {counted(contender_misses, 'run')}"
        target = min(map(best_accuracy, baseline_runs + contender_runs))
        if not beats_guessing(target, baseline_runs[0]):
            raise Undecided(f"{missed}, and what every run reaches is no better than guessing.")
        notes.append(f"{missed}, so this is to {target:.1%}, the highest target that every run reaches.")

    baseline_crossings = [steps_to_target(run, target) for run in baseline_runs]
    baseline_steps = np.array([crossing.steps for crossing in baseline_crossings])
    contender_steps = np.array([steps_to_target(run, target).steps for run in contender_runs])
    reached_untrained = 0 in baseline_steps or 0 in contender_steps
    if reached_untrained or not beats_guessing(target, baseline_runs[0]):
        raise Undecided(f"The target, {target:.1%}, is no better than guessing.")

    baseline_misses = sum(crossing.missed for crossing in baseline_crossings)
    if baseline_misses:
        notes.append(
            f"{baseline.label} misses {target:.1%} in {counted(baseline_misses, 'run')}. "
            "A miss counts at its last step, so the true speed-up is larger."
        )
    return SpeedUp(
        baseline,
        contender,
        target,
        [run.settings.seed for run in baseline_runs],
        baseline_steps,
        contender_steps,
        baseline_misses,
        contender_misses,
        notes_on_seeds,
        notes,
    )
