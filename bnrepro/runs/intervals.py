"""95% intervals, the p-values that agree with them, and Holm's correction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its parts when they are first used

ALPHA = 0.05
FEWEST_SEEDS = 3  # for an interval


def t_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's 95% interval for the mean."""
    critical_t = scipy.special.stdtrit(len(values) - 1, 0.975)
    half_width = critical_t * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)


class RatioEstimate(NamedTuple):
    """A ratio, with the ends of its 95% interval where there is one."""

    ratio: float
    low: float | None
    high: float | None


def ratio_with_interval(ratios: np.ndarray) -> RatioEstimate:
    """Return the geometric mean, and its interval if there are enough ratios."""
    logarithms = np.log(ratios)
    ratio = math.exp(logarithms.mean())
    if len(ratios) < FEWEST_SEEDS:
        return RatioEstimate(ratio, None, None)
    low, high = t_interval(logarithms)
    return RatioEstimate(ratio, math.exp(low), math.exp(high))


def binomial_interval(outcomes: np.ndarray) -> tuple[float, float]:
    """Return Clopper and Pearson's exact 95% interval for the share of ones."""
    ones = outcomes.sum()
    zeros = len(outcomes) - ones
    low = scipy.special.betaincinv(ones, zeros + 1, 0.025) if ones else 0
    high = scipy.special.betaincinv(ones + 1, zeros, 0.975) if zeros else 1
    return float(low), float(high)


def t_p_value(values: np.ndarray, null: float) -> float:
    """Return the two-sided p-value of Student's test that the mean is `null`."""
    if np.allclose(values, null, rtol=1e-12, atol=1e-12):  # no effect and no spread, but for rounding
        return 1.0
    standard_error = values.std(ddof=1) / math.sqrt(len(values))
    if standard_error == 0:
        return 0.0
    t_statistic = abs(values.mean() - null) / standard_error
    return float(2 * scipy.special.stdtr(len(values) - 1, -t_statistic))


def binomial_p_value(outcomes: np.ndarray, null: float) -> float:
    """Return the two-sided p-value for a share of ones of `null`, which is twice the smaller tail."""
    count = len(outcomes)
    ones = int(outcomes.sum())
    lower_tail = scipy.special.bdtr(ones, count, null)
    upper_tail = scipy.special.bdtr(count - ones, count, 1 - null)
    return min(1.0, 2 * float(min(lower_tail, upper_tail)))


def survive_holm(p_values: Sequence[float]) -> list[bool]:
    """Return whether each p-value stays significant after Holm's correction.

    Smallest first, each must pass ALPHA divided by the number that are left. The first to fail ends it.
    """
    survives = [False] * len(p_values)
    for rank, place in enumerate(np.argsort(p_values)):
        if p_values[place] > ALPHA / (len(p_values) - rank):
            break
        survives[place] = True
    return survives
