"""How long the rest of a race will take."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import mean, median

from bnrepro.models.inception.preparing import prepared
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.progress import duration
from bnrepro.race import ENTRANTS, RaceSettings
from bnrepro.race.record import RaceRecord
from bnrepro.race.tuning import FIRST_RATES
from bnrepro.runs.execution import Execution
from bnrepro.runs.run import Run

_USUAL_SHARE = 0.5  # of the budget, that a trial takes before it stops
_WITH_EVALUATIONS = 1.2  # a run's time, as a multiple of its steps' alone
_MOST_TIMED_STEPS = 30


def forecast(
    wanted: RaceRecord,
    earlier: RaceRecord,
    runs: Sequence[Run],
    finalists: int,
    at_a_time: int,
    first_pace: Callable[[], float],
) -> str:
    """Say how many runs a race has to go, and how long they should take.

    Args:
        wanted: The race that is asked for.
        earlier: The race as its folder has it.
        runs: Its runs so far, which give the pace and the usual length of a trial.
        finalists: How many networks get final runs.
        at_a_time: How many runs train at once.
        first_pace: Gives the seconds a step. It is called only if no run has trained yet.
    """
    settings = wanted.settings
    done = [run for run in runs if run.complete]
    trials_done = [run for run in done if run.facts["holdout"]]
    finals_done = len(done) - len(trials_done)
    finals_left = max(0, finalists * settings.seeds - finals_done)
    fewest_rounds, most_rounds = _range_of_rounds(settings, earlier)
    fewest_trials_left = max(0, len(ENTRANTS) * fewest_rounds - len(trials_done))
    most_trials_left = max(0, len(ENTRANTS) * most_rounds - len(trials_done))
    if finals_left == 0 and most_trials_left == 0:
        return "Every run of this race is done."

    paces = [run.record.timings.seconds / run.record.steps_done for run in runs if run.record.steps_done]
    pace = median(paces) if paces else first_pace()  # the median, since a suspended run's clock keeps counting
    final_steps = math.ceil(finals_left / at_a_time) * settings.steps
    fewest_steps = _trial_steps_in_turn(settings, trials_done, fewest_trials_left, at_a_time) + final_steps
    most_steps = _trial_steps_in_turn(settings, trials_done, most_trials_left, at_a_time) + final_steps

    how_long = _span(duration(fewest_steps * pace), duration(most_steps * pace))
    how_many = _span(str(fewest_trials_left + finals_left), str(most_trials_left + finals_left))
    runs_left = "1 run" if how_many == "1" else f"{how_many} runs"
    return (
        f"The race has {runs_left} of at most {settings.steps:,} steps to go. That should take about {how_long}, "
        f"with {at_a_time} at a time. The same command resumes it."
    )


def _range_of_rounds(settings: RaceSettings, earlier: RaceRecord) -> tuple[int, int]:
    """Return the fewest and the most trials that each entrant may have in the end."""
    if earlier.settings.trials != settings.trials:
        return settings.trials, settings.most_trials
    begun = len(earlier.trials) // len(ENTRANTS)
    fewest = max(settings.trials, begun)
    most = fewest if earlier.winners else settings.most_trials
    return fewest, most


def _trial_steps_in_turn(settings: RaceSettings, done: Sequence[Run], left: int, at_a_time: int) -> float:
    """Return how long the trials that are left will take, as a number of steps one after another.

    Jobs stand idle where a round has too few trials for them, and while its trial without BN sets the target.
    """
    first_round = len(FIRST_RATES) * len(ENTRANTS)
    stopped_at = [run.last_step for run in done if settings.target or run.facts["norm"] != "none"]
    usual_length = settings.steps * _USUAL_SHARE
    if len(done) >= first_round and stopped_at:
        usual_length = mean(stopped_at)

    # A round's stages come one after another. Each has so many entrants, whose trials take so many steps.
    stages: list[tuple[int, float]] = [(len(ENTRANTS), usual_length)]
    if not settings.target:
        stages = [(1, settings.steps), (len(ENTRANTS) - 1, usual_length)]

    def steps_of(trials: int, trials_an_entrant: int) -> float:
        steps_for_one_each = sum(
            entrants * steps / min(at_a_time, entrants * trials_an_entrant) for entrants, steps in stages
        )
        return trials / len(ENTRANTS) * steps_for_one_each

    left_in_first_round = min(left, max(0, first_round - len(done)))
    left_in_later_rounds = left - left_in_first_round
    return steps_of(left_in_first_round, len(FIRST_RATES)) + steps_of(left_in_later_rounds, 1)


def _span(low: str, high: str) -> str:
    """Join two amounts, with a unit that they share said once: "4.5 to 5.3 hours"."""
    if low == high:
        return high
    number, _, unit = low.partition(" ")
    if high.endswith(unit):
        return f"{number} to {high}"
    return f"{low} to {high}"


def timed_pace(settings: InceptionSettings, data: Path, execution: Execution) -> float:
    """Measure the seconds a step, by up to a second of training. Machines differ too much for a fixed figure."""
    with prepared(settings, data, execution) as training, closing(training.make_trainer()) as trainer:
        trainer.advance(0, 1)  # compiles the kernels
        start = time.perf_counter()
        steps = 0
        while steps < _MOST_TIMED_STEPS and time.perf_counter() - start < 1:
            steps += 1
            trainer.advance(steps, 1)
        return _WITH_EVALUATIONS * (time.perf_counter() - start) / steps
