"""Read the splits and classes of images from the names of their folders."""

import os
from pathlib import Path

from bnrepro.data.names import TRAINING_NAMES, composed, evaluated_split, names_only_a_split, split_named_in
from bnrepro.errors import BadInput
from bnrepro.text import first_few

_MOST_SPLITS = 3  # for training, validation and testing

Classes = dict[str, str]  # of each image, by its path. It is blank for an image that lies in no class's folder
Folders = dict[str, list[str]]  # the paths of the images in each folder, by its name


def shared_folders(images: list[str]) -> str:
    """Return the outer folders that all the images lie in, such as those of an archive unpacked twice over."""
    shared = os.path.commonprefix(images)  # noqa: RUF071 (commonpath is slow, and would give backslashes)
    return shared[: shared.rfind("/") + 1]


def classes_by_folder(top: Path, images: list[str]) -> tuple[Classes, Classes]:
    """Return the classes of the training images, and of the validation images if there is such a split.

    Raises BadInput if the classes are uncertain.
    """
    folders = _by_folder(images)
    loose = folders.pop("", [])
    splits = _splits_of_folders(folders)
    training_folder = _training_folder(folders, splits)
    if training_folder is not None:
        classes = _by_folder(folders[training_folder])
    else:
        outer_folder = top / shared_folders(images)
        if names_only_a_split(outer_folder.name):
            splits = {}  # within train/, every folder is a class
        else:
            _refuse_possible_splits(top, folders, splits)
        classes = {name: members for name, members in folders.items() if splits.get(name, "train") == "train"}
        if not classes:
            classes = {"": loose}
    _refuse_nested_copy(top, classes)
    validation = _validation_classes(folders, splits, classes)
    return _by_image(classes), _by_image(validation)


def _splits_of_folders(folders: Folders) -> dict[str, str]:
    """Return the split that each folder's name stands for, leaving out those that name none."""
    splits = {}
    for name in folders:
        if split := split_named_in(name):
            splits[name] = split
    return splits


def _training_folder(folders: Folders, splits: dict[str, str]) -> str | None:
    """Return the folder of the training split, or None if the folders are classes, as train/ is beside car/."""
    candidates = [name for name, split in splits.items() if split == "train"]
    plainly_named = [name for name in candidates if name.lower() in TRAINING_NAMES]
    if plainly_named:
        candidates = plainly_named
    if len(candidates) != 1:
        return None
    name = candidates[0]
    has_classes = len(_by_folder(folders[name])) > 1
    has_partner = len(splits) > 1
    is_named_as_a_split = names_only_a_split(name) or len(splits) == len(folders)
    signs_of_a_split = sum([has_classes, has_partner, is_named_as_a_split])
    return name if signs_of_a_split >= 2 else None


def _validation_classes(folders: Folders, splits: dict[str, str], classes: Folders) -> Folders:
    """Return the images to evaluate on, by class. Of several folders for that split, the shortest name wins."""
    evaluated = evaluated_split(splits.values())
    candidates = [name for name, split in splits.items() if split == evaluated]
    if not candidates:
        return {}
    images = folders[min(candidates, key=len)]
    by_class = _by_folder(images)
    if set(by_class) != {""}:
        return by_class
    # The images all lie in one folder, so they are of one class or have none.
    for name in shared_folders(images).split("/"):
        if name in classes:
            return {name: images}
    return {"": images}


def _refuse_nested_copy(top: Path, classes: Folders) -> None:
    """Raise BadInput if one supposed class is a copy of the whole data set."""
    if len(classes) <= 2:
        return
    for name, members in classes.items():
        inner_folders = set(_by_folder(members))
        other_classes = set(classes) - {name}
        if name not in inner_folders and other_classes <= inner_folders:
            raise BadInput(f"The folder {name} in {top} holds all the other classes again. Remove one of the copies.")


def _refuse_possible_splits(top: Path, folders: Folders, splits: dict[str, str]) -> None:
    """Raise BadInput if folders that would be taken as classes could be splits, or the other way round."""
    remedy = "Name splits train and val. If the folders are all classes, move them into a new folder called train."
    for name, split in splits.items():
        if split == "train":  # train/ may well be a class, but train_images/ hardly
            is_doubtful = names_only_a_split(name) and name.lower() not in TRAINING_NAMES
        else:  # test/ is a split, but test_tube/ may not be
            is_doubtful = not names_only_a_split(name)
        if is_doubtful:
            raise BadInput(f"The folder {name} in {top} could be a split or a class. {remedy}")

    inner_folders = {name: list(_by_folder(members)) for name, members in folders.items()}
    first_to_hold: dict[tuple[str, ...], str] = {}
    for name, inner_names in inner_folders.items():
        inside = tuple(inner_name for inner_name in inner_names if inner_name)
        first = first_to_hold.setdefault(inside, name)
        if len(inside) > 1 and first != name:
            raise BadInput(f"The folders {first} and {name} in {top} both hold {first_few(inside)}. {remedy}")

    all_hold_only_folders = all(len(names) > 1 and "" not in names for names in inner_folders.values())
    if not splits and 1 < len(folders) <= _MOST_SPLITS and all_hold_only_folders:
        raise BadInput(
            f"The folders {first_few(folders)} in {top} each hold several folders of images, so they could be "
            f"splits or classes. {remedy}"
        )


def _by_folder(images: list[str]) -> Folders:
    """Group the images by the outermost folder that they do not all share. Those in none come under a blank name."""
    start = len(shared_folders(images))
    folders: Folders = {}
    for image in images:
        name, slash, _ = image[start:].partition("/")
        folders.setdefault(composed(name) if slash else "", []).append(image)
    return folders


def _by_image(folders: Folders) -> Classes:
    classes: Classes = {}
    for name, images in folders.items():
        classes.update(dict.fromkeys(images, name))
    return classes
