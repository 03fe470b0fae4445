"""No verdict or figure from evidence that is damaged, doubled or order-dependent."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from bnrepro.api.sweeps import run_sweep
from bnrepro.claims.catalogue import draw, verify
from bnrepro.errors import BadInput, BnreproError
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import find
from bnrepro.runs.groups import group_runs
from bnrepro.runs.intervals import binomial_interval, binomial_p_value, survive_holm, t_p_value
from bnrepro.runs.loop import train
from tests.helpers import REFERENCE, invoke, logs, paste, plot, write_idx, write_run, write_sweep

RUNS = Path("results/runs")


def reading(claim, *folders):
    return verify(find(list(map(Path, folders))), [claim])[0].reading


def pairs(folder=RUNS, **values):
    for seed in range(3):
        for bn in (False, True):
            curve = {0: 0.1} | dict.fromkeys((50, 100, 200, 500), 0.8 + 0.1 * bn + 0.001 * seed * bn)
            write_run(Path(folder, f"{bn}{seed}"), MnistSettings(bn=bn, seed=seed, steps=500, **values), curve)


def edit_settings(folder, **values):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | values}))


def test_a_diverged_seed_stays_in_its_group_when_the_sweep_grows(idx, no_workers):
    grid = "[settings]\nbn = true\nlr = 1e30\nsteps = {}\n[grid]\nseed = {}"
    run_sweep(write_sweep(grid.format(60, [0])), out=Path("grown"), data=idx)
    for out in ("grown", "fresh"):
        run_sweep(write_sweep(grid.format(120, [0, 1])), out=Path(out), data=idx)
    grown, fresh = (
        [[(r.settings, r.status) for r in g.runs] for g in group_runs(find([Path(out)]).runs)]
        for out in ("grown", "fresh")
    )
    assert grown == fresh and len(grown) == 1 and grown[0][0][1] == "diverged"


def test_a_diverged_run_grows_with_its_command_too(idx):
    for steps in (60, 120):
        train(MnistSettings(bn=True, lr=1e30, steps=steps), idx)
    assert [(run.status, run.settings.steps) for run in find().runs] == [("diverged", 120)]


def test_a_run_that_has_yet_to_grow_leaves_the_sweep_incomplete(idx, no_workers):
    grid = "[settings]\nsteps = {}\n[grid]\nbn = [false, true]"
    run_sweep(write_sweep(grid.format(20)), data=idx)
    run_sweep(write_sweep(grid.format(40)), shard="1/2", data=idx)
    assert "incomplete" in reading("mnist-higher").notes[0]


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_copies_that_disagree_are_refused_in_any_order(order):
    pairs("a"), pairs("b")
    assert len(reading("mnist-higher", *order).sample.values) == 3
    metrics = Path("b/True1/metrics.csv")
    metrics.write_text(metrics.read_text().replace("0.901", "0.2"))
    for command in ("verify", "plot fig1"):
        with pytest.raises(BadInput, match=r"(?s)a.True1\n  b.True1\nTo choose"):
            invoke(*command.split(), *order)


def test_the_engines_pair_and_the_fused_run_counts(caplog):
    pairs("fused"), pairs("torch", engine="torch")
    shutil.rmtree("fused/False0")
    (group, _) = group_runs(find([Path("torch"), Path("fused")]).runs)
    assert [run.engine for run in group.runs] == ["torch", "fused", "fused"]
    assert reading("mnist-higher", "torch", "fused").verdict == "holds" and "The fused run counts" in caplog.text


@pytest.mark.parametrize("kept", [[0, 1, 2, 4, 5], [0, 1, 5], [0, 2, 3, 4, 5], [0], None])
def test_a_log_that_lacks_rows_is_named_gives_no_verdict_and_has_a_remedy(kept, no_workers, caplog):
    idx, out = write_idx(Path("my digits")), Path("my runs")
    grid = write_sweep("[settings]\nsteps = 230\n[grid]\nbn = [false, true]")
    run_sweep(grid, out=out, data=idx)
    whole, metrics = logs(out), next(out.glob("mnist-bn*/metrics.csv"))
    lines = metrics.read_text().splitlines(keepends=True)
    metrics.write_text("".join(lines[n] for n in kept)) if kept else metrics.unlink()

    found = reading("mnist-higher", out)
    assert (found.verdict, found.estimate) == ("inconclusive", None) and str(metrics) in found.notes[0]
    assert len(draw("curves", find([out])).axes[0].lines) == 1 and f"Left out: {metrics}" in caplog.text
    assert list(run_sweep(grid, out=out, data=idx).failures) == [metrics.parent]
    paste(found.notes[0].splitlines()[-1])
    assert not run_sweep(grid, out=out, data=idx).failures and logs(out) == whole


def test_activations_that_lack_a_step_are_refused(idx):
    folder = train(MnistSettings(steps=200), idx)
    lines = (folder / "activations.csv").read_text().splitlines(keepends=True)
    (folder / "activations.csv").write_text("".join(line for line in lines if not line.startswith("100,")))
    with pytest.raises(BadInput, match="lacks step 100"):
        plot("fig1")


def test_each_row_names_what_is_not_default():
    pairs(lr=30)
    assert re.search(r"(?s)mnist-higher +holds[^[]*(\[\d\]).*\n\1 [^[]*lr=30", invoke("verify"))
    assert "lr=30" in Path(invoke("report").strip()).read_text()


def test_default_runs_decide_and_plain_ones_are_their_control():
    pairs(RUNS / "plain", preset="plain")
    assert reading("mnist-higher").settings.startswith("preset=plain")
    pairs(RUNS / "default")
    (judgement,) = verify(find(), ["mnist-higher"])
    assert (judgement.reading.verdict, judgement.reading.settings) == ("holds", "preset=paper steps=500")
    assert judgement.control("plain").settings.startswith("preset=plain")


def test_copies_from_another_cpu_may_differ_by_rounding():
    pairs("a"), pairs("b")
    metrics, record = Path("b/True1/metrics.csv"), Path("b/True1/run.json")
    metrics.write_text(metrics.read_text().replace("0.901", "0.9011"))
    with pytest.raises(BadInput, match="different logs"):
        reading("mnist-higher", "a", "b")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"hardware": {"processor": "another"}}))
    assert reading("mnist-higher", "a", "b").count == "3 seeds"


def test_a_copy_with_an_edited_seed_counts_once(caplog):
    for bn in ("bn", "no-bn"):
        for seed in range(4):
            edit_settings(shutil.copytree(REFERENCE / f"runs/fig1/mnist-{bn}_seed-0", RUNS / f"{bn}{seed}"), seed=seed)
    with pytest.raises(BnreproError, match="inconclusive"):
        invoke("verify", "--require", "mnist-faster")
    assert reading("mnist-faster").count == "one seed" and "count once" in caplog.text


def test_there_is_no_speed_up_over_a_baseline_at_chance():
    for variant, curve in (("inception", {0: 0.1, 500: 0.1, 1000: 0.11, 1500: 0.12}), ("bn-x5", {0: 0.1, 500: 0.6})):
        write_run(RUNS / variant, InceptionSettings(variant=variant, eval_every=500), curve, data="photos")
    table = draw("fig3", find())
    assert [row[3] for row in table.rows] == [None, None] and "no better than chance" in table.caption
    assert reading("x5-faster").estimate is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("curves", {"paper": True, "unit": 3}, "--paper, --unit do not apply to curves."),
        ("fig1", {"target": 0.5}, "--target does not apply to fig1."),
        ("fig1", {"paper": True, "overlay": True}, "--overlay does not apply to fig1 --paper."),
        ("fig3", {"paper": True, "ylim": "0,1"}, "--ylim does not apply to a table."),
    ],
)
def test_a_flag_that_does_nothing_gets_one_warning(name, options, message, caplog):
    pairs()
    draw(name, find(), PlotOptions(**options))
    assert caplog.messages == [message]


def test_the_command_for_the_other_half_of_a_pair_completes_it(caplog):
    idx, out = write_idx(Path("my digits")), Path("my runs")
    train(MnistSettings(steps=20, engine="torch", depth=2), idx, out / "first")
    plot("fig1", [out])
    paste(caplog.messages[-1].splitlines()[-1])
    assert [(run.settings.bn, run.engine, run.last_step) for run in find([out]).runs] == [
        (False, "torch", 20),
        (True, "torch", 20),
    ]
    assert len(draw("fig1", find([out])).axes[0].lines) == 2


def test_a_choice_of_where_can_be_pasted():
    for name in ("my photos", "Ann's; photos"):
        write_run(RUNS / name, InceptionSettings(variant="inception", eval_every=500), {0: 0.1, 500: 0.5}, data=name)
    with pytest.raises(BadInput) as refusal:
        plot("fig2")
    for choice in str(refusal.value).splitlines()[1:]:
        assert paste(f"bnrepro plot fig2 {choice}").strip().endswith("fig2.png")


def test_a_claims_command_adds_to_the_folder_that_was_searched():
    Path("my runs").mkdir()
    assert reading("jacobian", "my runs").commands == [
        f"bnrepro sweep fig1-plain --out '{Path('my runs/fig1-plain')}'",
        f"bnrepro experiment jacobian '{Path('my runs/fig1-plain')}'",
    ]


def test_a_claims_command_finds_the_sweep_that_is_there_by_a_relative_path():
    shutil.copytree(REFERENCE / "runs" / "adagrad", "results/shared/runs/renamed")
    (judgement,) = verify(find([Path("results/shared").absolute()]), ["adagrad"])
    assert "0 trained, 10 already done" in paste(judgement.reading.commands[0])
    assert reading("regulariser", "results/shared").commands[0].endswith(f" {Path('results/shared/runs/dropout')}")


def test_a_dry_runs_commands_train_the_sweeps_own_runs(idx):
    grid = write_sweep('[settings]\nsteps = 5\nengine = "torch"\n[grid]\nseed = [1]')
    paste(invoke("sweep", grid, "--dry-run", "--data", idx, "--out", "my runs"))
    assert run_sweep(grid, out=Path("my runs"), data=idx).trained == 0


@pytest.mark.parametrize(("ones", "count"), [(0, 3), (0, 6), (2, 7), (5, 5)])
def test_the_exact_interval_is_scipys(ones, count):
    outcomes, expected = (np.arange(count) < ones).astype(float), stats.binomtest(ones, count)
    assert binomial_interval(outcomes) == pytest.approx(tuple(expected.proportion_ci()))
    assert binomial_p_value(outcomes, 0.5) == pytest.approx(expected.pvalue)


def test_p_values_and_holm():
    assert [t_p_value(np.full(3, value), 0.3) for value in (0.3, 0.1 + 0.2, 0.4)] == pytest.approx([1, 1, 0])
    assert t_p_value(np.array([1, 2, 4.0]), 0.5) == pytest.approx(stats.ttest_1samp([1, 2, 4], 0.5).pvalue)
    # Against 0.05 over 4, 3 and 2: the third fails, and so the fourth does, though it is under 0.05.
    assert survive_holm([0.04, 0.016, 0.001, 0.03]) == [False, True, True, False]
