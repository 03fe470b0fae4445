"""Read digits from Kaggle's kind of CSV: a row an image, with its label and a column for each pixel."""

import logging
import math
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.data.delimited import LABEL_TITLES, find_column, fitted, read_rows
from bnrepro.data.digits.images import (
    MOST_BYTES,
    MOST_CLASSES,
    BinaryImages,
    Digits,
    are_grey_levels,
    as_digits,
    binarised,
    check_pixel_count,
    labelled_images,
)
from bnrepro.data.names import VALIDATION_NAMES, natural_order, split_named_in
from bnrepro.data.photos.folders import first_few
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

_FEWEST_PIXELS = 4
_WHOLE_LEVELS = {str(level): level for level in range(256)}


class _Columns(NamedTuple):
    first_row: list[str]
    is_header: bool
    label: int | None
    pixels: list[int]


def holds_pixels(table: Path) -> bool:
    """Whether its first row fits this kind of CSV, with labels or without."""
    try:
        return len(_find_columns(table).pixels) >= _FEWEST_PIXELS
    except BadInput:
        return table.stat().st_size > MOST_BYTES  # so that reading it names the limit


def read_pixel_csv(source: Path, tables: list[Path]) -> Digits:
    """Train on one of the `tables`, and evaluate on another if its name says test or val and it has labels."""
    by_split = {split_named_in(table.stem): table for table in tables}
    for_training = [table for table in tables if split_named_in(table.stem) == "train"] or tables
    if len(for_training) > 1:
        names = first_few([table.name for table in for_training])
        raise BadInput(f"{source} holds several data sets: {names}. Point --data at one file.")
    for_testing = [by_split[name] for name in VALIDATION_NAMES if name in by_split and len(tables) > 1]
    test = next((table for table in for_testing if _find_columns(table).label is not None), None)
    for table in tables:
        if table not in (for_training[0], test):
            log.warning("Ignoring %s%s.", table, ", which has no labels" * (_find_columns(table).label is None))
    return as_digits(source, _read(for_training[0]), _read(test) if test else None)


def _find_columns(table: Path) -> _Columns:
    _, row = next(read_rows(table, MOST_BYTES), (0, []))
    titles = [title.strip().lower() for title in row]
    filled = [place for place, title in enumerate(titles) if title]
    if filled and all(_number(titles[place]) >= 0 for place in filled):
        # No header. Only a square's pixels and one number more show that there is a label, which comes first.
        has_label = _is_square(len(filled) - 1)
        return _Columns(row, False, filled[0] if has_label else None, filled[has_label:])
    # The pixels' titles differ only in their numbers, as pixel0 and pixel1 do, or 1x1 and 1x2.
    patterns = {place: re.sub("[0-9]+", "0", titles[place]) for place in filled}
    commonest = [pattern for pattern, _ in Counter(patterns.values()).most_common(1)]
    pixels = [place for place in filled if patterns[place] in commonest]
    return _Columns(
        row, True, find_column(titles, LABEL_TITLES), sorted(pixels, key=lambda p: natural_order(titles[p]))
    )


def _read(table: Path) -> BinaryImages:
    first_row, is_header, label, pixels = _find_columns(table)
    if label is None or len(pixels) < _FEWEST_PIXELS:
        raise BadInput(
            f"{table} must start with a header like label,pixel0,pixel1, but its first row is "
            f"{','.join(first_row)!r:.60}. Remove any title above the header; Kaggle's test.csv has no labels."
        )
    check_pixel_count(len(pixels), table)
    if not _is_square(len(pixels)):
        log.warning("%s has %s pixel columns, which make no square image. Is a column missing?", table, len(pixels))
    used = {label, *pixels}
    if others := [title for place, title in enumerate(first_row) if place not in used and title.strip()]:
        log.warning("Ignoring columns of %s that are neither label nor pixel: %s.", table, first_few(others))

    bits, labels, pixel_cells = [], [], itemgetter(*pixels)
    for line, row in islice(read_rows(table, MOST_BYTES), int(is_header), None):
        cells = fitted(table, line, row, len(first_row))
        labels.append(_number(cells[label]))
        if labels[-1] not in range(MOST_CLASSES):
            raise BadInput(
                f"Line {line} of {table} has the label {cells[label]!r:.40}. "
                f"Make it a whole number from 0 to {MOST_CLASSES - 1}, or remove the line."
            )
        bits.append(binarised(_grey_levels(pixel_cells(cells), f"Line {line} of {table}")))
    if not labels:
        raise BadInput(f"{table} has a header, but no images. Download it again.")
    return labelled_images(np.stack(bits), np.array(labels), len(pixels), table, table)


def _grey_levels(cells: tuple[str, ...], where: str) -> np.ndarray:
    with suppress(KeyError):  # looking cells up is several times quicker than parsing them
        return np.frombuffer(bytes(itemgetter(*cells)(_WHOLE_LEVELS)), np.uint8)
    with suppress(ValueError):
        if are_grey_levels(grey := np.array(cells, dtype=float)):
            return grey
    wrong = next(cell.strip() for cell in cells if not 0 <= _number(cell) <= 255)
    fault = f"has the pixel {wrong!r:.40}" if wrong else "lacks a pixel, or is cut off"
    raise BadInput(f"{where} {fault}. Every pixel must be a plain number from 0 to 255.")


def _is_square(pixels: int) -> bool:
    return math.isqrt(pixels) ** 2 == pixels


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
