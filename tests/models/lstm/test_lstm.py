from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn
from torch.testing import assert_close

from bnrepro.api.sweeps import run_sweep
from bnrepro.claims.catalogue import draw
from bnrepro.claims.report import write_report
from bnrepro.errors import BadInput
from bnrepro.models.lstm import network
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.runs.discovery import find
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.groups import group_runs
from bnrepro.runs.loop import train
from tests.helpers import invoke, logs, rows, write_sweep


def lstm(**values):
    torch.manual_seed(0)
    model = network.Lstm(LstmSettings(width=4, **values), side=3, outputs=2).double()
    nn.init.normal_(model.bias)
    return model


@pytest.mark.parametrize("norm", ["none", "torch.nn:Identity"])  # torch's kernel, and our own loop
def test_without_normalization_it_is_torchs_lstm(norm):
    ours = lstm(norm=norm).eval()
    theirs = nn.LSTM(3, 4, batch_first=True).double()
    x = torch.randn(5, 7, 3).double()
    weights = ours.from_input.weight, ours.from_hidden.weight, ours.bias, 0 * ours.bias
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    assert_close(ours(x), ours.classifier(theirs(x)[0][:, -1]))


@pytest.mark.parametrize("norm", ["none", "batch"])
def test_reading_in_two_parts_is_reading_the_whole(norm):
    model = lstm(norm=norm)
    x = torch.randn(6, 5, 3).double()
    model(x)  # now each time step has statistics of its own
    model.eval()
    assert_close(model.read(x[:, 1:], model.read(x[:, :1])), model.read(x))


def test_a_layer_may_work_in_place():
    x = torch.randn(6, 3, 3).double()
    assert_close(lstm(norm="torch.nn:Threshold(value=0,inplace=True)")(x), lstm(norm="torch.nn:Threshold(value=0)")(x))


def test_recurrent_bn_follows_its_equations(monkeypatch):
    monkeypatch.setattr(network, "INITIAL_NOISE", 0)
    model, x = lstm(bn=True), np.random.default_rng(0).normal(size=(6, 3, 3))
    w_x, w_h, b = (each.detach().numpy() for each in (model.from_input.weight, model.from_hidden.weight, model.bias))

    def bn(z):
        return np.float32(0.1) * (z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5)

    h = c = np.zeros((6, 4))
    for t in range(3):
        i, f, g, o = np.split(bn(x[:, t] @ w_x.T) + bn(h @ w_h.T) + b, 4, axis=1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(bn(c))
    assert_close(model(torch.tensor(x)), model.classifier(torch.tensor(h)))
    for t, layer in enumerate(model.input_norm.by_step):
        assert_close(layer.running_mean, torch.tensor(0.1 * (x[:, t] @ w_x.T).mean(0)))


def test_the_time_steps_share_gamma_and_later_ones_take_the_last_statistics():
    per_step, shared = lstm(bn=True), lstm(bn=True, statistics="shared")
    assert len(list(per_step.parameters())) == len(list(shared.parameters())) and len(shared.cell_norm.by_step) == 1
    per_step(torch.randn(6, 3, 3).double())
    norm, c = per_step.eval().cell_norm, torch.randn(2, 4).double()
    assert torch.equal(norm(c, 9), norm(c, 2)) and not torch.equal(norm(c, 1), norm(c, 2))


@pytest.mark.parametrize("norm", ["batch", "layer", "group", "renorm", "ghost"])
def test_adams_first_step_moves_the_gates_offset_by_one_learning_rate(norm):
    model = lstm(norm=norm)

    def offset():
        norms = (*model.input_norm.named_parameters(), *model.hidden_norm.named_parameters())
        return (model.bias + sum(beta for name, beta in norms if name.endswith("bias"))).detach()

    before, optimizer = offset(), torch.optim.Adam(model.parameters(), lr=0.01)
    model(torch.randn(6, 3, 3).double()).square().sum().backward()
    optimizer.step()
    assert float((offset() - before).abs().max()) == pytest.approx(0.01, rel=1e-3)
    assert all(parameter.grad.any() for parameter in model.cell_norm.parameters())


def test_a_run_of_other_numerics_opens_but_is_neither_continued_nor_averaged(idx):
    settings = LstmSettings(bn=True, steps=2, width=4)
    old = train(settings, idx)
    RunFolder(old).read_record().model_copy(update={"numerics_version": 1}).write(old / "run.json")
    before = logs(old)
    with pytest.raises(BadInput, match="numerics_version"):
        train(settings.replace(steps=4), idx, old)
    train(settings.replace(seed=1), idx)
    assert logs(old) == before and [len(group.runs) for group in group_runs(find().runs)] == [1, 1]


@pytest.mark.parametrize(
    "values", [{}, {"bn": True}, {"bn": True, "statistics": "shared"}, {"norm": "layer"}, {"norm": "renorm"}]
)
def test_it_resumes_to_the_same_bytes(idx, values):
    settings = LstmSettings(steps=8, eval_every=3, width=8, **values)
    for steps in (2, 8):
        parts = train(settings.replace(steps=steps), idx)
    assert logs(parts) == logs(train(settings, idx, Path("whole")))


def test_sweeps_listings_figures_and_the_report_serve_it(idx, no_workers):
    text = "[settings]\nsteps = 60\nwidth = 16\nlr = 0.02\n[grid]\nbn = [false, true]"
    run_sweep(write_sweep(text, "train-lstm"), data=idx)
    assert all(float(rows(run.folder)[-1]["accuracy"]) > 0.7 for run in find().runs)
    assert "lstm-bn_" in invoke("runs")
    assert [line.get_label() for line in draw("curves", find()).axes[0].lines] == ["LSTM without BN", "LSTM with BN"]
    assert [path.name for path in write_report(find(), figures=Path("figures")).figures] == ["recurrent.png"]
