"""What the names of data files, folders and columns say."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing", "eval")  # the first that exists is evaluated on
TABLE_SUFFIXES = (".csv", ".tsv")
LABEL_TITLES = ("label", "labels", "class", "classname", "category", "target", "digit", "classid", "y", "species")
_SPLIT = rf"[xy]?({'|'.join(TRAINING_NAMES + VALIDATION_NAMES)})(?:[xy]|set|data|images|imgs|labels)?"


def decoded(name: str) -> str:
    """Return a file's name as text that can be printed and drawn, though its bytes may not be UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def data_name(path: Path) -> str:
    """Return what figures call the data in a folder or file. A train.csv or labels.csv goes by its folder."""
    if not path.is_file():
        return decoded(path.name)
    if path.stem.lower() in (*TRAINING_NAMES, "labels"):
        return decoded(path.parent.name)
    return decoded(path.stem)


def composed(name: str) -> str:
    """Return the name with each accented letter as one character. macOS spells them in two."""
    return unicodedata.normalize("NFC", name)


def split_named_in(name: str) -> str | None:
    """Return the split that a word of the name stands for, if any.

    That is 'train' for trainLabels or seg_training, one of VALIDATION_NAMES for mnist_test, and None for latest.
    """
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name):
        if match := re.fullmatch(_SPLIT, word.lower()):
            return "train" if match[1] in TRAINING_NAMES else match[1]
    return None


def names_only_a_split(name: str) -> bool:
    """Return whether the name says a split and nothing else, as test1 and Test_Images do, and test_tube does not."""
    letters = re.sub(r"[\W\d_]", "", name.lower())
    return bool(re.fullmatch(_SPLIT, letters))


def is_test_split(split: str | None) -> bool:
    """Return whether it is test or testing, whose labels a competition may keep to itself."""
    return split is not None and "test" in split


def evaluated_split(splits: Collection[str | None]) -> str | None:
    """Return the one among these splits to evaluate on, or None if there is none."""
    return next((name for name in VALIDATION_NAMES if name in splits), None)


def find_column(header: Sequence[str], titles: Sequence[str]) -> int | None:
    """Return the place of the first of `titles` that the header has, whatever its case, spaces and underscores."""
    plain = [re.sub(r"[\W_]", "", title).lower() for title in header]
    for title in titles:
        if title in plain:
            return plain.index(title)
    return None


def natural_order(name: str) -> list[str | int]:
    """Return a key that sorts pixel2 before pixel10."""
    parts = re.split(r"([0-9]+)", name)  # text and numbers alternate
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
