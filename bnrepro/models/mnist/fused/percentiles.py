"""Percentiles without sorting: guess a threshold, count the values up to it, and guess again.

NumPy's sort takes several times as long, above all on AMD's Zen 4.
"""

from collections.abc import Sequence

import numpy as np
from numba import float32, int32

from bnrepro.models.simd.jit import kernel, subroutine
from bnrepro.models.simd.vector import LANES, broadcast, if_less, largest, load, total
from bnrepro.models.trainer import percentiles_of

_STRAIGHT_GUESSES = 12


@np.errstate(all="ignore")
def by_counting(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """Exactly what `percentiles_of` gives, for float32 values [unit, example]."""
    values = np.ascontiguousarray(values)  # another layout would have the kernel compiled anew
    places = (values.shape[1] - 1) * np.array(percents) / 100
    below, above = np.empty((2, len(values), len(percents)))
    if values.shape[1] < LANES or not _find(below, above, values, places.astype(np.intp)):
        return percentiles_of(values, percents)
    return below + places % 1 * (above - below)


@kernel
def _find(below: np.ndarray, above: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> bool:
    """The values at each rank, counted from 0, and at the next. False if a unit has diverged.

    All of a unit's passes come together, so that only the first reads from memory.
    """
    for unit in range(len(values)):
        low, high = _bounds(values[unit])
        if not high - low < np.inf:
            return False
        for place in range(len(ranks)):
            threshold, tied = _threshold(values[unit], float32(low), float32(high), ranks[place] + 1)
            below[unit, place], beyond = _either_side(values[unit], threshold)
            above[unit, place] = threshold if tied else beyond
    return True


@subroutine
def _bounds(row: np.ndarray) -> tuple[float, float]:
    """A value under the smallest, and the largest. That is NaN unless all are finite."""
    smallest, most, poison = broadcast(np.inf), broadcast(-np.inf), broadcast(0.0)
    for first in range(0, len(row), LANES):
        value = load(row, (min(first, len(row) - LANES),))
        smallest, most = if_less(value, smallest, value, smallest), if_less(most, value, value, most)
        poison = poison + (value - value)
    low = -largest(0.0 - smallest)
    return low - 1e-6 * abs(low) - 1e-30, largest(most) + total(poison)


@subroutine
def _threshold(row: np.ndarray, low: np.float32, high: np.float32, wanted: int) -> tuple[np.float32, bool]:
    """One with `wanted` values up to it. Where a tie rules that out, the tied value and True.

    Each guess lies on the line through the last two, while that helps. Otherwise it halves what is left.
    """
    up_to_high, guesses = len(row), 0
    earlier, up_to_earlier, latest, up_to_latest = low, 0, high, len(row)
    while up_to_high > wanted:
        guess = float32(latest + (wanted - up_to_latest) * (latest - earlier) / (up_to_latest - up_to_earlier))
        if guesses > _STRAIGHT_GUESSES or not low < guess < high:
            guess = float32(low + 0.5 * (high - low))
        if not low < guess < high:  # no float lies between them
            return high, True
        count = int32(0)  # as narrow as the values, which fills the vectors
        for example in range(len(row)):
            count = int32(count + (row[example] <= guess))
        if count != up_to_latest:
            earlier, up_to_earlier = latest, up_to_latest
        latest, up_to_latest, guesses = guess, int(count), guesses + 1
        if count < wanted:
            low = guess
        else:
            high, up_to_high = guess, int(count)
    return high, wanted == len(row)


@subroutine
def _either_side(row: np.ndarray, threshold: float) -> tuple[float, float]:
    """The largest value up to the threshold, and the smallest past it."""
    below, above = broadcast(-np.inf), broadcast(np.inf)
    for first in range(0, len(row), LANES):
        value = load(row, (min(first, len(row) - LANES),))  # the last vector overlaps the one before
        up_to, past = if_less(threshold, value, -np.inf, value), if_less(threshold, value, value, np.inf)
        below, above = if_less(below, up_to, up_to, below), if_less(past, above, past, above)
    return largest(below), -largest(0.0 - above)
