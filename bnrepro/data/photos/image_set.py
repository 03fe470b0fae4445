"""An image folder whose every file has been checked once, with the findings kept in the user's cache."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypedDict

import numpy as np

from bnrepro.data.names import decoded
from bnrepro.data.photos.crops import central_square
from bnrepro.data.photos.decoding import BadImage, in_parallel, inspect_image, load_image
from bnrepro.data.photos.folders import MOST_SKIPPED
from bnrepro.data.photos.image_folder import Listing, Split
from bnrepro.data.splitting import evenly_by_class, without_copies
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


class HoldoutSource(NamedTuple):
    """The set that a holdout was taken from, and which of its training images are kept and which held out."""

    whole: "ImageSet"
    kept: np.ndarray
    held: np.ndarray


class _InspectedImages(TypedDict):
    """What decoding every image has shown, as the cache keeps it in JSON. Each list has an item for each split."""

    faults: list[list[tuple[int, str]]]  # the index of each bad image, and what is wrong with it
    contents: list[list[int]]  # a number for each usable image, which its copies share
    modes: dict[str, int]  # how many images each of Pillow's modes has
    fingerprint: str


@dataclass(frozen=True)
class ImageSet:
    """The usable images of a data set, in a split to train on and one to evaluate on."""

    classes: list[str]
    train: Split
    validation: Split
    fingerprint: str  # of the usable images' content and labels
    skipped: list[Path]
    contents: tuple[np.ndarray, np.ndarray]  # for each split, a number an image, which its copies share
    source: HoldoutSource | None = None

    def skipped_names(self, root: Path) -> list[str]:
        """Return the skipped files' paths within the data's folder. `root` is that folder, or a table in it."""
        folder = root if root.is_dir() else root.parent
        return [decoded(path.relative_to(folder).as_posix()) for path in self.skipped]

    def without_copies_to_train_on(self) -> "ImageSet":
        """Return the set without those training images that are copies of a validation image."""
        train_contents, validation_contents = self.contents
        kept = without_copies(train_contents.tolist(), self.train.labels, validation_contents.tolist())
        if len(kept) == len(self.train):
            return self
        fingerprint = hashlib.sha256(f"{self.fingerprint} without copies".encode()).hexdigest()[:16]
        contents = train_contents[kept], validation_contents
        return replace(self, train=self.train.select(kept), contents=contents, fingerprint=fingerprint)

    def holding_out(self, count: int) -> "ImageSet":
        """Return the same set with `count` training images in place of the validation images."""
        if not count:
            return self
        held = evenly_by_class(self.train.labels, count)
        kept = np.delete(np.arange(len(self.train)), held)
        train_contents, _ = self.contents
        return replace(
            self,
            train=self.train.select(kept),
            validation=self.train.select(held),
            contents=(train_contents[kept], train_contents[held]),
            source=HoldoutSource(self, kept, held),
        )

    def squares(self, side: int, workers: int) -> tuple[Squares, Squares]:
        """Return the central squares of the training images, and of those to evaluate on."""
        if self.source:
            whole, kept, held = self.source
            pixels = whole.decoded(whole.train, side, workers)
            return Squares(pixels, kept), Squares(pixels, held)
        train = self.decoded(self.train, side, workers)
        validation = self.decoded(self.validation, side, workers)
        return Squares(train, np.arange(len(train))), Squares(validation, np.arange(len(validation)))

    def decoded(self, split: Split, side: int, workers: int) -> np.ndarray:
        """Return the central squares of a split's images, as [image, row, column, colour]. The cache keeps them."""
        name = "train" if split is self.train else "validation"
        cached = cache_folder() / "images" / f"{self.fingerprint}-{name}-{side}-{_READER_VERSION}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(cached, mmap_mode="r"))

        log.info("Decoding %s %s images. This happens once.", f"{len(split):,}", name)
        squares = in_parallel(lambda path: central_square(load_image(path, side), side), split.paths(), workers)
        pixels = np.fromiter(squares, np.dtype((np.uint8, (side, side, 3))), len(split))
        _write_to_cache(cached, lambda file: np.save(file, pixels))
        return pixels


