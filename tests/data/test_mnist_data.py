import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from tests.helpers import idx_bytes, write_idx

IMAGES = "train-images-idx3-ubyte"


def test_bundled_mnist_has_the_published_counts():
    digits = load_digits()
    assert np.bincount(digits.train.labels).tolist() == [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]
    assert np.bincount(digits.test.labels).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert digits.fingerprint == MNIST_FINGERPRINT


def test_a_pixel_is_lit_from_128(idx):
    for split in ("train", "t10k"):
        (idx / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(np.array([[[0, 127], [128, 255]]] * 2)))
        (idx / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(np.array([0, 1])))
    assert load_digits(idx).train.unpacked().tolist() == [[0, 0, 1, 1]] * 2


@pytest.mark.parametrize(
    ("layout", "packed"),
    [
        ("{name}.gz", True),
        ("{name}.gz", False),
        ("MNIST/raw/{name}", False),
        ("{dotted}", False),
        ("{name}/{name}", False),
        ("{name}/{dotted}", False),
        ("emnist-digits-{name}.gz", True),
    ],
)
def test_every_layout_gives_the_same_data(idx, layout, packed):
    for file in idx.iterdir():
        path = Path("mes données") / layout.format(name=file.name, dotted=file.name.replace("-idx", ".idx"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(file.read_bytes()) if packed else file.read_bytes())
        path.with_name(f"._{path.name}").write_bytes(b"resource fork")
    assert load_digits(Path("mes données")).fingerprint == load_digits(idx).fingerprint


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda _: b"<!DOCTYPE html><title>403</title>", "HTML page"),
        (lambda _: b"", "empty"),
        (lambda content: content[:10], "cut off"),
        (lambda content: content[:-5], "cut off after 239 of its 240"),
        (lambda content: gzip.compress(content)[:-30], "cut off"),
        (lambda content: content + b"more", "longer than"),
        (lambda content: content[:4] + struct.pack(">I", 2**31) + content[8:], "header claims 2,147,483,648"),
        (lambda content: content[:4] + struct.pack(">I", 239) + content[8:-36], "239 images, but .* 240 labels"),
        (lambda content: content[:16] + bytes(value // 255 for value in content[16:]), "no pixel over 127"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(idx, damage, fault):
    (idx / IMAGES).write_bytes(damage((idx / IMAGES).read_bytes()))
    with pytest.raises(BadInput, match=f"{IMAGES}.*{fault}"):
        load_digits(idx)


def test_a_missing_file_and_a_choice_of_data_sets_are_refused(idx):
    (idx / IMAGES).unlink()
    with pytest.raises(BadInput, match=f"lacks {IMAGES}"):
        load_digits(idx)
    for name in ("MNIST", "FashionMNIST"):
        write_idx(Path("both") / name / "raw")
    with pytest.raises(BadInput, match="several data sets"):
        load_digits(Path("both"))
