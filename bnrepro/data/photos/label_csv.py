"""Label images from CSV files that list their names and classes."""

import logging
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bnrepro.data.delimited import LABEL_TITLES, find_column, fitted, read_rows
from bnrepro.data.names import VALIDATION_NAMES, composed, split_named_in
from bnrepro.data.photos.folders import IMAGE_SUFFIXES, first_few
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

MOST_BYTES = 200_000_000
_FILE_TITLES = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id")
_SPLIT_TITLES = ("split", "set", "subset", "dataset")


class _Columns(NamedTuple):
    titles: list[str]
    file: int
    label: int
    split: int | None
    first_row_is_header: bool = True


def why_unusable(table: Path) -> str | None:
    """None for a list of file names and labels. For any other CSV, the cause and the remedy."""
    try:
        _find_columns(table)
    except BadInput as fault:
        return str(fault)
    return None


def lists_files(table: Path) -> bool:
    return why_unusable(table) is None


def _find_columns(table: Path) -> _Columns:
    rows = [[cell.strip() for cell in row] for _, row in islice(read_rows(table, MOST_BYTES), 2)]
    header, first = (*rows, [], [])[:2]
    filled = [place for place, title in enumerate(header) if title]
    if len(filled) == 2 and _place_of_file_name(header) == 0:
        return _Columns(header, 0, filled[1], None, first_row_is_header=False)
    file, label = _place_of_file_name(first[: len(header)]), find_column(header, LABEL_TITLES)
    if file is None and len(header) < 5:  # with more columns, an id is as likely to stand beside pixels
        file = find_column(header, _FILE_TITLES)
    if label is None and len(filled) == 2 and file in filled:
        label = next(place for place in filled if place != file)
    if file is None or label is None:
        raise BadInput(
            f"{table} must start with a header that has the columns filename and label, "
            f"but its first row is {','.join(header)!r:.60}. Remove any title above the header, or rename the columns."
        )
    return _Columns(header, file, label, find_column(header, _SPLIT_TITLES))


def _place_of_file_name(row: list[str]) -> int | None:
    return next((place for place, cell in enumerate(row) if cell.lower().endswith(IMAGE_SUFFIXES)), None)


def labels_from_tables(tables: list[Path], images: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The class of each training image, and of each validation image if the tables name any.

    `images` are the paths that exist. Raises BadInput, naming the line, for a row that is wrong or ambiguous.
    """
    if len(for_training := [table.name for table in tables if split_of(table) == "train"]) > 1:
        raise BadInput(f"Several files list images and labels: {first_few(for_training)}. Point --data at one.")
    by_name: dict[str, list[str]] = {}
    for image in images:
        path = PurePosixPath(composed(image))
        for name in {path.name, path.stem}:
            by_name.setdefault(name, []).append(image)

    listed: dict[str, tuple[str, str]] = {}
    for table in tables:
        for where, file, label, split in _entries(table, split_of(table) if len(tables) > 1 else "train"):
            if listed.setdefault(_locate(file, split, by_name, where), (split, label)) != (split, label):
                raise BadInput(f"{where} gives {file} a second class or split. Keep one.")

    splits = {split for split, _ in listed.values()}
    evaluated = next((name for name in VALIDATION_NAMES if name in splits), None)
    train, validation = (
        {image: listed[image][1] for image in images if image in listed and listed[image][0] == split}
        for split in ("train", evaluated)
    )
    if unused := [image for image in images if image not in train and image not in validation]:
        log.warning(
            "Ignoring %s of the images, which have no label for training or validation: %s.",
            f"{len(unused):,}",
            first_few(unused),
        )
    _report_classes(sorted(set(train.values())))
    return train, validation


def _report_classes(classes: list[str]) -> None:
    """A label typed in two ways makes two classes. That may be meant, as with the letters a and A, so it is kept."""
    log.info("The labels name %s classes: %s.", f"{len(classes):,}", first_few([repr(name) for name in classes]))
    spellings: dict[str, list[str]] = {}
    for name in classes:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
        spellings.setdefault(letters, []).append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        log.warning("These labels are separate classes: %s. If they mean the same, spell them alike.", first_few(alike))


def split_of(table: Path) -> str:
    return split_named_in(table.stem) or "train"


def _entries(table: Path, default_split: str) -> Iterator[tuple[str, str, str, str]]:
    """Each row's place for messages, its file, its label and its split."""
    columns = _find_columns(table)
    title = f"the column '{columns.titles[columns.label]}'" if columns.first_row_is_header else "the second column"
    log.info("Taking the labels from %s of %s.", title, table)
    for line, row in islice(read_rows(table, MOST_BYTES), int(columns.first_row_is_header), None):
        where = f"Line {line} of {table}"
        cells = [composed(cell.strip()) for cell in fitted(table, line, row, len(columns.titles))]
        if not (cells[columns.file] and cells[columns.label]):
            raise BadInput(f"{where} needs both a file's name and a label. Complete the line, or remove it.")
        split = default_split if columns.split is None else split_named_in(cells[columns.split])
        if split is None:
            raise BadInput(f"{where} must name its split as train, val or test. Correct it, or remove that column.")
        yield where, cells[columns.file].replace("\\", "/"), cells[columns.label], split


def _locate(file: str, split: str, by_name: dict[str, list[str]], where: str) -> str:
    """A list may leave out an image's suffix and its outer folders, or begin with folders of another computer."""
    wanted = PurePosixPath(file)
    matches = [image for image in by_name.get(wanted.name, []) if _end_alike(wanted, PurePosixPath(composed(image)))]
    if file in matches:
        return file
    if len(matches) > 1:  # Kaggle numbers both train/ and test/ from 1
        matches = [image for image in matches if split_named_in(image.partition("/")[0]) == split] or matches
    if not matches:
        raise BadInput(f"{where} lists {file}, which is missing or not an image. Restore it, or remove the line.")
    if len(matches) > 1:
        raise BadInput(f"{where} lists {file}, which could be {' or '.join(matches[:2])}. Give its whole path.")
    return matches[0]


def _end_alike(one: PurePosixPath, other: PurePosixPath) -> bool:
    return all(a == b for a, b in zip(reversed(one.parent.parts), reversed(other.parent.parts), strict=False))
