"""Tracked runs with settings and seeds: their groups, and the figures that compare them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bnrepro
from bnrepro.claims.catalogue import draw
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import find
from bnrepro.runs.groups import group_runs
from examples import your_model
from tests.helpers import invoke

MODEL = nn.Sequential(nn.Linear(2, 2), nn.ReLU())


def tracked(out, arrives, settings=None, seed=0, level=0.9, steps=24, unit=1):
    tracker = bnrepro.track(MODEL, out, every=2, settings=settings, seed=seed)
    for step in range(1, steps + 1):
        MODEL(torch.ones(3, 2))
        tracker.step(loss=seed / step, accuracy=unit * (level if step >= arrives else 0.2))
    tracker.close()


def study(folder="runs", unit=1, level=0.9):
    """Seed by seed, BN is 2, 4 and 8 times as fast."""
    for seed, arrives in enumerate((8, 4, 2)):
        tracked(f"{folder}/a{seed}", 16, {"norm": "none", "lr": 0.1}, seed, level, unit=unit)
        tracked(f"{folder}/b{seed}", arrives, {"lr": 0.1, "norm": "batch"}, seed, level, 24 + 2 * seed, unit)


def table(*where, **options):
    return draw("fig3", find([Path("runs")], where), PlotOptions(**options)).text_rows()


@pytest.mark.parametrize("unit", [1, 100])
def test_figure_3_worked_out_on_paper(unit):
    study(unit=unit)
    # The interval is 4 times 2 ** (+-4.303 / sqrt(3)).
    assert [row[:7] for row in table()] == [
        ["norm=none", "3", "16", "1.0x", "", "", "90.0%"],
        ["norm=batch", "3", "4", "4.0x", "0.7x", "22.4x", "90.0%"],
    ]
    assert table(baseline="norm=batch")[1][3] == "0.2x"
    labels = [line.get_label() for line in draw("fig2", find([Path("runs")])).axes[0].lines]
    assert {"norm=none", "norm=batch", "Target, 89.0%"} <= set(labels)


def test_without_norm_none_the_slowest_is_the_baseline_and_other_figures_know_the_keys():
    for warm_up, arrives in ((1, 4), (2, 12), (None, 6)):
        tracked(f"runs/{warm_up}", arrives, {"warm-up": warm_up, "model": "mine", "bn": True})
    assert [row[0] for row in table()] == ["warm-up=2", "warm-up=1", "warm-up=none"]
    assert len(table("warm-up=1", "warm_up=none", "bn=true")) == 2
    for command in ("plot sweep runs --x warm-up", "plot curves runs", "plot activations runs", "verify runs"):
        invoke(*command.split())
    assert "warm-up=none" in invoke("runs", "runs")
    assert set(bnrepro.load_runs("runs")["model"]) == {"mine"}


def test_runs_without_settings_stand_alone():
    tracked("runs/slow", 12)
    tracked("runs/quick", 4, seed=1)
    assert [len(group.runs) for group in group_runs(find([Path("runs")]).runs)] == [1, 1]
    assert [[row[0], row[3]] for row in table()] == [["slow (Sequential)", "1.0x"], ["quick (Sequential)", "3.0x"]]


def test_an_unclear_baseline_is_refused():
    study()
    tracked("runs/other", 8, {"norm": "none", "lr": 1})
    with pytest.raises(bnrepro.BadInput, match="2 groups have norm=none"):
        table()
    with pytest.raises(bnrepro.BadInput, match="0 groups have lr=3"):
        table(baseline="lr=3")
    assert table(baseline="lr=1 norm=none")[0][0] == "lr=1 norm=none"


def test_the_gate_compares_group_with_group():
    study("old")
    study("same")
    study("worse", level=0.5)
    assert [(change.failed, change.new_seeds) for change in bnrepro.compare("old", "same")] == [(False, 3)] * 2
    assert all(change.failed for change in bnrepro.compare("old", "worse"))


def test_close_ends_the_run_once_and_frees_its_folder():
    tracker = bnrepro.track(MODEL, "run", settings={"seed": np.int64(3), "sizes": (1, 2)})
    MODEL(torch.ones(3, 2))
    tracker.step()
    with pytest.raises(bnrepro.BadInput):
        bnrepro.track(MODEL, "run", force=True)
    tracker.close()
    tracker.close()
    record = json.loads(Path("run/run.json").read_text())
    assert record["status"] == "finished"
    assert (record["settings"]["seed"], record["settings"]["training"]) == (3, {"sizes": "1,2"})
    with pytest.raises(bnrepro.BadInput, match="has ended"):
        tracker.step()
    with pytest.warns(UserWarning, match="never called"):
        bnrepro.track(MODEL, "run", force=True).close()


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"data": "cifar"}, "Rename"), ({"layer": MODEL}, "Sequential"), ({"seed": 2}, "Keep one"), ("lr=1", "dict")],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, words):
    with pytest.raises(bnrepro.BadInput, match=words):
        bnrepro.track(MODEL, "run", settings=settings, seed=1)
    assert not Path("run").exists()


def test_the_example_ends_with_its_table(monkeypatch, capsys):
    monkeypatch.setattr(your_model, "STEPS", 1)
    monkeypatch.setattr(your_model, "EVALUATE_EVERY", 1)
    your_model.main()
    printed = capsys.readouterr().out
    assert all(f"| norm={norm} | 3 |" in printed for norm in ("batch", "group", "none"))
