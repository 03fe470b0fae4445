"""Read digits from Kaggle's kind of CSV: a row an image, with its label and a column for each pixel."""

import logging
import math
import re
from itertools import pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple, NoReturn

import numpy as np

from bnrepro.data.digits import images as digits
from bnrepro.data.names import LABEL_TITLES, evaluated_split, find_column, natural_order, split_named_in
from bnrepro.data.photos.folders import IMAGE_SUFFIXES
from bnrepro.delimited import Sheet, is_number, read_content
from bnrepro.errors import BadInput
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_FEWEST_PIXELS = 4


class _PixelHeader(NamedTuple):
    titles: list[str]  # they are the columns' numbers if the file has none
    first_line: int  # of the images


def pixel_tables(paths: list[Path]) -> list[Sheet]:
    """Return those of the CSV files that hold pixels, and not the names of image files."""
    sheets = (Sheet(path, read_content(path, digits.MOST_BYTES)) for path in paths)
    return [sheet for sheet in sheets if sheet.head and _has_pixels(sheet)]


def _has_pixels(sheet: Sheet) -> bool:
    names_a_file = any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in sheet.head[-1].cells)
    if names_a_file:
        return False
    return len(_pixel_columns(_find_header(sheet).titles)) >= _FEWEST_PIXELS


def read_pixel_csv(source: Path, sheets: list[Sheet]) -> digits.Digits:
    """Read the digits in tables of pixels. Raises BadInput.

    One of the `sheets` is for training. Another is evaluated on if its name says test or val, and it has labels.
    """
    training = _training_sheet(source, sheets)
    label_column = _label_column(training)
    if label_column is None:
        raise BadInput(f"Cannot tell which column of {training.path} has the labels. Give it the title label.")
    log.info("Taking the labels from column %s of %s.", label_column + 1, training.path)

    others = {split_named_in(sheet.path.stem): sheet for sheet in sheets if sheet is not training}
    test = None
    while test is None:
        split = evaluated_split(others)
        if split is None:
            break
        sheet = others.pop(split)
        has_same_titles = _find_header(sheet).titles == _find_header(training).titles
        test_label_column = label_column if has_same_titles else _label_column(sheet)
        if test_label_column is None:
            log.warning("Ignoring %s, which has no labels.", sheet.path)
        else:
            test = _read_split(sheet, test_label_column)
    if others:
        log.warning("Ignoring %s.", first_few([str(sheet.path) for sheet in others.values()]))
    return digits.as_digits(source, _read_split(training, label_column), test)


def _training_sheet(source: Path, sheets: list[Sheet]) -> Sheet:
    """Return the one whose name says train, or else the only one. Raises BadInput if there are several."""
    candidates = [sheet for sheet in sheets if split_named_in(sheet.path.stem) == "train"]
    if not candidates:
        candidates = sheets
    if len(candidates) > 1:
        names = first_few([sheet.path.name for sheet in candidates])
        raise BadInput(f"{source} holds several data sets: {names}. Point --data at one file.")
    return candidates[0]


def _find_header(sheet: Sheet) -> _PixelHeader:
    """Return the columns' titles, and the line at which the images start."""
    most_filled = max(_count_filled(row.cells) for row in sheet.head)
    # A narrow row above the table is a heading.
    line, cells = next(row for row in sheet.head if 2 * _count_filled(row.cells) > most_filled)
    numbers = [float(cell) for cell in map(sheet.plain, cells) if is_number(cell)]
    is_mostly_text = 2 * len(numbers) < most_filled
    # pandas titles the columns of an array 0, 1, 2 and so on, and a column of labels beside it 0 again.
    breaks_in_counting = sum(after - before != 1 for before, after in pairwise(numbers))
    if is_mostly_text or breaks_in_counting <= 1:
        return _PixelHeader(cells, line + 1)
    numbered = [str(column) if cell else "" for column, cell in enumerate(cells)]
    return _PixelHeader(numbered, line)


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell)


