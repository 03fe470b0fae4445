import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import bnrepro
from bnrepro.cli import app
from bnrepro.data.digits.loading import load_digits
from bnrepro.yours import contest as layer_contest
from tests.helpers import ROOT, TINY_FLAGS, invoke


@pytest.fixture
def documented_layer(own_module):
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    own_module(re.search(r"# mine\.py\n(.*?)```", page, re.DOTALL)[1])
    return "mine:RmsNorm"


def test_the_documented_layer_passes_on_both_shapes_and_trains_inception(documented_layer, photos):
    found = json.loads(invoke("check-layer", f"{documented_layer}(eps=1e-3)", "--no-train", "--json"))
    assert found["passed"] and [check["outcome"] for check in found["checks"]] == ["passed"] * 7
    assert "only" not in found["checks"][0]["detail"] and not Path("results").exists()
    flags = ["--norm", documented_layer, "--steps", 1, "--data", photos, *TINY_FLAGS]
    assert "finished" in invoke("imagenet-variant", "bn-x5", *flags)


def test_a_failed_check_exits_1_and_a_layer_for_maps_alone_has_no_contest(caplog):
    result = CliRunner().invoke(app, ["check-layer", "torch.nn:BatchNorm2d(track_running_stats=False)", "--json"])
    found = json.loads(result.stdout)
    assert result.exception.exit_status == 1 and (found["failed"], found["contest"]) == (["batch-in-eval"], None)
    assert "no contest" in caplog.text


def test_the_contest_chooses_rates_on_held_out_images_and_scores_other_seeds(
    documented_layer, no_workers, idx, monkeypatch
):
    small = {"DEPTHS": (1,), "RATES_BY_BATCH": {8: (1e-6, 0.3)}, "STEPS": 10, "HELD_OUT": 40, "SEEDS": (1, 2, 3)}
    for name, value in small.items():
        monkeypatch.setattr(layer_contest, name, value)
    monkeypatch.setattr("bnrepro.data.digits.loading.load_digits", lambda _: load_digits(idx))
    found = json.loads(invoke("check-layer", documented_layer, "--json"))
    assert [(row["norm"], row["lr"]) for row in found["contest"]] == [
        (norm, 0.3) for norm in ("none", "batch", "layer", documented_layer)
    ]
    trials, finals = (bnrepro.load_runs(f"results/check-layer/{part}") for part in ("trials", "finals"))
    assert set(zip(trials["seed"], trials["holdout"], strict=True)) == {(0, 40)} and not finals["holdout"].any()
    for row in found["contest"]:
        ends = finals[(finals["step"] == 10) & (finals["norm"] == row["norm"])]["accuracy"]
        half = stats.t.ppf(0.975, 2) * stats.sem(ends)
        expected = np.clip(ends.mean() + np.array([0, -half, half]), 0, 1)
        assert [row["accuracy"], row["low"], row["high"]] == pytest.approx(expected)
    assert Path(found["figure"]).read_bytes().startswith(b"\x89PNG") and not Path("results/runs").exists()

    monkeypatch.setattr("bnrepro.sweeps.launch.run_locally", None)  # nothing is trained twice
    assert bnrepro.check_layer(documented_layer, train=True).contest == found["contest"]
    assert "LayerNorm" in invoke("check-layer", documented_layer)
