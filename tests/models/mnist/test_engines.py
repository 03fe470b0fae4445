"""The fused engine against autograd, and our percentiles against np.percentile."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from bnrepro.data.digits.loading import load_digits
from bnrepro.data.order import BatchOrder
from bnrepro.models.mnist.draws import initial_state
from bnrepro.models.mnist.fused.percentiles import percentiles_by_counting
from bnrepro.models.mnist.network import as_tensors
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.trainer import percentiles_of
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train
from tests.helpers import bnrepro, write_idx


def assert_agree(first, second):
    for name in ("metrics.csv", "activations.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(first / name), pd.read_csv(second / name), atol=1e-3, rtol=0)


def train_both(data=None, **values):
    settings = MnistSettings(steps=200, all_layers=True, **values)
    return [train(settings.replace(engine=engine), data) for engine in ("fused", "torch")]


@pytest.mark.parametrize("bn", [False, True])
@pytest.mark.parametrize("batch_size", [60, 7, 33, 131])
def test_engines_agree_on_mnist(bn, batch_size):
    assert_agree(*train_both(bn=bn, batch_size=batch_size))


@pytest.mark.parametrize(
    "values",
    [{"batch_size": 1}, {"dropout": 0.3}, {"bn": True, "dropout": 0.3, "noise": 0.5}, {"bn": True, "holdout": 41}],
)
def test_engines_agree_with_other_settings(idx, values):
    assert_agree(*train_both(idx, **values))


@pytest.mark.parametrize(("side", "classes"), [(1, 2), (8, 17), (5, 47), (5, 99), (5, 100)])
def test_engines_agree_on_other_shapes_of_data(side, classes):
    assert_agree(*train_both(write_idx(Path("idx"), side, classes, seed=1)))


@pytest.mark.parametrize(("bn", "batch_size"), [(False, 60), (True, 60), (False, 67), (True, 67)])
@pytest.mark.xdist_group("generic")
def test_engines_agree_without_vector_extensions(bn, batch_size):
    flags = ["--bn" if bn else "--no-bn", "--steps", 200, "--batch-size", batch_size]
    assert bnrepro("train-mnist", *flags, "--out", "generic", NUMBA_CPU_NAME="generic").returncode == 0
    assert_agree(Path("generic"), train(MnistSettings(bn=bn, steps=200, batch_size=batch_size, engine="torch")))


@np.errstate(invalid="ignore")
def quick_percentiles(values):
    values = np.array(values, np.float32)
    by_sorting = percentiles_of(values, [15, 50, 85])
    np.testing.assert_array_equal(percentiles_by_counting(values[None], [15, 50, 85])[0], by_sorting)
    return by_sorting


def test_counting_finds_the_percentiles_of_units_of_any_shape():
    random = np.random.default_rng(0)
    normal, heavy_tails = random.normal(size=10_000), random.standard_cauchy(10_000)
    shapes = [normal, heavy_tails, normal.round(), normal.clip(min=0), 1e30 * normal, 1 + 1e-7 * normal]
    units = np.array(shapes, np.float32)
    expected = np.percentile(units.astype(float), [0, 15, 50, 85, 100], axis=1).T
    np.testing.assert_allclose(percentiles_by_counting(units, [0, 15, 50, 85, 100]), expected, rtol=1e-9)


@given(st.lists(st.floats(-1e6, 1e6, width=32) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=150))
def test_percentiles_match_numpy_with_ties_and_any_length(values):
    np.testing.assert_allclose(quick_percentiles(values), np.percentile(values, [15, 50, 85]), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 49])
def test_percentiles_of_a_diverged_unit_are_nan(bad, place):
    values = np.arange(50.0)
    values[place] = bad
    assert np.isnan(quick_percentiles(values)).all()


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize("bn", [False, True])
@pytest.mark.parametrize("depth", [1, 7])
def test_engines_agree_at_any_depth(idx, activation, bn, depth):
    settings = MnistSettings(
        bn=bn, depth=depth, activation=activation, steps=20, all_layers=True, gradients=True, lr=0.02, preset="plain"
    )
    fused, plain = (train(settings.replace(engine=engine), idx) for engine in ("fused", "torch"))
    assert_agree(fused, plain)
    norms = [pd.read_csv(folder / "gradients.csv")["gradient_norm"] for folder in (fused, plain)]
    np.testing.assert_allclose(*norms, rtol=0.01)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize("bn", [False, True])
def test_one_update_agrees_at_depth_20(idx, activation, bn):
    settings = MnistSettings(bn=bn, depth=20, activation=activation, steps=1)
    fused, plain = (RunFolder(train(settings.replace(engine=e), idx)).read_trained()[2] for e in ("fused", "torch"))
    for name, before in initial_state(settings, 36, 4).items():
        rounding = 1e-7 * np.linalg.norm(before)
        assert np.linalg.norm(fused[name] - plain[name]) <= 1e-3 * np.linalg.norm(plain[name] - before) + rounding


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_engines_agree_with_dropout_after_any_nonlinearity(idx, activation):
    settings = MnistSettings(activation=activation, dropout=0.3, steps=20)
    assert_agree(*(train(settings.replace(engine=engine), idx) for engine in ("fused", "torch")))


def test_engines_agree_on_pooled_percentiles(idx):
    assert_agree(*train_both(idx, bn=True, percentiles="training", eval_every=80))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_pooled_percentiles_are_numpys_over_the_same_batches(idx, engine):
    settings = MnistSettings(steps=760, eval_every=900, batch_size=4, depth=1, percentiles="training", engine=engine)
    digits = load_digits(idx)
    state = {name: torch.tensor(a, requires_grad=True) for name, a in initial_state(settings, 36, 4).items()}
    inputs = []
    for members in BatchOrder(240, 4, seed=0).batches(0, 760):
        images, labels = as_tensors(digits.train[members])
        inputs.append(F.linear(images, state["linear1.weight"], state["linear1.bias"]))
        loss = F.cross_entropy(F.linear(inputs[-1].sigmoid(), state["linear2.weight"], state["linear2.bias"]), labels)
        for tensor, gradient in zip(state.values(), torch.autograd.grad(loss, list(state.values())), strict=True):
            tensor.data -= settings.lr * gradient
    logged = pd.read_csv(train(settings, idx) / "activations.csv").set_index("step")[["p15", "p50", "p85"]]
    for step, batches in {0: slice(0, 1), 100: slice(50, 100), 760: slice(260, 760)}.items():  # the last 500 of 560
        expected = np.percentile(torch.cat(inputs[batches]).detach(), [15, 50, 85], axis=0).T
        np.testing.assert_allclose(logged.loc[step], expected, atol=2e-4)
