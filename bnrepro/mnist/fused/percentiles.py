"""Percentiles without sorting: guess a threshold, count the values up to it, and guess again.

NumPy's sort takes several times as long, above all on AMD's Zen 4.
"""

from collections.abc import Sequence

import numpy as np
from numba import float32, int32

from bnrepro.runs.logs import percentiles_of
from bnrepro.simd.jit import kernel, subroutine
from bnrepro.simd.vector import LANES, broadcast, if_less, largest, load


@np.errstate(all="ignore")
def by_counting(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """Exactly what `percentiles_of` gives, for float32 values [unit, example]."""
    values = np.ascontiguousarray(values)  # another layout would have the kernel compiled anew
    lows, highs = np.nextafter(values.min(axis=1), -np.inf), values.max(axis=1)
    if values.shape[1] < LANES or not np.isfinite(highs - lows).all():  # too few, or a unit has diverged
        return percentiles_of(values, percents)
    places = (values.shape[1] - 1) * np.array(percents) / 100
    below, above = np.empty((2, len(values), len(percents)))
    _find(below, above, values, lows, highs, places.astype(np.intp))
    return below + places % 1 * (above - below)


@kernel
def _find(
    below: np.ndarray, above: np.ndarray, values: np.ndarray, lows: np.ndarray, highs: np.ndarray, ranks: np.ndarray
) -> None:
    """The values at each rank, counted from 0, and at the next."""
    for unit in range(len(values)):
        for place in range(len(ranks)):
            threshold, tied = _threshold(values[unit], lows[unit], highs[unit], ranks[place] + 1)
            below[unit, place], beyond = _either_side(values[unit], threshold)
            above[unit, place] = threshold if tied else beyond


@subroutine
def _threshold(row: np.ndarray, low: np.float32, high: np.float32, wanted: int) -> tuple[np.float32, bool]:
    """One with `wanted` values up to it. Where a tie rules that out, the tied value and True."""
    up_to_low, up_to_high = 0, len(row)
    while up_to_high > wanted:
        share = (wanted - up_to_low) / (up_to_high - up_to_low)
        guess = float32(low + min(max(share, 0.1), 0.9) * (high - low))
        if not low < guess < high:
            guess = float32(low + 0.5 * (high - low))
        if not low < guess < high:  # no float lies between them
            return high, True
        count = int32(0)  # as narrow as the values, which fills the vectors
        for example in range(len(row)):
            count = int32(count + (row[example] <= guess))
        if count < wanted:
            low, up_to_low = guess, int(count)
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
