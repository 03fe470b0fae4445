"""Find the images and their classes in a folder, in the layouts that users have."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bnrepro.data.names import evaluated_split, is_test_split, natural_order
from bnrepro.data.photos import label_csv
from bnrepro.data.photos.class_folders import Classes, classes_by_folder, shared_folders
from bnrepro.data.photos.decoding import prepare_pillow
from bnrepro.data.photos.folders import FolderContents
from bnrepro.data.photos.masks import refuse_masks
from bnrepro.data.splitting import set_aside_a_tenth
from bnrepro.errors import BadInput
from bnrepro.text import first_few

log = logging.getLogger(__name__)

_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")


@dataclass(frozen=True)
class Split:
    """The files and labels of one split's images.

    They are arrays, because lists of objects would be several times the size for ImageNet.
    """

    folder: Path
    files: np.ndarray  # relative to the folder, as bytes
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        """Return the path of one image."""
        return self.folder / os.fsdecode(self.files[index])

    def paths(self) -> Iterator[Path]:
        """Yield the paths of all the images, in order."""
        return map(self.path, range(len(self)))

    def select(self, indices: np.ndarray) -> "Split":
        """Return a split of these images alone, in this order."""
        return Split(self.folder, self.files[indices], self.labels[indices])


@dataclass(frozen=True)
class Listing:
    """A data set's classes and the files of its two splits, before the images are checked."""

    classes: list[str]
    train: Split
    validation: Split
    stamp: str  # changes with any file's place, label, size or date
    unreadable: tuple[Path, ...] = ()  # files in a format that Pillow lacks
    is_set_aside: bool = False  # the data has no validation split, so we made one


def list_images(root: Path) -> Listing:
    """List the images in a folder, or in a CSV of file names and labels.

    Without a validation split, a tenth is set aside. Raises BadInput if the images' classes are uncertain.
    """
    prepare_pillow()
    is_table = root.is_file()
    try:
        contents = _folder_contents(label_csv.folder_of_table(root) if is_table else root)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}. Check --data.") from None
    if is_table:
        train, validation = _classes_by_table(contents, root)
    else:
        train, validation = _classes_by_folders_and_tables(contents)
    refuse_masks(contents.top, [*train, *validation])
    classes = _checked_classes(root, contents, train, validation)

    if validation:
        train_split = _split(contents.top, contents.images, train, classes)
        validation_split = _split(contents.top, contents.images, validation, classes)
    else:
        # By number, as in the file that they may have been exported from, so that both give the same tenth.
        whole = _split(contents.top, sorted(contents.images, key=natural_order), train, classes)
        kept, aside = set_aside_a_tenth(whole.labels, root)
        train_split = whole.select(kept)
        validation_split = whole.select(aside)
    for split in (train_split, validation_split):
        contents.stamp.update(os.fsencode(split.folder.resolve()) + split.files.tobytes() + split.labels.tobytes())
    stamp = contents.stamp.hexdigest()[:24]
    return Listing(
        classes, train_split, validation_split, stamp, tuple(contents.unreadable), is_set_aside=not validation
    )


def _checked_classes(root: Path, contents: FolderContents, train: Classes, validation: Classes) -> list[str]:
    """Return the classes' names in order, and warn of what looks odd. Raises BadInput if they cannot be trained on."""
    class_sizes = Counter(train.values())
    classes = sorted(class_sizes)
    if len(classes) < 2:
        raise BadInput(
            f"{root} needs images of at least two classes, but has {first_few(classes) or 'none'}. Point --data "
            "at a folder of class folders, at one with train/<class>/, or at a CSV of file names and labels."
        )
    for image, name in validation.items():
        if name not in class_sizes:
            raise BadInput(
                f"{contents.top / image} is for validation and has the class '{name}', which "
                "training lacks. Rename the class, remove it, or add training images for it."
            )
    log.info("%s has %s classes: %s.", root, f"{len(classes):,}", first_few(classes))
    lone = [repr(name) for name, size in class_sizes.items() if size == 1]
    if lone:
        log.warning("These classes have just one training image: %s. Is a label mistyped?", first_few(lone))
    unused = [image for image in contents.images if image not in train and image not in validation]
    if unused:
        log.warning("Ignoring %s images with no label, or in another split: %s.", f"{len(unused):,}", first_few(unused))
    return classes


def _folder_contents(root: Path) -> FolderContents:
    """Walk the folder. In Kaggle's ImageNet, only its images are walked, and its labels lie some folders above."""
    top = root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root
    contents = FolderContents(top)
    folders_above = top.resolve().parents[: len(_KAGGLE_IMAGES.parts)]
    for folder in [top, *folders_above]:
        if (folder / label_csv.KAGGLE_LABELS).is_file():
            contents.tables = [folder / label_csv.KAGGLE_LABELS]
    return contents


def _classes_by_table(contents: FolderContents, table: Path) -> tuple[Classes, Classes]:
    """Return the classes of the training images and of the validation images, as this one table lists them."""
    listed = label_csv.labels_by_split([table], contents, class_folders=set())
    return listed.get("train", {}), listed.get(evaluated_split(listed), {})


def _classes_by_folders_and_tables(contents: FolderContents) -> tuple[Classes, Classes]:
    """Return the classes of the training images and of the validation images.

    Two splits of class folders come first. Otherwise tables label what they list, and folders label the rest.
    """
    fault_of_folders = None
    try:
        train, validation = classes_by_folder(contents.top, contents.images)
    except BadInput as error:  # it is no fault if a table gives the labels
        fault_of_folders = error
        train, validation = {}, {}
    if validation and all(train.values()) and all(validation.values()):
        label_csv.check_agreement(contents, train | validation)
        return train, validation

    class_folders = set(train.values()) - {""}
    listed = label_csv.labels_by_split(contents.tables, contents, class_folders)
    if "train" in listed:
        listed_count = sum(len(images) for images in listed.values())
        if len(class_folders) > 1 and 2 * listed_count <= len(train):
            raise BadInput(
                f"The tables in {contents.top} leave out most images. Give one as --data, or move them away."
            )
        train = listed["train"]
    elif fault_of_folders:
        raise fault_of_folders

    validation = _validation_classes(validation, listed)
    validation = {image: name for image, name in validation.items() if image not in train}
    for image, name in (train | validation).items():
        if not name:
            raise BadInput(f"{contents.top / image} has no label. Put it in its class's folder, or list it in a CSV.")
    return train, validation


def _validation_classes(by_folders: Classes, listed: dict[str | None, Classes]) -> Classes:
    """Return the classes of the images to evaluate on, from what the folders say and what the tables list."""
    evaluated = evaluated_split(listed)
    if evaluated:
        by_tables = listed[evaluated]
        is_the_same_split = "train" not in listed and not by_folders.keys().isdisjoint(by_tables)
        return by_folders | by_tables if is_the_same_split else by_tables
    if not any(by_folders.values()) and all(is_test_split(label_csv.split_of_folders(image)) for image in by_folders):
        return {}  # competitions keep the labels of test/ to themselves
    return by_folders


def _split(top: Path, images: list[str], classes_of_images: Classes, classes: list[str]) -> Split:
    """Make a split of the images that `classes_of_images` has: class by class, and within each in the order given."""
    images = [image for image in images if image in classes_of_images]
    label_of_class = {name: number for number, name in enumerate(classes)}
    labels = np.array([label_of_class[classes_of_images[image]] for image in images])
    shared = shared_folders(images)
    files = np.array([os.fsencode(image.removeprefix(shared)) for image in images])
    return Split(top / shared, files, labels).select(np.argsort(labels, kind="stable"))
