"""The study of late gradients, on curves whose answers are worked out by hand."""

from pathlib import Path

import pytest

from bnrepro.claims.catalogue import verify
from bnrepro.claims.inception.sweeps import STALE_3, STALE_9, STALE_CONTROL, STALE_X5
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from tests.helpers import write_run

RUNS = Path("results/runs")
STEPS = 12_000
SCHEDULES = {
    "inception": {"lr": 0.0015, "decay_steps": 60_000},
    "inception-x5": {"lr": 0.0075, "decay_steps": 60_000},
    "bn-x5": {"lr": 0.0075, "decay_steps": 10_000},
}


def write(variant, staleness, seed, curve, status="finished"):
    values = {"staleness": staleness, "seed": seed, "steps": STEPS, "eval_every": 500, **SCHEDULES[variant]}
    settings = InceptionSettings(variant=variant, **values)
    write_run(RUNS / f"{variant}-{staleness}-{seed}", settings, curve, status, data="photos")


def arriving(step, level=0.8):
    """A curve that jumps from chance to the level."""
    return {each: level if each >= step else 0.1 for each in (0, 50, 100, 200, *range(500, STEPS + 1, 500))}


def write_seeds(variant, staleness, arrivals, levels=(0.8, 0.8, 0.8, 0.8)):
    for seed, step in arrivals.items():
        write(variant, staleness, seed, arriving(step, levels[seed]))


def judgement(claim):
    return verify(find(), [claim])[0]


def test_the_lead_is_set_against_the_controls_on_the_same_seed():
    write_run(RUNS / "mnist", MnistSettings(steps=STEPS), arriving(500))  # which takes no part
    write_seeds("inception", 9, {0: 500, 1: 6000, 2: 9000, 3: 12_000})
    write_seeds("bn-x5", 9, dict.fromkeys(range(4), 1000))
    write_seeds("inception", 0, {1: 3000, 2: 3000, 3: 6000})
    write_seeds("bn-x5", 0, {1: 1000, 2: 1000, 3: 1500})
    reading = judgement("asynchrony").reading
    assert reading.sample.values == pytest.approx([6 / 3, 9 / 3, 12 / 4])
    assert reading.verdict == "holds"
    assert "8.7x with late gradients, and 3.3x" in reading.sample.ours
    assert judgement("x5-faster").control("late-gradients").sample.values == pytest.approx([0.5, 6, 9, 12])


@pytest.mark.parametrize(
    ("variant", "staleness", "verdict"),
    [("inception", 9, "holds"), ("bn-x5", 9, "inconclusive"), ("inception", 0, "inconclusive")],
)
def test_only_the_late_inception_may_miss_the_target(variant, staleness, verdict):
    arrivals = {("inception", 9): 9000, ("bn-x5", 9): 1000, ("inception", 0): 3000, ("bn-x5", 0): 1000}
    for network, step in arrivals.items():
        levels = (0.8, 0.8, 0.6) if network == (variant, staleness) else (0.8, 0.8, 0.8)
        write_seeds(*network, dict.fromkeys(range(3), step), levels)
    reading = judgement("asynchrony").reading
    assert reading.verdict == verdict
    assert ("To 79.0%" if verdict == "holds" else "To 60.0%") in reading.sample.ours


def test_late_runs_alone_decide_neither_this_claim_nor_the_papers():
    write_seeds("inception", 9, dict.fromkeys(range(3), 9000))
    write_seeds("bn-x5", 9, dict.fromkeys(range(3), 1000))
    assert judgement("asynchrony").reading.verdict == "not-run"
    assert judgement("x5-faster").reading.verdict == "not-run"


def test_a_collapse_to_chance_is_counted_apart_from_an_overflow():
    write("inception-x5", 9, 0, {0: 0.1, 50: 0.1}, status="diverged")
    write("inception-x5", 9, 1, arriving(500, level=0.5))
    for seed in (2, 3):
        write("inception-x5", 9, seed, arriving(500, level=0.1) | dict.fromkeys((500, 1000, 1500), 0.4))
    diverges = judgement("x5-diverges")
    assert diverges.reading.verdict == "not-run"
    assert diverges.control("late-gradients").sample.values.tolist() == [1, 0, 0, 0]
    assert diverges.control("collapses").sample.values.tolist() == [0, 0, 1, 1]


def test_the_sweeps_follow_the_protocol():
    def schedules(sweep):
        settings = [job.settings for job in sweep.expanded().jobs]
        return {each.variant: (each.lr, each.steps, each.decay_steps) for each in settings}

    assert schedules(STALE_9) == {
        "inception": (0.0015, 60_000, 60_000),
        "bn-baseline": (0.0015, 40_000, 60_000),
        "bn-x5": (0.0075, 20_000, 10_000),
        "bn-x30": (0.045, 20_000, 10_000),
        "bn-x5-sigmoid": (0.0075, 20_000, 10_000),
    }
    assert schedules(STALE_3) == schedules(STALE_CONTROL)
    assert schedules(STALE_CONTROL).items() < schedules(STALE_9).items()
    assert schedules(STALE_X5) == {"inception-x5": (0.0075, 10_000, 60_000)}
