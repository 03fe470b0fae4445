"""Data that could be taken for something that it is not."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bnrepro
from bnrepro.data.photos.image_folder import list_images
from bnrepro.errors import BadInput
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.settings import InceptionSettings

RANDOM = np.random.default_rng(0)


def picture(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RANDOM.integers(0, 256, (24, 24), np.uint8)).save(path)


def mask(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((24, 24), np.uint8)
    pixels[5 : RANDOM.integers(9, 20), 3:17] = 255
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("{kind}/{kind} ({n}).png", "{kind}/{kind} ({n})_mask.png"),
        ("{kind}/{kind}{n}_img.png", "{kind}/{kind}{n}_gt.png"),
        ("{kind}/{n}.png", "{kind}/seg-{n}.png"),
        ("{kind}/{kind}{n}.jpg", "{kind}/{kind}{n}.png"),
        ("train/{kind}/images/{n}.png", "train/{kind}/regions/{n}.jpg"),
        ("images/{kind}{n}.png", "annotations/{kind}{n}.png"),
    ],
)
def test_masks_are_refused_wherever_they_lie(pictures, masks):
    for kind in ("ash", "birch"):
        for n in range(10):
            picture("data/" + pictures.format(kind=kind, n=n))
            mask("data/" + masks.format(kind=kind, n=n))
    with pytest.raises(BadInput, match="segmentation masks"):
        list_images(Path("data"))


@pytest.mark.parametrize("draw", [picture, mask])
def test_pictures_that_share_their_names_are_no_masks(draw):
    for name in ("a/{}.png", "a/{}_flipped.png", "b/{}.png"):
        for n in range(10):
            draw("data/" + name.format(n))
    listing = list_images(Path("data"))
    assert len(listing.train) + len(listing.validation) == 30


@pytest.mark.parametrize("splits", [("background", "evaluation"), ("A", "B", "C")])
def test_a_few_folders_of_folders_could_be_splits_until_they_are_put_in_train(splits):
    for split in splits:
        for name in ("one/1", "one/2", "two/1"):
            picture(f"data/{split}/{split} {name}.png")
    with pytest.raises(BadInput, match="splits or classes"):
        list_images(Path("data"))
    assert list_images(Path("data").rename("train")).classes == list(splits)


def write_labelled(table, labels, folder="images", above=""):
    rows = [f"{folder}/{n}.png,{label}\n" for n, label in enumerate(labels)]
    for n in range(len(labels)):
        picture(f"data/{folder}/{n}.png")
    Path("data", table).write_text(above + "filename,label\n" + "".join(rows))


def test_labels_whose_numbers_part_in_other_places_are_other_classes():
    write_labelled("labels.csv", ["1_11", "11_1", "111", "1 11", "a_1_11", "a_11_1"] * 4)
    assert list_images(Path("data")).classes == ["111", "11_1", "1_11", "a_11_1", "a_1_11"]


def test_a_header_may_have_49_rows_above_it():
    write_labelled("labels.csv", "abc" * 4, above="a note\n" * 49)
    assert list_images(Path("data")).classes == list_images(Path("data/labels.csv")).classes == ["a", "b", "c"]


def test_a_legend_beside_the_training_table_is_named():
    write_labelled("Train.csv", "ab" * 6, "Train")
    write_labelled("Meta.csv", "ab", "Meta")
    with pytest.raises(BadInput, match=r"Train\.csv.*Meta\.csv.*legend"):
        list_images(Path("data"))


def test_a_skipped_digit_is_in_the_record():
    for n in range(120):
        picture(f"data/{n % 2}/{n}.png")
    Path("data/0/0.png").write_bytes(b"")
    data = bnrepro.train_mnist(data="data", steps=1).record.data
    assert (data.skipped_images, data.skipped) == (1, ["0/0.png"])


def test_no_copy_of_an_image_that_is_set_aside_is_trained_on():
    for n in range(40):
        picture(f"data/{n % 2}/{n}.png")
        shutil.copy(f"data/{n % 2}/{n}.png", f"data/{n % 2}/{n} (1).png")
    images, _ = open_images(Path("data"), InceptionSettings(variant="bn-x5"), 0)
    digits = bnrepro.load_digits(Path("data"))
    trained, evaluated = ([path.read_bytes() for path in split.paths()] for split in (images.train, images.validation))
    assert len(evaluated) == len(digits.test) == 8
    assert len(trained) == len(digits.train) == 2 * (40 - len(set(evaluated)))
    assert not set(trained) & set(evaluated) and not set(digits.train.contents()) & set(digits.test.contents())
