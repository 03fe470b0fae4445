"""When an accuracy curve has reached a target."""

import numpy as np

_ROUNDING = 1e-9


def running_median(accuracy: np.ndarray) -> np.ndarray:
    """Return the median of each evaluation and its two neighbours.

    The first stays as it is. The last takes the last three, so that luck there cannot count.
    """
    if len(accuracy) < 3:
        return accuracy
    triples = [accuracy[:-2], accuracy[1:-1], accuracy[2:]]
    _, medians, _ = np.sort(triples, axis=0)
    return np.concatenate([accuracy[:1], medians, medians[-1:]])


def first_reached(steps: np.ndarray, accuracy: np.ndarray, target: float) -> float | None:
    """Return the first step at which the accuracy is at the target, or None if there is none."""
    reached = steps[accuracy >= target - _ROUNDING]
    return float(reached[0]) if len(reached) else None


def rows_to_confirm(accuracy: np.ndarray, target: float) -> int | None:
    """Return how many evaluations show that the running median has reached the target. None if it has not."""
    if len(accuracy) < 3:
        return None
    row = first_reached(np.arange(len(accuracy)), running_median(accuracy), target)
    if row is None:
        return None
    return max(3, int(row) + 2)  # rows count from 0, and a row's median needs the next row too
