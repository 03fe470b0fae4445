"""Choose training images to evaluate on instead. No choice here depends on a run's seed."""

import logging
from collections.abc import Collection, Hashable
from pathlib import Path

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)


def set_aside_a_tenth(labels: np.ndarray, source: Path) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and those to evaluate on, for data without a split of its own.

    Only an image's place within its class counts, so a file and class folders of the same images split alike.
    """
    aside = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        if len(members) > 1:
            shuffled = generator(Purpose.HOLDOUT, 0, len(members)).permutation(members)
            aside[shuffled[: max(1, len(members) // 10)]] = True
    if not aside.any():
        raise BadInput(f"{source} has just one image of each class, so none can be set aside to evaluate on. Add more.")
    log.info(
        "%s has no validation split, so a tenth of each class is set aside: %s of %s images, the same for every seed.",
        source,
        f"{aside.sum():,}",
        f"{len(labels):,}",
    )
    return np.flatnonzero(~aside), np.flatnonzero(aside)


def evenly_by_class(labels: np.ndarray, count: int) -> np.ndarray:
    """The same images for every seed. The classes give one each in turn, and each keeps one to train on."""
    shuffled = generator(Purpose.HOLDOUT, 0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turn = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    sizes = np.unique(labels, return_counts=True)[1]
    if count > (most := len(sizes) * (sizes.min() - 1)):
        raise BadInput(
            f"--holdout {count} is too large. It takes evenly from the {len(sizes):,} classes, and the smallest "
            f"has {sizes.min():,} training images, so at most {most:,} leaves each something to train on."
        )
    return np.sort(by_class[np.argsort(turn, kind="stable")[:count]])


def is_lopsided(labels: np.ndarray, part: slice) -> bool:
    """Whether the labels come class by class, or that part has far other shares of the classes than chance allows."""
    shares = np.bincount(labels) / len(labels)
    expected = shares * len(labels[part])
    far_off = np.abs(np.bincount(labels[part], minlength=len(shares)) - expected) > 5 * np.sqrt(expected + 1)
    return bool(far_off.any() or np.mean(labels[1:] != labels[:-1]) < (1 - np.sum(shares**2)) / 2)


def interleaved(labels: np.ndarray) -> np.ndarray:
    """An order, the same for every seed, in which any stretch has each class in its share of the whole."""
    places = np.empty(len(labels))
    for label in np.unique(labels):
        size = int(np.sum(labels == label))
        places[labels == label] = (generator(Purpose.HOLDOUT, 0, size).permutation(size) + 0.5) / size
    return np.argsort(places, kind="stable")


def report_copies(train: Collection[Hashable], evaluated: Collection[Hashable], source: Path) -> None:
    if copies := sum(map(set(train).__contains__, evaluated)):
        share = f"{copies:,} of the {len(evaluated):,} images to evaluate on in {source}"
        log.warning("%s %s also trained on, which flatters the accuracy.", share, "is" if copies == 1 else "are")
