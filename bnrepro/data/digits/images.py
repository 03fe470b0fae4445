"""Binary images with labels, and the checks that they pass whatever format they come from."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.data.names import data_name
from bnrepro.data.splitting import interleaved, is_lopsided, report_copies, set_aside_a_tenth
from bnrepro.errors import BadInput

MOST_BYTES = 10**9
MOST_PIXELS = 128 * 128
MOST_CLASSES = 100
_THRESHOLD = 127  # the paper says only that its input is binary


@dataclass(frozen=True)
class BinaryImages:
    bits: np.ndarray  # [image, byte], eight pixels to a byte
    labels: np.ndarray
    pixels: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: slice | np.ndarray) -> "BinaryImages":
        return BinaryImages(self.bits[which], self.labels[which], self.pixels)

    def contents(self) -> list[bytes]:
        return list(map(bytes, self.bits))

    def unpacked(self) -> np.ndarray:
        return np.unpackbits(self.bits, axis=-1, count=self.pixels)


@dataclass(frozen=True)
class Digits:
    train: BinaryImages
    test: BinaryImages
    folder: Path | None = None  # or the file; None for the bundled MNIST
    skipped: tuple[str, ...] = ()  # image files that could not be read

    @property
    def classes(self) -> int:
        """How many labels occur."""
        return int(np.count_nonzero(np.bincount(self.train.labels)))

    @property
    def outputs(self) -> int:
        """The size of a network's last layer: one for each label up to the largest."""
        return int(self.train.labels.max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{len(self.train)} {len(self.test)} {self.train.pixels}".encode())
        for array in (self.train.bits, self.train.labels, self.test.bits, self.test.labels):
            digest.update(array.data)
        return digest.hexdigest()[:16]

    @property
    def name(self) -> str:
        if self.folder is None or self.fingerprint == MNIST_FINGERPRINT:
            return "MNIST"
        return data_name(self.folder.parent if self.folder.name == "raw" else self.folder)

    def ordered_for(self, train_size: int, holdout: int) -> "Digits":
        """With the training images mixed, if their first `train_size` or last `holdout` would be no fair sample.

        Another order has another fingerprint, so such runs never pass for runs on the order of the file.
        """
        parts = [slice(train_size)] * bool(train_size) + [slice(-holdout, None)] * bool(holdout)
        if self.fingerprint != MNIST_FINGERPRINT and any(is_lopsided(self.train.labels, part) for part in parts):
            return replace(self, train=self.train[interleaved(self.train.labels)])
        return self


def binarised(grey: np.ndarray) -> np.ndarray:
    """Rows of grey levels from 0 to 255, as rows of bits."""
    return np.packbits(grey > _THRESHOLD, axis=-1)


def are_grey_levels(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values <= 255)  # false for NaN


def check_pixel_count(pixels: int, source: object) -> None:
    if pixels > MOST_PIXELS:
        raise BadInput(
            f"{source} has {pixels:,} pixels an image, over the limit of {MOST_PIXELS:,}. "
            "Make the images smaller, or train on photographs with imagenet-variant."
        )


def labelled_images(
    bits: np.ndarray, labels: np.ndarray, pixels: int, images_in: object, labels_in: object
) -> BinaryImages:
    """One split, checked. `images_in` and `labels_in` are where it came from, for the BadInput that it may raise."""
    if labels.size != len(labels) or not np.isin(labels, range(MOST_CLASSES)).all():
        raise BadInput(
            f"{labels_in} must hold one label an image, a whole number from 0 to {MOST_CLASSES - 1}. "
            "Is it the right file?"
        )
    if len(bits) != len(labels):
        raise BadInput(
            f"{images_in} has {len(bits):,} images, but {labels_in} has {len(labels):,} labels. "
            "Take both from the same split of one data set."
        )
    if not bits.any():
        raise BadInput(f"{images_in} has no pixel over {_THRESHOLD}, so is blank once binarised. Scale it to 0-255.")
    return BinaryImages(np.ascontiguousarray(bits), labels.astype(np.uint8).ravel(), pixels)


def as_digits(source: Path, train: BinaryImages, test: BinaryImages | None) -> Digits:
    """Without `test`, a tenth of `train` is set aside. Raises BadInput if the two do not belong together."""
    if len(np.unique(train.labels)) < 2:
        raise BadInput(f"Every training image in {source} has the label {train.labels[0]}. Are those the labels?")
    if test is None:
        kept, aside = set_aside_a_tenth(train.labels, source)
        train, test = train[kept], train[aside]
    if train.pixels != test.pixels:
        raise BadInput(
            f"The test images in {source} have {test.pixels} pixels, but the training images {train.pixels}. "
            "Take all the files from one data set."
        )
    if (unseen := np.setdiff1d(test.labels, train.labels)).size:
        raise BadInput(
            f"The test labels in {source} have the class {unseen[0]}, which the training labels lack. "
            "Take all the files from one data set."
        )
    report_copies(train.contents(), test.contents(), source)
    return Digits(train, test, source.resolve())
