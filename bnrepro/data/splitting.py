"""Choose training images to evaluate on instead. No choice here depends on a run's seed."""

import logging
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)


def set_aside_a_tenth(labels: np.ndarray, source: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices to train on and those to evaluate on, for data without a split of its own.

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
    """Return the indices of `count` images to hold out. Raises BadInput if that is too many.

    The classes give one each in turn, and each keeps one to train on.
    """
    shuffled = generator(Purpose.HOLDOUT, 0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sorted_labels = labels[by_class]
    class_starts = np.searchsorted(sorted_labels, sorted_labels)
    place_in_class = np.arange(len(labels)) - class_starts
    _, sizes = np.unique(labels, return_counts=True)
    most = len(sizes) * (sizes.min() - 1)
    if count > most:
        raise BadInput(
            f"--holdout {count} is too large. It takes evenly from the {len(sizes):,} classes, and the smallest "
            f"has {sizes.min():,} training images, so at most {most:,} leaves each something to train on."
        )
    in_turns = by_class[np.argsort(place_in_class, kind="stable")]
    return np.sort(in_turns[:count])


def is_lopsided(labels: np.ndarray, part: slice) -> bool:
    """Return whether that part's shares of the classes are far beyond chance, or the labels come class by class."""
    shares = np.bincount(labels) / len(labels)
    expected_counts = shares * len(labels[part])
    counts = np.bincount(labels[part], minlength=len(shares))
    far_off = np.abs(counts - expected_counts) > 5 * np.sqrt(expected_counts + 1)
    if far_off.any():
        return True
    # How often a label differs from the one before it.
    change_rate = np.mean(labels[1:] != labels[:-1])
    change_rate_if_shuffled = 1 - np.sum(shares**2)
    return bool(change_rate < change_rate_if_shuffled / 2)


def interleaved(labels: np.ndarray) -> np.ndarray:
    """Return an order of the images in which any stretch has each class in its share of the whole."""
    places = np.empty(len(labels))
    for label in np.unique(labels):
        size = int(np.sum(labels == label))
        ranks = generator(Purpose.HOLDOUT, 0, size).permutation(size)
        places[labels == label] = (ranks + 0.5) / size  # evenly spaced between 0 and 1
    return np.argsort(places, kind="stable")


def without_copies(train: Iterable[Hashable], labels: np.ndarray, set_aside: Iterable[Hashable]) -> np.ndarray:
    """Return the indices of the training images that are no copy of one that we set aside. An item is its content.

    A class that would lose most of its images has only a few different ones, and so keeps them all.
    """
    evaluated = set(set_aside)
    is_dropped = np.array([image in evaluated for image in train])
    for label in np.unique(labels[is_dropped]):
        in_class = labels == label
        if is_dropped[in_class].mean() > 0.5:
            is_dropped[in_class] = False
    if is_dropped.any():
        log.warning("Not training on copies of the images that are set aside: %s of them.", f"{is_dropped.sum():,}")
    return np.flatnonzero(~is_dropped)


def report_copies(train: Collection[Hashable], evaluated: Collection[Hashable], source: Path) -> None:
    """Warn if images to evaluate on are also trained on. Each item stands for one image's content."""
    trained_on = set(train)
    copies = sum(image in trained_on for image in evaluated)
    if copies:
        share = f"{copies:,} of the {len(evaluated):,} images to evaluate on in {source}"
        log.warning("%s %s also trained on, which flatters the accuracy.", share, "is" if copies == 1 else "are")
