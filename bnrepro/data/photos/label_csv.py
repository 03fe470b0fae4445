"""Label images from CSV files that list their names and classes."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bnrepro.data.names import LABEL_TITLES, TABLE_SUFFIXES, composed, find_column, is_test_split, split_named_in
from bnrepro.data.photos.class_folders import Classes, shared_folders
from bnrepro.data.photos.folders import IMAGE_SUFFIXES, FolderContents
from bnrepro.delimited import Sheet, is_number, read_content
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

MOST_BYTES = 200_000_000
KAGGLE_LABELS = "LOC_val_solution.csv"  # of ImageNet
_TINY_LABELS = "val_annotations.txt"  # of Tiny ImageNet
_FILE_TITLES = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "img", "id")
_SPLIT_TITLES = ("split", "set", "subset", "dataset")
_BLANK = ("", "NA", "N/A", "#N/A", "nan", "NaN", "NULL", "null")
_ZERO_OR_ONE = re.compile(r"[01]([.,]0*)?")
_WHOLE_NUMBER_WITH_DECIMALS = re.compile(r"^(\d+)[.,]0+$")


class Entry(NamedTuple):
    """What one row of a table says about an image."""

    where: str  # for messages
    image: str
    label: str
    split: str | None


class ImageIndex:
    """Finds the image that a table means. A table may leave out the suffix and outer folders, or add folders."""

    def __init__(self, top: Path, images: list[str]) -> None:
        self.top = top
        self.paths = {composed(image): image for image in images}
        self.by_name: dict[str, list[str]] = {}  # by the file's name in lower case, with and without its suffix
        for path in self.paths:
            name = path.rpartition("/")[2].lower()
            stem = name.rpartition(".")[0] or name
            for key in {name, stem}:
                self.by_name.setdefault(key, []).append(path)

    def matches(self, file: str, near: str = "", split: str | None = None) -> list[str]:
        """Return the images that a table may mean by `file`.

        Among several, those in the folder `near` are preferred, and then those in the split's folder.
        """
        file = composed(file).replace("\\", "/")
        if near + file in self.paths:
            return [self.paths[near + file]]
        parts = [part for part in file.split("/") if part not in (".", "..")]
        if not parts:
            return []
        *folders, name = parts
        found = [path for path in self.by_name.get(name.lower(), []) if _folders_agree(folders, path)]
        nearby = [path for path in found if path.startswith(near)]
        if nearby:
            found = nearby
        wanted_split = split or "train"
        in_split = [path for path in found if split_of_folders(path) == wanted_split]
        if in_split:
            found = in_split
        return [self.paths[path] for path in found]


def _folders_agree(listed_folders: list[str], image: str) -> bool:
    """Return whether the image lies in these folders, from the innermost outwards as far as both go."""
    image_folders = image.split("/")[:-1]
    pairs = zip(reversed(listed_folders), reversed(image_folders), strict=False)
    return all(listed == actual for listed, actual in pairs)


def _names_an_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _has_file_title(cells: list[str]) -> bool:
    return find_column(cells, _FILE_TITLES) is not None


def folder_of_table(path: Path) -> Path:
    """Return the folder in which to look for a table's images.

    Raises BadInput for a file that clearly lists no images, so that no time goes into searching its folder.
    """
    if path.suffix.lower() in TABLE_SUFFIXES:
        for row in Sheet(path, read_content(path, MOST_BYTES)).head:
            if _has_file_title(row.cells) or any(_names_an_image(cell) for cell in row.cells):
                return path.parent
    raise BadInput(f"{path} is no CSV file with a column of images' names, or of pixels. Check --data.")


def split_of_folders(image: str) -> str | None:
    """Return the first split that the image's folders name, from the outermost inwards, or None."""
    for folder in image.split("/")[:-1]:
        if split := split_named_in(folder):
            return split
    return None


