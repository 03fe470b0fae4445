"""Hold a model's scores on some batches, and tell a real difference between two models from noise."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

Metric = Callable[[Any, Any], Any]  # (output, batch) -> a number, where higher is better

_LEVEL = 0.005  # of the one-sided paired t-test
_STANDARD_ERRORS = 2  # how far chance may move a mean
_LEAST_GAIN = 0.01  # of the old score


class Score(NamedTuple):
    """The score of one example, or of a piece of a batch with so many examples."""

    value: float
    weight: int = 1


class Gain(NamedTuple):
    """How much higher one model scores than another, on the same examples."""

    mean: float
    at_most: float  # as far as chance may have moved the mean
    is_clear: bool


class Scores:
    """One model's scores, by the number of their batch. It is false until it has two, which show the noise."""

    def __init__(self, by_batch: dict[int, list[Score]] | None = None) -> None:
        self.by_batch = by_batch if by_batch else {}

    def __bool__(self) -> bool:
        return sum(map(len, self.by_batch.values())) > 1

    def on(self, batches: Collection[int]) -> "Scores":
        """Return the scores of these batches alone."""
        return Scores({number: scores for number, scores in self.by_batch.items() if number in batches})

    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and their weights, in the order of the batches."""
        scores: list[Score] = []
        for number in sorted(self.by_batch):
            scores += self.by_batch[number]
        values, weights = np.array(scores, dtype=float).reshape(-1, 2).T
        return values, weights

    @property
    def mean(self) -> float:
        """The mean of the scores that are finite, or NaN if none is."""
        values, weights = self.columns()
        is_finite = np.isfinite(values)
        if not is_finite.any():
            return math.nan
        return float(np.average(values[is_finite], weights=weights[is_finite]))

    def gain_over(self, old: "Scores") -> Gain:
        """Compare the batches that both have. A clear gain is beyond the uncertainty of the score itself."""
        shared = {
            number for number, scores in self.by_batch.items() if len(scores) == len(old.by_batch.get(number, ()))
        }
        new_values, weights = self.on(shared).columns()
        old_values, _ = old.on(shared).columns()
        new_is_finite = np.isfinite(new_values)
        old_is_finite = np.isfinite(old_values)
        if (old_is_finite & ~new_is_finite).any():
            return Gain(-math.inf, -math.inf, is_clear=False)
        if (new_is_finite & ~old_is_finite).any():
            return Gain(math.inf, math.inf, is_clear=True)
        if new_is_finite.sum() < 2:
            return Gain(math.nan, math.inf, is_clear=False)

        # Where neither is finite, the data is at fault.
        new_values = new_values[new_is_finite]
        old_values = old_values[new_is_finite]
        weights = weights[new_is_finite]
        gains = new_values - old_values
        mean = float(np.average(gains, weights=weights))
        # A few examples can all agree by chance, so one more of each may have differed.
        unseen = _STANDARD_ERRORS * float(np.ptp([*new_values, *old_values])) / weights.sum()
        at_most = mean + max(_STANDARD_ERRORS * _standard_error(gains, weights), unseen)
        uncertainty = _STANDARD_ERRORS * min(_standard_error(new_values, weights), _standard_error(old_values, weights))
        is_clear = mean > uncertainty and is_clear_gain(new_values, old_values, _LEAST_GAIN, weights)
        return Gain(mean, at_most, is_clear)

    def beats(self, old: "Scores") -> bool:
        """Return whether this model clearly gains on the other."""
        return self.gain_over(old).is_clear


def is_clear_gain(
    new: Sequence[float] | np.ndarray,
    old: Sequence[float] | np.ndarray,
    least: float,
    weights: np.ndarray | None = None,
) -> bool:
    """Return whether the gain passes a paired t-test, and is more than the share `least` of the old score."""
    from scipy.special import stdtrit

    if weights is None:
        weights = np.ones(len(old))
    gains = np.subtract(new, old)
    critical_t = stdtrit(len(gains) - 1, 1 - _LEVEL)
    least_significant = critical_t * _standard_error(gains, weights)
    least_worthwhile = least * abs(np.average(old, weights=weights))
    mean_gain = np.average(gains, weights=weights)
    return bool(mean_gain > max(least_significant, least_worthwhile))


def _standard_error(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the standard error of the values' weighted mean."""
    variance = np.cov(values, aweights=weights)
    return math.sqrt(variance * np.square(weights).sum()) / float(weights.sum())
