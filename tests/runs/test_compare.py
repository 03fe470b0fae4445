import json
import math
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from scipy import stats

import bnrepro as package
from bnrepro import compare
from bnrepro.api.sweeps import run_sweep
from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from bnrepro.runs.groups import group_runs
from scripts import gate_error_rates
from tests.helpers import COMMAND, ROOT, bnrepro, invoke, write_run, write_sweep

OLD, NEW = Path("old"), Path("new")
STEADY = [0.9, 0.901, 0.902]


def night(folder, accuracies, first_seed=None, status="finished", learns_at=500, drift=None, **values):
    """Each run is at chance until `learns_at`, and then at its accuracy. By default the nights share no seed."""
    first_seed = 10 * (folder == NEW) if first_seed is None else first_seed
    for number, accuracy in enumerate(accuracies):
        settings = MnistSettings(**{"steps": 2000, "eval_every": 100, "seed": first_seed + number} | values)
        curve = {step: accuracy if step >= learns_at else 0.1 for step in range(0, 2001, 100)}
        write_run(folder / settings.folder_name(), settings, curve, "finished" if number else status, drift=drift)


def outcomes(**options):
    return [change.outcome for change in compare(OLD, NEW, **options)]


@pytest.mark.parametrize(
    ("old", "new", "how", "outcome"),
    [
        (STEADY, [0.895, 0.896, 0.897], {}, "ok"),  # more than the seeds explain, but within the tolerance
        (STEADY, [0.95, 0.96, 0.97], {}, "ok"),
        (STEADY, [0.85, 0.851, 0.852], {}, "fell"),
        (STEADY, [0.7, 0.85, 0.95], {}, "fell"),  # the new runs' own spread is no excuse
        (STEADY, [0.9, 0.1, 0.901, 0.1, 0.902], {}, "collapsed"),
        ([0.9], [0.9], {"learns_at": 2000}, "collapsed"),  # every row but the last is at chance
        (STEADY, STEADY, {"learns_at": 1000}, "slower"),
        (STEADY, STEADY, {"learns_at": 600}, "ok"),
        (STEADY, STEADY, {"status": "diverged"}, "diverged"),
        (STEADY, STEADY, {"status": "failed"}, "incomplete"),
        ([0.8, 0.85, 0.9], [0.78, 0.83, 0.88], {}, "undecided"),
        ([0.8, 0.85, 0.9], [0.78, 0.83, 0.88], {"first_seed": 0}, "fell"),  # each seed lost two points
        ([0.9], [0.85], {}, "undecided"),
        ([0.9], [0.85], {"first_seed": 0}, "fell"),
        ([0.92], [0.55], {}, "fell"),  # no seed could explain that
        ([0.92, 0.8], [0.6], {}, "fell"),
        ([0.4], [0.11], {}, "fell"),
        ([0.4], [0.15], {}, "undecided"),  # too early in training to call it a collapse
    ],
)
def test_the_rule(old, new, how, outcome):
    night(OLD, old), night(NEW, new, **how)
    [change] = compare(OLD, NEW)
    assert (change.outcome, change.failed) == (outcome, outcome not in ("ok", "undecided"))


def test_a_fall_within_the_tolerance_passes_by_every_measure():
    night(OLD, STEADY), night(NEW, [0.3, 0.301, 0.302])
    assert (outcomes(tolerance=61), outcomes(tolerance=59)) == (["ok"], ["collapsed"])


def test_twice_the_drift_fails():
    night(OLD, STEADY, drift=[1, 2, 3]), night(NEW, STEADY, drift=[2, 4, 6])
    [change] = compare(OLD, NEW)
    assert (change.outcome, change.drift_ratio, change.steps_ratio) == ("drifted", pytest.approx(2), pytest.approx(1))


def test_one_seed_that_drifts_far_is_no_fault():
    night(OLD, STEADY, drift=[1]), night(NEW, STEADY[:2], drift=[1]), night(NEW, [0.9], first_seed=20, drift=[9])
    assert outcomes() == ["ok"]


def test_the_smallest_visible_fall_is_scipys():
    old, new = [0.8, 0.85, 0.9], [0.79, 0.82, 0.89]
    night(OLD, old), night(NEW, new, first_seed=0), night(Path("unpaired"), new, first_seed=5)
    paired, unpaired = (
        json.loads(invoke("compare", OLD, folder, "--json"))[0]["smallest_visible_fall"] for folder in (NEW, "unpaired")
    )
    low, high = stats.ttest_rel(old, new).confidence_interval(0.95)
    assert paired == pytest.approx(50 * (high - low))
    assert unpaired == pytest.approx(stats.t.ppf(0.975, 2) * 5 * math.sqrt(2 / 3))


