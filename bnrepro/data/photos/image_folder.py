"""Find the images and their classes in a folder, in the layouts that users have."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bnrepro.data.names import evaluated_split, natural_order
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
    """Arrays instead of lists of objects, which for ImageNet would be several times the size."""

    folder: Path
    files: np.ndarray  # relative to the folder, as bytes
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self.files[index])

    def paths(self) -> Iterator[Path]:
        return map(self.path, range(len(self)))

    def select(self, indices: np.ndarray) -> "Split":
        return Split(self.folder, self.files[indices], self.labels[indices])


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    train: Split
    validation: Split
    stamp: str  # changes with any file's place, label, size or date
    unreadable: tuple[Path, ...] = ()  # files in a format that Pillow lacks


def list_images(root: Path) -> Listing:
    """The images in a folder, or in a CSV of file names and labels. Raises BadInput if their classes are uncertain."""
    prepare_pillow()
    try:
        survey = _survey(label_csv.folder_of_table(root) if root.is_file() else root)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}. Check --data.") from None
    train, validation = _by_table(survey, root) if root.is_file() else _by_folders_and_tables(survey)
    refuse_masks(survey.top, [*train, *validation])
    classes = sorted(known := Counter(train.values()))
    if len(classes) < 2:
        raise BadInput(
            f"{root} needs images of at least two classes, but has {first_few(classes) or 'none'}. Point --data "
            "at a folder of class folders, at one with train/<class>/, or at a CSV of file names and labels."
        )
    if unknown := [image for image, name in validation.items() if name not in known]:
        raise BadInput(
            f"{survey.top / unknown[0]} is for validation and has the class '{validation[unknown[0]]}', which "
            "training lacks. Rename the class, remove it, or add training images for it."
        )
    log.info("%s has %s classes: %s.", root, f"{len(classes):,}", first_few(classes))
    if lone := [repr(name) for name, count in known.items() if count == 1]:
        log.warning("These classes have just one training image: %s. Is a label mistyped?", first_few(lone))
    if unused := [image for image in survey.images if image not in train and image not in validation]:
        log.warning("Ignoring %s images with no label, or in another split: %s.", f"{len(unused):,}", first_few(unused))

    if validation:
        splits = [_split(survey.top, survey.images, each, classes) for each in (train, validation)]
    else:
        # By number, as in the file that they may have been exported from, so that both give the same tenth.
        whole = _split(survey.top, sorted(survey.images, key=natural_order), train, classes)
        splits = [whole.select(indices) for indices in set_aside_a_tenth(whole.labels, root)]
    for split in splits:
        survey.stamp.update(os.fsencode(split.folder.resolve()) + split.files.tobytes() + split.labels.tobytes())
    return Listing(classes, splits[0], splits[1], survey.stamp.hexdigest()[:24], tuple(survey.unreadable))


def _survey(root: Path) -> FolderContents:
    survey = FolderContents(root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root)
    for folder in [survey.top, *survey.top.resolve().parents[: len(_KAGGLE_IMAGES.parts)]]:
        if (folder / label_csv.KAGGLE_LABELS).is_file():
            survey.tables = [folder / label_csv.KAGGLE_LABELS]
    return survey


def _by_table(survey: FolderContents, table: Path) -> tuple[Classes, Classes]:
    listed = label_csv.labels_by_split([table], survey, set())
    return listed.get("train", {}), listed.get(evaluated_split(listed), {})


def _by_folders_and_tables(survey: FolderContents) -> tuple[Classes, Classes]:
    """Two splits of class folders come first. Otherwise tables label what they list, and folders label the rest."""
    try:
        (train, validation), doubt = classes_by_folder(survey.top, survey.images), None
    except BadInput as error:  # it is no fault if a table gives the labels
        train, validation, doubt = {}, {}, error
    if validation and all(train.values()) and all(validation.values()):
        label_csv.check_agreement(survey, train | validation)
        return train, validation

    listed = label_csv.labels_by_split(survey.tables, survey, class_folders := set(train.values()) - {""})
    if "train" in listed:
        if len(class_folders) > 1 and 2 * sum(map(len, listed.values())) <= len(train):
            raise BadInput(f"The tables in {survey.top} leave out most images. Give one as --data, or move them away.")
        train = listed["train"]
    elif doubt:
        raise doubt
    if evaluated := evaluated_split(listed):
        is_the_same_split = "train" not in listed and not validation.keys().isdisjoint(listed[evaluated])
        validation = validation | listed[evaluated] if is_the_same_split else listed[evaluated]
    elif not any(validation.values()) and all(
        "test" in (label_csv.split_of_folders(image) or "") for image in validation
    ):
        validation = {}  # competitions keep the labels of test/ to themselves
    validation = {image: name for image, name in validation.items() if image not in train}
    if loose := [image for image, name in (train | validation).items() if not name]:
        raise BadInput(f"{survey.top / loose[0]} has no label. Put it in its class's folder, or list it in a CSV.")
    return train, validation


def _split(top: Path, images: list[str], classes_of_images: Classes, classes: list[str]) -> Split:
    """Class by class, and within each in the order given."""
    images = [image for image in images if image in classes_of_images]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[classes_of_images[image]] for image in images])
    shared = shared_folders(images)
    files = np.array([os.fsencode(image.removeprefix(shared)) for image in images])
    return Split(top / shared, files, labels).select(np.argsort(labels, kind="stable"))
