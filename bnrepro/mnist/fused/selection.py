"""Percentiles by bisection. Counting the values under a threshold is one vector pass, far quicker than sorting."""

from numpy import float32, inf, nan, ndarray

from bnrepro.simd.jit import kernel, subroutine
from bnrepro.simd.vector import LANES, broadcast, if_less, load, store, total


@subroutine
def _count_below(values: ndarray, threshold: float) -> int:
    whole = len(values) - len(values) % (2 * LANES)
    even, odd = broadcast(0.0), broadcast(0.0)
    for first in range(0, whole, 2 * LANES):
        even = even + if_less(load(values, (first,)), threshold, 1.0, 0.0)
        odd = odd + if_less(load(values, (first + LANES,)), threshold, 1.0, 0.0)
    count = int(total(even + odd))
    for value in values[whole:]:
        count += value < threshold
    return count


@subroutine
def _either_side(values: ndarray, threshold: float, lanes: ndarray) -> tuple[float, float]:
    """The largest value under the threshold, and the smallest of the rest."""
    whole = len(values) - len(values) % LANES
    under, over = broadcast(-inf), broadcast(inf)
    for first in range(0, whole, LANES):
        x = load(values, (first,))
        low, high = if_less(x, threshold, x, -inf), if_less(x, threshold, inf, x)
        under, over = if_less(under, low, low, under), if_less(high, over, high, over)
    store(lanes, (0,), under)
    store(lanes, (LANES,), over)
    largest, smallest = -inf, inf
    for lane in range(LANES):
        largest, smallest = max(largest, lanes[lane]), min(smallest, lanes[LANES + lane])
    for value in values[whole:]:
        if value < threshold:
            largest = max(largest, value)
        else:
            smallest = min(smallest, value)
    return largest, smallest


@subroutine
def _percentile(values: ndarray, percent: float, low: float, high: float, lanes: ndarray) -> float:
    """Interpolate between two neighbours in rank, as np.percentile does. `low` and `high` are the extremes."""
    place = (len(values) - 1) * percent / 100
    wanted = int(place) + 1  # values under a threshold that falls between those two
    threshold = high
    while True:
        count = _count_below(values, threshold)
        if count == wanted:
            under, over = _either_side(values, threshold, lanes)
            return under + place % 1 * (over - under)
        low, high = (threshold, high) if count < wanted else (low, threshold)
        threshold = float32(0.5 * low + 0.5 * high)  # type: ignore[assignment]
        if not low < threshold < high:  # no float parts them, so they are equal
            return low


@kernel
def percentiles(out: ndarray, rows: ndarray, percents: ndarray, lanes: ndarray) -> None:
    """out[row, k] is a row's percents[k] percentile, or NaN if the row is not finite. `lanes` holds two vectors."""
    for row in range(len(rows)):
        values = rows[row]
        high, _ = _either_side(values, float32(inf), lanes)
        _, low = _either_side(values, float32(-inf), lanes)
        finite = low > -inf and _count_below(values, float32(inf)) == len(values)
        for k, percent in enumerate(percents):
            out[row, k] = _percentile(values, percent, float32(low), float32(high), lanes) if finite else nan