def check_images(listing: Listing, workers: int, mode: str = "RGB") -> ImageSet:
    """Leave out the images that do not decode. Doing so up front keeps the batches a function of the seed.

    Images in another of Pillow's modes than `mode` are reported as converted. Raises BadInput past 1% of faults.
    """
    splits = listing.train, listing.validation
    inspected = _inspect_once(splits, listing.stamp, workers)
    _report_faults(splits, inspected["faults"])

    usable = []
    skipped = []
    for split, faults in zip(splits, inspected["faults"], strict=True):
        bad = np.array([index for index, _ in faults], dtype=int)
        usable.append(split.select(np.delete(np.arange(len(split)), bad)))
        skipped += [split.path(index) for index in bad]
    skipped += listing.unreadable

    converted = [f"{count:,} in mode {other}" for other, count in inspected["modes"].items() if other != mode]
    if converted:
        log.info("Converting images to 8-bit %s: %s.", "grey" if mode == "L" else mode, ", ".join(converted))
    train, validation = usable
    train_contents, validation_contents = inspected["contents"]
    contents = np.array(train_contents), np.array(validation_contents)
    return ImageSet(listing.classes, train, validation, inspected["fingerprint"], skipped, contents)


def _report_faults(splits: tuple[Split, ...], faults_by_split: list[list[tuple[int, str]]]) -> None:
    """Warn of the images that do not decode. Raises BadInput if they are too many of those in their folder."""
    # A split that we set aside shares its folder with training, and so its allowance.
    failed_in: Counter[Path] = Counter()
    total_in: Counter[Path] = Counter()
    for split, faults in zip(splits, faults_by_split, strict=True):
        failed_in[split.folder] += len(faults)
        total_in[split.folder] += len(split)

    for split, faults in zip(splits, faults_by_split, strict=True):
        if not faults:
            continue
        named = first_few([f"{split.path(index)} ({fault})" for index, fault in faults])
        failed = failed_in[split.folder]
        total = total_in[split.folder]
        if failed > MOST_SKIPPED * total:
            raise BadInput(
                f"{failed:,} of the {total:,} images in {split.folder} cannot be decoded, which is "
                f"over {MOST_SKIPPED:.0%}: {named}. Fetch them again, or remove them."
            )
        log.warning("Skipping %s of the images in %s: %s", len(faults), split.folder, named)


def _inspect_once(splits: tuple[Split, ...], stamp: str, workers: int) -> _InspectedImages:
    """Return what `_inspect` finds, from the cache if files with this stamp have been inspected before."""
    cached = cache_folder() / "images" / f"{stamp}-{_READER_VERSION}.json"
    with suppress(OSError, ValueError):
        return json.loads(cached.read_bytes())

    total = sum(len(split) for split in splits)
    log.info("Checking %s images. This happens once.", f"{total:,}")
    inspected = _inspect(splits, workers)
    _write_to_cache(cached, lambda file: file.write(json.dumps(inspected).encode()))
    return inspected


def _inspect(splits: tuple[Split, ...], workers: int) -> _InspectedImages:
    """Decode every image, to find the faults and the copies, and to take the data's fingerprint."""
    fingerprint = hashlib.sha256()
    faults_by_split = []
    contents_by_split = []
    modes: Counter[str] = Counter()
    number_of_digest: dict[bytes, int] = {}
    for split in splits:
        fingerprint.update(b"split")
        faults = []
        contents = []
        for index, outcome in enumerate(in_parallel(inspect_image, split.paths(), workers)):
            if isinstance(outcome, BadImage):
                faults.append((index, str(outcome)))
                continue
            digest, mode = outcome
            fingerprint.update(digest + int(split.labels[index]).to_bytes(4))
            contents.append(number_of_digest.setdefault(digest, len(number_of_digest)))
            modes[mode] += 1
        faults_by_split.append(faults)
        contents_by_split.append(contents)
    return _InspectedImages(
        faults=faults_by_split, contents=contents_by_split, modes=modes, fingerprint=fingerprint.hexdigest()[:16]
    )


def _write_to_cache(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Have `write` fill the file. If the cache cannot be written, only warn."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            write(file)
    except OSError as error:
        log.warning("Cannot keep that work in %s: %s. Set BNREPRO_CACHE to a writable folder.", path.parent, error)
