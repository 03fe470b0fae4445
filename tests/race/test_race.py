"""The race's rules, on trials whose curves are made up from their settings. One test then trains for real."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bnrepro.claims.catalogue import verify
from bnrepro.data.photos.imagenette import IMAGENETTE_CLASSES
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.trainer import next_row
from bnrepro.race import ENTRANTS, RaceSettings, tuning
from bnrepro.race.protocol import race
from bnrepro.race.record import RaceRecord
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import Execution
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train as train_one
from bnrepro.runs.target import rows_to_confirm
from scripts.keep_reference import keep
from tests.helpers import TINY_INCEPTION, invoke, logs, plot, write_photos, write_run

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
            curve = {step: min(0.9, 0.1 + pace * step) for step in steps}
            if task.until and (rows := rows_to_confirm(np.array(list(curve.values())), task.until)):
                steps, curve = steps[:rows], dict(list(curve.items())[:rows])
                settings = settings.replace(steps=steps[-1])
            for file in task.folder.glob("*"):
                file.unlink()
            if task.folder.exists():
                task.folder.rmdir()
            write_run(task.folder, settings, curve, data="photos")
            (task.folder / "timing.csv").write_text(
                "step,seconds\n" + "".join(f"{step},{step / 2}\n" for step in steps)
            )
            tally.end(task, None)

    monkeypatch.setattr("bnrepro.sweeps.launch.run_locally", pretend)
    monkeypatch.setattr("bnrepro.sweeps.plan.Task.steps_left", lambda task: 1)
    monkeypatch.setattr("bnrepro.race.protocol.timed_pace", lambda *_: 2.0)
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


@pytest.mark.parametrize("target", [0.8, None])
def test_an_unfinished_race_keeps_just_the_trials_that_will_not_go_on(photos, trained, monkeypatch, target):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tuning, "next_trial", lambda *_: 1 / 0)
        run(photos, target=target)
    keep(OUT, Path("kept"))
    kept = {each.name: each.last_step for each in find([Path("kept")]).runs}
    assert len(kept) >= 4 and (min(set(kept.values()) - {100}) < 400) == bool(target)
    run(photos, target=target)
    assert kept.items() <= {each.name: each.last_step for each in find([OUT]).runs}.items()


def lengths(record):
    return {entry.run: find([OUT / entry.run]).runs[0].last_step for entry in record.trials}


def test_a_trial_stops_when_it_is_hopeless_at_the_target_or_beaten(photos, trained):
    record = run(photos, target=0.5)
    steps = lengths(record)
    assert {steps[entry.run] for entry in record.trials if entry.hopeless} == {100}
    # At 1/200 a step it is at 0.5 by step 80, and the running median needs one evaluation more.
    assert steps["trials/no-bn_lr-0.015_decay-400_dropout-0.2"] == 90
    later = [entry.run for entry in record.trials[12:] if entry.entrant == "no-bn"]
    assert later and {steps[name] for name in later} == {90}


def test_the_trials_that_set_the_target_run_whole(photos, trained):
    record = run(photos)
    assert {steps for name, steps in lengths(record).items() if "no-bn" in name} == {400}


def test_a_stopped_trial_goes_on_when_the_target_rises(photos, trained, monkeypatch):
    monkeypatch.setattr(tuning, "target_from", lambda trials: 0.2 if len(trials) < 6 else 0.8)
    record = run(photos)
    (winner,) = find([OUT / record.winners[1].run]).runs
    early = find([OUT / "trials/bn_lr-0.135_decay-400_dropout-0.2"]).runs[0]
    assert record.target == 0.8 and min(each.metrics["accuracy"].iloc[-1] for each in (winner, early)) >= 0.8
    trained.clear()
    assert run(photos) == record and not trained


def trial(*accuracy):
    settings = InceptionSettings(variant="bn-x5", holdout=10)
    return tuning.Trial("bn", settings, 0, 10.0 * np.arange(len(accuracy)), np.array(accuracy))


def test_ties_go_by_the_accuracy_at_the_crossing_and_then_by_order():
    ends_high, first, second = trial(0.1, 0.5, 0.5, 0.9, 0.9), trial(0.1, 0.6, 0.6), trial(0.1, 0.6, 0.6, 0.7, 0.7)
    assert tuning.ranked([ends_high, first, second], 0.5) == [first, second, ends_high]


def test_a_trial_at_the_target_is_never_hopeless():
    slow, quick = trial(0.1, 0.3, 0.3, 0.3), trial(0.1, 0.9, 0.9, 0.9)
    assert [tuning.is_hopeless(slow, [slow, quick], target, 30, 0.1) for target in (0.5, 0.3)] == [True, False]


def test_picking_reads_no_validation_accuracy(photos, trained):
    winners = run(photos).winners
    for metrics in OUT.glob("finals/*/metrics.csv"):  # the only logs of the validation images
        pd.read_csv(metrics).assign(accuracy=0.1).to_csv(metrics, index=False)
    assert run(photos).winners == winners
    with pytest.raises(BadInput, match="validation images"):
        tuning.Trial("bn", InceptionSettings(variant="bn-x5"), 0)


def test_a_run_that_stops_at_a_target_logs_what_a_short_one_would(photos):
    settings = InceptionSettings(variant="bn-x5", steps=9, eval_every=1, **TINY_INCEPTION)
    how = Execution(device="cpu", threads=1, precision="fp32")
    stopped = train_one(settings, photos, Path("stopped"), how, until=0.01)
    assert (RunFolder(stopped).read_record().settings.steps, find([stopped]).runs[0].status) == (2, "finished")
    for name in ("stopped", "whole"):
        train_one(settings.replace(steps=4), photos, Path(name), how)
    assert logs("stopped") == logs("whole")


def test_one_race_has_one_warm_up_and_one_precision(photos, trained):
    record = run(photos, trials=1)
    assert (record.precision, {each.warmup for each in trained}) == ("fp32", {300})
    with pytest.raises(BadInput, match="precision=fp32"):
        race(record.settings, photos, OUT, execution=Execution(precision="bf16"))


def test_an_older_race_opens_as_it_was_and_a_new_one_runs_beside_it(photos, trained):
    run(photos, trials=1)
    stored = json.loads((OUT / "race.json").read_text())
    del stored["precision"], stored["stopping"], stored["settings"]["warmup"]
    (OUT / "race.json").write_text(text := json.dumps(stored))
    folder, finished = race(RaceSettings(steps=400, seeds=3, trials=1), photos, OUT, jobs=1)
    assert finished and folder.parent == OUT and (OUT / "race.json").read_text() == text
    assert RaceRecord.read(OUT / "race.json").settings.warmup == 0 and len(plot("race", [OUT])[1].table.rows) == 6


def test_on_imagenette_the_target_is_the_papers_and_beta_gets_a_control(trained):
    record = run(write_photos(Path("mine"), train=5, val=1, classes=sorted(IMAGENETTE_CLASSES)), trials=1)
    assert record.target == 0.722 and [each.initial_beta for each in trained[-4:]] == [0, 0, 0, 1]
    assert trained[-1].replace(initial_beta=0.0) == trained[-3]


def test_a_race_keeps_the_runs_of_seeds_that_are_no_longer_asked_for(photos, trained):
    run(photos, trials=1), run(photos, trials=1, seeds=1)
    assert len(find([OUT]).runs) == 12 and not find([OUT]).runs_of("imagenet-variant")


def test_it_resumes_says_so_first_and_refuses_another_races_folder(photos, trained, caplog):
    caplog.set_level("INFO")
    first = run(photos)
    assert any("33 to 45 runs of at most 400 steps to go" in message for message in caplog.messages)
    trained.clear()
    assert run(photos) == first and not trained and caplog.messages[-1] == "Every run of this race is done."
    with pytest.raises(BadInput, match="steps=400"):
        run(photos, steps=800)


def test_the_first_forecast_takes_the_timed_pace(photos, trained, caplog):
    caplog.set_level("INFO")
    race(RaceSettings(steps=100, trials=1, seeds=2, target=0.5), photos, OUT, jobs=1, dry_run=True)
    # Three trials of half the budget, and six final runs, are 750 steps of two seconds.
    assert "about 25 minutes" in caplog.messages[-1] and not OUT.exists()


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
    assert any("12 to 18 runs of at most 400 steps to go" in message for message in caplog.messages)


def test_one_suspended_run_does_not_stretch_the_forecast(photos, trained, caplog):
    run(photos)
    for number, path in enumerate(OUT.rglob("run.json")):
        record = RunFolder(path.parent).read_record()
        record.timings.seconds = record.steps_done * (1 if number else 1000)
        record.write(path)
    caplog.set_level("INFO")
    race(RaceSettings(steps=400, seeds=4), photos, OUT, jobs=1, dry_run=True)
    assert "3 runs of at most 400 steps to go. That should take about 20 minutes" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("jobs", "target", "time"),
    [
        (1, 0.5, "4.7 to 6.0 hours"),  # 24 to 36 trials of 200 steps, and nine finals of 400, at two seconds a step
        (12, 0.5, "47 to 73 minutes"),  # 5 to 9 rounds of 200 steps, and the finals at once
        (12, None, "1.9 to 3.2 hours"),  # each round first waits 400 steps for its trial without BN
    ],
)
def test_the_first_forecast_counts_the_jobs_that_stand_idle(photos, trained, caplog, monkeypatch, jobs, target, time):
    monkeypatch.setattr("bnrepro.race.protocol.usable_cores", lambda: 12)
    caplog.set_level("INFO")
    race(RaceSettings(steps=400, seeds=3, target=target), photos, OUT, jobs=jobs, dry_run=True)
    assert f"about {time}," in caplog.messages[-1]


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
    assert (judgement.reading.verdict, judgement.control("tuned").verdict) == ("not-run", "does-not-hold")


def test_a_lower_target_shows_a_baseline_that_levels_off_just_short(photos, trained):
    for final in run(photos, target=0.5).finals:
        if final.entrant == "no-bn":
            metrics = pd.read_csv(path := OUT / final.run / "metrics.csv")
            metrics.assign(accuracy=metrics["accuracy"].clip(upper=0.49)).to_csv(path, index=False)
    table = pd.read_csv(plot("speed-up", [OUT], Path("speed-up.csv"))[0])
    assert list(table) == ["data", "entrant", "target", "speed_up", "low", "high"]
    speed_ups = table.query("entrant == 'With BN'").set_index("target")["speed_up"]
    assert speed_ups[[0.48, 0.5]].tolist() == pytest.approx([2, 400 / (0.4 * 100 / 1.04)], rel=0.03)


def test_a_lost_final_run_withholds_the_speed_up_and_is_said_once(photos, trained, caplog):
    finals = run(photos, target=0.5).finals
    shutil.rmtree(OUT / finals[-1].run)
    caplog.clear()
    rows = list(csv.DictReader(plot("race", [OUT], Path("race.csv"))[0].read_text().splitlines()))
    assert [(row["seeds"], row["speed_up"]) for row in rows] == [("3", ""), ("3", ""), ("2", "")]
    assert caplog.text.count("speed-up") == 1 and "lacks 1 of its 9 final runs" in caplog.text


def test_a_miss_stays_in_the_result(photos, trained):
    run(photos, target=0.95)
    without_bn, *others = plot("race", [OUT])[1].table.rows
    assert (without_bn[3], without_bn[4], without_bn[10]) == (0.95, pytest.approx(400), 3)
    assert all(row[3] < 0.95 and row[10] == 3 for row in others)  # they take a lower target, and keep their misses


def test_an_entrant_that_reaches_no_target_is_named_and_the_others_are_drawn(photos, trained, caplog):
    for final in run(photos, target=0.5).finals:
        if final.entrant == "bn":
            pd.read_csv(path := OUT / final.run / "metrics.csv").assign(accuracy=0.1).to_csv(path, index=False)
    assert {row[1] for row in plot("speed-up", [OUT])[1].table.rows} == {"With BN and sigmoids"}
    assert "With BN has no line" in caplog.text


def test_a_shard_stops_after_its_part_of_a_round(photos, trained):
    assert race(RaceSettings(steps=400), photos, OUT, shard="1/3") == (OUT, False) and len(trained) == 2


def test_the_command_end_to_end(photos, no_workers):
    flags = ["--steps", 2, "--trials", 1, "--seeds", 1, "--width", 0.01, "--image-size", 16, "--batch-size", 4]
    assert "finished" in invoke("race", "--data", photos, "--device", "cpu", "--precision", "fp32", *flags)
    assert invoke("plot", "race").count("With BN and sigmoids") >= 1 and len(find().runs) == 6
