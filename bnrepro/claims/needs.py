"""What a claim can rest on. Its remedy, the suites and the report follow from these."""

import shlex
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bnrepro.files import relative
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.sweeps.grid import Sweep

SEEDS, BOTH = range(5), (False, True)


def plain_sweep(name: str, purpose: str, grid: Mapping[str, Sequence[Any]], **settings: Any) -> Sweep:
    """On MNIST, at the preset that no fit has touched. It has five seeds unless the grid says otherwise."""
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
    sweeps: Sequence[Sweep] = ()

    def on(self, *sweeps: Sweep) -> list[Need]:
        return [*sweeps, replace(self, sweeps=sweeps)]

    @property
    def id(self) -> Hashable:
        return "experiment", self.name, *(sweep.name for sweep in self.sweeps)

    def remedy(self, found: Found) -> str:
        folders = [found.sweep_folder(sweep.name) for sweep in self.sweeps] or {found.home} - {DEFAULT_RUNS}
        words = ["experiment", self.name, *(shlex.quote(str(relative(folder))) for folder in folders)]
        return found.command(" ".join(words), DEFAULT_RUNS, self.on_photographs)


MOVING_AVERAGES = Experiment(
    "moving-average", "Accuracy with moving averages, and with Algorithm 2's statistics.", suits={"norm": ["batch"]}
)
