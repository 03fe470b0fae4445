"""Find and read the four IDX files of an MNIST-like data set."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from bnrepro.data.digits.images import MOST_BYTES, MOST_PIXELS
from bnrepro.errors import BadInput

_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)[-_.]idx\d[-_.](ubyte|int)(\.gz)?",
    re.IGNORECASE,
)
_STANDARD_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}
# A file starts with three bytes that give its type of number, and one that counts its dimensions.
_UNSIGNED_BYTES = b"\0\0\x08"
_INTEGERS = b"\0\0\x0c"
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_BYTES_AT_A_TIME = 2**22
_PLACES = ("*", "raw/*", "*/raw/*")

IdxFiles = dict[tuple[str, str], Path]  # by split and kind, such as ("train", "images")


def find_idx_files(folder: Path) -> IdxFiles:
    """Return the four IDX files in the folder or in torchvision's raw/, or none if it has none.

    Raises BadInput if only some are there, or if there are several data sets.
    """
    for place in _PLACES:
        data_sets = _group_into_data_sets(sorted(folder.glob(place)))  # so an unpacked file comes before its .gz
        if data_sets:
            break
    else:
        return {}
    if len(data_sets) > 1:
        found = ", ".join(f"{parent / prefix}*" for parent, prefix in data_sets)
        raise BadInput(f"{folder} holds several data sets: {found}. Point --data at a folder with just one.")
    (files,) = data_sets.values()
    missing = [name for role, name in _STANDARD_NAMES.items() if role not in files]
    if missing:
        raise BadInput(f"{folder} lacks {', '.join(missing)}. It needs all four IDX files, gzipped or not.")
    return files


def _group_into_data_sets(paths: list[Path]) -> dict[tuple[Path, str], IdxFiles]:
    """Group the IDX files among the paths by their folder and their names' prefix. The first for each role counts."""
    data_sets: dict[tuple[Path, str], IdxFiles] = {}
    for path in paths:
        match = _NAME.fullmatch(path.name)
        if not match or path.name.startswith("."):
            continue
        # Unpacking may have put the file into a folder of its own name.
        inside = [file for file in sorted(path.glob("[!.]*")) if _NAME.fullmatch(file.name)]
        if not inside and not path.is_file():
            continue
        split = "train" if match["split"].lower() == "train" else "test"
        files = data_sets.setdefault((path.parent, match["prefix"]), {})
        files.setdefault((split, match["kind"].lower()), inside[0] if inside else path)
    return data_sets


def read_idx(path: Path, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> tuple[np.ndarray, int]:
    """Return the file's items as flat rows, and how many numbers each has in the file. Raises BadInput.

    `convert` may shrink the rows as they are read.
    """
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2)[:2] == _GZIP_MAGIC  # browsers unpack a .gz and keep its name
            return _read_items(gzip.open(file) if gzipped else file, convert)
    except (EOFError, struct.error):
        fault = "it is cut off"
    except (OSError, ValueError, zlib.error) as error:
        fault = getattr(error, "strerror", None) or str(error)
    raise BadInput(f"Cannot read {path}: {fault}. Download it again, or choose other --data.")


def _read_header(stream: IO[bytes] | gzip.GzipFile) -> tuple[np.dtype, int, int]:
    """Return the type of number, the count of items, and the numbers in each. Raises ValueError if it is no IDX."""
    magic = stream.read(4)
    if magic.removeprefix(_BYTE_ORDER_MARK).lstrip().startswith(b"<"):
        raise ValueError("it is an HTML page, not an IDX file")
    if len(magic) < 4:
        raise ValueError("it is cut off" if magic else "it is empty")
    type_code = magic[:3]
    dimensions = magic[3]
    dtype: np.dtype
    if type_code == _UNSIGNED_BYTES and dimensions > 0:
        dtype = np.dtype("u1")
    elif type_code == _INTEGERS and dimensions in (1, 2):
        dtype = np.dtype(">i4")
    else:
        raise ValueError("it is not an IDX file of unsigned bytes, or of labels as 32-bit integers")
    count, *item_shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
    return dtype, count, math.prod(item_shape)


def _read_items(
    stream: IO[bytes] | gzip.GzipFile, convert: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, int]:
    """Return what `read_idx` does. Raises ValueError with the file's fault."""
    dtype, count, numbers_an_item = _read_header(stream)
    item_bytes = numbers_an_item * dtype.itemsize
    if count * item_bytes > MOST_BYTES or item_bytes > MOST_PIXELS:
        raise ValueError(
            f"its header claims {count:,} items of {item_bytes:,} bytes, "
            f"and the limits are {MOST_PIXELS:,} bytes an item and {MOST_BYTES:,} in all"
        )
    if count == 0 or item_bytes == 0:
        raise ValueError("its header says that it holds nothing")

    parts = []
    at_a_time = _BYTES_AT_A_TIME // item_bytes
    for first in range(0, count, at_a_time):
        wanted = min(at_a_time, count - first) * item_bytes
        block = stream.read(wanted)
        if len(block) < wanted:
            raise ValueError(f"it is cut off after {first + len(block) // item_bytes:,} of its {count:,} items")
        rows = np.frombuffer(block, dtype).reshape(-1, numbers_an_item)
        parts.append(convert(rows))
    if stream.read(1):
        raise ValueError(f"it is longer than the {count:,} items that its header claims")
    return np.concatenate(parts), numbers_an_item