def _pixel_columns(titles: list[str]) -> list[int]:
    """Return the largest set of columns whose titles differ only in numbers, as pixel0 and pixel1, or 1x1 and 1x2."""
    patterns = [re.sub("[0-9]+", "0", title.lower()) for title in titles]
    commonest = mode(pattern for pattern in patterns if pattern)
    return [column for column, pattern in enumerate(patterns) if pattern == commonest]


def _read_split(sheet: Sheet, label_column: int) -> digits.BinaryImages:
    """Read all of a sheet's images. Raises BadInput, naming the line, for a cell that is no label or no pixel."""
    titles, first_line = _find_header(sheet)
    pixel_columns = [column for column in _pixel_columns(titles) if column != label_column]
    pixel_columns.sort(key=lambda column: natural_order(titles[column].lower()))
    pixels = len(pixel_columns)
    digits.check_pixel_count(pixels, sheet.path)
    if not _is_square(pixels):
        log.warning("%s has %s pixel columns, which make no square. Is a column missing?", sheet.path, pixels)
    used_columns = {label_column, *pixel_columns}
    ignored = [title for column, title in enumerate(titles) if title and column not in used_columns]
    if ignored:
        log.warning("Ignoring columns of %s that are neither label nor pixel: %s.", sheet.path, first_few(ignored))

    bits = []
    labels: list[float] = []
    for values, lines in sheet.numbers(first_line):
        is_under_a_title = np.arange(values.shape[1]) < len(titles)
        is_sound = np.isnan(values) | is_under_a_title
        is_sound[:, pixel_columns] = digits.are_grey_levels(values[:, pixel_columns])
        is_sound[:, label_column] = np.isin(values[:, label_column], range(digits.MOST_CLASSES))
        if not is_sound.all():
            row, column = np.argwhere(~is_sound)[0]
            _refuse_cell(sheet, lines[row], column, label_column, len(titles))
        bits.append(digits.binarised(values[:, pixel_columns]))
        labels.extend(values[:, label_column])
    if not labels:
        raise BadInput(f"{sheet.path} has a header, but no images. Download it again.")
    return digits.labelled_images(np.concatenate(bits), np.array(labels), pixels, sheet.path, sheet.path)


def _refuse_cell(sheet: Sheet, line: int, column: int, label_column: int, column_count: int) -> NoReturn:
    """Raise BadInput with what the cell holds, and what belongs there."""
    cells = next(sheet.rows(line)).cells
    cell = cells[column] if column < len(cells) else ""
    found = repr(cell[:40]) if cell else "nothing"
    if column >= column_count:
        wanted = "no cell"
    elif column == label_column:
        wanted = f"a label from 0 to {digits.MOST_CLASSES - 1}"
    else:
        wanted = "a pixel from 0 to 255"
    raise BadInput(
        f"Line {line} of {sheet.path} has {found} in cell {column + 1}, "
        f"where {wanted} belongs. Correct the line, or remove it."
    )


def _label_column(sheet: Sheet) -> int | None:
    """Return the column of the labels, by its title or else by its content. None means that it is uncertain."""
    titles, first_line = _find_header(sheet)
    titled = find_column(titles, LABEL_TITLES)
    if titled is not None:
        return titled
    pixel_columns = _pixel_columns(titles)
    if _is_square(len(pixel_columns) - 1):  # a square's pixels and one number more, which is then the label
        candidates = [pixel_columns[0], pixel_columns[-1]]
    else:
        candidates = sorted(set(range(len(titles))) - set(pixel_columns))
    blocks = [values[:, candidates] for values, _ in sheet.numbers(first_line)]
    if not blocks:
        return None
    contents = np.concatenate(blocks).T
    fitting = [column for column, values in zip(candidates, contents, strict=True) if _could_be_labels(values)]
    return fitting[0] if len(fitting) == 1 else None


def _could_be_labels(values: np.ndarray) -> bool:
    """Return whether they are small whole numbers that repeat, unlike ids, and vary, unlike an image's corner."""
    distinct, counts = np.unique(values, return_counts=True)
    if not np.isin(distinct, range(digits.MOST_CLASSES)).all():
        return False
    return bool(1 < counts.max() < 0.9 * len(values))


def _is_square(pixels: int) -> bool:
    return math.isqrt(pixels) ** 2 == pixels
