"""How long the rest of a race will take."""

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


def forecast(
    wanted: RaceRecord,
    earlier: RaceRecord,
    runs: Sequence[Run],
    finalists: int,
    at_a_time: int,
    first_pace: Callable[[], float],
) -> str:
    """From the pace and the length of the runs so far, where there are any."""
    settings = wanted.settings
    fewest, most = settings.trials, settings.most_trials
    if earlier.settings.trials == settings.trials:
        fewest = max(fewest, len(earlier.trials) // len(ENTRANTS))
        most = fewest if earlier.winners else most
    done = [run for run in runs if run.complete]
    trials = [run for run in done if run.facts["holdout"]]
    finals_left = max(0, finalists * settings.seeds - (len(done) - len(trials)))
    trials_left = [max(0, len(ENTRANTS) * rounds - len(trials)) for rounds in (fewest, most)]
    if not finals_left + trials_left[1]:
        return "Every run of this race is done."
    steps_in_turn = [
        _trial_steps_in_turn(settings, trials, left, at_a_time) + -(-finals_left // at_a_time) * settings.steps
        for left in trials_left
    ]
    counts = [left + finals_left for left in trials_left]
    paces = [run.record.timings.seconds / run.record.steps_done for run in runs if run.record.steps_done]
    pace = median(paces) if paces else first_pace()  # the median, since a suspended run's clock keeps counting
    times = [duration(steps * pace) for steps in steps_in_turn]
    how_many, how_long = _span([str(count) for count in counts]), _span(times)
    runs_left = "1 run" if how_many == "1" else f"{how_many} runs"
    return (
        f"The race has {runs_left} of at most {settings.steps:,} steps to go. That should take about {how_long}, "
        f"with {at_a_time} at a time. The same command resumes it."
    )


def _trial_steps_in_turn(settings: RaceSettings, done: Sequence[Run], left: int, at_a_time: int) -> float:
    """Jobs stand idle where a round has too few trials for them, and while its trial without BN sets the target."""
    first_round = len(FIRST_RATES) * len(ENTRANTS)
    stopped = [run.last_step for run in done if settings.target or run.facts["norm"] != "none"]
    length = mean(stopped) if len(done) >= first_round and stopped else settings.steps * _USUAL_SHARE
    stages = [(len(ENTRANTS), length)] if settings.target else [(1, settings.steps), (len(ENTRANTS) - 1, length)]

    def steps_of(trials: int, each_entrant_has: int) -> float:
        in_turn = sum(entrants * steps / min(at_a_time, entrants * each_entrant_has) for entrants, steps in stages)
        return trials / len(ENTRANTS) * in_turn

    of_first_round = min(left, max(0, first_round - len(done)))
    return steps_of(of_first_round, len(FIRST_RATES)) + steps_of(left - of_first_round, 1)


def _span(ends: Sequence[str]) -> str:
    """Such as "4.5 to 5.3 hours"."""
    (low, _, unit), high = ends[0].partition(" "), ends[1]
    return high if ends[0] == high else f"{low if high.endswith(unit) else ends[0]} to {high}"


def timed_pace(settings: InceptionSettings, data: Path, execution: Execution) -> float:
    """Seconds a step, from up to a second of training. Machines differ too much for a fixed figure."""
    with prepared(settings, data, execution) as training, closing(training.make_trainer()) as trainer:
        trainer.advance(0, 1)  # compiles the kernels
        start, steps = time.perf_counter(), 0
        while steps < 30 and time.perf_counter() - start < 1:
            steps += 1
            trainer.advance(steps, 1)
        return _WITH_EVALUATIONS * (time.perf_counter() - start) / steps
