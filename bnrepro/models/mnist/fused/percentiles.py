"""Percentiles without sorting: guess a threshold, count the values up to it, and guess again.

NumPy's sort takes several times as long, above all on AMD's Zen 4.
"""

from collections.abc import Sequence

import numpy as np
from numba import float32, int32

from bnrepro.models.simd.jit import kernel, subroutine
from bnrepro.models.simd.vector import LANES, broadcast, if_less, largest, load, total
from bnrepro.models.trainer import percentiles_of

_MOST_SECANT_GUESSES = 12  # after these, the search only bisects


@np.errstate(all="ignore")
def percentiles_by_counting(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """Return exactly what `percentiles_of` does, for float32 values [unit, example]."""
    values = np.ascontiguousarray(values)  # another layout would have the kernel compiled anew
    units, examples = values.shape
    if examples < LANES:  # too few to fill a vector
        return percentiles_of(values, percents)
    ranks = (examples - 1) * np.array(percents) / 100
    below = np.empty((units, len(percents)))
    above = np.empty((units, len(percents)))
    all_finite = _find_ranked_values(below, above, values, ranks.astype(np.intp))
    if not all_finite:
        return percentiles_of(values, percents)
    return below + (ranks % 1) * (above - below)


@kernel
def _find_ranked_values(below: np.ndarray, above: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> bool:
    """Fill `below` [unit, rank] with the value at each rank, counted from 0, and `above` with that at the next rank.

    Return False if a unit has diverged. All of a unit's passes come together, so that only the first reads from memory.
    """
    for unit in range(len(values)):
        low, high = _bounds(values[unit])
        if not high - low < np.inf:  # which NaN fails too
            return False
        for place in range(len(ranks)):
            threshold, tied = _find_threshold(values[unit], float32(low), float32(high), ranks[place] + 1)
            largest_up_to, smallest_past = _either_side(values[unit], threshold)
            below[unit, place] = largest_up_to
            above[unit, place] = threshold if tied else smallest_past
    return True


@subroutine
def _bounds(row: np.ndarray) -> tuple[float, float]:
    """Return a value just under the smallest, and the largest. The second is NaN unless all values are finite."""
    minima = broadcast(np.inf)
    maxima = broadcast(-np.inf)
    zero_or_nan = broadcast(0.0)
    for first in range(0, len(row), LANES):
        start = min(first, len(row) - LANES)  # the last vector overlaps the one before
        value = load(row, (start,))
        minima = if_less(value, minima, value, minima)
        maxima = if_less(maxima, value, value, maxima)
        zero_or_nan = zero_or_nan + (value - value)  # infinity less itself is NaN
    smallest = -largest(0.0 - minima)
    low = smallest - 1e-6 * abs(smallest) - 1e-30
    high = largest(maxima) + total(zero_or_nan)
    return low, high


@subroutine
def _find_threshold(row: np.ndarray, low: np.float32, high: np.float32, wanted: int) -> tuple[np.float32, bool]:
    """Return a threshold with `wanted` values up to it, and False. If a tie rules that out, the tied value and True.

    Each guess lies on the line through the last two, while that helps. Otherwise it halves what is left.
    """
    count_at_high = len(row)
    guesses = 0
    # The last two guesses, each with the number of values up to it.
    earlier = low
    count_at_earlier = 0
    latest = high
    count_at_latest = len(row)
    while count_at_high > wanted:
        secant_step = (wanted - count_at_latest) * (latest - earlier) / (count_at_latest - count_at_earlier)
        guess = float32(latest + secant_step)
        if guesses > _MOST_SECANT_GUESSES or not low < guess < high:
            guess = float32(low + 0.5 * (high - low))
        if not low < guess < high:  # no float lies between them
            return high, True
        count = int32(0)  # as narrow as the values, which fills the vectors
        for example in range(len(row)):
            count = int32(count + (row[example] <= guess))
        if count != count_at_latest:  # two equal counts would give no line
            earlier = latest
            count_at_earlier = count_at_latest
        latest = guess
        count_at_latest = int(count)
        guesses += 1
        if count < wanted:
            low = guess
        else:
            high = guess
            count_at_high = int(count)
    return high, wanted == len(row)  # the largest value has none past it, so it counts as tied


@subroutine
def _either_side(row: np.ndarray, threshold: float) -> tuple[float, float]:
    """Return the largest value up to the threshold, and the smallest past it."""
    below = broadcast(-np.inf)
    above = broadcast(np.inf)
    for first in range(0, len(row), LANES):
        start = min(first, len(row) - LANES)  # the last vector overlaps the one before
        value = load(row, (start,))
        up_to = if_less(threshold, value, -np.inf, value)
        past = if_less(threshold, value, value, np.inf)
        below = if_less(below, up_to, up_to, below)
        above = if_less(past, above, past, above)
    return largest(below), -largest(0.0 - above)
