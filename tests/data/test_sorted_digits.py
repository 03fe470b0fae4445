"""--holdout and --train-size on data that comes class by class."""

from pathlib import Path

import numpy as np
import pytest

from bnrepro.data.digits.loading import load_digits
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer, choose_images

SORTED = np.repeat([0, 1, 2], [100, 100, 200])


def digits_labelled(labels):
    images = np.random.default_rng(0).integers(0, 256, (len(labels) + 1, 8, 8), np.uint8)
    np.savez("a.npz", x_train=images[1:], y_train=labels, x_test=images[:1], y_test=[0])
    return load_digits(Path("a.npz"))


@pytest.mark.parametrize(
    "labels", [SORTED, SORTED[::-1], np.tile(SORTED[::4], 4), np.concatenate([[0, 1] * 100, [2] * 200])]
)
def test_each_part_of_sorted_data_has_every_class_in_its_share(labels):
    train, held = choose_images(MnistSettings(train_size=80, holdout=40), digits_labelled(labels))
    assert np.bincount(train.labels).tolist() == [20, 20, 40] and np.bincount(held.labels).tolist() == [10, 10, 20]
    assert not {*train.contents()} & {*held.contents()}


def test_only_runs_on_another_order_count_as_other_data():
    digits = digits_labelled(SORTED)
    assert MnistTrainer.check(MnistSettings(), digits).fingerprint == digits.fingerprint
    assert MnistTrainer.check(MnistSettings(holdout=40), digits).fingerprint != digits.fingerprint
    shuffled = digits_labelled(np.random.default_rng(0).permutation(SORTED))
    assert MnistTrainer.check(MnistSettings(train_size=80, holdout=40), shuffled).fingerprint == shuffled.fingerprint


def test_mnist_keeps_its_own_split():
    mnist = load_digits()
    train, held = choose_images(MnistSettings(train_size=1000, holdout=10_000), mnist)
    assert (train.bits == mnist.train.bits[:1000]).all() and (held.bits == mnist.train.bits[50_000:]).all()


def test_held_out_images_that_are_also_trained_on_are_counted(caplog):
    digits = digits_labelled(np.arange(400) % 3)
    digits.train.bits[-7:] = digits.train.bits[:7]
    MnistTrainer.check(MnistSettings(holdout=40), digits)
    assert "7 of the 40" in caplog.text
