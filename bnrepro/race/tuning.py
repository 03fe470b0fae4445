"""The race's rules: when a trial stops, which one wins, and what to try next. docs/inception.md states them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import CAFFE_LRN_ALPHA, InceptionSettings
from bnrepro.race import ENTRANTS
from bnrepro.runs.curves import TARGET_MARGIN
from bnrepro.runs.target import first_reached, running_median
from bnrepro.sweeps.grid import Sweep

# Each level is a dropout and an L2 weight.
REGULARISATION = ((0.0, 0.0), (0.2, 2e-4), (0.4, 1e-3), (0.6, 5e-3), (0.8, 2.5e-2))
FIRST_RATES = (0.005, 0.015, 0.045, 0.135)
_RATE_FACTOR, _DECAY_FACTOR = 3, 2


def _first_trials(entrant: str, **settings: object) -> Sweep:
    """`race` goes on from these, with a tenth of its own images held out where they have Imagenette's 940."""
    shared = {"dropout": 0.2, "weight_decay": 2e-4, "steps": 20_000, "decay_steps": 20_000, "holdout": 940}
    shared |= {"side_tower": False, "lrn_alpha": CAFFE_LRN_ALPHA}  # the race's network has no tower, and no LRN
    purpose = f"The tuned race's first trials {ENTRANTS[entrant][0].lower()}{ENTRANTS[entrant][1:]}."
    return Sweep(f"race-{entrant}", purpose, shared | settings, {"lr": list(FIRST_RATES)}, InceptionSettings.command)


FIRST_TRIALS = {
    "no-bn": _first_trials("no-bn", variant="bn-x5", bn=False),
    "bn": _first_trials("bn", variant="bn-x5"),
    "bn-sigmoid": _first_trials("bn-sigmoid", variant="bn-x5-sigmoid"),
}


@dataclass(eq=False)
class Trial:
    """Its log reaches only as far as the race has taken it by now, so a race that resumes decides as it did before."""

    entrant: str
    settings: InceptionSettings
    round: int
    steps: np.ndarray = field(default_factory=lambda: np.zeros(1))
    accuracy: np.ndarray = field(default_factory=lambda: np.zeros(1))
    diverged: bool = False
    hopeless: bool = False

    def __post_init__(self) -> None:
        if not self.settings.holdout:
            raise BadInput("A run that is evaluated on the validation images cannot be a trial.")

    @property
    def best_accuracy(self) -> float:
        return float(running_median(self.accuracy).max())

    def crossing(self, target: float) -> float:
        """The step at which it reaches the target. Infinite if it does not."""
        step = first_reached(self.steps, running_median(self.accuracy), target)
        return math.inf if step is None else step


class Point(NamedTuple):
    """A trial's place on three ladders, each counted in rungs."""

    rate: int
    decay: int
    regularisation: int

    @classmethod
    def of(cls, trial: Trial, budget: int) -> "Point":
        settings = trial.settings
        return cls(
            round(math.log(settings.lr / FIRST_RATES[0], _RATE_FACTOR)),
            round(math.log(budget / settings.decay_steps, _DECAY_FACTOR)),
            REGULARISATION.index((settings.dropout, settings.weight_decay)),
        )

    def settings(self, budget: int) -> dict[str, Any]:
        dropout, weight_decay = REGULARISATION[self.regularisation]
        return {
            "lr": float(f"{FIRST_RATES[0] * _RATE_FACTOR**self.rate:.3g}"),
            "decay_steps": max(1, round(budget / _DECAY_FACTOR**self.decay)),
            "dropout": dropout,
            "weight_decay": weight_decay,
        }

    def neighbours(self, budget: int) -> Iterator[tuple[str, "Point"]]:
        """One rung up, then one down, on each ladder in turn."""
        for ladder in self._fields:
            for rung in (1, -1):
                point = self._replace(**{ladder: getattr(self, ladder) + rung})
                if 0 <= point.regularisation < len(REGULARISATION) and _DECAY_FACTOR**point.decay <= budget:
                    yield ladder, point


def ranked(trials: Sequence[Trial], target: float) -> list[Trial]:
    """Best first: by steps to the target, then by the accuracy there, then in their own order.

    Nothing after a crossing counts, so stopping there changes no winner. Those that miss go by their best accuracy.
    """

    def standing(trial: Trial) -> tuple[float, float]:
        step = trial.crossing(target)
        return step, -running_median(trial.accuracy)[trial.steps <= step].max()

    return sorted(trials, key=standing)


def target_from(trials_without_bn: Sequence[Trial]) -> float:
    return round(max(trial.best_accuracy for trial in trials_without_bn) - TARGET_MARGIN, 6)


def steps_to_beat(trial: Trial, rivals: Sequence[Trial], target: float) -> float:
    """Only earlier rounds count, since the order within a round depends on --jobs."""
    return min((rival.crossing(target) for rival in rivals if rival.round < trial.round), default=math.inf)


def is_hopeless(trial: Trial, rivals: Sequence[Trial], target: float, review_step: int, chance: float) -> bool:
    """At the review, it has come under half as far from chance as the best of its entrant's trials had by then."""

    def gained(each: Trial) -> float:
        if each.diverged and each.steps[-1] < review_step:
            return 0.0
        return float(np.median(each.accuracy[each.steps <= review_step][-3:])) - chance

    leader = max(map(gained, rivals))
    goes_on = trial.steps[-1] >= review_step and trial.crossing(target) == math.inf
    return bool(goes_on and leader > 0 and gained(trial) < leader / 2)


def past_the_edge(trials: Sequence[Trial], target: float, budget: int) -> list[tuple[str, Point]]:
    """The winner's neighbours that lie outside the range tried, each with its ladder."""
    tried = [Point.of(trial, budget) for trial in ranked(trials, target)]
    return [
        (ladder, point)
        for ladder, point in tried[0].neighbours(budget)
        if getattr(point, ladder) not in {getattr(each, ladder) for each in tried}
    ]


def next_trial(trials: Sequence[Trial], target: float, budget: int) -> Point:
    """Widen a range where the winner is on its edge. Otherwise try a new neighbour of the best trial that has one."""
    if outside := past_the_edge(trials, target, budget):
        return outside[0][1]
    tried = [Point.of(trial, budget) for trial in ranked(trials, target)]
    return next(point for each in tried for _, point in each.neighbours(budget) if point not in tried)
