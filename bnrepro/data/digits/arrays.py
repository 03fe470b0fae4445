"""Read digits from NumPy's files. An array's name gives its split, and its shape says if it holds images or labels."""

import logging
import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from bnrepro.data.digits import images as digits
from bnrepro.data.names import evaluated_split, split_named_in
from bnrepro.errors import BadInput
from bnrepro.text import first_few

log = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy")
_LABELS = r"(?i)^y|y$|labels?$|targets?$"


def read_arrays(source: Path, files: list[Path]) -> digits.Digits:
    """Read the digits in .npz or .npy files. Raises BadInput.

    Without labelled images to evaluate on, a tenth is set aside.
    """
    by_split = _arrays_by_split(files)
    train_arrays = by_split.pop("train" if "train" in by_split else None, {})
    labelled_splits = [split for split, arrays in by_split.items() if len(arrays) > 1]
    evaluated = evaluated_split(labelled_splits)
    test_arrays = by_split.pop(evaluated) if evaluated else None

    unused: list[str] = []
    for arrays in by_split.values():
        unused.extend(arrays)
    if unused:
        log.warning("Ignoring arrays that have no labels or are of another split: %s.", first_few(unused))

    train = _labelled(source, train_arrays)
    test = _labelled(source, test_arrays) if test_arrays else None
    return digits.as_digits(source, train, test)


def _arrays_by_split(files: list[Path]) -> dict[str | None, dict[str, np.ndarray]]:
    """Return each split's arrays, under names such as 'x_train in FILE'. Those that name no split come under None."""
    by_split: dict[str | None, dict[str, np.ndarray]] = {}
    for file in files:
        for name, array in _load(file).items():
            split = split_named_in(name)
            if split is None and len(files) > 1:
                split = split_named_in(file.stem)
            by_split.setdefault(split, {})[f"{name} in {file}"] = np.atleast_1d(array)
    return by_split


def _load(path: Path) -> dict[str, np.ndarray]:
    """Return a file's arrays by name. Raises BadInput if it is too large or damaged, or holds pickles."""
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        if size > digits.MOST_BYTES:
            raise BadInput(f"{path} holds {size:,} bytes, over the limit of {digits.MOST_BYTES:,}. Keep fewer images.")
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"the array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError) as error:
        raise BadInput(f"Cannot read {path} as NumPy's file of numbers: {error}. Download or save it again.") from None


def _labelled(source: Path, arrays: dict[str, np.ndarray]) -> digits.BinaryImages:
    """Make one split from its arrays. Raises BadInput unless they are grey images and their labels."""
    arrays = {name: array.argmax(axis=1) if _is_one_hot(array) else array for name, array in arrays.items()}
    images_name, labels_name = _find_images_and_labels(source, arrays)
    images = arrays[images_name]
    sides = [side for side in images.shape[1:] if side > 1]
    if len(sides) > 2:
        raise BadInput(f"{images_name} has the shape {images.shape}. Save grey images, as [image, row, column].")
    pixels = math.prod(sides)
    digits.check_pixel_count(pixels, images_name)
    if images.dtype.kind not in "uif" or not digits.are_grey_levels(images).all():
        raise BadInput(f"{images_name} must hold grey levels from 0 to 255. Scale it to that.")
    bits = digits.binarised(images.reshape(len(images), -1))
    return digits.labelled_images(bits, arrays[labels_name], pixels, images_name, labels_name)


def _is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 2 or array.shape[1] < 2:
        return False
    starts_binary = np.isin(array[:99], (0, 1)).all()  # which rules most images out cheaply
    return bool(starts_binary and (array.sum(axis=1) == 1).all())


def _find_images_and_labels(source: Path, arrays: dict[str, np.ndarray]) -> tuple[str, str]:
    """Return the name of the array of images, and that of the labels. Raises BadInput if either is uncertain."""
    of_images = [name for name, array in arrays.items() if array.size > len(array)]
    of_labels = [name for name in arrays if name not in of_images]
    if len(of_labels) > 1:  # the others may be the names of classes, or the numbers of writers
        named_as_labels = [name for name in of_labels if re.search(_LABELS, name.partition(" in ")[0])]
        if named_as_labels:
            of_labels = named_as_labels
        log.info("Taking the labels from %s.", of_labels[0])
    if len(of_images) != 1 or len(of_labels) != 1:
        raise BadInput(
            f"{source} needs one array of images and one of labels for each split, but has "
            f"{first_few(arrays) or 'none'}. Keep one data set, with the names x_train, y_train, x_test and y_test."
        )
    return of_images[0], of_labels[0]
