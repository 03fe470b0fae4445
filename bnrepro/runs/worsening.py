"""Whether a group's new seeds are worse than its old ones: in accuracy, in steps to the target or in drift."""

import math
from collections.abc import Callable, Mapping
from statistics import mean, median, stdev
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bnrepro.runs.curves import beats_guessing, chance, last_value, smoothed
from bnrepro.runs.drift import median_drift
from bnrepro.runs.run import Run

FALSE_ALARMS = 0.05  # the share of unchanged nights that may fail, over all groups and measures
TOLERATED_RATIO = math.sqrt(2)  # of steps and of drift: halfway to twice as much, on a scale of ratios
# The targets lie this far under the old runs' best. One alone is crossed by luck, where the curve is nearly flat.
TARGET_MARGINS = np.array([0.01, 0.02, 0.03, 0.04])
# How far under the worst old seed a healthy one can end. The first is for a curve that has levelled off. One that
# still climbs adds its late gain, since a slow seed lags by that much, but never beyond the second.
SEED_GAP, LARGEST_SEED_GAP = 0.10, 0.25


class RunScore(NamedTuple):
    """What is compared of one run."""

    accuracy: float
    guess: float  # the accuracy of a network that has learned nothing
    curve: pd.Series | None = None  # smoothed; None if the run ends no better than a guess
    drift: float | None = None
    late_gain: float = 0.0  # of accuracy, in the second half of the run

    @classmethod
    def of(cls, run: Run, unit: float = 1.0) -> "RunScore":
        """`unit` is what a tracked run logs for a perfect accuracy: 1, or 100 if it logs percent."""
        if not run.record.is_trained:  # of a user's own loop we know only what it logs
            curve = run.curve() / unit
            return cls(float(curve.iloc[-1]), guess=0, late_gain=_late_gain(curve))
        if run.diverged or not beats_guessing(last_value(run), run):
            return cls(last_value(run), chance(run))
        drift = median_drift(run) if run.activations_file.exists() else math.nan
        curve = smoothed(run)
        return cls(last_value(run), chance(run), curve, drift if 0 < drift < math.inf else None, _late_gain(curve))


def _late_gain(curve: pd.Series) -> float:
    halfway = np.interp(curve.index[-1] / 2, curve.index, curve)
    return max(0.0, float(curve.iloc[-1] - halfway))


ScoresBySeed = Mapping[int, RunScore]  # by seed


class Worsening(NamedTuple):
    """Of one measure, over the seeds."""

    size: float
    tolerated: float
    explained: float  # by the spread of the seeds; infinite if there are too few to show one

    @property
    def limit(self) -> float:
        return max(self.tolerated, self.explained)

    @property
    def excess(self) -> float:
        return round(self.size - self.limit, 9)

    @property
    def undecided(self) -> bool:
        return self.excess <= 0 and (round(self.size, 9) > self.tolerated or self.explained == math.inf)


def count_collapsed(old: ScoresBySeed, new: ScoresBySeed, tolerance: float) -> int:
    """The new runs that end with under half of what every old run learned, or whose curve never shows a tenth of it."""
    guess = next(iter(old.values())).guess

    def under(share: float, before: dict[int, float], after: dict[int, float]) -> set[int]:
        worst = min(before.values(), default=0)
        if worst < (1 + guess) / 2:  # this early in training, healthy seeds lie far apart
            return set()
        limit = min(guess + share * (worst - guess), worst - tolerance / 100)
        return {seed for seed, accuracy in after.items() if accuracy < limit}

    ends = ({seed: score.accuracy for seed, score in night.items()} for night in (old, new))
    peaks = ({seed: curve.max() for seed, curve in _curves(night).items()} for night in (old, new))
    return len(under(0.5, *ends) | under(0.1, *peaks))


