import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bnrepro.errors import BadInput
from bnrepro.figures.evaluate import evaluate
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms.layers import make_norm
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import Execution
from bnrepro.runs.loop import train as train_one
from tests.helpers import TINY_INCEPTION, invoke, logs, plot

ON_CPU = Execution(device="cpu", threads=1, precision="fp32")
RANDOM_LAYER = """
    class Shaky(nn.Module):
        def __init__(self, features):
            super().__init__()
            self.gain = nn.Parameter(1 + 0.1 * torch.randn(1))
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls = self.calls + self.training
            return self.gain * (x + 0.01 * self.training * torch.randn_like(x))
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 2, 2)])
def test_renorm_starts_as_bn(shape):
    x, g = torch.randn(shape, requires_grad=True), torch.randn(shape)
    outputs = make_norm("renorm", 3, len(shape) > 2)(x), F.batch_norm(x, None, None, training=True)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y, x, g) for y in outputs))


def test_relaxed_renorm_gives_what_inference_would_with_bns_gradient_times_r():
    layer, x, g = make_norm("renorm", 3), (0.5 + 1.5 * torch.randn(50, 3)).requires_grad_(), torch.randn(50, 3)
    layer.batches_seen += 10_000
    y = layer(x)
    assert_close(y, x)  # the moving averages were 0 and 1
    (of_bn,) = torch.autograd.grad(F.batch_norm(x, None, None, training=True), x, g)
    assert_close(torch.autograd.grad(y, x, g)[0], of_bn * x.std(0, correction=0), atol=1e-4, rtol=1e-4)
    assert_close(layer.running_mean, 0.01 * x.mean(0))
    far = layer(1000 + 100 * x)
    assert_close(
        (far.mean(0), far.std(0, correction=0)), (torch.full((3,), 5.0), torch.full((3,), 3.0)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("affine", [True, False])
def test_renorms_schedule_counts_updates_and_not_calls(affine):
    layer, x = make_norm("renorm", 3, affine=affine), torch.randn(5, 3, requires_grad=True)
    for _ in range(2):
        layer(layer(layer(x))).sum().backward()
        layer(x)
    assert layer.batches_seen == 2


def test_ghost_bn_normalizes_each_slice_alone_and_infers_as_one():
    layer, x = make_norm("ghost", 2), torch.randn(60, 2) + torch.arange(60)[:, None]
    slices = x.numpy().reshape(4, 15, 2)
    expected = (slices - slices.mean(1, keepdims=True)) / np.sqrt(slices.var(1, keepdims=True) + 1e-5)
    assert_close(layer(x), torch.tensor(expected.reshape(60, 2)), atol=1e-4, rtol=0)
    assert_close(layer.eval()(x)[:1], layer(x[:1]))


@pytest.mark.parametrize(("features", "groups"), [(100, 10), (4, 1), (13, 1), (1024, 32)])
def test_the_number_of_groups(features, groups):
    assert make_norm("group", features).num_groups == groups


def test_bn_is_norm_batch_and_the_same_run():
    assert (
        MnistSettings(norm="batch") == MnistSettings(bn=True)
        and MnistSettings(norm="batch").folder_name() == "mnist-bn_seed-0"
    )
    assert InceptionSettings(variant="bn-x5", norm="none").folder_name() == "bn-x5_small_bn-false_seed-0"
    assert MnistSettings(norm="layer").replace(bn=True).norm == "batch"
    assert MnistSettings(norm="a.b:C").folder_name() == "mnist-a.b-C_seed-0"


@pytest.mark.parametrize("flags", ["--bn --norm layer", "--bn --norm none", "--no-bn --norm batch"])
def test_two_choices_at_once_are_refused(flags):
    with pytest.raises(BadInput, match="Keep one"):
        invoke("train-mnist", *flags.split())


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("nowhere:Layer", "", "No module named 'nowhere'"),
        ("mine:Absent", "", "no attribute 'Absent'"),
        ("mine:Layer", "def broken(:", "SyntaxError"),
        ("mine:Layer", "Layer = lambda features: nn.Linear(features, 3)", "must keep its input's shape|fails when"),
        ("mine:Layer", "Layer = str", "not a torch.nn.Module"),
        ("lib/mine.py:Layer", "", "Leave out any folder"),
        ("layernorm", "", "Did you mean 'layer'"),
    ],
)
@pytest.mark.parametrize("command", ["train-mnist", "train-lstm", "imagenet-variant bn-x5"])
def test_a_bad_layer_is_refused_before_training(own_module, name, source, message, command):
    own_module(source)
    with pytest.raises(BadInput, match=message):
        invoke(*command.split(), "--norm", name)
    assert not Path("results").exists()


def test_a_users_layer_resumes_is_named_in_the_legend_and_is_not_imported_to_read(idx, own_module):
    own_module(RANDOM_LAYER)
    for settings in (MnistSettings, LstmSettings):
        whole = train_one(settings(norm="mine:Shaky", steps=6), idx, Path(settings.command))
        for steps in (2, 6):
            parts = train_one(settings(norm="mine:Shaky", steps=steps), idx)
        assert logs(parts) == logs(whole)
    del sys.modules["mine"]
    Path("mine.py").write_text("raise SystemExit")
    assert [text.get_text() for text in plot("curves")[1].legends[0].get_texts()] == [
        "mine:Shaky",
        "LSTM with mine:Shaky",
    ][::-1]
    assert len(json.loads(invoke("runs", "--where", "norm=mine:Shaky", "--json"))) == 2


@pytest.mark.parametrize("norm", ["layer", "renorm", "ghost", "mine:Shaky"])
def test_inception_takes_any_normalization(photos, own_module, norm):
    own_module(RANDOM_LAYER)
    settings = InceptionSettings(variant="bn-x5", norm=norm, steps=2, **TINY_INCEPTION)
    whole = train_one(settings, photos, Path("whole"), ON_CPU)
    for steps in (1, 2):
        parts = train_one(settings.replace(steps=steps), photos, None, ON_CPU)
    assert logs(parts) == logs(whole) and f"norm-{norm.replace(':', '-')}" in parts.name
    assert evaluate([parts], execution=ON_CPU)["top1"] == pytest.approx(find().runs[0].metrics["accuracy"].iloc[-1])


def test_the_fused_engine_takes_no_subclass_of_bn_for_bn(photos, own_module):
    own_module("class Mine(nn.BatchNorm2d): pass")
    with pytest.raises(BadInput, match="fused engine needs"):
        train_one(InceptionSettings(variant="bn-x5", norm="mine:Mine"), photos, None, Execution(engine="fused"))
