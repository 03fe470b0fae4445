"""The race's rules: when a trial stops, which one wins, and what to try next. docs/inception.md states them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import CAFFE_LRN_ALPHA, InceptionSettings
from bnrepro.race import title_in_a_sentence
from bnrepro.runs.curves import TARGET_MARGIN
from bnrepro.runs.target import first_reached, running_median
from bnrepro.sweeps.grid import Sweep

# Each level is a dropout and an L2 weight.
REGULARISATION = ((0.0, 0.0), (0.2, 2e-4), (0.4, 1e-3), (0.6, 5e-3), (0.8, 2.5e-2))
FIRST_RATES = (0.005, 0.015, 0.045, 0.135)
_RATE_FACTOR = 3  # from one rung to the next
_DECAY_FACTOR = 2


def _first_trials(entrant: str, **settings: object) -> Sweep:
    """Return the sweep of an entrant's first round.

    `race` goes on from these, with a tenth of its own images held out where they have Imagenette's 940.
    """
    shared = {"dropout": 0.2, "weight_decay": 2e-4, "steps": 20_000, "decay_steps": 20_000, "holdout": 940}
    shared |= {"side_tower": False, "lrn_alpha": CAFFE_LRN_ALPHA}  # the race's network has no tower, and no LRN
    purpose = f"The tuned race's first trials {title_in_a_sentence(entrant)}."
    return Sweep(f"race-{entrant}", purpose, shared | settings, {"lr": list(FIRST_RATES)}, InceptionSettings.command)


FIRST_TRIALS = {
    "no-bn": _first_trials("no-bn", variant="bn-x5", bn=False),
    "bn": _first_trials("bn", variant="bn-x5"),
    "bn-sigmoid": _first_trials("bn-sigmoid", variant="bn-x5-sigmoid"),
}


@dataclass(eq=False)
class Trial:
    """A run that tries some settings on held-out training images, and its log.

    The log reaches only as far as the race has taken it by now, so a race that resumes decides as it did before.
    """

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
        """The highest running median of its accuracy."""
        return float(running_median(self.accuracy).max())

    def crossing(self, target: float) -> float:
        """Return the step at which it reaches the target. That is infinite if it does not."""
        step = first_reached(self.steps, running_median(self.accuracy), target)
        return math.inf if step is None else step


class Point(NamedTuple):
    """A trial's place on three ladders, each counted in rungs."""

    rate: int
    decay: int
    regularisation: int

    @classmethod
    def of(cls, trial: Trial, budget: int) -> "Point":
        """Return the point that a trial's settings stand at."""
        settings = trial.settings
        return cls(
            rate=round(math.log(settings.lr / FIRST_RATES[0], _RATE_FACTOR)),
            decay=round(math.log(budget / settings.decay_steps, _DECAY_FACTOR)),
            regularisation=REGULARISATION.index((settings.dropout, settings.weight_decay)),
        )

    def settings(self, budget: int) -> dict[str, Any]:
        """Return the Inception settings that this point stands for."""
        dropout, weight_decay = REGULARISATION[self.regularisation]
        rate = FIRST_RATES[0] * _RATE_FACTOR**self.rate
        return {
            "lr": float(f"{rate:.3g}"),
            "decay_steps": max(1, round(budget / _DECAY_FACTOR**self.decay)),
            "dropout": dropout,
            "weight_decay": weight_decay,
        }

    def neighbours(self, budget: int) -> Iterator[tuple[str, "Point"]]:
        """Yield the points one rung up and one down, on each ladder in turn, each with its ladder's name."""
        for ladder in self._fields:
            for rung in (1, -1):
                point = self._replace(**{ladder: getattr(self, ladder) + rung})
                if 0 <= point.regularisation < len(REGULARISATION) and _DECAY_FACTOR**point.decay <= budget:
                    yield ladder, point


def ranked(trials: Sequence[Trial], target: float) -> list[Trial]:
    """Sort the trials, best first: by steps to the target, then by the accuracy there, then in their own order.

    Nothing after a crossing counts, so stopping there changes no winner. Those that miss go by their best accuracy.
    """

    def standing(trial: Trial) -> tuple[float, float]:
        step = trial.crossing(target)
        best_so_far = running_median(trial.accuracy)[trial.steps <= step].max()
        return step, -best_so_far

    return sorted(trials, key=standing)


def target_from(trials_without_bn: Sequence[Trial]) -> float:
    """Return the default target: a point under the best trial without BN."""
    return round(max(trial.best_accuracy for trial in trials_without_bn) - TARGET_MARGIN, 6)


def steps_to_beat(trial: Trial, rivals: Sequence[Trial], target: float) -> float:
    """Return the fewest steps in which a rival has reached the target.

    Only earlier rounds count, since the order within a round depends on --jobs.
    """
    return min((rival.crossing(target) for rival in rivals if rival.round < trial.round), default=math.inf)


def is_hopeless(trial: Trial, rivals: Sequence[Trial], target: float, review_step: int, chance: float) -> bool:
    """Return whether a trial should stop at the review.

    It should if it has come under half as far from chance as the best of its entrant's trials had by then.
    """
    best_gain = max(_gain_at_review(rival, review_step, chance) for rival in rivals)
    would_go_on = trial.steps[-1] >= review_step and trial.crossing(target) == math.inf
    return bool(would_go_on and best_gain > 0 and _gain_at_review(trial, review_step, chance) < best_gain / 2)


def _gain_at_review(trial: Trial, review_step: int, chance: float) -> float:
    """Return how far a trial is above chance at the review, by the median of its last three evaluations."""
    if trial.diverged and trial.steps[-1] < review_step:
        return 0.0
    last_three = trial.accuracy[trial.steps <= review_step][-3:]
    return float(np.median(last_three)) - chance


def past_the_edge(trials: Sequence[Trial], target: float, budget: int) -> list[tuple[str, Point]]:
    """Return the winner's neighbours that lie outside the range tried, each with its ladder's name."""
    tried = [Point.of(trial, budget) for trial in ranked(trials, target)]
    winner = tried[0]
    outside = []
    for ladder, neighbour in winner.neighbours(budget):
        rungs_tried = {getattr(point, ladder) for point in tried}
        if getattr(neighbour, ladder) not in rungs_tried:
            outside.append((ladder, neighbour))
    return outside


def next_trial(trials: Sequence[Trial], target: float, budget: int) -> Point:
    """Return the point to try next.

    It widens a range where the winner is on its edge. Otherwise it is a new neighbour of the best trial that has one.
    """
    outside = past_the_edge(trials, target, budget)
    if outside:
        _, neighbour = outside[0]
        return neighbour
    tried = [Point.of(trial, budget) for trial in ranked(trials, target)]
    for point in tried:
        for _, neighbour in point.neighbours(budget):
            if neighbour not in tried:
                return neighbour
    raise AssertionError("The ladder of rates has no end, so some neighbour is always new.")
