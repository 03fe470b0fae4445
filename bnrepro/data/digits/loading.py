"""Load the bundled MNIST, or a user's small grey images in whichever format they have."""

from functools import cache
from pathlib import Path

import numpy as np

from bnrepro.data.digits.idx import find_idx_files, holds_idx_files, read_idx
from bnrepro.data.digits.images import MOST_CLASSES, BinaryImages, Digits, as_digits, binarised, labelled_images
from bnrepro.errors import BadInput

__all__ = ["BUNDLED", "MOST_CLASSES", "BinaryImages", "Digits", "load_digits"]

BUNDLED = Path(__file__).with_name("mnist.npz")
_QMNIST_COLUMNS = 8  # the class, then facts about the writer


def load_digits(folder: Path | None = None) -> Digits:
    """The bundled MNIST, or the data in a folder or file: IDX, Keras's .npz, Kaggle's CSV or folders of images.

    Raises BadInput, naming the file and its fault, for anything that cannot be read with certainty.
    """
    if folder is None:
        return _bundled()
    try:
        return _from_idx(folder) if holds_idx_files(folder) else _from_another_format(folder)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or folder}: {error.strerror}. Check --data.") from None


@cache
def _bundled() -> Digits:
    with np.load(BUNDLED) as arrays:
        train, test = (
            BinaryImages(arrays[f"{split}_bits"], arrays[f"{split}_labels"], 28 * 28) for split in ("train", "test")
        )
    return Digits(train, test)


def _from_idx(folder: Path) -> Digits:
    files = find_idx_files(folder)
    train, test = (_read_split(files[split, "images"], files[split, "labels"]) for split in ("train", "test"))
    return as_digits(folder, train, test)


def _read_split(images: Path, labels: Path) -> BinaryImages:
    classes, columns = read_idx(labels)
    bits, pixels = read_idx(images, binarised)
    return labelled_images(bits, classes[:, 0] if columns == _QMNIST_COLUMNS else classes, pixels, images, labels)


def _from_another_format(data: Path) -> Digits:
    # Imported here, so that the bundled data does not wait for Pillow.
    from bnrepro.data.delimited import SUFFIXES, tables_in
    from bnrepro.data.digits.image_files import read_digit_images
    from bnrepro.data.digits.npz import read_npz
    from bnrepro.data.digits.pixel_csv import holds_pixels, read_pixel_csv
    from bnrepro.data.photos.folders import first_few, visible_entries
    from bnrepro.data.photos.label_csv import lists_files

    if data.is_file():
        if data.suffix.lower() == ".npz":
            return read_npz(data)
        if data.suffix.lower() in SUFFIXES:
            return read_digit_images(data) if lists_files(data) else read_pixel_csv(data, [data])
        raise BadInput(
            f"{data} is neither an .npz nor a .csv file. Unpack it if it is an archive; "
            "for IDX files or images, give --data their folder."
        )
    entries = visible_entries(data)
    archives = [Path(entry) for entry in entries if entry.name.lower().endswith(".npz")]
    tables = tables_in(data)
    of_pixels = [table for table in tables if holds_pixels(table) and not lists_files(table)]
    if len(archives) + bool(of_pixels) > 1:
        names = first_few([path.name for path in (*archives, *of_pixels)])
        raise BadInput(f"{data} holds several data sets: {names}. Point --data at one file.")
    if archives:
        return read_npz(archives[0])
    if of_pixels:
        return read_pixel_csv(data, of_pixels)
    if any(entry.is_dir() for entry in entries) or any(map(lists_files, tables)):
        return read_digit_images(data)
    if tables:
        return read_pixel_csv(data, tables[:1])  # which names what is wrong with it
    raise BadInput(
        f"{data} lacks train-images-idx3-ubyte and the other three IDX files, and has no .npz, .csv or class "
        "folders of images either. Check --data."
    )
