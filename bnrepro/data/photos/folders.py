"""Walk a user's folder for images and for the tables that may label them, and say what is passed over."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bnrepro.data.names import TABLE_SUFFIXES, composed
from bnrepro.data.photos.decoding import opens_as_image
from bnrepro.errors import BadInput
from bnrepro.text import first_few

log = logging.getLogger(__name__)

MOST_SKIPPED = 0.01  # the share of the images that may be unusable
# A file with one of these suffixes is meant as an image, so it is a fault if it does not decode.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_CAMERA_SUFFIXES = (".heic", ".heif", ".avif", ".jxl")
_NOTES_SUFFIXES = (".txt", ".json", ".xml", ".md", ".yaml", ".db", ".ini", ".zip", ".tar", ".tgz", ".gz")
_OTHER_TABLES = re.compile(r".*\.(xlsx?|ods|jsonl|parquet)|.*(label|annotation).*\.(txt|json)")
_HIDDEN = re.compile(r"(?i)\.|__MACOSX$|.*submission.*\.csv$")
_DEEPEST = 32


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder by name, without hidden files and Kaggle's sample submission, whose labels are made up."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not _HIDDEN.match(entry.name)]
    return sorted(visible, key=lambda entry: composed(entry.name))


class FolderContents:
    """The images, tables and other files that one walk over a data set finds.

    Raises OSError, and BadInput if too many photographs cannot be opened.
    """

    def __init__(self, top: Path) -> None:
        self.top = top
        self.stamp = hashlib.sha256()  # of each image's place, size and dates
        self.tables: list[Path] = []
        self.unreadable: list[Path] = []  # files that may be pictures, in a format that Pillow lacks
        self._notes: list[str] = []
        self._empty: list[str] = []
        self.images = list(self._walk(top, ""))  # as paths relative to the top, in a fixed order
        self.tables = [table for table in self.tables if not self._is_too_short_for_labels(table)]
        self._report()

    def _is_too_short_for_labels(self, table: Path) -> bool:
        """Return whether it is a JSON file of only a few bytes for each image."""
        return table.suffix == ".json" and table.stat().st_size <= 8 * len(self.images)

    def _walk(self, folder: Path, prefix: str) -> Iterator[str]:
        """Yield the paths of the images below the folder, and note the other files. Runs' folders are passed over."""
        entries = visible_entries(folder)
        if not entries:
            self._empty.append(str(folder))
        for entry in entries:
            name = entry.name.lower()
            if entry.is_dir():
                if prefix.count("/") == _DEEPEST:
                    raise BadInput(f"{entry.path} is over {_DEEPEST} folders deep. Remove the link that loops.")
                if not Path(entry, "run.json").exists():
                    yield from self._walk(Path(entry), f"{prefix}{entry.name}/")
            elif name.endswith(TABLE_SUFFIXES) or _OTHER_TABLES.fullmatch(name):
                self.tables.append(Path(entry))
            elif name.endswith(_NOTES_SUFFIXES):
                self._notes.append(prefix + entry.name)
            elif name.endswith(IMAGE_SUFFIXES) or (entry.is_file() and opens_as_image(Path(entry))):
                facts = entry.stat()  # an archive sets the date of modification, but nothing can set the ctime
                dates = facts.st_mtime_ns, facts.st_ctime_ns
                self.stamp.update(os.fsencode(f"{prefix}{entry.name} {facts.st_size} {dates}\n"))
                yield prefix + entry.name
            else:
                self.unreadable.append(Path(entry))

    def _report(self) -> None:
        """Say which files and folders are passed over. Raises BadInput if too many of them are photographs."""
        lost = [str(path) for path in self.unreadable if path.suffix.lower() in _CAMERA_SUFFIXES]
        if len(lost) > MOST_SKIPPED * (len(self.images) + len(lost)):
            raise BadInput(f"Pillow cannot open these photographs: {first_few(lost)}. Convert them to JPEG or PNG.")
        if self._notes:
            log.info("Files in %s that are not images: %s.", self.top, first_few(self._notes))
        if self._empty:
            log.warning("These folders are empty, so are neither classes nor splits: %s.", first_few(self._empty))
        if self.unreadable:
            log.warning(
                "Skipping files that Pillow cannot open: %s.", first_few([str(path) for path in self.unreadable])
            )
