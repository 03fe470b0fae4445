from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bnrepro.claims.catalogue import draw
from bnrepro.errors import BadInput
from bnrepro.figures import evaluate as evaluation
from bnrepro.models.inception.settings import EvaluationSettings, InceptionSettings
from bnrepro.runs.checkpoint import load_checkpoint, save_checkpoint
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import Execution
from bnrepro.runs.folder import CHECKPOINT
from bnrepro.runs.loop import train as train_one
from tests.helpers import TINY_INCEPTION, rows, write_photos

EXACT = Execution(device="cpu", threads=1, precision="fp32")


def trained(photos, seed=0, steps=12):
    settings = InceptionSettings(variant="bn-x5", seed=seed, steps=steps, **TINY_INCEPTION | {"batch_size": 12})
    return train_one(settings, photos, None, EXACT)


def evaluate(runs, data=None, **protocol):
    return evaluation.evaluate(runs, EvaluationSettings(**protocol), data, execution=EXACT)


def test_moving_statistics_give_the_logged_accuracy_and_population_ones_do_not_use_them(photos):
    run = trained(photos, steps=60)
    assert evaluate([run], stats="moving")["top1"] == pytest.approx(float(rows(run)[-1]["accuracy"]))
    intact = evaluate([run])["top1"]
    assert intact > 0.5  # rounding decides whether it has learnt the last class
    position, state = load_checkpoint(run / CHECKPOINT)
    save_checkpoint(
        run / CHECKPOINT, position, {name: a + 1000 * ("running_mean" in name) for name, a in state.items()}
    )
    checkpoint = (run / CHECKPOINT).read_bytes()
    assert evaluate([run], stats="moving")["top1"] == pytest.approx(1 / 3)
    assert evaluate([run])["top1"] == intact
    assert (run / CHECKPOINT).read_bytes() == checkpoint


def test_in_bf16_the_images_for_the_statistics_are_still_distorted_in_fp32(photos, monkeypatch):
    run, seen = trained(photos, steps=1), []
    monkeypatch.setattr(
        evaluation, "with_population_statistics", lambda network, images, layers: seen.append(next(images)) or network
    )
    choose = evaluation.choose_backend
    for precision in ("fp32", "bf16"):
        monkeypatch.setattr(evaluation, "choose_backend", lambda *a, p=precision: replace(choose(*a), precision=p))
        evaluate([run], limit=1)
    assert seen[1].dtype == torch.float32 and torch.equal(*seen)


def test_an_ensemble_averages_probabilities(photos, monkeypatch):
    # On class 0: the mean probability favours it, where votes or mean log-probabilities would not.
    opinions = iter([[0.9, 0.1, 0.0], [0.0, 0.55, 0.45], [0.4, 0.45, 0.15]])
    runs = [trained(photos, seed, steps=1) for seed in range(3)]
    monkeypatch.setattr(evaluation, "_predict", lambda *_: torch.tensor([next(opinions)] * 5 + [[1.0, 0, 0]] * 10))
    assert evaluate(runs)["top1"] == pytest.approx(1 / 3)


def test_saved_results_make_figure_4_until_a_member_trains_on(photos):
    runs = [trained(photos, seed, steps=2) for seed in range(2)]
    results = [evaluate(order, crops=crops, limit=3) for order, crops in ((runs, 1), (runs[::-1], 144))]
    assert results[0]["saved_in"] == results[1]["saved_in"]
    table = draw("fig4", find())
    assert [row[:3] for row in table.rows] == [
        ["single crop", 1, 1],
        ["multicrop", 144, 1],
        ["ensemble", 1, 2],
        ["ensemble", 144, 2],
    ]
    assert table.rows[-1][3] == pytest.approx(1 - results[1]["top1"])
    assert "same 3 validation images" in table.caption and "small preset" in table.caption
    for seed in range(2):
        trained(photos, seed, steps=3)
    with pytest.raises(BadInput, match="Found no evaluations"):
        draw("fig4", find())


def test_wrong_runs_and_data_are_refused(photos):
    run = trained(photos, steps=1)
    with pytest.raises(BadInput, match="given twice"):
        evaluate([run, run])
    with pytest.raises(BadInput, match="is not a run"):
        evaluate([photos])
    with pytest.raises(BadInput, match="other images"):
        evaluate([run], write_photos(Path("other"), train=13))
    moved = photos.rename("moved")
    with pytest.raises(BadInput, match="Give --data"):
        evaluate([run])
    assert evaluate([run], moved, crops=10)["images"] == 15
