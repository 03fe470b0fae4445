"""Read digits from Kaggle's kind of CSV: a row an image, with its label and a column for each pixel."""

import logging
import math
import re
from itertools import pairwise
from pathlib import Path
from statistics import mode

import numpy as np

from bnrepro.data.digits import images as digits
from bnrepro.data.names import LABEL_TITLES, evaluated_split, find_column, natural_order, split_named_in
from bnrepro.data.photos.folders import IMAGE_SUFFIXES
from bnrepro.delimited import Sheet, is_number, read_content
from bnrepro.errors import BadInput
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_FEWEST_PIXELS = 4


def pixel_tables(paths: list[Path]) -> list[Sheet]:
    sheets = (Sheet(path, read_content(path, digits.MOST_BYTES)) for path in paths)
    return [sheet for sheet in sheets if sheet.head and _has_pixels(sheet)]


def _has_pixels(sheet: Sheet) -> bool:
    names_a_file = any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in sheet.head[-1].cells)
    return not names_a_file and len(_pixel_columns(_find_header(sheet)[0])) >= _FEWEST_PIXELS


def read_pixel_csv(source: Path, sheets: list[Sheet]) -> digits.Digits:
    """Train on one of the `sheets`, and evaluate on another if its name says test or val and it has labels."""
    training = [sheet for sheet in sheets if split_named_in(sheet.path.stem) == "train"] or sheets
    if len(training) > 1:
        names = first_few([sheet.path.name for sheet in training])
        raise BadInput(f"{source} holds several data sets: {names}. Point --data at one file.")
    if (label := _label_column(training[0])) is None:
        raise BadInput(f"Cannot tell which column of {training[0].path} has the labels. Give it the title label.")
    log.info("Taking the labels from column %s of %s.", label + 1, training[0].path)
    others = {split_named_in(sheet.path.stem): sheet for sheet in sheets if sheet not in training}
    test = None
    while test is None and (split := evaluated_split(others)):
        sheet = others.pop(split)
        is_alike = _find_header(sheet)[0] == _find_header(training[0])[0]
        if (column := label if is_alike else _label_column(sheet)) is None:
            log.warning("Ignoring %s, which has no labels.", sheet.path)
        else:
            test = _read(sheet, column)
    if others:
        log.warning("Ignoring %s.", first_few([str(sheet.path) for sheet in others.values()]))
    return digits.as_digits(source, _read(training[0], label), test)


def _find_header(sheet: Sheet) -> tuple[list[str], int]:
    """The columns' titles, which are numbers if the file has none, and the first line of images."""
    most = max(sum(map(bool, row.cells)) for row in sheet.head)
    line, cells = next(row for row in sheet.head if 2 * sum(map(bool, row.cells)) > most)  # narrower rows are titles
    numbers = [float(cell) for cell in map(sheet.plain, cells) if is_number(cell)]
    # pandas titles the columns of an array 0, 1, 2 and so on, and a column of labels beside it 0 again.
    if 2 * len(numbers) < most or sum(after - before != 1 for before, after in pairwise(numbers)) <= 1:
        return cells, line + 1
    return [str(place) if cell else "" for place, cell in enumerate(cells)], line


def _pixel_columns(titles: list[str]) -> list[int]:
    """Their titles differ only in their numbers, as pixel0 and pixel1 do, or 1x1 and 1x2."""
    patterns = [re.sub("[0-9]+", "0", title.lower()) for title in titles]
    commonest = mode(filter(None, patterns))
    return [place for place, pattern in enumerate(patterns) if pattern == commonest]


def _read(sheet: Sheet, label: int) -> digits.BinaryImages:
    titles, first_line = _find_header(sheet)
    pixels = sorted(set(_pixel_columns(titles)) - {label}, key=lambda at: (natural_order(titles[at].lower()), at))
    digits.check_pixel_count(len(pixels), sheet.path)
    if not _is_square(len(pixels)):
        log.warning("%s has %s pixel columns, which make no square. Is a column missing?", sheet.path, len(pixels))
    if ignored := [titles[place] for place in sorted(set(range(len(titles))) - {label, *pixels}) if titles[place]]:
        log.warning("Ignoring columns of %s that are neither label nor pixel: %s.", sheet.path, first_few(ignored))

    bits, labels = [], list[float]()
    for values, lines in sheet.numbers(first_line):
        sound = np.isnan(values) | (np.arange(values.shape[1]) < len(titles))
        sound[:, pixels] = digits.are_grey_levels(values[:, pixels])
        sound[:, label] = np.isin(values[:, label], range(digits.MOST_CLASSES))
        for row, column in np.argwhere(~sound)[:1]:
            cell = "".join(next(sheet.rows(lines[row])).cells[column : column + 1])
            wanted = f"a label from 0 to {digits.MOST_CLASSES - 1}" if column == label else "a pixel from 0 to 255"
            raise BadInput(
                f"Line {lines[row]} of {sheet.path} has {repr(cell[:40]) if cell else 'nothing'} in cell {column + 1}, "
                f"where {wanted if column < len(titles) else 'no cell'} belongs. Correct the line, or remove it."
            )
        bits.append(digits.binarised(values[:, pixels]))
        labels.extend(values[:, label])
    if not labels:
        raise BadInput(f"{sheet.path} has a header, but no images. Download it again.")
    return digits.labelled_images(np.concatenate(bits), np.array(labels), len(pixels), sheet.path, sheet.path)


def _label_column(sheet: Sheet) -> int | None:
    """By its title, or else by its content: small whole numbers that repeat, unlike ids, and vary, unlike corners."""
    titles, first_line = _find_header(sheet)
    if (titled := find_column(titles, LABEL_TITLES)) is not None:
        return titled
    pixels = _pixel_columns(titles)
    others = sorted(set(range(len(titles))) - set(pixels))
    # Only a square's pixels and one number more show that a column like the rest is the label's.
    candidates = [pixels[0], pixels[-1]] if _is_square(len(pixels) - 1) else others
    blocks = [values[:, candidates] for values, _ in sheet.numbers(first_line)]
    fitting = []
    for place, column in zip(candidates, np.concatenate(blocks).T if blocks else (), strict=False):
        values, counts = np.unique(column, return_counts=True)
        if np.isin(values, range(digits.MOST_CLASSES)).all() and 1 < counts.max() < 0.9 * len(column):
            fitting.append(place)
    return fitting[0] if len(fitting) == 1 else None


def _is_square(pixels: int) -> bool:
    return math.isqrt(pixels) ** 2 == pixels
