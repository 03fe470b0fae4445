"""Label images from CSV files that list their names and classes."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bnrepro.data.names import LABEL_TITLES, TABLE_SUFFIXES, composed, find_column, split_named_in
from bnrepro.data.photos.class_folders import Classes, shared_folders
from bnrepro.data.photos.folders import IMAGE_SUFFIXES, FolderContents
from bnrepro.delimited import Sheet, is_number, read_content
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

MOST_BYTES = 200_000_000
KAGGLE_LABELS = "LOC_val_solution.csv"  # of ImageNet
_TINY_LABELS = "val_annotations.txt"
_FILE_TITLES = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id")
_SPLIT_TITLES = ("split", "set", "subset", "dataset")
_BLANK = ("", "NA", "N/A", "#N/A", "nan", "NaN", "NULL", "null")


class Entry(NamedTuple):
    where: str  # for messages
    image: str
    label: str
    split: str | None


class ImageIndex:
    """Finds the image that a table means. A table may leave out the suffix and outer folders, or add folders."""

    def __init__(self, top: Path, images: list[str]) -> None:
        self.top, self.paths = top, {composed(image): image for image in images}
        self.by_name: dict[str, list[str]] = {}
        for path in self.paths:
            name = path.rpartition("/")[2].lower()
            for key in {name, name.rpartition(".")[0] or name}:
                self.by_name.setdefault(key, []).append(path)

    def matches(self, file: str, near: str = "", split: str | None = None) -> list[str]:
        """Among several, those in the folder `near` are preferred, and then those in the split's folder."""
        file = composed(file).replace("\\", "/")
        if near + file in self.paths:
            return [self.paths[near + file]]
        name, *folders = reversed([part for part in file.split("/") if part not in (".", "..")] or [""])
        found = self.by_name.get(name.lower(), [])
        found = [path for path in found if all(map(str.__eq__, folders, path.split("/")[-2::-1]))]
        found = [path for path in found if path.startswith(near)] or found
        found = [path for path in found if split_of_folders(path) == (split or "train")] or found
        return [self.paths[path] for path in found]


def folder_of_table(path: Path) -> Path:
    """Raises BadInput for a file that clearly lists no images, so that no time goes into searching its folder."""
    rows = Sheet(path, read_content(path, MOST_BYTES)).head if path.suffix.lower() in TABLE_SUFFIXES else []
    for cells in (row.cells for row in rows):
        if find_column(cells, _FILE_TITLES) is not None or any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            return path.parent
    raise BadInput(f"{path} is no CSV file with a column of images' names, or of pixels. Check --data.")


def split_of_folders(image: str) -> str | None:
    return next(filter(None, map(split_named_in, image.split("/")[:-1])), None)


class LabelTable:
    """A table beside images. `file` is None if it names none, and `labels` is empty if no column clearly has them."""

    def __init__(self, path: Path, index: ImageIndex) -> None:
        if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
            raise BadInput(f"{path} may hold the labels, but is no CSV file. Save it as CSV, and move it away.")
        self.path, self.index, self.sheet = path, index, Sheet(path, read_content(path, MOST_BYTES))
        self.header: list[str] = []
        self.file: int | None = None
        self.labels: list[int] = []
        for line, cells in self.sheet.head:
            self.first_line, self.file = line, self._file_column(cells)
            if self.file is not None:
                self.header = self.header if sum(map(bool, self.header)) > 1 else []  # a lone cell is a title
                self.split = find_column(self.header, _SPLIT_TITLES)
                self.labels = self._label_columns(cells)
                break
            if find_column(cells, _FILE_TITLES) is not None or find_column(self.header, _FILE_TITLES) is None:
                self.header = cells

    def _file_column(self, cells: list[str]) -> int | None:
        titled = find_column(self.header, _FILE_TITLES)
        places = [place for place, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES)]
        for place, cell in enumerate(cells):
            if (place == titled or not is_number(cell)) and self.index.matches(cell):
                places.append(place)
        return titled if titled in places else next(iter(places), None)

    def _label_columns(self, first_row: list[str]) -> list[int]:
        """The one with a label's title, or the only other one, or several that hold 0 or 1 for a class each."""
        if (titled := find_column(self.header, LABEL_TITLES)) is not None:
            return [titled]
        filled = [place for place, cell in enumerate(self.header or first_row) if cell]
        others = [place for place in filled if place not in (self.file, self.split)]
        if len(others) == 1 or self.path.name == _TINY_LABELS:
            return others[:1]
        marks = {cell for place in others for cell in first_row[place : place + 1]}
        return others if self.header and all(re.fullmatch(r"[01]([.,]0*)?", mark) for mark in marks) else []

    def gives_labels(self) -> bool:
        """Raises BadInput if it may, but does not show where. A list of the classes is shorter than one of images."""
        if self.labels:
            return True
        lists_images = self.file is not None or 2 * sum(1 for _ in self.sheet) > len(self.index.paths)
        if lists_images and "test" not in (split_named_in(self.path.stem) or ""):
            raise BadInput(
                f"Cannot tell which columns of {self.path} name the images and their labels. Check the names, and "
                "title the columns filename and label. To take the labels from the folders, move the file away."
            )
        log.warning("Ignoring %s, which labels no images.", self.path)
        return False

    def entries(self, split: str | None) -> Iterator[Entry]:
        """`split` is for rows that name none. Raises BadInput, naming the line, for a wrong or ambiguous row."""
        assert self.file is not None
        inside = self.path.is_relative_to(self.index.top)
        near = "".join(f"{part}/" for part in self.path.parent.relative_to(self.index.top).parts) if inside else ""
        for line, cells in self.sheet.rows(self.first_line):
            where = f"Line {line} of {self.path}"
            if self.header and any(cells[len(self.header) :]):
                raise BadInput(f"{where} has {len(cells)} cells for {len(self.header)} columns. Correct the line.")
            cells += [""] * (2 + self.file + self.labels[-1] + len(self.header) - len(cells))
            file, label = cells[self.file], self._label(cells, where)
            if not file or label in _BLANK:
                raise BadInput(f"{where} needs both a file's name and a label. Complete the line, or remove it.")
            if self.split is not None and not (split := split_named_in(cells[self.split])):
                raise BadInput(f"{where} must name its split as train, val or test. Correct it, or remove the column.")
            if not (found := self.index.matches(file, near, split)):
                raise BadInput(f"{where} lists {file}, which is missing or no image. Restore it, or remove the line.")
            if len(found) > 1:
                raise BadInput(f"{where} lists {file}, which could be {found[0]} or {found[1]}. Give its whole path.")
            yield Entry(where, found[0], composed(label), split)

    def _label(self, cells: list[str], where: str) -> str:
        if len(self.labels) == 1:
            cell = cells[self.labels[0]]  # Kaggle's ImageNet has boxes after the class
            return cell.partition(" ")[0] if self.path.name == KAGGLE_LABELS else re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
        marked = [place for place in self.labels if cells[place].strip("0.,")]
        if len(marked) != 1 or cells[marked[0]].rstrip("0.,") != "1":
            raise BadInput(f"{where} must have a 1 for exactly one class, and 0 for the rest. Correct the line.")
        return self.header[marked[0]]


