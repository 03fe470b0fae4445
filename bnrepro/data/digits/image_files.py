"""Read digits from image files of one size, in any layout that `list_images` knows."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from bnrepro.data.digits import images as digits
from bnrepro.data.names import natural_order
from bnrepro.data.photos.decoding import BadImage, decode, load_image, read_file
from bnrepro.data.photos.image_folder import Listing, Split, list_images
from bnrepro.data.photos.image_set import check_images
from bnrepro.errors import BadInput


def read_digit_images(root: Path) -> digits.Digits:
    """Read the digits in a folder of images, or in a CSV that lists them. Raises BadInput.

    Colour is taken as its brightness.
    """
    listing = list_images(root)
    labels = _labels_of_classes(listing.classes, root)
    _check_limits(listing, root)
    images = check_images(listing, workers=0, mode="L")  # threads only slow down images this small
    size = load_image(images.train.path(0)).size
    train = _read_split(_in_order_of_names(images.train), labels, size)
    test = _read_split(_in_order_of_names(images.validation), labels, size)
    found = digits.as_digits(root, train, test, listing.is_set_aside)
    return replace(found, skipped=tuple(images.skipped_names(root)))


def _labels_of_classes(classes: list[str], root: Path) -> np.ndarray:
    """Return each class's label. The folder 7 holds sevens, and other names are numbered in alphabetical order."""
    if len(classes) > digits.MOST_CLASSES:
        raise BadInput(f"{root} has {len(classes):,} classes, over the limit of {digits.MOST_CLASSES}. Keep fewer.")
    numbers = [int(name) for name in classes if name.isdecimal() and int(name) < digits.MOST_CLASSES]
    return np.array(numbers) if len(set(numbers)) == len(classes) else np.arange(len(classes))


def _check_limits(listing: Listing, root: Path) -> None:
    """Raise BadInput if the images are too large or too many.

    It goes by the first image that decodes, before time goes into the rest.
    """
    for path in listing.train.paths():
        try:
            width, height = decode(read_file(path)).size
        except BadImage:
            continue
        digits.check_pixel_count(width * height, root)
        total = width * height * (len(listing.train) + len(listing.validation))
        if total > digits.MOST_BYTES:
            raise BadInput(f"{root} has {total:,} pixels, over the limit of {digits.MOST_BYTES:,}. Keep fewer images.")
        return


def _in_order_of_names(split: Split) -> Split:
    """Sort the images by their files' names, and class by class if the names repeat.

    Exports number their files across the classes, so this gives the data set's own order back.
    """
    names = [os.fsdecode(file).rpartition("/")[2] for file in split.files]
    numbered_across_classes = len(set(names)) == len(names)
    keys = [
        (0 if numbered_across_classes else label, natural_order(name))
        for name, label in zip(names, split.labels, strict=True)
    ]
    order = sorted(range(len(split)), key=lambda index: keys[index])
    return split.select(np.array(order))


def _read_split(split: Split, labels: np.ndarray, size: tuple[int, int]) -> digits.BinaryImages:
    """Decode and binarise the images, which must all have that size. `labels` has each class's label."""
    width, height = size
    bits = []
    for path in split.paths():
        image = load_image(path)
        if image.size != size:
            raise BadInput(
                f"{path} is {image.width}x{image.height}, but the first image is {width}x{height}. "
                "Make them all one size, or train on them with imagenet-variant."
            )
        bits.append(digits.binarised(np.asarray(image.convert("L")).ravel()))
    return digits.labelled_images(np.stack(bits), labels[split.labels], width * height, split.folder, split.folder)
