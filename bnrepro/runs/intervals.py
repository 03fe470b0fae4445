"""95% intervals, the p-values that agree with them, and Holm's correction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its parts when they are first used

ALPHA = 0.05
FEWEST_SEEDS = 3  # for an interval


def t_interval(values: np.ndarray) -> tuple[float, float]:
    half_width = scipy.special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)


class RatioEstimate(NamedTuple):
    ratio: float
    low: float | None  # the ends of the 95% interval, where there is one
    high: float | None


def ratio_with_interval(ratios: np.ndarray) -> RatioEstimate:
    """The geometric mean, and its interval if there are enough ratios."""
    logarithms = np.log(ratios)
    low, high = map(math.exp, t_interval(logarithms)) if len(ratios) >= FEWEST_SEEDS else (None, None)
    return RatioEstimate(math.exp(logarithms.mean()), low, high)


def binomial_interval(outcomes: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's exact 95% interval for the share of ones."""
    ones, zeros = outcomes.sum(), len(outcomes) - outcomes.sum()
    low = scipy.special.betaincinv(ones, zeros + 1, 0.025) if ones else 0
    high = scipy.special.betaincinv(ones + 1, zeros, 0.975) if zeros else 1
    return float(low), float(high)


def t_p_value(values: np.ndarray, null: float) -> float:
    """Two-sided."""
    if np.allclose(values, null, rtol=1e-12, atol=1e-12):  # no effect and no spread, but for rounding
        return 1.0
    error = values.std(ddof=1) / math.sqrt(len(values))
    return float(2 * scipy.special.stdtr(len(values) - 1, -abs(values.mean() - null) / error)) if error else 0.0


def binomial_p_value(outcomes: np.ndarray, null: float) -> float:
    """Twice the smaller tail."""
    ones, count = int(outcomes.sum()), len(outcomes)
    return min(
        1.0, 2 * float(min(scipy.special.bdtr(ones, count, null), scipy.special.bdtr(count - ones, count, 1 - null)))
    )


def survive_holm(p_values: Sequence[float]) -> list[bool]:
    """Smallest first, each must pass ALPHA divided by the number that are left. The first to fail ends it."""
    survives = [False] * len(p_values)
    for rank, place in enumerate(np.argsort(p_values)):
        if p_values[place] > ALPHA / (len(p_values) - rank):
            break
        survives[place] = True
    return survives
