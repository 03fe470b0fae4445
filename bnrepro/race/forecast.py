"""How long the rest of a race will take."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import mean, median

from bnrepro.models.inception.preparing import prepared
from bnrepro.models.inception.settings import Execution, InceptionSettings
from bnrepro.progress import duration
from bnrepro.race import ENTRANTS
from bnrepro.race.record import RaceRecord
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
    trials = [run.last_step for run in done if run.facts["holdout"]]
    finals_left = max(0, finalists * settings.seeds - (len(done) - len(trials)))
    whole = 0 if settings.target else 1 / len(ENTRANTS)  # the trials that set the target
    length = mean(trials) if len(trials) >= 4 * len(ENTRANTS) else settings.steps * (whole + (1 - whole) * _USUAL_SHARE)
    trials_left = [max(0, len(ENTRANTS) * rounds - len(trials)) for rounds in (fewest, most)]
    if not finals_left + trials_left[1]:
        return "Every run of this race is done."
    # A round after the first has one trial for each entrant, so more jobs than that stand idle.
    steps_in_turn = [
        left * length / min(at_a_time, len(ENTRANTS)) + -(-finals_left // at_a_time) * settings.steps
        for left in trials_left
    ]
    counts = [left + finals_left for left in trials_left]
    paces = [run.record.timings.seconds / run.record.steps_done for run in runs if run.record.steps_done]
    pace = median(paces) if paces else first_pace()  # the median, since a suspended run's clock keeps counting
    times = [duration(steps * pace) for steps in steps_in_turn]
    how_many, how_long = (" to ".join(dict.fromkeys(map(str, each))) for each in (counts, times))
    runs_left = "1 run" if how_many == "1" else f"{how_many} runs"
    return (
        f"The race has {runs_left} of at most {settings.steps:,} steps to go. That should take about {how_long}, "
        f"with {at_a_time} at a time. The same command resumes it."
    )


def timed_pace(settings: InceptionSettings, data: Path, execution: Execution) -> float:
    """Seconds a step, from up to a second of training. Machines differ too much for a fixed figure."""
    with prepared(settings, data, execution) as training, closing(training.make_trainer()) as trainer:
        trainer.advance(0, 1)  # compiles the kernels
        start, steps = time.perf_counter(), 0
        while steps < 30 and time.perf_counter() - start < 1:
            steps += 1
            trainer.advance(steps, 1)
        return _WITH_EVALUATIONS * (time.perf_counter() - start) / steps
