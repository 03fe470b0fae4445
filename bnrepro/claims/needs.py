"""What a claim can rest on. Its remedy, the suites and the report follow from these."""

import shlex
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnrepro.files import relative
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.runs.run import Result, Run
from bnrepro.sweeps.grid import Sweep

SEEDS = range(5)
BOTH = (False, True)  # in a grid: without BN, and with


def plain_sweep(name: str, purpose: str, grid: Mapping[str, Sequence[Any]], **settings: Any) -> Sweep:
    """Declare a sweep on MNIST at the plain preset, which no fit has touched. By default it has five seeds."""
    return Sweep(name, purpose, {"preset": "plain", **settings}, {**grid, "seed": grid.get("seed", SEEDS)})


FIG1_PLAIN = plain_sweep("fig1-plain", "Figure 1 at settings that no fit has touched.", {"bn": BOTH, "seed": range(10)})


@dataclass(frozen=True, eq=False)
class Experiment:
    """A measurement inside networks. Its code needs torch, and so lies in the subject's experiments.py."""

    name: str
    purpose: str
    # The values that a trained run's settings must have. Without them, it trains networks of its own.
    suits: Mapping[str, Container[object]] | None = None
    on_photographs: bool = False
    sweeps: Sequence[Sweep] = ()  # whose runs it measures; `on` sets them

    def on(self, *sweeps: Sweep) -> list[Need]:
        """Return the needs of a test that reads this experiment on these sweeps' runs: the sweeps, and then itself."""
        return [*sweeps, replace(self, sweeps=sweeps)]

    def applies_to(self, run: Run) -> bool:
        """Say whether an MNIST run has the settings that the experiment suits."""
        suits = self.suits or {}
        return all(run.facts[setting] in allowed for setting, allowed in suits.items())

    def has_measured(self, source: Run | Result) -> bool:
        """Say whether a run or a result holds findings of this experiment."""
        return any(finding.experiment == self.name for finding in source.findings)

    @property
    def id(self) -> Hashable:
        return "experiment", self.name, *(sweep.name for sweep in self.sweeps)

    def remedy(self, found: Found) -> str:
        folders = [found.sweep_folder(sweep.name) for sweep in self.sweeps]
        if not folders and found.home != DEFAULT_RUNS:
            folders = [found.home]
        quoted_folders = [shlex.quote(str(relative(folder))) for folder in folders]
        words = " ".join(["experiment", self.name, *quoted_folders])
        return found.command(words, DEFAULT_RUNS, self.on_photographs)


MOVING_AVERAGES = Experiment(
    "moving-average", "Accuracy with moving averages, and with Algorithm 2's statistics.", suits={"norm": ["batch"]}
)
