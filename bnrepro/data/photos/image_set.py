"""An image folder whose every file has been checked once, with the findings kept in the user's cache."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bnrepro.data.names import decoded
from bnrepro.data.photos.crops import central_square
from bnrepro.data.photos.decoding import BadImage, in_parallel, inspect_image, load_image
from bnrepro.data.photos.folders import MOST_SKIPPED
from bnrepro.data.photos.image_folder import Listing, Split
from bnrepro.data.splitting import evenly_by_class
from bnrepro.errors import BadInput
from bnrepro.files import replacing
from bnrepro.machine import cache_folder
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_READER_VERSION = 4  # raise it when a file may be judged otherwise, so that older findings are not trusted


@dataclass(frozen=True)
class Squares:
    """A split's decoded images. They are rows of a larger array, so that a holdout copies no pixels."""

    pixels: np.ndarray
    rows: np.ndarray

    def __getitem__(self, members: np.ndarray) -> np.ndarray:
        return self.pixels[self.rows[members]]


@dataclass(frozen=True)
class ImageSet:
    classes: list[str]
    train: Split
    validation: Split
    fingerprint: str  # of the usable images' content and labels
    skipped: list[Path]
    contents: tuple[np.ndarray, np.ndarray]  # for each split, a number an image, which its copies share
    # With a holdout: the set that it was taken from, and which of that one's training images each split has.
    source: "tuple[ImageSet, np.ndarray, np.ndarray] | None" = None

    def skipped_names(self, root: Path) -> list[str]:
        """Relative to the data's folder. `root` is that folder, or a table in it."""
        folder = root if root.is_dir() else root.parent
        return [decoded(path.relative_to(folder).as_posix()) for path in self.skipped]

    def holding_out(self, count: int) -> "ImageSet":
        """The same set with `count` training images in place of the validation images."""
        if not count:
            return self
        held = evenly_by_class(self.train.labels, count)
        kept = np.delete(np.arange(len(self.train)), held)
        train, validation = self.train.select(kept), self.train.select(held)
        contents = self.contents[0][kept], self.contents[0][held]
        return replace(self, train=train, validation=validation, contents=contents, source=(self, kept, held))

    def squares(self, side: int, workers: int) -> tuple[Squares, Squares]:
        """The central squares of the training images, and of those to evaluate on."""
        if self.source:
            whole, kept, held = self.source
            pixels = whole.decoded(whole.train, side, workers)
            return Squares(pixels, kept), Squares(pixels, held)
        train, validation = (self.decoded(split, side, workers) for split in (self.train, self.validation))
        return Squares(train, np.arange(len(train))), Squares(validation, np.arange(len(validation)))

    def decoded(self, split: Split, side: int, workers: int) -> np.ndarray:
        """The central square of each of a split's images, [image, row, column, colour], decoded only once."""
        name = "train" if split is self.train else "validation"
        cached = cache_folder() / "images" / f"{self.fingerprint}-{name}-{side}-{_READER_VERSION}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(cached, mmap_mode="r"))

        log.info("Decoding %s %s images. This happens once.", f"{len(split):,}", name)
        squares = in_parallel(lambda path: central_square(load_image(path, side), side), split.paths(), workers)
        pixels = np.fromiter(squares, np.dtype((np.uint8, (side, side, 3))), len(split))
        _keep(cached, lambda file: np.save(file, pixels))
        return pixels


def check_images(listing: Listing, workers: int, mode: str = "RGB") -> ImageSet:
    """Leave out the images that do not decode. Doing so up front keeps the batches a function of the seed.

    Images in another of Pillow's modes than `mode` are reported as converted. Raises BadInput past 1% of faults.
    """
    splits = listing.train, listing.validation
    cached = cache_folder() / "images" / f"{listing.stamp}-{_READER_VERSION}.json"
    try:
        findings = json.loads(cached.read_bytes())
    except (OSError, ValueError):
        log.info("Checking %s images. This happens once.", f"{sum(map(len, splits)):,}")
        findings = _inspect(splits, workers)
        _keep(cached, lambda file: file.write(json.dumps(findings).encode()))

    usable, skipped = [], []
    for split, faults in zip(splits, findings["faults"], strict=True):
        named = first_few([f"{split.path(index)} ({fault})" for index, fault in faults])
        # A split that we set aside shares its folder with training, and so its allowance.
        together = [place for place, other in enumerate(splits) if other.folder == split.folder]
        failed, total = (sum(len(each[place]) for place in together) for each in (findings["faults"], splits))
        if faults and failed > MOST_SKIPPED * total:
            raise BadInput(
                f"{failed:,} of the {total:,} images in {split.folder} cannot be decoded, which is "
                f"over {MOST_SKIPPED:.0%}: {named}. Fetch them again, or remove them."
            )
        if faults:
            log.warning("Skipping %s of the images in %s: %s", len(faults), split.folder, named)
        bad = np.array([index for index, _ in faults], dtype=int)
        usable.append(split.select(np.delete(np.arange(len(split)), bad)))
        skipped += [split.path(index) for index in bad]
    if others := [f"{count:,} in mode {other}" for other, count in findings["modes"].items() if other != mode]:
        log.info("Converting images to 8-bit %s: %s.", "grey" if mode == "L" else mode, ", ".join(others))
    skipped += listing.unreadable
    contents = np.array(findings["contents"][0]), np.array(findings["contents"][1])
    return ImageSet(listing.classes, usable[0], usable[1], findings["fingerprint"], skipped, contents)


def _inspect(splits: tuple[Split, ...], workers: int) -> dict[str, Any]:
    fingerprint = hashlib.sha256()
    found: dict[str, Any] = {"faults": [[], []], "contents": [[], []], "modes": Counter()}
    numbers: dict[bytes, int] = {}
    for split, faults, contents in zip(splits, found["faults"], found["contents"], strict=True):
        fingerprint.update(b"split")
        for index, outcome in enumerate(in_parallel(inspect_image, split.paths(), workers)):
            if isinstance(outcome, BadImage):
                faults.append((index, str(outcome)))
                continue
            digest, mode = outcome
            fingerprint.update(digest + int(split.labels[index]).to_bytes(4))
            contents.append(numbers.setdefault(digest, len(numbers)))
            found["modes"][mode] += 1
    return found | {"fingerprint": fingerprint.hexdigest()[:16]}


def _keep(path: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            write(file)
    except OSError as error:
        log.warning("Cannot keep that work in %s: %s. Set BNREPRO_CACHE to a writable folder.", path.parent, error)
