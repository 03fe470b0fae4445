"""The fused engine against autograd, and our percentiles against np.percentile."""

from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from bnrepro.data.digits.loading import load_digits
from bnrepro.data.order import BatchOrder
from bnrepro.models.mnist.draws import initial_state
from bnrepro.models.mnist.fused.percentiles import percentiles_by_counting
from bnrepro.models.mnist.network import as_tensors
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.models.norms import NORMS
from bnrepro.models.trainer import percentiles_of
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train
from bnrepro.settings import spell_flags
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


OPTIMIZERS = ["sgd", "momentum", "adagrad", "adam"]


@st.composite
def any_settings(draw):
    norm = draw(st.sampled_from(list(NORMS)))
    values = {
        "norm": norm,
        "width": draw(st.integers(5, 250)),
        "batch_size": draw(st.integers(5, 140)),
        "depth": draw(st.integers(1, 3)),
        "activation": draw(st.sampled_from(["sigmoid", "tanh", "relu"])),
        "optimizer": draw(st.sampled_from(OPTIMIZERS)),
        "weight_decay": draw(st.sampled_from([0.0, 0.05])),
        "dropout": draw(st.sampled_from([0.0, 0.3])),
        "seed": draw(st.integers(0, 99)),
    }
    if norm == "none":
        values["init"] = draw(st.sampled_from(["gaussian", "data"]))
    else:
        values["placement"] = draw(st.sampled_from(["before", "after"]))
        values["affine"] = draw(st.booleans())
    if norm == "batch" and values["placement"] == "before":
        values["noise"] = draw(st.sampled_from([0.0, 0.5]))
    return MnistSettings(preset="plain", lr=0.01, all_layers=True, gradients=True, **values)


def copy_of(state):
    return {name: values.copy() for name, values in state.items()}


def assert_same_step(settings, digits, step):
    """From the state that torch reaches in three steps, both engines measure the same and take the same step."""
    tolerance = 0.03 if settings.activation == "relu" else 0.003  # rounding can put a value on the kink's other side
    with (
        closing(MnistTrainer(settings, digits)) as fused,
        closing(MnistTrainer(settings.replace(engine="torch"), digits)) as plain,
    ):
        assert fused.execution["engine"] == "fused"
        plain.advance(0, 3)
        for name, values in plain.state().items():
            if name.endswith("batches_seen"):
                values[...] = step
        before = copy_of(plain.state())
        fused.restore(before)
        ours, torchs = fused.measure(step), plain.measure(step)
        assert ours.loss == pytest.approx(torchs.loss, rel=1e-4)
        np.testing.assert_allclose(ours.percentiles[1], torchs.percentiles[1], atol=1e-3)
        np.testing.assert_allclose(ours.gradients[:, 0], torchs.gradients[:, 0], rtol=tolerance)
        np.testing.assert_allclose(fused.advance(step, 1), plain.advance(step, 1), rtol=1e-4)
        after, expected = fused.state(), plain.state()
    assert after.keys() == expected.keys()
    for name in expected:
        assert (after[name].shape, after[name].dtype) == (expected[name].shape, expected[name].dtype)
        difference = after[name] - expected[name]
        squares = expected.get(f"optimizer.{name}.sum", expected.get(f"optimizer.{name}.exp_avg_sq"))
        if name.endswith("bias") and squares is not None:
            # A norm can cancel a bias. Its gradient is then rounding alone, of which these optimizers make a step.
            difference = difference[squares > 1e-11]
        change = np.linalg.norm(expected[name] - before[name])
        rounding = 1e-6 * np.linalg.norm(before[name]) + 1e-6
        assert np.linalg.norm(difference) <= tolerance * change + rounding, name


@hypothesis_settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(settings=any_settings())
def test_engines_agree_on_settings_drawn_at_random(idx, settings):
    assert_same_step(settings, load_digits(idx), step=3)


@pytest.mark.parametrize("step", [520, 5000])
def test_engines_agree_once_batch_renorm_corrects(idx, step):
    assert_same_step(
        MnistSettings(norm="renorm", preset="plain", gradients=True, all_layers=True), load_digits(idx), step
    )


@pytest.mark.parametrize("width", [1, 2, 16, 113])
def test_engines_agree_at_the_edges_of_a_vector(idx, width):
    assert_agree(*train_both(idx, width=width))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("first", "then"), [("torch", "fused"), ("fused", "torch")])
def test_one_engine_goes_on_from_the_others_checkpoint(idx, optimizer, first, then):
    settings = MnistSettings(norm="group", optimizer=optimizer, steps=100, preset="plain")
    with patch("bnrepro.models.mnist.trainer._choose_engine", return_value=first):
        train(settings.replace(steps=50), idx, Path("mixed"))
        train(settings, idx, Path("whole"))
    with patch("bnrepro.models.mnist.trainer._choose_engine", return_value=then):
        train(settings, idx, Path("mixed"))
    assert_agree(Path("mixed"), Path("whole"))


@pytest.mark.parametrize(("side", "classes"), [(1, 2), (8, 17), (5, 47), (5, 99), (5, 100)])
def test_engines_agree_on_other_shapes_of_data(side, classes):
    assert_agree(*train_both(write_idx(Path("idx"), side, classes, seed=1)))


@pytest.mark.parametrize(
    "values",
    [{"norm": "none"}, {"norm": "batch", "batch_size": 67}, {"norm": "group", "width": 130, "optimizer": "momentum"}],
)
@pytest.mark.xdist_group("generic")
def test_engines_agree_without_vector_extensions(values):
    flags = " ".join(spell_flags(values | {"steps": 200})).split()
    assert bnrepro("train-mnist", *flags, "--out", "generic", NUMBA_CPU_NAME="generic").returncode == 0
    assert_agree(Path("generic"), train(MnistSettings(steps=200, engine="torch", **values)))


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
