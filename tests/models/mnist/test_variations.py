"""The network from its settings."""

import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from bnrepro.claims.mnist.activations import train_pair
from bnrepro.data.digits.loading import load_digits
from bnrepro.data.order import FewClassesOrder
from bnrepro.errors import BadInput
from bnrepro.models.lstm.settings import LstmSettings
from bnrepro.models.mnist.draws import initial_state, noise_at, perturbations
from bnrepro.models.mnist.network import as_tensors, build_network
from bnrepro.models.mnist.settings import PRESETS, MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer, choose_images
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.loop import train as train_one
from tests.helpers import logs, rows


@pytest.mark.parametrize(
    "values",
    [
        *({"optimizer": name, "bn": True} for name in ("momentum", "adagrad", "adam")),
        *({"norm": name} for name in ("layer", "group", "renorm", "ghost", "centre", "scale", "fixed")),
        {"init": "data", "weight_decay": 0.01},
        {"bn": True, "placement": "after", "affine": False, "width": 9},
        {"bn": True, "preset": "paper", "gradients": True, "all_layers": True},
        {"bn": True, "preset": "paper", "gradients": True, "engine": "torch"},
        {"classes_per_batch": 2},
    ],
    ids=str,
)
def test_it_resumes_to_the_same_bytes(idx, values):
    settings = MnistSettings(steps=24, eval_every=10, **values)
    whole = train_one(settings, idx, Path("whole"))
    for steps in (7, 10, 24):
        parts = train_one(settings.replace(steps=steps), idx)
    assert logs(parts) == logs(whole)
    assert (parts / "checkpoint.safetensors").read_bytes() == (whole / "checkpoint.safetensors").read_bytes()


def test_looking_at_gradients_and_pooling_do_not_change_training(idx):
    plain, watched = (
        RunFolder(train_one(MnistSettings(bn=True, steps=30, **more), idx)).read_trained()[2]
        for more in ({}, {"gradients": True, "percentiles": "training"})
    )
    assert all((plain[name] == watched[name]).all() for name in plain)


def test_adams_first_step_moves_every_weight_by_the_rate(idx):
    settings = MnistSettings(optimizer="adam", steps=1, depth=1)
    moved = RunFolder(train_one(settings, idx)).read_trained()[2]["linear2.bias"]
    assert np.abs(moved) == pytest.approx(0.001, rel=1e-3)


def test_saturation_is_the_share_with_under_a_tenth_of_the_slope(idx):
    settings = MnistSettings(steps=1, depth=1, init_std=1, batch_size=240, gradients=True)
    y = expit(load_digits(idx).train.unpacked() @ initial_state(settings, 36, 4)["linear1.weight"].T)
    logged = float(rows(train_one(settings, idx), "gradients.csv")[0]["saturated"])
    assert logged == pytest.approx(np.mean(y * (1 - y) < 0.025), abs=1e-3) and logged > 0.2


@pytest.mark.parametrize(
    ("values", "kinds"),
    [
        ({"bn": True}, "Linear BatchNorm1d Sigmoid Linear"),
        ({"norm": "layer", "placement": "after", "activation": "relu"}, "Linear ReLU LayerNorm Linear"),
    ],
)
def test_the_layers_follow_from_the_settings(values, kinds):
    settings = MnistSettings(depth=1, width=7, **values)
    network = build_network(settings, initial_state(settings, 5, 3))
    assert " ".join(type(layer).__name__ for layer in network) == kinds and network[0].weight.shape == (7, 5)


def first_inputs(idx, settings):
    """Each nonlinearity's inputs [layer, example, unit] in the untrained network, on all 240 training images."""
    digits = load_digits(idx)
    with closing(MnistTrainer(settings, digits)) as trainer:
        network = build_network(settings, trainer.state()).train()
    x, inputs = as_tensors(digits.train)[0], []
    for name, layer in network.named_children():
        if name.startswith("nonlinearity"):
            inputs.append(x.detach().numpy())
        x = layer(x)
    return np.array(inputs)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize("values", [{"init": "data"}, {"norm": "fixed"}], ids=str)
def test_what_is_measured_once_standardizes_every_unit_at_first(idx, values, activation):
    inputs = first_inputs(idx, MnistSettings(activation=activation, init_std=0.2, **values))
    np.testing.assert_allclose(inputs.mean(axis=1), 0, atol=1e-4)
    np.testing.assert_allclose(inputs.var(axis=1), 1, atol=1e-3)


