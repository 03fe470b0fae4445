"""Load the bundled MNIST, or a user's small grey images in whichever format they have."""

from functools import cache
from pathlib import Path

import numpy as np

from bnrepro.data.digits.idx import find_idx_files, read_idx
from bnrepro.data.digits.images import MOST_CLASSES, BinaryImages, Digits, as_digits, binarised, labelled_images
from bnrepro.data.names import TABLE_SUFFIXES
from bnrepro.errors import BadInput

__all__ = ["BUNDLED", "MOST_CLASSES", "BinaryImages", "Digits", "load_digits"]

BUNDLED = Path(__file__).with_name("mnist.npz")
_QMNIST_COLUMNS = 8  # the class, then facts about the writer


def load_digits(folder: Path | None = None) -> Digits:
    """Load the bundled MNIST, or a folder or file of IDX, NumPy's arrays, a CSV of pixels or folders of images.

    Raises BadInput, naming the file and its fault, for anything that cannot be read with certainty.
    """
    if folder is None:
        return _bundled()
    try:
        files = find_idx_files(folder)
        if not files:
            return _from_another_format(folder)
        train = _read_idx_split(files["train", "images"], files["train", "labels"])
        test = _read_idx_split(files["test", "images"], files["test", "labels"])
        return as_digits(folder, train, test)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or folder}: {error.strerror}. Check --data.") from None


@cache
def _bundled() -> Digits:
    with np.load(BUNDLED) as arrays:
        train = BinaryImages(arrays["train_bits"], arrays["train_labels"], pixels=28 * 28)
        test = BinaryImages(arrays["test_bits"], arrays["test_labels"], pixels=28 * 28)
    return Digits(train, test)


def _read_idx_split(images_file: Path, labels_file: Path) -> BinaryImages:
    labels, columns = read_idx(labels_file)
    if columns == _QMNIST_COLUMNS:
        labels = labels[:, 0]
    bits, pixels = read_idx(images_file, binarised)
    return labelled_images(bits, labels, pixels, images_file, labels_file)


def _from_another_format(data: Path) -> Digits:
    """Load data that has no IDX files, with the reader that its files call for."""
    # Imported here, so that the bundled data does not wait for Pillow.
    from bnrepro.data.digits.arrays import ARRAY_SUFFIXES, read_arrays
    from bnrepro.data.digits.image_files import read_digit_images
    from bnrepro.data.digits.pixel_csv import pixel_tables, read_pixel_csv
    from bnrepro.data.photos.folders import visible_entries

    files = [data] if data.is_file() else [Path(entry) for entry in visible_entries(data)]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]
    csv_files = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    tables = pixel_tables(csv_files)
    if arrays and tables:
        raise BadInput(f"{data} holds several data sets: {arrays[0]} and {tables[0].path}. Point --data at one file.")
    if arrays:
        return read_arrays(data if len(arrays) > 1 else arrays[0], arrays)
    if tables:
        return read_pixel_csv(data, tables)
    if csv_files or any(file.is_dir() for file in files):
        return read_digit_images(data)
    raise BadInput(
        f"{data} has no IDX files such as train-images-idx3-ubyte, no .npz, .npy or .csv file, and no class folders "
        "of images. Unpack it if it is an archive. For IDX files or images, give --data their folder."
    )
