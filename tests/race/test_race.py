"""The race's rules, on trials whose curves are made up from their settings. One test then trains for real."""

import csv
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bnrepro.analysis import tuning
from bnrepro.analysis.claims import verify
from bnrepro.analysis.discovery import find
from bnrepro.errors import BadInput
from bnrepro.figures.plot import plot
from bnrepro.race import race
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.manifest import RaceRecord
from bnrepro.runs.schedule import next_row
from bnrepro.settings import InceptionSettings
from bnrepro.settings.race import ENTRANTS, RaceSettings
from tests.helpers import invoke, write_photos, write_run

OUT = Path("race")


@pytest.fixture
def trained(monkeypatch):
    """Accuracy rises at a pace that is best at some rate, and twice as quick with BN. Returns what was trained."""
    log = []

    def pretend(tally, *_):
        for task in tally.pending:
            log.append(settings := task.job.settings)
            best_rate = 0.405 if settings.bn else 0.015
            distance = abs(math.log(settings.lr / best_rate, 3)) + abs(math.log2(settings.decay_steps / 400))
            pace = (
                (1 + settings.bn) * (1 + settings.seed / 50) / 200 / (1 + distance + abs(settings.dropout - 0.2)) ** 2
            )
            steps = [0]
            while steps[-1] < settings.steps:
                steps.append(next_row(steps[-1], settings))
            for file in task.folder.glob("*"):
                file.unlink()
            if task.folder.exists():
                task.folder.rmdir()
            write_run(task.folder, settings, {step: min(0.9, 0.1 + pace * step) for step in steps}, data="photos")
            (task.folder / "timing.csv").write_text(
                "step,seconds\n" + "".join(f"{step},{step / 2}\n" for step in steps)
            )
            tally.end(task, None)

    monkeypatch.setattr("bnrepro.sweeps.launch.run_locally", pretend)
    monkeypatch.setattr("bnrepro.sweeps.plan.Task.steps_left", lambda task: 1)
    return log


@pytest.fixture
def photos():
    return write_photos(Path("photos"), train=14)


def run(photos, **values):
    race(RaceSettings(**{"steps": 400, "seeds": 3, "batch_size": 32} | values), photos, OUT, jobs=1)
    return RaceRecord.read(OUT / "race.json")


def test_a_winner_on_an_edge_widens_the_range_for_everyone(photos, trained):
    record = run(photos)
    assert [[entry.entrant for entry in record.trials].count(name) for name in ENTRANTS] == [10] * 3
    assert [entry.run for entry in record.winners[:2]] == [
        "trials/no-bn_lr-0.015_decay-400_dropout-0.2",
        "trials/bn_lr-0.405_decay-400_dropout-0.2",
    ]
    assert (record.target, record.on_edge) == (0.89, {})
    assert {(each.seed, bool(each.holdout)) for each in trained} == {(0, True), (1, False), (2, False), (3, False)}


def test_the_limit_on_trials_is_said(photos, trained):
    assert "rate" in run(photos, trials=3).on_edge["bn"] and "still on the edge" in plot("race", [OUT])[1].table.caption


def test_a_hopeless_trial_stops_at_the_review(photos, trained):
    record = run(photos)
    lengths = {entry.hopeless: set() for entry in record.trials}
    for entry in record.trials:
        lengths[entry.hopeless].add(find([OUT / entry.run]).runs[0].last_step)
    assert lengths == {True: {100}, False: {400}}


def test_picking_reads_no_validation_accuracy(photos, trained):
    winners = run(photos).winners
    for metrics in OUT.glob("finals/*/metrics.csv"):  # the only logs of the validation images
        metrics.write_text("unreadable")
    trials = find([OUT / "trials"], ["bn=false"]).runs
    assert tuning.ranked(trials, tuning.target_from(trials))[0].folder == OUT / winners[0].run
    write_run(Path("on validation"), InceptionSettings(variant="bn-x5"), {0: 0.1, 500: 0.99}, data="photos")
    with pytest.raises(BadInput, match="validation images"):
        tuning.ranked([*trials, *find([Path("on validation")]).runs], 0.5)


def test_it_resumes_says_so_first_and_refuses_another_races_folder(photos, trained, caplog):
    caplog.set_level("INFO")
    first = run(photos)
    assert any("33 to 45 runs of 400 steps to go" in message for message in caplog.messages)
    trained.clear()
    assert run(photos) == first and not trained and caplog.messages[-1] == "Every run of this race is done."
    with pytest.raises(BadInput, match="steps=400"):
        run(photos, steps=800)


