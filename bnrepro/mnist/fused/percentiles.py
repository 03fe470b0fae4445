"""Percentiles without a full sort: a histogram finds the few values near each, and only those are sorted.

NumPy's sort is as quick on some CPUs, but takes twice as long with AVX2, and seven times on AMD's Zen 4.
"""

from collections.abc import Sequence

import numpy as np
from numba import int32, uint32

from bnrepro.runs.logs import percentiles_of
from bnrepro.simd.jit import kernel
from bnrepro.simd.pipeline import optimised_once

_BINS = 256


@np.errstate(all="ignore")
def by_histogram(values: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """Exactly what `percentiles_of` gives, for float32 values [unit, example]."""
    values = np.ascontiguousarray(values)  # another layout would have the kernels compiled anew
    (units, examples), lows = values.shape, values.min(axis=1)
    scales = (_BINS - 1) / (values.max(axis=1) - lows)
    if not (np.isfinite(scales) & (scales > 0)).all():  # a unit is constant, or has diverged
        return percentiles_of(values, percents)
    bins, counts = np.empty(values.shape, np.uint16), np.zeros((units, _BINS), np.int32)
    _count(bins, counts, values, lows, scales)

    # Each percentile lies between two ranks, and each rank in one bin.
    places = (examples - 1) * np.array(percents) / 100
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.intp)
    bins_of_ranks = (counts.cumsum(axis=1)[:, None] <= ranks[:, None]).sum(axis=2)
    each_unit, wanted = np.arange(units)[:, None], np.zeros(counts.shape, bool)
    wanted[each_unit, bins_of_ranks] = True

    left_out = (counts * ~wanted).cumsum(axis=1)
    near = np.full((units, examples - left_out[:, -1].min()), np.inf, np.float32)
    _keep_wanted(near, values, bins, wanted)
    at_ranks = np.sort(near)[each_unit, ranks - left_out[each_unit, bins_of_ranks]]
    below, above = np.split(at_ranks.astype(float), 2, axis=1)
    return below + places % 1 * (above - below)


@optimised_once
@kernel
def _count(bins: np.ndarray, counts: np.ndarray, values: np.ndarray, lows: np.ndarray, scales: np.ndarray) -> None:
    for unit in range(len(values)):
        low, scale = lows[unit], scales[unit]
        for example in range(values.shape[1]):
            bins[unit, example] = place = uint32(int32((values[unit, example] - low) * scale))
            counts[unit, place] += 1


@optimised_once
@kernel
def _keep_wanted(near: np.ndarray, values: np.ndarray, bins: np.ndarray, wanted: np.ndarray) -> None:
    for unit in range(len(values)):
        kept = 0
        for example in range(values.shape[1]):
            if wanted[unit, bins[unit, example]]:
                near[unit, kept] = values[unit, example]
                kept += 1