def test_a_missing_group_fails_a_new_one_does_not_and_the_table_is_markdown():
    night(OLD, [0.9]), night(NEW, [0.9], bn=True)
    assert [(change.outcome, change.failed) for change in compare("old", "new")] == [("missing", True), ("new", False)]
    finished = bnrepro("compare", OLD, NEW)
    assert finished.returncode == 1 and "missing" in finished.stderr
    assert [line.count("|") for line in finished.stdout.splitlines()[:4]] == [10] * 4


@pytest.mark.parametrize("extra", [{"eval_every": 200}, {"unit": 3}, {"lr": 1.0}])
def test_an_extra_run_makes_nothing_missing(extra):
    night(OLD, STEADY), night(NEW, STEADY), night(NEW, [0.9], **extra)
    assert not any(change.failed for change in compare(OLD, NEW))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ({"preset": "plain"}, {}, 'preset = "plain"'),
        ({"preset": "plain", "lr": 3.0}, {"lr": 3.0}, 'preset = "plain"'),
        ({"lr": 0.1}, {}, "lr=0.12"),
    ],
)
def test_a_missing_group_names_what_the_new_runs_changed(old, new, named):
    night(OLD, STEADY, **old), night(NEW, STEADY, **new)
    missing, _ = compare(OLD, NEW)
    assert missing.outcome == "missing" and named in missing.note


def test_runs_that_only_log_other_percentiles_are_compared():
    night(OLD, STEADY, percentiles="test", drift=[1]), night(NEW, STEADY, drift=[9])
    assert outcomes() == ["ok"]


def test_an_old_night_that_lacks_a_shard_fails(idx, no_workers):
    grid = write_sweep("[settings]\nsteps = 5\n[grid]\nlr = [0.1, 0.2]")
    run_sweep(grid, out=OLD, data=idx, shard="1/2"), run_sweep(grid, out=NEW, data=idx)
    assert outcomes() == ["ok", "incomplete"]


def test_runs_that_left_the_grid_do_not_count(idx, no_workers, caplog):
    for out, seeds in ((OLD, [0, 1, 2]), (NEW, [0, 1, 2]), (NEW, [3, 4])):
        run_sweep(write_sweep(f"[settings]\nsteps = 5\n[grid]\nseed = {seeds}"), out=out, data=idx)
    [change] = compare(OLD, NEW)
    assert (change.old_seeds, change.new_seeds) == (3, 2) and "seed-0" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        (0.9, 0.88, "undecided"),
        (0.9, 0.1, "collapsed"),
        (76, 1.0, "collapsed"),
        (0.45, 0.001, "fell"),
        (92, 75, "fell"),
    ],
)
def test_tracked_runs_are_compared(old, new, outcome):
    for folder, logged in ((OLD, old), (NEW, new)):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
        with package.track(model, folder) as tracker:
            model(torch.eye(2)).sum().backward()
            tracker.step(accuracy=logged)
    assert outcomes() == [outcome]


def test_with_nothing_to_compare_with_it_refuses():
    OLD.mkdir(), night(NEW, [0.9])
    with pytest.raises(BadInput, match="no finished run"):
        compare(OLD, NEW)


@pytest.mark.posix
def test_the_workflow_passes_its_first_night_and_stops_a_slow_slide():
    workflow = (ROOT / ".github" / "workflows" / "sweep.yml").read_text()
    step = re.search(r"Gate on what got worse.*?run: \|\n(.*?)\n {6}- ", workflow, re.DOTALL)[1]
    script = f'GITHUB_STEP_SUMMARY=summary.md; bnrepro() {{ {shlex.join(COMMAND)} "$@"; }}\n{step}'
    statuses = []
    for slide in (0, 0.009, 0.018):
        shutil.rmtree("results", ignore_errors=True)
        night(Path("results/runs/sweep"), [accuracy - slide for accuracy in STEADY])
        statuses.append(subprocess.run(["bash", "-eo", "pipefail", "-c", script]).returncode)
    assert statuses == [0, 0, 1] and Path("summary.md").read_text().count("FAILS") == 1


def test_the_error_rates_on_the_seeds_of_figure_1(monkeypatch):
    monkeypatch.setattr(gate_error_rates, "NIGHTS", 40)
    runs = find(where=["bn=true", "preset=paper", "steps=50000"], reference=True).runs
    sweep = [max(group_runs(runs), key=lambda group: len(group.runs))]
    assert gate_error_rates.false_alarms(sweep) <= 0.05
    assert min(gate_error_rates.caught(sweep, *fault) for fault in gate_error_rates.FAULTS.values()) >= 0.95
