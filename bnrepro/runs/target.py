"""When an accuracy curve has reached a target."""

import numpy as np

_ROUNDING = 1e-9


def running_median(accuracy: np.ndarray) -> np.ndarray:
    """Of three evaluations. The last takes the last three, so that luck there cannot count. The first stays."""
    if len(accuracy) < 3:
        return accuracy
    medians = np.sort([accuracy[:-2], accuracy[1:-1], accuracy[2:]], axis=0)[1]
    return np.concatenate([accuracy[:1], medians, medians[-1:]])


def first_reached(steps: np.ndarray, accuracy: np.ndarray, target: float) -> float | None:
    reached = steps[accuracy >= target - _ROUNDING]
    return float(reached[0]) if len(reached) else None


def rows_to_show(accuracy: np.ndarray, target: float) -> int | None:
    """How many evaluations it takes to know that the running median has reached the target. None if it has not."""
    if len(accuracy) < 3:
        return None
    row = first_reached(np.arange(len(accuracy)), running_median(accuracy), target)
    return None if row is None else max(3, int(row) + 2)