def labels_by_split(paths: list[Path], survey: FolderContents, class_folders: set[str]) -> dict[str | None, Classes]:
    """A row's split is in its own cell, or else in its table's name, or else in its image's folders."""
    index = ImageIndex(survey.top, survey.images if paths else [])
    tables = [table for path in paths if (table := LabelTable(path, index)).gives_labels()]
    start = len(shared_folders(survey.images))
    entries, for_training = [], dict[Path, Path]()
    for table in tables:
        log.info("Taking labels from %s.", table.path)
        named = split_named_in(table.path.stem)
        for entry in table.entries(None if named == "train" and len(tables) == 1 else named):
            entries.append(entry._replace(split=entry.split or split_of_folders(entry.image[start:]) or "train"))
            if entries[-1].split == "train" and for_training.setdefault(table.path.parent, table.path) != table.path:
                first = for_training[table.path.parent]
                raise BadInput(
                    f"{table.path} is a second list of training images, beside {first.name}. If one of the two is "
                    "something else, such as a legend of the classes, move it away. Otherwise point --data at one."
                )
    splits = {entry.split for entry in entries}
    names = _unify_spellings((entry.label for entry in entries), () if "train" in splits else class_folders)
    listed: dict[str | None, Classes] = {}
    seen: dict[str, tuple[str | None, str]] = {}
    for where, image, label, split in entries:
        if seen.setdefault(image, (split, names[label])) != (split, names[label]):
            raise BadInput(f"{where} gives {image} a second class or split. Keep one.")
        listed.setdefault(split if len(splits) > 1 or class_folders else "train", {})[image] = names[label]
    return listed


def check_agreement(survey: FolderContents, classes: Classes) -> None:
    """Raises BadInput if a table's labels cut across the class folders."""
    index = ImageIndex(survey.top, survey.images if survey.tables else [])
    for path in survey.tables:
        entries: list[Entry] = []
        with suppress(BadInput):  # the folders need no table, so one that cannot be read is no fault
            if (table := LabelTable(path, index)).labels and find_column(table.header, LABEL_TITLES) is not None:
                entries.extend(entry for entry in table.entries(None) if entry.image in classes)
        label_of_folder: dict[str, object] = {}
        for where, image, label, _ in entries:
            if label_of_folder.setdefault(classes[image], _meaning(label)) != _meaning(label):
                raise BadInput(
                    f"{where} gives the folder {classes[image]} a second label, so either could give the classes. "
                    "Give the table as --data to use its labels, or move it away to use the folders."
                )
        log.info("The folders give the labels, and not %s.", path)


def _unify_spellings(labels: Iterable[str], folders: Collection[str]) -> dict[str, str]:
    """The class that each label means: a class folder's name, or else the commonest way in which it was typed."""
    counts = Counter(labels)
    meant: dict[object, str] = {}
    for label in [*folders, *(label for label, _ in counts.most_common())]:
        meant.setdefault(_meaning(label), label)
    classes = {label: label if label in folders else meant[_meaning(label)] for label in counts}
    for label, name in classes.items():
        if label != name:
            log.warning("Reading the label %r as %r.", label, name)
    return classes


def _meaning(label: str) -> object:
    """The same for 1 and 01, and for 'Sea lion.' and 'sea_lion'. 1_11 and 11_1 stay apart, as do a and A."""
    label = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label)))
    if label.isdecimal():
        return int(label)
    if len(label) <= 2:
        return label
    label = re.sub("[ _]+", " ", label.casefold()).removesuffix(".")
    return re.sub(r"(?<!\d) | (?!\d)", "", label)  # a gap between two numbers says where each ends
