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
    """A file's name as text that can be printed and drawn, though its bytes may not be UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def data_name(path: Path) -> str:
    """What figures call the data in a folder or file. A file called train.csv or labels.csv goes by its folder."""
    if not path.is_file():
        return decoded(path.name)
    return decoded(path.parent.name if path.stem.lower() in (*TRAINING_NAMES, "labels") else path.stem)


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents in two characters


def split_named_in(name: str) -> str | None:
    """'train' for trainLabels or seg_training, one of VALIDATION_NAMES for mnist_test, and None for latest."""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name):
        if match := re.fullmatch(_SPLIT, word.lower()):
            return "train" if match[1] in TRAINING_NAMES else match[1]
    return None


def names_only_a_split(name: str) -> bool:
    """True for test, test1 and Test_Images, but not for test_tube."""
    return bool(re.fullmatch(_SPLIT, re.sub(r"[\W\d_]", "", name.lower())))


def evaluated_split(splits: Collection[str | None]) -> str | None:
    return next((name for name in VALIDATION_NAMES if name in splits), None)


def find_column(header: Sequence[str], titles: Sequence[str]) -> int | None:
    """The place of the first of `titles` that the header has, whatever its letter case, spaces and underscores."""
    plain = [re.sub(r"[\W_]", "", title).lower() for title in header]
    return next((plain.index(title) for title in titles if title in plain), None)


def natural_order(name: str) -> list[str | int]:
    """A key that sorts pixel2 before pixel10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]