def test_centre_and_scale_each_do_one_half_of_bn(idx):
    z, centred, scaled = (
        first_inputs(idx, MnistSettings(norm=norm, depth=1))[0] for norm in ("none", "centre", "scale")
    )
    np.testing.assert_allclose(centred, z - z.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(scaled, z / np.sqrt(z.var(axis=0) + 1e-5), atol=1e-4)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_fixed_learns_gamma_and_beta_and_never_measures_again(idx, engine):
    settings = MnistSettings(norm="fixed", engine=engine)
    early, late = (RunFolder(train_one(settings.replace(steps=steps), idx)).read_trained()[2] for steps in (1, 20))
    changed = {name for name in early if name.startswith("linear1_norm") and (early[name] != late[name]).any()}
    assert changed == {"linear1_norm.weight", "linear1_norm.bias"}


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_weight_decay_shrinks_the_weights_alone(idx, engine):
    settings = MnistSettings(norm="layer", steps=1, lr=0.1, engine=engine)
    plain, decayed = (RunFolder(train_one(settings.replace(weight_decay=x), idx)).read_trained()[2] for x in (0, 0.5))
    start = initial_state(settings, 36, 4)
    for name in plain:
        is_weight = re.fullmatch(r"linear\d\.weight", name)
        np.testing.assert_allclose(plain[name] - decayed[name], 0.05 * start[name] if is_weight else 0, atol=1e-6)


def test_what_takes_the_data_is_refused_where_it_cannot_work():
    with pytest.raises(BadInput, match="takes the place of a normalization"):
        MnistSettings.parse({"init": "data", "bn": True})
    with pytest.raises(BadInput, match="only train-mnist"):
        LstmSettings.parse({"norm": "fixed"})


def test_a_batch_has_equal_shares_of_a_few_classes():
    labels = np.arange(1000) % 10
    order = FewClassesOrder(labels, 12, 3, seed=0)
    batches = order.batches(0, 250)
    assert all(sorted(np.bincount(labels[batch], minlength=10))[-4:] == [0, 4, 4, 4] for batch in batches)
    assert len(np.unique(labels[batches])) == 10 and (order.batches(90, 30) == batches[90:120]).all()
    with pytest.raises(BadInput, match="only 10 classes"):
        FewClassesOrder(labels, 12, 11, seed=0)


def test_the_holdout_is_the_last_images_and_training_has_only_the_others(idx):
    digits = load_digits(idx)
    train, evaluated = choose_images(MnistSettings(holdout=40), digits)
    assert (train.bits == digits.train.bits[:200]).all() and (evaluated.bits == digits.train.bits[200:]).all()


def test_dropout_keeps_the_mean_and_noise_has_its_stated_range():
    keep = perturbations(MnistSettings(dropout=0.2), range(5)).keep
    assert set(np.unique(keep)) == {0, 1.25} and keep.mean() == pytest.approx(1, abs=0.01)
    noise = np.stack([noise_at(MnistSettings(bn=True, noise=0.5), step) for step in range(20)])
    for drawn in (np.log(noise[:, :, 0]), noise[:, :, 1]):
        assert (drawn.min(), drawn.max()) == pytest.approx((-0.5, 0.5), abs=0.01)


def test_a_preset_fills_in_settings_and_is_not_itself_one():
    assert MnistSettings() == MnistSettings(preset="plain", **PRESETS["paper"])
    assert MnistSettings(lr=1).lr == 1 and "preset" not in MnistSettings().model_dump()
    assert [MnistSettings(preset=name).lr for name in PRESETS] == [0.12, 0.1, 3]
    assert {MnistSettings(preset=name, optimizer="adam").lr for name in PRESETS} == {0.001}


def test_a_large_batch_or_width_pools_fewer_batches():
    pools = [MnistSettings(**values).pooled_batches for values in ({}, {"batch_size": 1024}, {"width": 2048})]
    assert pools == [500, 50_000_000 // (1024 * 100), 50_000_000 // (60 * 2048)]


@pytest.mark.parametrize("stop", [500, 630])
def test_the_pool_outlasts_a_checkpoint_which_is_small_at_a_row(idx, stop):
    checkpoint = train_one(MnistSettings(steps=stop), idx, Path("stopped")) / "checkpoint.safetensors"
    assert (checkpoint.stat().st_size < 10**6) == (stop == 500)
    stopped, whole = (train_one(MnistSettings(steps=1000), idx, Path(name)) for name in ("stopped", "whole"))
    assert logs(stopped) == logs(whole)


def test_another_unit_is_shown_from_the_logs_that_are_there(idx):
    settings = MnistSettings(steps=5)
    assert train_pair(settings, idx) == train_pair(settings.replace(unit=3), idx)
