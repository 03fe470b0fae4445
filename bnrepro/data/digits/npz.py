"""Read digits from an .npz file with Keras's names: x_train, y_train, x_test and y_test."""

import logging
import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from bnrepro.data.digits.images import (
    MOST_BYTES,
    BinaryImages,
    Digits,
    are_grey_levels,
    as_digits,
    binarised,
    check_pixel_count,
    labelled_images,
)
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

_NAMES = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> Digits:
    """Without x_test and y_test, a tenth is set aside. Raises BadInput."""
    arrays = _load(path)
    train = _split(path, arrays, "train")
    return as_digits(path, train, _split(path, arrays, "test") if "x_test" in arrays else None)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise BadInput(f"{path} unpacks to {size:,} bytes, over the limit of {MOST_BYTES:,}. Keep fewer images.")
        with np.load(path, allow_pickle=False) as arrays:
            found = {name.lower(): name for name in arrays.files}
            needed = _NAMES if "y_test" in found else _NAMES[:2]
            if missing := [name for name in needed if name not in found]:
                raise BadInput(
                    f"{path} lacks the array {missing[0]}; it has {', '.join(arrays.files[:8]) or 'none'}. "
                    f"Save it with Keras's names: {', '.join(_NAMES)}."
                )
            if others := [found[name] for name in found if name not in needed]:
                log.warning("Ignoring other arrays in %s: %s.", path, ", ".join(others))
            return {name: np.asarray(arrays[found[name]]) for name in needed}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError) as error:
        raise BadInput(f"Cannot read {path} as an .npz file of numbers: {error}. Download or save it again.") from None


def _split(path: Path, arrays: dict[str, np.ndarray], split: str) -> BinaryImages:
    images, labels = arrays[f"x_{split}"], np.atleast_1d(arrays[f"y_{split}"])
    images_in, labels_in = f"x_{split} in {path}", f"y_{split} in {path}"
    sides = [side for side in images.shape[1:] if side > 1]
    if len(sides) not in (1, 2) or not images.size:
        raise BadInput(f"{images_in} has the shape {images.shape}. Save grey images, as [image, row, column].")
    check_pixel_count(math.prod(sides), images_in)
    if images.dtype.kind not in "uif" or not are_grey_levels(images):
        raise BadInput(f"{images_in} must hold grey levels from 0 to 255. Scale it to that.")
    return labelled_images(binarised(images.reshape(len(images), -1)), labels, math.prod(sides), images_in, labels_in)
