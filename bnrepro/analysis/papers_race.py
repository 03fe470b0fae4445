"""Steps to a target accuracy by the paper's own rule, for Figures 2 and 3."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from bnrepro.analysis.curves import across_seeds, first_reached
from bnrepro.analysis.groups import Group


@dataclass(frozen=True)
class Entry:
    """One variant. Several seeds count as their mean curve, the line that Figure 2 draws."""

    group: Group
    curve: pd.Series
    seeds: int
    steps: float | None

    @property
    def outcome(self) -> float | str:
        if self.steps is not None:
            return self.steps
        if all(run.diverged for run in self.group.runs):
            return "diverged"
        return f"not within {self.curve.index.max() if len(self.curve) else 0:,.0f} steps"


def mean_curve(group: Group) -> tuple[pd.Series, int]:
    """Over the finished seeds, or as far as the others have all come if there is none."""
    runs = [run for run in group.runs if run.status == "finished"] or group.runs
    return across_seeds(runs).mean(axis=1), len(runs)


def race(groups: Mapping[str, Group], target: float | None) -> tuple[float | None, dict[str, Entry]]:
    """The target, which unless given is Inception's own best, and how each variant fares against it."""
    curves = {variant: mean_curve(group) for variant, group in groups.items()}
    if target is None and "inception" in curves and len(curves["inception"][0]):
        target = float(curves["inception"][0].max())
    return target, {
        variant: Entry(
            groups[variant],
            curve,
            seeds,
            None if target is None else first_reached(curve.index.to_numpy(), curve.to_numpy(), target),
        )
        for variant, (curve, seeds) in curves.items()
    }
