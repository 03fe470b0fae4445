"""How long the rest of a race will take."""

from collections.abc import Sequence
from statistics import mean, median

from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.kinds import KINDS
from bnrepro.progress import duration
from bnrepro.race import ENTRANTS, RaceSettings
from bnrepro.race.record import RaceRecord
from bnrepro.runs.run import Run

_USUAL_SHARE = 0.5  # of the budget, that a trial takes before it stops


def forecast(wanted: RaceRecord, earlier: RaceRecord, runs: Sequence[Run], finalists: int, at_a_time: int) -> str:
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
    times = [duration(steps * _pace(settings, runs)) for steps in steps_in_turn]
    how_many, how_long = (" to ".join(dict.fromkeys(map(str, each))) for each in (counts, times))
    runs_left = "1 run" if how_many == "1" else f"{how_many} runs"
    return (
        f"The race has {runs_left} of at most {settings.steps:,} steps to go. That should take about {how_long}, "
        f"with {at_a_time} at a time. The same command resumes it."
    )


def _pace(settings: RaceSettings, runs: Sequence[Run]) -> float:
    """Seconds a step. It is the median, since a suspended run's clock keeps counting."""
    paces = [run.record.timings.seconds / run.record.steps_done for run in runs if run.record.steps_done]
    size = max(0.2, settings.width / 0.25 * (settings.image_size / 64) ** 2 * settings.batch_size / 32)
    return median(paces) if paces else KINDS[InceptionSettings.command].seconds_a_step * size
