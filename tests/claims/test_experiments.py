from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from scipy.special import expit
from torch import nn

from bnrepro import run_experiment
from bnrepro.batchnorm import layers
from bnrepro.claims.catalogue import verify
from bnrepro.claims.limits import experiments as statistics
from bnrepro.claims.method import experiments as method
from bnrepro.claims.trained import Trained
from bnrepro.claims.why import experiments as why
from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from bnrepro.models.mnist.network import as_tensors
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from bnrepro.runs.loop import train
from tests.helpers import logs, rows

ALGEBRAIC = ["identity", "folding", "bias-cancelled", "scale-invariance"]


def trained(idx, bn=True):
    return train(MnistSettings(bn=bn, steps=60), idx)


def test_the_algebra_holds_and_is_measured_once(idx):
    trained(idx)
    run_experiment("algebra")
    assert [judgement.reading.verdict for judgement in verify(find(), ALGEBRAIC)] == ["holds"] * 4
    before = logs("results")
    run_experiment("algebra")
    assert logs("results") == before


def test_each_algebraic_check_fails_on_a_wrong_implementation(idx, monkeypatch):
    network, right = Trained.open(trained(idx)), layers.batch_normalize

    def neither_centred_nor_scaled(x, gamma, beta, dims=(0,), eps=0):
        return gamma * x + beta, *right(x, gamma, beta, dims, eps)[1:]

    monkeypatch.setattr(layers, "batch_normalize", neither_centred_nor_scaled)
    monkeypatch.setattr(method, "batch_normalize", neither_centred_nor_scaled)
    monkeypatch.setattr(
        method,
        "fold_batch_norm",
        lambda net: nn.Sequential(*(each for each in net if not isinstance(each, layers.BatchNorm))),
    )
    assert all(error > 1e-3 for _, _, error in method.algebra(network))


@pytest.mark.parametrize("bn", [False, True])
@torch.no_grad()
def test_jacobian_worked_out_on_paper(idx, bn):
    run = Trained.open(trained(idx, bn))
    network, (images, _) = run.network, as_tensors(run.test[:2])
    with torch.enable_grad():
        found = method.layer_jacobians(network, images)[0][1]
    output = nn.Sequential(*list(network)[: 3 if bn else 2])(images)[1]
    expected = network.linear2.weight * (output * (1 - output))
    if bn:
        expected = expected * network.linear1_bn.gamma / torch.sqrt(network.linear2_bn.running_var + 1e-5)[:, None]
    torch.testing.assert_close(found, expected)


def test_moving_averages_give_the_logged_accuracy(idx):
    folder = trained(idx)
    values = {condition: value for condition, _, value in statistics.moving_average(Trained.open(folder))}
    assert values["stats=moving"] == pytest.approx(float(rows(folder)[-1]["accuracy"]))


def test_recomputed_statistics_undo_a_shift_that_bn_can_absorb(idx, monkeypatch):
    def thickened(images, _random):
        return 3 * images + 50

    monkeypatch.setattr(statistics, "thickened", thickened)
    values = {condition: value for condition, _, value in statistics.adaptation(Trained.open(trained(idx)))}
    assert values["thickened stats=original"] < 0.7 and values["thickened stats=recomputed"] > 0.95


def test_the_bias_grows_as_worked_out_only_outside_the_gradient_step(idx):
    def final_bias(normalization):
        findings = method.bias_growth(load_digits(idx), normalization, seed=0, steps=40)
        return [finding.value for finding in findings if finding.quantity == "bias"][-1]

    # Each of 4 biases gains rate * 2 * mean(label) / 4 a step.
    assert final_bias("centred-outside") == pytest.approx(40 * 0.1 * 2 * 0.25 / 4 * 4**0.5, rel=1e-3)
    assert final_bias("bn") < 1e-5


def test_without_runs_it_says_what_to_train():
    Path("empty").mkdir()
    with pytest.raises(BadInput, match="bnrepro train-mnist --bn"):
        run_experiment("adaptation", [Path("empty")])


def test_gradient_shift_worked_out_on_paper():
    """One input of 1, then the weight a = 1, then logits of (w a, 0) with w = 1. The label is class 1."""
    network = nn.Sequential(OrderedDict(linear1=nn.Linear(1, 1, bias=False), linear2=nn.Linear(1, 2, bias=False)))
    network.linear1.weight.data, network.linear2.weight.data = torch.ones(1, 1), torch.tensor([[1.0], [0.0]])
    ((distance, turn),) = why.gradient_shifts(network, torch.ones(1, 1), torch.tensor([1]), lr=0.5)
    before = expit(1)  # the first logit's probability; it is the gradient of a, and of each w up to its sign
    a = 1 - 0.5 * before
    assert (distance, turn) == pytest.approx((2**0.5 * (before - a * expit(a)), 0), abs=1e-9)


def test_measuring_in_batches_leaves_the_statistics_alone(idx):
    folder = train(MnistSettings(bn=True, steps=60, classes_per_batch=2, batch_size=8), idx)
    run = Trained.open(folder)
    before = run.network.linear1_bn.running_mean.clone()
    assert [condition for condition, *_ in statistics.own_batch(run)] == ["alone", "in-batch"]
    assert torch.equal(before, run.network.linear1_bn.running_mean)
