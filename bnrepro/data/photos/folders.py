"""Walk a user's folders for images, and keep count of what is passed over."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bnrepro.data.names import composed
from bnrepro.data.photos.decoding import opens_as_image
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)

# A file with one of these suffixes is meant as an image, so it is a fault if it does not decode.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_NOTES_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".yaml", ".db", ".ini")
_DEEPEST = 32
_MOST_NAMED = 5


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: composed(entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]


def first_few(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


class Survey:
    """One walk over a data set."""

    def __init__(self) -> None:
        self.stamp = hashlib.sha256()  # of each image's place, size and date
        self.unreadable: list[Path] = []  # files that may be pictures, in a format that Pillow lacks
        self._notes: Counter[str] = Counter()

    def images(self, folder: Path, prefix: str = "") -> Iterator[str]:
        """The images at any depth, as paths relative to the folder, in a fixed order."""
        for entry in visible_entries(folder):
            name = entry.name.lower()
            if entry.is_dir():
                if prefix.count("/") == _DEEPEST:
                    raise BadInput(f"{entry.path} is over {_DEEPEST} folders deep. Remove the link that loops.")
                yield from self.images(Path(entry), f"{prefix}{entry.name}/")
            elif name.endswith(_NOTES_SUFFIXES):
                self._notes[Path(name).suffix] += 1
            elif name.endswith(IMAGE_SUFFIXES) or (entry.is_file() and opens_as_image(Path(entry))):
                facts = entry.stat()
                self.stamp.update(os.fsencode(f"{prefix}{entry.name} {facts.st_size} {facts.st_mtime_ns}\n"))
                yield prefix + entry.name
            else:
                self.unreadable.append(Path(entry))

    def report(self) -> None:
        if self._notes:
            log.info("Files that are not images: %s.", _by_suffix(self._notes))
        if self.unreadable:
            log.warning(
                "Skipping files that Pillow cannot open (%s): %s. Convert any photographs among them to JPEG or PNG.",
                _by_suffix(Counter(path.suffix.lower() for path in self.unreadable)),
                first_few([str(path) for path in self.unreadable]),
            )


def _by_suffix(counts: Counter[str]) -> str:
    return first_few([f"{count:,} {suffix or 'without a suffix'}" for suffix, count in counts.most_common()])