class LabelTable:
    """A table beside images, and which of its columns hold their files, labels and splits."""

    def __init__(self, path: Path, index: ImageIndex) -> None:
        if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
            raise BadInput(f"{path} may hold the labels, but is no CSV file. Save it as CSV, and move it away.")
        self.path = path
        self.index = index
        self.sheet = Sheet(path, read_content(path, MOST_BYTES))
        self.header: list[str] = []
        self.first_line = 1  # of the rows that list images
        self.file_column: int | None = None  # None if the table names no images
        self.split_column: int | None = None
        self.label_columns: list[int] = []  # empty if no column clearly has them
        self._find_columns()

    def _find_columns(self) -> None:
        """Find the first row that names an image, the header above it, and what each column holds."""
        for line, cells in self.sheet.head:
            self.file_column = self._find_file_column(cells)
            if self.file_column is not None:
                self.first_line = line
                titles = [cell for cell in self.header if cell]
                if len(titles) <= 1:  # a lone cell is a heading
                    self.header = []
                self.split_column = find_column(self.header, _SPLIT_TITLES)
                self.label_columns = self._find_label_columns(cells)
                return
            # The header is the last row with a title for the files, or failing that the last row of all.
            if _has_file_title(cells) or not _has_file_title(self.header):
                self.header = cells

    def _find_file_column(self, cells: list[str]) -> int | None:
        """Return the column in which this row names an image, or None. A bare number counts only under a title."""
        titled = find_column(self.header, _FILE_TITLES)
        candidates = [column for column, cell in enumerate(cells) if _names_an_image(cell)]
        for column, cell in enumerate(cells):
            if (column == titled or not is_number(cell)) and self.index.matches(cell):
                candidates.append(column)
        if titled in candidates:
            return titled
        return candidates[0] if candidates else None

    def _find_label_columns(self, first_row: list[str]) -> list[int]:
        """Return the column with a label's title, or the only other one, or several with 0 or 1 for a class each."""
        titled = find_column(self.header, LABEL_TITLES)
        if titled is not None:
            return [titled]
        top_row = self.header if self.header else first_row
        filled = [column for column, cell in enumerate(top_row) if cell]
        others = [column for column in filled if column not in (self.file_column, self.split_column)]
        if len(others) == 1 or self.path.name == _TINY_LABELS:
            return others[:1]
        marks = [first_row[column] for column in others if column < len(first_row)]
        is_one_hot = all(_ZERO_OR_ONE.fullmatch(mark) for mark in marks)
        return others if self.header and is_one_hot else []

    def gives_labels(self) -> bool:
        """Return whether the table labels images. Raises BadInput if it may, but does not show in which columns."""
        if self.label_columns:
            return True
        if self._seems_to_list_images() and not is_test_split(split_named_in(self.path.stem)):
            raise BadInput(
                f"Cannot tell which columns of {self.path} name the images and their labels. Check the names, and "
                "title the columns filename and label. To take the labels from the folders, move the file away."
            )
        log.warning("Ignoring %s, which labels no images.", self.path)
        return False

    def _seems_to_list_images(self) -> bool:
        if self.file_column is not None:
            return True
        row_count = sum(1 for _ in self.sheet)
        return 2 * row_count > len(self.index.paths)  # a list of the classes is shorter

    def entries(self, split: str | None) -> Iterator[Entry]:
        """Yield an entry for each row. `split` is theirs if the table has no column for it.

        Raises BadInput, naming the line, for a wrong or ambiguous row.
        """
        assert self.file_column is not None
        near = self._own_folder()
        cells_needed = max(self.file_column + 1, self.label_columns[-1] + 1, len(self.header))
        for line, cells in self.sheet.rows(self.first_line):
            where = f"Line {line} of {self.path}"
            if self.header and any(cells[len(self.header) :]):
                raise BadInput(f"{where} has {len(cells)} cells for {len(self.header)} columns. Correct the line.")
            cells += [""] * (cells_needed - len(cells))
            file = cells[self.file_column]
            label = self._label(cells, where)
            if not file or label in _BLANK:
                raise BadInput(f"{where} needs both a file's name and a label. Complete the line, or remove it.")
            if self.split_column is not None:
                split = split_named_in(cells[self.split_column])
                if not split:
                    raise BadInput(
                        f"{where} must name its split as train, val or test. Correct it, or remove the column."
                    )
            found = self.index.matches(file, near, split)
            if not found:
                raise BadInput(f"{where} lists {file}, which is missing or no image. Restore it, or remove the line.")
            if len(found) > 1:
                raise BadInput(f"{where} lists {file}, which could be {found[0]} or {found[1]}. Give its whole path.")
            yield Entry(where, found[0], composed(label), split)

    def _own_folder(self) -> str:
        """Return the table's folder as images' paths start with it. It is blank at the data's top, and outside it."""
        if not self.path.is_relative_to(self.index.top):
            return ""
        folder = self.path.parent.relative_to(self.index.top)
        return "".join(f"{part}/" for part in folder.parts)

    def _label(self, cells: list[str], where: str) -> str:
        """Return a row's label: its cell in the one column of labels, or the title of the column that has its 1."""
        if len(self.label_columns) == 1:
            cell = cells[self.label_columns[0]]
            if self.path.name == KAGGLE_LABELS:  # which has boxes after the class
                return cell.partition(" ")[0]
            return _WHOLE_NUMBER_WITH_DECIMALS.sub(r"\1", cell)
        marked = [column for column in self.label_columns if cells[column].strip("0.,")]
        if len(marked) != 1 or cells[marked[0]].rstrip("0.,") != "1":
            raise BadInput(f"{where} must have a 1 for exactly one class, and 0 for the rest. Correct the line.")
        return self.header[marked[0]]


