"""Steps to a target accuracy by the paper's own rule, for Figures 2 and 3."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bnrepro import paper
from bnrepro.runs.curves import across_seeds
from bnrepro.runs.groups import Group
from bnrepro.runs.intervals import FEWEST_SEEDS
from bnrepro.runs.target import first_reached

_RESAMPLES = 2000


@dataclass(frozen=True)
class Entry:
    """One variant. Several seeds count as their mean curve, the line that Figure 2 draws."""

    group: Group
    curves: pd.DataFrame  # a column for each seed
    target: float | None

    @property
    def curve(self) -> pd.Series:
        return self.curves.mean(axis=1)

    @property
    def steps(self) -> float | None:
        return self._steps_of(self.curve.to_numpy())

    def _steps_of(self, curve: np.ndarray) -> float | None:
        return None if self.target is None else first_reached(self.curves.index.to_numpy(), curve, self.target)

    def resampled_steps(self, random: np.random.Generator) -> np.ndarray:
        """With the seeds drawn again and again. A miss is infinite."""
        seeds = self.curves.shape[1]
        curves = self.curves.to_numpy()[:, random.integers(seeds, size=(_RESAMPLES, seeds))].mean(axis=2)
        return np.array([np.inf if (steps := self._steps_of(curve)) is None else steps for curve in curves.T])

    @property
    def outcome(self) -> float | str:
        if self.steps is not None:
            return self.steps
        if all(run.diverged for run in self.group.runs):
            return "diverged"
        return f"not within {self.curve.index.max() if len(self.curve) else 0:,.0f} steps"


def _curves(group: Group) -> pd.DataFrame:
    """Of the finished seeds, or as far as the others have all come if there is none."""
    return across_seeds([run for run in group.runs if run.status == "finished"] or group.runs)


def steps_by_variant(groups: Mapping[str, Group], given: float | None) -> tuple[float | None, str, dict[str, Entry]]:
    """The target, where it comes from, and how each variant fares against it."""
    curves = {variant: _curves(group) for variant, group in groups.items()}
    target, origin = given, "the one that was asked for"
    if given is None and all(_takes_papers_target(group) for group in groups.values()):
        target, origin = paper.TARGET_ACCURACY, "the paper's"
    elif given is None and len(curves.get("inception", ())):
        target, origin = float(curves["inception"].mean(axis=1).max()), "Inception's own best"
    return target, origin, {variant: Entry(groups[variant], each, target) for variant, each in curves.items()}


def _takes_papers_target(group: Group) -> bool:
    return group.runs[0].record.data.is_imagenette and not group.has_former_defaults


def speed_up_interval(baseline: Entry, entry: Entry) -> tuple[float | None, float | None]:
    """A 95% bootstrap interval over the seeds. An end that rests on a miss is unknown."""
    if min(baseline.curves.shape[1], entry.curves.shape[1]) < FEWEST_SEEDS or entry is baseline:
        return None, None
    random = np.random.default_rng(0)
    theirs, ours = baseline.resampled_steps(random), entry.resampled_steps(random)
    with np.errstate(all="ignore"):
        ratios = np.where(np.isinf(ours), 0, theirs / ours)
    low, high = (
        float(end) if 0 < end < np.inf else None for end in np.quantile(ratios, (0.025, 0.975), method="nearest")
    )
    return low, high
