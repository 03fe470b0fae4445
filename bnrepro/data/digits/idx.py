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

_NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.](ubyte|int)(\.gz)?", re.IGNORECASE)
_STANDARD_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}
_UNSIGNED_BYTES, _INTEGERS = b"\0\0\x08", b"\0\0\x0c"
_PLACES = ("*", "raw/*", "*/raw/*")


def find_idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The file for each (split, kind), if any: in the folder, in torchvision's raw/, or in a folder of its name."""
    sets: dict[tuple[Path, str], dict[tuple[str, str], Path]] = {}
    for place in _PLACES:
        for path in sorted(folder.glob(place)):  # so an unpacked file comes before its .gz
            if (match := _NAME.fullmatch(path.name)) and not path.name.startswith("."):
                role = ("train" if match[2].lower() == "train" else "test", match[3].lower())
                inside = [file for file in sorted(path.glob("[!.]*")) if _NAME.fullmatch(file.name)]
                if inside or path.is_file():
                    sets.setdefault((path.parent, match[1]), {}).setdefault(role, inside[0] if inside else path)
        if sets:
            break
    if len(sets) > 1:
        found = ", ".join(f"{parent / prefix}*" for parent, prefix in sets)
        raise BadInput(f"{folder} holds several data sets: {found}. Point --data at a folder with just one.")
    files = next(iter(sets.values()), {})
    if files and (missing := [name for role, name in _STANDARD_NAMES.items() if role not in files]):
        raise BadInput(f"{folder} lacks {', '.join(missing)}. It needs all four IDX files, gzipped or not.")
    return files


def read_idx(path: Path, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> tuple[np.ndarray, int]:
    """The file's items as flat rows, and the numbers in each. `convert` may shrink the rows as they are read."""
    try:
        with path.open("rb") as file:
            gzipped = file.peek(2)[:2] == b"\x1f\x8b"  # browsers unpack a .gz and keep its name
            return _read_items(gzip.open(file) if gzipped else file, convert)
    except (EOFError, struct.error):
        fault = "it is cut off"
    except (OSError, ValueError, zlib.error) as error:
        fault = getattr(error, "strerror", None) or str(error)
    raise BadInput(f"Cannot read {path}: {fault}. Download it again, or choose other --data.")


def _read_items(
    stream: IO[bytes] | gzip.GzipFile, convert: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, int]:
    magic = stream.read(4)
    if magic.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ValueError("it is an HTML page, not an IDX file")
    if len(magic) < 4:
        raise ValueError("it is cut off" if magic else "it is empty")
    if not magic[3] or not (magic[:3] == _UNSIGNED_BYTES or (magic[:3] == _INTEGERS and magic[3] <= 2)):
        raise ValueError("it is not an IDX file of unsigned bytes, or of labels as 32-bit integers")
    number = np.dtype(">i4" if magic[:3] == _INTEGERS else "u1")
    count, *item_shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
    size = math.prod(item_shape) * number.itemsize
    if count * size > MOST_BYTES or size > MOST_PIXELS:
        raise ValueError(
            f"its header claims {count:,} items of {size:,} bytes, "
            f"and the limits are {MOST_PIXELS:,} bytes an item and {MOST_BYTES:,} in all"
        )
    if not count * size:
        raise ValueError("its header says that it holds nothing")

    parts, at_a_time = [], 2**22 // size
    for first in range(0, count, at_a_time):
        wanted = min(at_a_time, count - first) * size
        block = stream.read(wanted)
        if len(block) < wanted:
            raise ValueError(f"it is cut off after {first + len(block) // size:,} of its {count:,} items")
        parts.append(convert(np.frombuffer(block, number).reshape(-1, math.prod(item_shape))))
    if stream.read(1):
        raise ValueError(f"it is longer than the {count:,} items that its header claims")
    return np.concatenate(parts), math.prod(item_shape)