def labels_by_split(paths: list[Path], contents: FolderContents, class_folders: set[str]) -> dict[str | None, Classes]:
    """Return the classes of the images that the tables list, by split. Raises BadInput if they are uncertain."""
    if not paths:
        return {}
    index = ImageIndex(contents.top, contents.images)
    tables = []
    for path in paths:
        table = LabelTable(path, index)
        if table.gives_labels():
            tables.append(table)
    entries = _entries_with_splits(tables, shared_folders(contents.images))

    splits = {entry.split for entry in entries}
    known_classes = set() if "train" in splits else class_folders
    class_of_label = _unify_spellings((entry.label for entry in entries), known_classes)
    is_all_for_training = len(splits) == 1 and not class_folders  # whatever that one split is called
    listed: dict[str | None, Classes] = {}
    first_listing: dict[str, tuple[str | None, str]] = {}
    for entry in entries:
        name = class_of_label[entry.label]
        first = first_listing.setdefault(entry.image, (entry.split, name))
        if first != (entry.split, name):
            raise BadInput(f"{entry.where} gives {entry.image} a second class or split. Keep one.")
        split = "train" if is_all_for_training else entry.split
        listed.setdefault(split, {})[entry.image] = name
    return listed


def _entries_with_splits(tables: list[LabelTable], outer_folders: str) -> list[Entry]:
    """Return all the tables' entries. Raises BadInput if two tables in one folder list training images.

    A row's split is in its own cell, or else in its table's name, or else in its image's folders below
    `outer_folders`. Failing all those, it is for training.
    """
    entries = []
    training_table_in: dict[Path, Path] = {}
    for table in tables:
        log.info("Taking labels from %s.", table.path)
        split_of_table = split_named_in(table.path.stem)
        if split_of_table == "train" and len(tables) == 1:
            split_of_table = None  # a lone train.csv may list the images of val/ too
        for entry in table.entries(split_of_table):
            split = entry.split
            if split is None:
                split = split_of_folders(entry.image.removeprefix(outer_folders))
            if split is None:
                split = "train"
            if split == "train":
                first = training_table_in.setdefault(table.path.parent, table.path)
                if first != table.path:
                    raise BadInput(
                        f"{table.path} is a second list of training images, beside {first.name}. If one of the two is "
                        "something else, such as a legend of the classes, move it away. Otherwise point --data at one."
                    )
            entries.append(entry._replace(split=split))
    return entries


def check_agreement(contents: FolderContents, classes: Classes) -> None:
    """Raise BadInput if a table's labels cut across the class folders."""
    if not contents.tables:
        return
    index = ImageIndex(contents.top, contents.images)
    for path in contents.tables:
        entries: list[Entry] = []
        with suppress(BadInput):  # the folders need no table, so one that cannot be read is no fault
            table = LabelTable(path, index)
            if table.label_columns and find_column(table.header, LABEL_TITLES) is not None:
                entries.extend(entry for entry in table.entries(None) if entry.image in classes)
        label_of_folder: dict[str, object] = {}
        for entry in entries:
            folder = classes[entry.image]
            label = _meaning(entry.label)
            if label_of_folder.setdefault(folder, label) != label:
                raise BadInput(
                    f"{entry.where} gives the folder {folder} a second label, so either could give the classes. "
                    "Give the table as --data to use its labels, or move it away to use the folders."
                )
        log.info("The folders give the labels, and not %s.", path)


def _unify_spellings(labels: Iterable[str], folders: Collection[str]) -> dict[str, str]:
    """Return the class that each label means: a class folder's name, or else the label's commonest spelling."""
    counts = Counter(labels)
    commonest_first = [label for label, _ in counts.most_common()]
    spelling_of_meaning: dict[object, str] = {}
    for label in [*folders, *commonest_first]:
        spelling_of_meaning.setdefault(_meaning(label), label)
    classes = {label: label if label in folders else spelling_of_meaning[_meaning(label)] for label in counts}
    for label, name in classes.items():
        if label != name:
            log.warning("Reading the label %r as %r.", label, name)
    return classes


def _meaning(label: str) -> object:
    """Return a key that different spellings of one label share.

    It is the same for 1 and 01, and for 'Sea lion.' and 'sea_lion'. 1_11 and 11_1 stay apart, as do a and A.
    """
    label = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label)))
    if label.isdecimal():
        return int(label)
    if len(label) <= 2:
        return label
    label = re.sub("[ _]+", " ", label.casefold()).removesuffix(".")
    return re.sub(r"(?<!\d) | (?!\d)", "", label)  # a gap between two numbers says where each ends
