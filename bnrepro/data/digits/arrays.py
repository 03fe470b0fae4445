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
    """Without labelled images to evaluate on, a tenth is set aside. Raises BadInput."""
    by_split: dict[str | None, dict[str, np.ndarray]] = {}
    for file in files:
        for name, array in _load(file).items():
            split = split_named_in(name) or (split_named_in(file.stem) if len(files) > 1 else None)
            by_split.setdefault(split, {})[f"{name} in {file}"] = np.atleast_1d(array)
    train = by_split.pop("train", None) or by_split.pop(None, {})
    test = by_split.pop(evaluated_split([split for split in by_split if len(by_split[split]) > 1]) or "", None)
    if unused := [name for arrays in by_split.values() for name in arrays]:
        log.warning("Ignoring arrays that have no labels or are of another split: %s.", first_few(unused))
    return digits.as_digits(source, _labelled(source, train), _labelled(source, test) if test else None)


def _load(path: Path) -> dict[str, np.ndarray]:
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
    for name, array in arrays.items():
        if array.ndim == 2 and np.isin(array[:99], (0, 1)).all() and (array.sum(axis=1) == 1).all():
            arrays[name] = array.argmax(axis=1) if array.shape[1] > 1 else array  # one-hot labels
    of_images = [name for name, array in arrays.items() if array.size > len(array)]
    of_labels = [name for name in arrays if name not in of_images]
    if len(of_labels) > 1:  # the others may be the names of classes, or the numbers of writers
        of_labels = [name for name in of_labels if re.search(_LABELS, name.partition(" in ")[0])] or of_labels
        log.info("Taking the labels from %s.", of_labels[0])
    if len(of_images) != 1 or len(of_labels) != 1:
        raise BadInput(
            f"{source} needs one array of images and one of labels for each split, but has "
            f"{first_few(arrays) or 'none'}. Keep one data set, with the names x_train, y_train, x_test and y_test."
        )
    images, labels = arrays[of_images[0]], arrays[of_labels[0]]
    sides = [side for side in images.shape[1:] if side > 1]
    if len(sides) > 2:
        raise BadInput(f"{of_images[0]} has the shape {images.shape}. Save grey images, as [image, row, column].")
    digits.check_pixel_count(math.prod(sides), of_images[0])
    if images.dtype.kind not in "uif" or not digits.are_grey_levels(images).all():
        raise BadInput(f"{of_images[0]} must hold grey levels from 0 to 255. Scale it to that.")
    bits = digits.binarised(images.reshape(len(images), -1))
    return digits.labelled_images(bits, labels, math.prod(sides), of_images[0], of_labels[0])
