"""Binary images with labels, and the checks that they pass whatever format they come from."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.data.names import data_name
from bnrepro.data.splitting import interleaved, is_lopsided, report_copies, set_aside_a_tenth, without_copies
from bnrepro.errors import BadInput

MOST_BYTES = 10**9
MOST_PIXELS = 128 * 128
MOST_CLASSES = 100
_THRESHOLD = 127  # the paper says only that its input is binary


@dataclass(frozen=True)
class BinaryImages:
    """One split's black-and-white images and their labels. Indexing it selects images."""

    bits: np.ndarray  # [image, byte], eight pixels to a byte
    labels: np.ndarray
    pixels: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: slice | np.ndarray) -> "BinaryImages":
        return BinaryImages(self.bits[which], self.labels[which], self.pixels)

    def contents(self) -> list[bytes]:
        """Return each image as bytes, by which copies can be found."""
        return list(map(bytes, self.bits))

    def unpacked(self) -> np.ndarray:
        """Return the images as [image, pixel], in zeros and ones."""
        return np.unpackbits(self.bits, axis=-1, count=self.pixels)


@dataclass(frozen=True)
class Digits:
    """A data set of small binary images, in its two splits."""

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
        """A digest of the images, their labels and their order, by which runs on the same data are known."""
        digest = hashlib.sha256(f"{len(self.train)} {len(self.test)} {self.train.pixels}".encode())
        for array in (self.train.bits, self.train.labels, self.test.bits, self.test.labels):
            digest.update(array.data)
        return digest.hexdigest()[:16]

    @property
    def name(self) -> str:
        """What figures call the data."""
        if self.folder is None or self.fingerprint == MNIST_FINGERPRINT:
            return "MNIST"
        return data_name(self.folder.parent if self.folder.name == "raw" else self.folder)

    def ordered_for(self, train_size: int, holdout: int) -> "Digits":
        """Return the data, with its training images mixed if the first `train_size` or last `holdout` are lopsided.

        Another order has another fingerprint, so such runs never pass for runs on the order of the file.
        """
        parts = []
        if train_size:
            parts.append(slice(train_size))
        if holdout:
            parts.append(slice(-holdout, None))
        if self.fingerprint != MNIST_FINGERPRINT and any(is_lopsided(self.train.labels, part) for part in parts):
            return replace(self, train=self.train[interleaved(self.train.labels)])
        return self


def binarised(grey: np.ndarray) -> np.ndarray:
    """Turn rows of grey levels from 0 to 255 into rows of packed bits."""
    return np.packbits(grey > _THRESHOLD, axis=-1)


def are_grey_levels(values: np.ndarray) -> np.ndarray:
    """Return for each value whether it lies from 0 to 255, which NaN does not."""
    return (values >= 0) & (values <= 255)


def check_pixel_count(pixels: int, source: object) -> None:
    """Raise BadInput, naming the source, if its images have too many pixels."""
    if pixels > MOST_PIXELS:
        raise BadInput(
            f"{source} has {pixels:,} pixels an image, over the limit of {MOST_PIXELS:,}. "
            "Make the images smaller, or train on photographs with imagenet-variant."
        )


def labelled_images(
    bits: np.ndarray, labels: np.ndarray, pixels: int, images_in: object, labels_in: object
) -> BinaryImages:
    """Check one split's images and labels, and return them together. Raises BadInput.

    `images_in` and `labels_in` say where they came from, for its message.
    """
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


def as_digits(source: Path, train: BinaryImages, test: BinaryImages | None, is_set_aside: bool = False) -> Digits:
    """Join two splits into a data set. Raises BadInput if they do not belong together.

    Without `test`, a tenth of `train` is set aside. `is_set_aside` says that `test` is such a tenth already.
    """
    if len(np.unique(train.labels)) < 2:
        raise BadInput(f"Every training image in {source} has the label {train.labels[0]}. Are those the labels?")
    if test is None:
        kept, aside = set_aside_a_tenth(train.labels, source)
        test = train[aside]
        train = train[kept]
        is_set_aside = True
    if is_set_aside:
        train = train[without_copies(train.contents(), train.labels, test.contents())]
    if train.pixels != test.pixels:
        raise BadInput(
            f"The test images in {source} have {test.pixels} pixels, but the training images {train.pixels}. "
            "Take all the files from one data set."
        )
    unseen = np.setdiff1d(test.labels, train.labels)
    if unseen.size:
        raise BadInput(
            f"The test labels in {source} have the class {unseen[0]}, which the training labels lack. "
            "Take all the files from one data set."
        )
    report_copies(train.contents(), test.contents(), source)
    return Digits(train, test, source.resolve())
