"""Read the splits and classes of images from the names of their folders."""

import os
from pathlib import Path

from bnrepro.data.names import TRAINING_NAMES, composed, evaluated_split, names_only_a_split, split_named_in
from bnrepro.errors import BadInput
from bnrepro.text import first_few

_MOST_SPLITS = 3  # for training, validation and testing

Classes = dict[str, str]  # of each image, by its path. It is blank for an image that lies in no class's folder


def shared_folders(images: list[str]) -> str:
    """The outer folders that all the images lie in, such as those of an archive that was unpacked twice over."""
    shared = os.path.commonprefix(images)  # noqa: RUF071 (commonpath is slow, and would give backslashes)
    return shared[: shared.rfind("/") + 1]


def classes_by_folder(top: Path, images: list[str]) -> tuple[Classes, Classes]:
    """For training, and for validation if there is such a split. Raises BadInput if the classes are uncertain."""
    folders = _by_folder(images)
    loose = folders.pop("", [])
    splits = {name: split for name in folders if (split := split_named_in(name))}
    if (training := _training_folder(folders, splits)) is not None:
        classes = _by_folder(folders[training])
    else:
        if names_only_a_split((top / shared_folders(images)).name):
            splits = {}  # within train/, every folder is a class
        else:
            _check_for_splits(top, folders, splits)
        classes = {name: each for name, each in folders.items() if splits.get(name, "train") == "train"} or {"": loose}
    for name, members in classes.items():
        if len(classes) > 2 and name not in (inside := _by_folder(members)) and set(classes) - {name} <= set(inside):
            raise BadInput(f"The folder {name} in {top} holds all the other classes again. Remove one of the copies.")

    candidates = [name for name, split in splits.items() if split == evaluated_split(splits.values())]
    evaluated = folders[min(candidates, key=len)] if candidates else []
    validation = _by_folder(evaluated)
    if set(validation) == {""}:  # the images are loose, or all of one class
        validation = {next((name for name in shared_folders(evaluated).split("/") if name in classes), ""): evaluated}
    return _by_image(classes), _by_image(validation)


def _training_folder(folders: dict[str, list[str]], splits: dict[str, str]) -> str | None:
    """None if the folders are classes, as train/ is beside car/ and bus/."""
    named = [name for name, split in splits.items() if split == "train"]
    named = [name for name in named if name.lower() in TRAINING_NAMES] or named
    if len(named) != 1:
        return None
    has_classes, has_partner = len(_by_folder(folders[named[0]])) > 1, len(splits) > 1
    signs = has_classes, has_partner, names_only_a_split(named[0]) or len(splits) == len(folders)
    return named[0] if sum(signs) > 1 else None


def _check_for_splits(top: Path, folders: dict[str, list[str]], splits: dict[str, str]) -> None:
    remedy = "Name splits train and val. If the folders are all classes, move them into a new folder called train."
    for name, split in splits.items():
        if names_only_a_split(name) == (split == "train") and name.lower() not in TRAINING_NAMES:
            raise BadInput(f"The folder {name} in {top} could be a split or a class. {remedy}")
    seen: dict[tuple[str, ...], str] = {}
    for name, members in folders.items():
        if len(inside := tuple(filter(None, _by_folder(members)))) > 1 and seen.setdefault(inside, name) != name:
            raise BadInput(f"The folders {seen[inside]} and {name} in {top} both hold {first_few(inside)}. {remedy}")
    inner_folders = [_by_folder(members).keys() for members in folders.values()]
    all_hold_only_folders = all(len(names) > 1 and "" not in names for names in inner_folders)
    if not splits and 1 < len(folders) <= _MOST_SPLITS and all_hold_only_folders:
        raise BadInput(
            f"The folders {first_few(folders)} in {top} each hold several folders of images, so they could be "
            f"splits or classes. {remedy}"
        )


def _by_folder(images: list[str]) -> dict[str, list[str]]:
    """By the outermost folder that they do not all share. Those in no such folder come under a blank name."""
    start = len(shared_folders(images))
    folders: dict[str, list[str]] = {}
    for image in images:
        name, slash, _ = image[start:].partition("/")
        folders.setdefault(composed(name) if slash else "", []).append(image)
    return folders


def _by_image(folders: dict[str, list[str]]) -> Classes:
    return {image: name for name, images in folders.items() for image in images}
