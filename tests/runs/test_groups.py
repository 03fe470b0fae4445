import shutil
from pathlib import Path

import pytest

from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.choosing import group_of_each_variant
from bnrepro.runs.curves import best_accuracy, final_accuracy, steps_to_target
from bnrepro.runs.discovery import find
from bnrepro.runs.drift import typical_unit, unit_drift
from bnrepro.runs.groups import group_runs
from tests.helpers import write_run

RUNS = Path("results/runs")
CURVE = {0: 0.1, 500: 0.5, 1000: 0.9}


def add(name, accuracy=CURVE, status="finished", data="MNIST", drift=None, **values):
    write_run(RUNS / name, MnistSettings(**values), accuracy, status, data, drift)
    return find([RUNS / name]).runs[0]


def test_only_seeds_are_grouped_and_a_copy_counts_once():
    add("a"), add("b", seed=1), add("c", lr=0.5), add("d", data="Fashion")
    shutil.copytree(RUNS / "a", RUNS / "deep/copy")
    groups = group_runs(find([RUNS, RUNS / "a"]).runs)
    assert [[run.name for run in group.runs] for group in groups] == [["a", "b"], ["d"], ["c"]]


def test_the_default_group_else_the_only_one_else_a_question():
    add("high", lr=0.5)
    assert group_of_each_variant(group_runs(find().runs), ["no-bn"]).get("no-bn").runs[0].name == "high"
    add("higher", lr=1)
    with pytest.raises(BadInput, match=r"--where lr=0\.5\n  --where lr=1"):
        group_of_each_variant(group_runs(find().runs), ["no-bn"]).get("no-bn")
    assert (
        group_of_each_variant(group_runs(find(where=["lr=1.0"]).runs), ["no-bn"]).get("no-bn").runs[0].name == "higher"
    )
    add("default")
    assert group_of_each_variant(group_runs(find().runs), ["no-bn"]).get("no-bn").runs[0].name == "default"


def test_variants_on_different_data_are_never_compared():
    add("a"), add("b", bn=True, data="Fashion")
    with pytest.raises(BadInput, match="--where data=Fashion"):
        group_of_each_variant(group_runs(find().runs), ["no-bn", "bn"])


def test_where():
    add("a"), add("b", seed=1, bn=True), add("c", seed=2, status="running")
    for where, names in (
        (["seed=0", "seed=2"], "ac"),
        (["bn=True", "init-std=5e-2"], "b"),
        (["status=interrupted"], "c"),
    ):
        assert "".join(run.name for run in find(where=where).runs) == names
    for where, message in (
        ("sed=1", "Did you mean 'seed'"),
        ("seed", "KEY=VALUE"),
        ("lr=high", "takes a number"),
    ):
        with pytest.raises(BadInput, match=message):
            find(where=[where])


def test_drift_worked_out_on_paper():
    run = add("a", drift=[4, 1, 2])
    with run.activations_file.open("a") as file:  # before 1% of training, so it does not count
        file.write("50,3,0,90,91,92\n50,3,1,90,91,92\n50,3,2,90,91,92\n")
    assert unit_drift(run).loc[3].to_dict("list") == {"drift": [4, 1, 2], "relative": [2, 0.5, 1]}
    assert typical_unit(run, 3) == 2


def test_one_lucky_evaluation_counts_for_nothing():
    run = add("a", {0: 0.1, 100: 0.9, 200: 0.3, 300: 0.4, 400: 0.6, 500: 0.7, 600: 0.95}, steps=600)
    assert (best_accuracy(run), final_accuracy(run)) == (0.7, 0.7)
    assert steps_to_target(run, 0.6) == (400, False)
    assert steps_to_target(run, 0.8) == (600, True)


def test_an_early_divergence_does_not_look_fast():
    run = add("a", {0: 0.1, 50: 0.4}, "diverged")
    assert (steps_to_target(run, 0.9), final_accuracy(run)) == ((50_000, True), 0.1)


def test_more_processes_do_not_look_faster():
    write_run(RUNS / "a", InceptionSettings(variant="bn-x5", processes=4, batch_size=16), CURVE, data="photos")
    assert find().runs[0].curve().to_dict() == {0: 0.1, 1000: 0.5, 2000: 0.9}