def is_beyond_any_seed(old: ScoresBySeed, new: ScoresBySeed, tolerance: float) -> bool:
    """Whether even the best new run ends too far under the worst old one for luck, however few the seeds."""
    worst_old = min(old.values(), key=lambda score: score.accuracy)
    best_new = max(score.accuracy for score in new.values())
    fall = worst_old.accuracy - best_new
    gap = min(SEED_GAP + max(score.late_gain for score in old.values()), LARGEST_SEED_GAP)
    if fall <= max(gap, tolerance / 100):
        return False
    learned = worst_old.accuracy - worst_old.guess
    is_past_halfway = learned >= (1 - worst_old.guess) / 2
    # Before halfway, healthy seeds lie far apart. Only losing nearly everything is then beyond them.
    return is_past_halfway or fall > 0.9 * learned


def worsenings(old: ScoresBySeed, new: ScoresBySeed, tolerance: float, groups: int) -> dict[str, Worsening]:
    """By the outcome that each would give. A fall is in points, and the other two are logarithms of ratios."""
    risk = FALSE_ALARMS / groups  # half of it goes to the fall, and a quarter to each of the others
    scores = [*old.values(), *new.values()]
    found = {"fell": _test(_errors(old), _errors(new), tolerance, risk / 2)}
    if all(score.curve is not None for score in scores):
        targets = median(curve.max() for curve in _curves(old).values()) - TARGET_MARGINS
        # A curve that ends lower also reaches the targets later, and that fall has been judged already.
        lowered = targets - max(0, found["fell"].size) / 100
        steps = _log_steps(old, targets), _log_steps(new, lowered)
        found["slower"] = _test(*steps, math.log(TOLERATED_RATIO), risk / 4)
    if all(score.drift for score in scores):
        # By the median, since at a high rate the odd healthy seed drifts five times as far as the rest.
        found["drifted"] = _test(_log_drifts(old), _log_drifts(new), math.log(TOLERATED_RATIO), risk / 4, median)
    return found


def _curves(night: ScoresBySeed) -> dict[int, pd.Series]:
    return {seed: score.curve for seed, score in night.items() if score.curve is not None}


def _errors(night: ScoresBySeed) -> dict[int, float]:
    return {seed: 100 * (1 - score.accuracy) for seed, score in night.items()}


def _log_drifts(night: ScoresBySeed) -> dict[int, float]:
    return {seed: math.log(score.drift) for seed, score in night.items() if score.drift}


def _log_steps(night: ScoresBySeed, targets: np.ndarray) -> dict[int, float]:
    return {seed: float(np.log(_steps_to(curve, targets)).mean()) for seed, curve in _curves(night).items()}


def _steps_to(curve: pd.Series, targets: np.ndarray) -> np.ndarray:
    """Between two rows it goes by a straight line. A miss counts as twice the run's length."""
    steps, best_so_far = curve.index.to_numpy(), np.maximum.accumulate(curve.to_numpy())
    return np.interp(targets - 1e-9, best_so_far, steps, right=2 * steps[-1]).clip(1)


def _test(
    old: dict[int, float], new: dict[int, float], tolerated: float, risk: float, centre: Callable[..., float] = mean
) -> Worsening:
    """By Student's t on the old runs' spread, since new runs that go wrong would excuse themselves with theirs."""
    sample = list((old if len(old) > 1 else new).values())
    spread = stdtrit(len(sample) - 1, 1 - risk) * stdev(sample) if len(sample) > 1 else math.inf
    tests = []
    if changes := [new[seed] - old[seed] for seed in new if seed in old]:
        explained = spread * math.sqrt(2) if len(sample) > 1 else 0  # a lone seed should repeat itself
        if len(changes) > 1:  # equal seeds mostly change alike, which shows smaller changes
            explained = min(explained, stdtrit(len(changes) - 1, 1 - risk) * stdev(changes))
        tests.append(Worsening(centre(changes), tolerated, float(explained) / math.sqrt(len(changes))))
    if len(changes) < len(new):
        explained = spread * math.sqrt(1 / len(old) + 1 / len(new))
        tests.append(Worsening(centre(new.values()) - centre(old.values()), tolerated, float(explained)))
    return max(tests, key=lambda test: test.excess)