def test_the_forecast_counts_rounds_begun_past_the_least(photos, trained, caplog):
    record = run(photos)
    shutil.rmtree(OUT / "finals")
    for trial in record.trials[-3:]:
        shutil.rmtree(OUT / trial.run)
        trial.hopeless = False
    record.winners = []
    record.write(OUT / "race.json")
    caplog.set_level("INFO")
    trained.clear()
    run(photos)
    assert len({each.replace(steps=400).model_dump_json() for each in trained}) == 12  # round ten, and nine finals
    assert any("12 to 18 runs of 400 steps to go" in message for message in caplog.messages)


def test_one_suspended_run_does_not_stretch_the_forecast(photos, trained, caplog):
    run(photos)
    for number, path in enumerate(OUT.rglob("run.json")):
        record = RunFolder(path.parent).read_record()
        record.timings.seconds = record.steps_done * (1 if number else 1000)
        record.write(path)
    caplog.set_level("INFO")
    race(RaceSettings(steps=400, seeds=4), photos, OUT, jobs=1, dry_run=True)
    assert "3 runs of 400 steps to go. That should take about 20 minutes" in caplog.messages[-1]


def test_the_table_and_the_control(photos, trained):
    run(photos, target=0.5)
    plain, bn, _ = csv.DictReader(plot("race", [OUT], Path("race.csv"))[0].read_text().splitlines())
    assert list(bn)[:7] == [
        "data",
        "entrant",
        "seeds",
        "target",
        "steps_to_target",
        "seconds_to_target",
        "best_accuracy",
    ]
    assert float(plain["steps_to_target"]) == pytest.approx(0.4 * 200 / 1.04, rel=0.02)
    assert float(bn["seconds_to_target"]) == pytest.approx(float(bn["steps_to_target"]) / 2)
    assert float(bn["speed_up_low"]) <= float(bn["speed_up"]) == pytest.approx(2, rel=0.03)
    (judgement,) = verify(find([OUT]), ["x5-faster"])
    assert (judgement.reading.verdict, judgement.controls[-1].verdict) == ("not-run", "does-not-hold")


def test_a_lower_target_shows_a_baseline_that_levels_off_just_short(photos, trained):
    for final in run(photos, target=0.5).finals:
        if final.entrant == "no-bn":
            metrics = pd.read_csv(path := OUT / final.run / "metrics.csv")
            metrics.assign(accuracy=metrics["accuracy"].clip(upper=0.49)).to_csv(path, index=False)
    _, bn, _ = csv.DictReader(plot("race", [OUT], Path("race.csv"))[0].read_text().splitlines())
    assert float(bn["speed_up"]) == pytest.approx(400 / (0.4 * 100 / 1.04), rel=0.03)
    assert float(bn["speed_up_to_lower_target"]) == pytest.approx(2, rel=0.03)


def test_a_lost_final_run_withholds_the_speed_up_and_is_said_once(photos, trained, caplog):
    finals = run(photos, target=0.5).finals
    shutil.rmtree(OUT / finals[-1].run)
    caplog.clear()
    rows = list(csv.DictReader(plot("race", [OUT], Path("race.csv"))[0].read_text().splitlines()))
    assert [(row["seeds"], row["speed_up"]) for row in rows] == [("3", ""), ("3", ""), ("2", "")]
    assert caplog.text.count("speed-up") == 1 and "lacks 1 of its 9 final runs" in caplog.text


def test_a_miss_stays_in_the_result(photos, trained):
    run(photos, target=0.95)
    assert {(row[4], row[10]) for row in plot("race", [OUT])[1].table.text_rows()} == {("400", "3")}


def test_a_shard_stops_after_its_part_of_a_round(photos, trained):
    assert race(RaceSettings(steps=400), photos, OUT, shard="1/3") == (OUT, False) and len(trained) == 4


def test_the_command_end_to_end(photos, no_workers):
    flags = ["--steps", 2, "--trials", 1, "--seeds", 1, "--width", 0.01, "--image-size", 16, "--batch-size", 4]
    assert "finished" in invoke("race", "--data", photos, "--device", "cpu", "--precision", "fp32", *flags)
    assert invoke("plot", "race").count("With BN and sigmoids") >= 1 and len(find().runs) == 6
