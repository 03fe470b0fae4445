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

from bnrepro.data.photos.crops import central_square
from bnrepro.data.photos.decoding import BadImage, Inspection, in_parallel, inspect_image, load_image, read_file
from bnrepro.data.photos.image_folder import Listing, Split
from bnrepro.data.splitting import evenly_by_class
from bnrepro.errors import BadInput
from bnrepro.files import replacing
from bnrepro.machine import cache_folder

log = logging.getLogger(__name__)

_MOST_SKIPPED = 0.01
_MOST_NAMED = 10
_HUGE_PIXELS = 80_000_000
_READER_VERSION = 2  # raise it when a file may be judged otherwise, so that older findings are not trusted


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
    # With a holdout: the set that it was taken from, and which of that one's training images each split has.
    source: "tuple[ImageSet, np.ndarray, np.ndarray] | None" = None

    def holding_out(self, count: int) -> "ImageSet":
        """The same set with `count` training images in place of the validation images."""
        if not count:
            return self
        held = evenly_by_class(self.train.labels, count)
        kept = np.delete(np.arange(len(self.train)), held)
        return replace(
            self, train=self.train.select(kept), validation=self.train.select(held), source=(self, kept, held)
        )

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
        cached = cache_folder() / "images" / f"{self.fingerprint}-{name}-{side}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(cached, mmap_mode="r"))

        def square(index: int) -> np.ndarray:
            return central_square(load_image(split.path(index), at_least=side), side)

        log.info("Decoding %s %s images. This happens once.", f"{len(split):,}", name)
        squares = in_parallel(square, range(len(split)), workers)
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
        named = [f"{split.path(index)} ({fault})" for index, fault in faults[:_MOST_NAMED]]
        # A split that we set aside shares its folder with training, and so its allowance.
        together = [place for place, other in enumerate(splits) if other.folder == split.folder]
        failed, total = (sum(len(each[place]) for place in together) for each in (findings["faults"], splits))
        if faults and failed > _MOST_SKIPPED * total:
            raise BadInput(
                f"{failed:,} of the {total:,} images in {split.folder} cannot be decoded, which is "
                f"over {_MOST_SKIPPED:.0%}: {', '.join(named)}. Fetch them again, or remove them."
            )
        if faults:
            log.warning("Skipping %s of the images in %s: %s", len(faults), split.folder, ", ".join(named))
        bad = np.array([index for index, _ in faults], dtype=int)
        usable.append(split.select(np.delete(np.arange(len(split)), bad)))
        skipped += [split.path(index) for index in bad]
    if others := [f"{count:,} in mode {other}" for other, count in findings["modes"].items() if other != mode]:
        log.info("Converting images to 8-bit %s: %s.", "grey" if mode == "L" else mode, ", ".join(others))
    if huge := findings["huge"]:
        log.warning(
            "%s of the images have over %s pixels, and are slow to decode: %s. Smaller copies would train as well.",
            f"{len(huge):,}",
            f"{_HUGE_PIXELS:,}",
            ", ".join(huge[:_MOST_NAMED]),
        )
    return ImageSet(listing.classes, usable[0], usable[1], findings["fingerprint"], [*skipped, *listing.unreadable])


def _inspect(splits: tuple[Split, ...], workers: int) -> dict[str, Any]:
    fingerprint = hashlib.sha256()
    faults: list[list[tuple[int, str]]] = []
    modes: Counter[str] = Counter()
    huge = []
    for split in splits:
        faults.append([])
        fingerprint.update(b"split")
        paths = map(split.path, range(len(split)))
        for index, outcome in enumerate(in_parallel(_digest_or_fault, paths, workers)):
            if isinstance(outcome, str):
                faults[-1].append((index, outcome))
                continue
            digest, inspection = outcome
            fingerprint.update(digest + int(split.labels[index]).to_bytes(4))
            modes[inspection.mode] += 1
            if inspection.pixels > _HUGE_PIXELS:
                huge.append(str(split.path(index)))
    return {"fingerprint": fingerprint.hexdigest()[:16], "faults": faults, "modes": modes, "huge": huge}


def _digest_or_fault(path: Path) -> tuple[bytes, Inspection] | str:
    content = read_file(path)
    try:
        inspection = inspect_image(content)
    except BadImage as fault:
        return str(fault) if content else "empty"
    digest = hashlib.sha256(content)
    if inspection.unusual_depth:  # runs and decoded images from when these were clipped must not pass as the same data
        digest.update(b"rescaled")
    return digest.digest(), inspection


def _keep(path: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            write(file)
    except OSError as error:
        log.warning("Cannot keep that work in %s: %s. Set BNREPRO_CACHE to a writable folder.", path.parent, error)
