"""check_layer names each fault, and raises no false alarm."""

import logging
import random
from functools import partial

import pytest
import torch
from torch import nn

import bnrepro
from bnrepro.batchnorm import LinearBatchNorm
from bnrepro.models.norms.layers import make_norm


class Norm(nn.Module):
    """`compute` gets the layer and an input with its features last."""

    def __init__(self, compute, features):
        super().__init__()
        self.compute, self.gamma = compute, nn.Parameter(torch.zeros(features))  # 0 would hide every fault
        self.register_buffer("kept", torch.zeros(features))
        self.register_buffer("unsaved", torch.zeros(features), persistent=False)
        self.plain, self.calls = torch.zeros(features), 0

    def forward(self, x):
        rows = x.movedim(1, -1)
        return (self.gamma * self.compute(self, rows.flatten(0, -2))).view(rows.shape).movedim(-1, 1)


def rms(x):
    return (x.square().mean(1, keepdim=True) + 1e-5).sqrt()


def centred(store, always=False):
    def compute(layer, x):
        if layer.training or always:
            setattr(layer, store, 0.99 * getattr(layer, store) + 0.01 * x.mean(0).detach())
        return x - (x.mean(0) if layer.training else getattr(layer, store))

    return compute


def warming_up(layer, x):
    layer.calls += layer.training
    return x * min(1, layer.calls / 100) if layer.training else x


def keeps_the_graph(layer, x):
    if layer.training:
        layer.kept = 0.9 * layer.kept + 0.1 * x.mean(0)
    return x


def logs_every_mean(layer, x):
    vars(layer).setdefault("means", []).append(x.mean())
    return x


def keeps_its_last_input(layer, x):
    layer.plain = x
    return x


def takes_no_grad_for_eval(layer, x):
    if not torch.is_grad_enabled():
        return x - layer.kept
    layer.kept = 0.9 * layer.kept + 0.1 * x.mean(0).detach()
    return x - x.mean(0)


def relaxed_renorm(features):
    layer = make_norm("renorm", features)
    layer.batches_seen += 10_000
    return layer


SOUND = {
    **{name: partial(make_norm, name) for name in ("none", "batch", "layer", "group", "ghost")},
    "maps only": nn.BatchNorm2d,
    "instance": partial(nn.InstanceNorm2d, affine=True),
    "32 groups": partial(nn.GroupNorm, 32),
    "lazy": lambda _: nn.LazyBatchNorm1d(),
    "readable": LinearBatchNorm,
    "centred": partial(Norm, centred("kept")),
    "in float32": partial(Norm, lambda _, x: (x.float() / rms(x.float())).to(x.dtype)),
    "with a kink": partial(Norm, lambda _, x: (x / rms(x)).clamp(min=0.1)),
    "random": partial(Norm, lambda _, x: x + torch.randn_like(x)),
    "slow": partial(nn.BatchNorm1d, momentum=0.001),
    "keeps its last input": partial(Norm, keeps_its_last_input),
    "dropout": lambda _: nn.Dropout(),
    "in place": lambda _: nn.ReLU(inplace=True),
}
BROKEN = [
    ("shape", lambda features: nn.Sequential(nn.Flatten(), nn.LazyLinear(3))),
    ("shape", lambda features: nn.LSTM(features, features)),
    ("gradient", partial(Norm, lambda _, x: x / rms(x).detach())),
    ("gradient", partial(Norm, lambda _, x: x - x.mean(1, keepdim=True).detach())),
    ("gradient", partial(Norm, lambda layer, x: x - layer.training * (x.mean() - x.mean().detach()))),
    ("gradient", partial(Norm, lambda layer, x: x + layer.gamma.data)),
    ("gradient", relaxed_renorm),
    ("batch-in-eval", partial(nn.BatchNorm1d, track_running_stats=False)),
    ("batch-in-eval", partial(nn.BatchNorm2d, track_running_stats=False)),
    ("batch-in-eval", partial(Norm, centred("kept", always=True))),
    ("state", partial(Norm, centred("plain"))),
    ("state", partial(Norm, centred("unsaved"))),
    ("state", partial(Norm, warming_up)),
    ("finite", partial(Norm, lambda _, x: x / x.std(1, keepdim=True))),
    ("finite", partial(Norm, lambda layer, x: x * x.std() / x.std(0) if layer.training else x)),
    ("finite", partial(Norm, lambda _, x: x / (x.var(1, keepdim=True).sqrt() + 1e-5))),
    ("modes", partial(Norm, lambda layer, x: x - (x.mean(0) if layer.training else layer.kept))),
    ("modes", partial(nn.BatchNorm2d, momentum=0.0)),
    ("leak", partial(Norm, keeps_the_graph)),
    ("leak", partial(Norm, logs_every_mean)),
    ("batch-in-eval", partial(Norm, takes_no_grad_for_eval)),
]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_layer_passes_every_check(name, capsys):
    checked = bnrepro.check_layer(SOUND[name])
    assert checked and checked.failed == []
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["passed", check] for check in ("shape", "gradient", "batch-in-eval", "state", "finite", "modes", "leak")
    ]


@pytest.mark.parametrize(("fault", "make"), BROKEN)
def test_a_broken_layer_fails_its_own_check_alone(fault, make):
    checked = bnrepro.check_layer(make)
    assert not checked and checked.failed == [fault]


def test_a_layer_for_one_shape_is_told_which():
    assert "[example, feature] only" in bnrepro.check_layer(nn.LayerNorm).checks[0].detail
    assert "[example, feature, row, column] only" in bnrepro.check_layer(nn.BatchNorm2d).checks[0].detail


def test_what_cannot_be_checked_is_not_said_to_pass():
    draw = random.Random(0).random
    checked = bnrepro.check_layer(partial(Norm, lambda _, x: x * draw()))
    assert [check.id for check in checked.checks if check.outcome == "not checked"] == [
        "gradient",
        "batch-in-eval",
        "state",
    ]


def test_the_callers_generator_and_mode_make_no_difference_and_are_kept():
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert bnrepro.check_layer(relaxed_renorm).failed == ["gradient"]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("given", [nn.LayerNorm(3), nn.Linear, str, 3, "nowhere:Layer", "layernorm"])
def test_what_makes_no_layer_is_refused(given):
    with pytest.raises(bnrepro.BadInput):
        bnrepro.check_layer(given)


def test_training_warns_of_a_fault_and_goes_on(idx, caplog):
    with caplog.at_level(logging.WARNING):
        run = bnrepro.train_mnist(norm="torch.nn:BatchNorm1d(track_running_stats=False)", steps=2, data=idx)
        assert run.status == "finished" and "batch-in-eval" in caplog.text
        caplog.clear()
        bnrepro.train_mnist(norm="torch.nn:BatchNorm1d", steps=2, data=idx)
        assert "batch-in-eval" not in caplog.text
