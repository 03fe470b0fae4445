"""Find the images and their classes in a folder, in the layouts that users have."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bnrepro.data.delimited import SUFFIXES, tables_in
from bnrepro.data.names import TRAINING_NAMES, VALIDATION_NAMES, composed, natural_order, split_named_in
from bnrepro.data.photos.decoding import prepare_pillow
from bnrepro.data.photos.folders import Survey, first_few, subfolders
from bnrepro.data.photos.imagenet_labels import KAGGLE_IMAGES, KAGGLE_LABELS, TINY_LABELS, kaggle_labels, tiny_labels
from bnrepro.data.photos.label_csv import labels_from_tables, split_of, why_unusable
from bnrepro.data.splitting import set_aside_a_tenth
from bnrepro.errors import BadInput

log = logging.getLogger(__name__)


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

    def select(self, indices: np.ndarray) -> "Split":
        return Split(self.folder, self.files[indices], self.labels[indices])


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    train: Split
    validation: Split
    stamp: str  # changes with any file's place, label, size or date
    unreadable: tuple[Path, ...] = ()  # files in a format that Pillow lacks


class _Labelled(NamedTuple):
    folder: Path
    classes: dict[str, str]  # of each image, by its path within the folder


_Layout = tuple[_Labelled, _Labelled | None]  # for training, and for validation if the data has such a split


def list_images(root: Path) -> Listing:
    """The images in a folder, or in a CSV of file names and labels. Raises BadInput if their classes are uncertain."""
    prepare_pillow()
    survey = Survey()
    try:
        train, validation = _read_layout(root, survey)
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}. Check --data.") from None
    finally:
        survey.report()

    classes = sorted(set(train.classes.values()))
    if len(classes) < 2:
        raise BadInput(
            f"{train.folder} needs images of at least two classes, but has {first_few(classes) or 'none'}. Point "
            "--data at a folder of class folders, at one with train/<class>/, or at a CSV of file names and labels."
        )
    if validation is None or not validation.classes:
        # By number, as in the file that they may have been exported from, so that both give the same tenth.
        by_number = {image: train.classes[image] for image in sorted(train.classes, key=natural_order)}
        whole = _split(_Labelled(train.folder, by_number), classes)
        splits = [whole.select(indices) for indices in set_aside_a_tenth(whole.labels, root)]
    elif unknown := sorted(set(validation.classes.values()) - set(classes)):
        raise BadInput(
            f"The validation split in {validation.folder} has the class '{unknown[0]}', which training lacks. "
            "Rename it, remove it, or add training images for it."
        )
    else:
        splits = [_split(train, classes), _split(validation, classes)]
    for split in splits:
        survey.stamp.update(os.fsencode(split.folder.resolve()) + split.files.tobytes() + split.labels.tobytes())
    return Listing(classes, splits[0], splits[1], survey.stamp.hexdigest()[:24], tuple(survey.unreadable))


def _read_layout(root: Path, survey: Survey) -> _Layout:
    """Two splits of class folders come first, then a CSV of labels, and then class folders alone."""
    if root.is_file() and root.suffix.lower() in SUFFIXES:
        return _from_tables(root.parent, [root], survey)
    top = root / KAGGLE_IMAGES if (root / KAGGLE_IMAGES).is_dir() else root
    folders = {folder.name.lower(): folder for folder in subfolders(top)}
    train = next((folders[name] for name in TRAINING_NAMES if name in folders), None)
    validation = next((folders[name] for name in VALIDATION_NAMES if name in folders), None)
    faults = {table: why_unusable(table) for table in tables_in(top) if not table.name.startswith("LOC_")}
    tables = [table for table, fault in faults.items() if fault is None]
    has_classes = train is not None and len(subfolders(train)) > 1
    labelled_by_folders = has_classes and validation and (subfolders(validation) or kaggle_labels(top))

    if labelled_by_folders:
        tables = []
    elif faults and not tables and not has_classes and not _look_like_classes(folders):
        raise BadInput(str(next(iter(faults.values()))))
    if unused := [table.name for table in faults if table not in tables]:
        log.warning("Not taking labels from these files in %s: %s.", top, first_few(unused))

    if tables and not (has_classes and validation and all(split_of(table) != "train" for table in tables)):
        return _from_tables(top, tables, survey)
    if train and (has_classes or validation or len(folders) == 1):  # otherwise it is a class, beside car/ and bus/
        if others := [folder.name for folder in folders.values() if folder not in (train, validation)]:
            log.info("Ignoring other folders in %s: %s.", top, first_few(others))
        return _from_split_folders(train, validation, tables, survey)
    return _from_class_folders(top, survey), None


def _look_like_classes(folders: Collection[str]) -> bool:
    return len(folders) > 1 and not any(split_named_in(name) or "image" in name for name in folders)


def _from_tables(folder: Path, tables: list[Path], survey: Survey) -> _Layout:
    train, validation = labels_from_tables(tables, list(survey.images(folder)))
    return _Labelled(folder, train), _Labelled(folder, validation)


def _from_split_folders(train_folder: Path, folder: Path | None, tables: list[Path], survey: Survey) -> _Layout:
    """`tables` may label the images of a flat validation `folder`."""
    train = _by_folder(train_folder, list(survey.images(train_folder)), {})
    _report_empty_classes(train)
    if folder is None:
        return train, None
    is_tiny_imagenet = (folder / TINY_LABELS).is_file() and (folder / "images").is_dir()
    images = list(survey.images(folder / "images", "images/") if is_tiny_imagenet else survey.images(folder))
    if not images:
        raise BadInput(f"{folder} holds no images. Put each class's in a folder of its own there, or remove it.")
    if is_tiny_imagenet:
        return train, _Labelled(folder, tiny_labels(folder / TINY_LABELS, images, set(train.classes.values())))
    if tables:
        table = next((table for table in tables if split_of(table) == folder.name.lower()), tables[0])
        return train, _Labelled(folder, labels_from_tables([table], images)[0])
    labels = kaggle_labels(folder.parent)
    if folder.name.lower().startswith("test") and not labels and not subfolders(folder):
        log.warning("Ignoring the %s images in %s, which have no labels.", f"{len(images):,}", folder)
        return train, None
    return train, _by_folder(folder, images, labels)


def _from_class_folders(top: Path, survey: Survey) -> _Labelled:
    seen: dict[tuple[str, ...], Path] = {}
    for folder in subfolders(top):
        inside = tuple(each.name for each in subfolders(folder))
        if len(inside) > 1 and seen.setdefault(inside, folder) != folder:
            raise BadInput(
                f"{seen[inside]} and {folder} both hold {first_few(list(inside))}, so the classes are uncertain. "
                "If the two are splits, name them train and val. If they are classes, move all those into train/."
            )
    images = list(survey.images(top))
    if loose := [image for image in images if "/" not in image]:
        log.warning("Ignoring images that are in no class's folder in %s: %s.", top, first_few(loose))
    labelled = _by_folder(top, [image for image in images if "/" in image], {})
    _report_empty_classes(labelled)
    if labelled.classes:
        log.info("The classes are the folders in %s: %s.", top, first_few(sorted(set(labelled.classes.values()))))
    return labelled


def _by_folder(folder: Path, images: list[str], labels_of_loose_images: dict[str, str]) -> _Labelled:
    classes = {}
    for image in images:
        top, inside_a_folder, _ = image.partition("/")
        name = top if inside_a_folder else labels_of_loose_images.get(Path(image).stem)
        if name is None:
            raise BadInput(
                f"{folder / image} has no label. Put it in its class's folder, or list it in a CSV of file names and "
                f"labels at the top of the data, which for Kaggle's flat val/ is {KAGGLE_LABELS}."
            )
        classes[image] = composed(name)
    return _Labelled(folder, classes)


def _report_empty_classes(train: _Labelled) -> None:
    found = set(train.classes.values())
    if empty := [folder.name for folder in subfolders(train.folder) if composed(folder.name) not in found]:
        log.warning("These folders in %s hold no images, so are not classes: %s.", train.folder, first_few(empty))


def _split(labelled: _Labelled, classes: list[str]) -> Split:
    """Class by class, and within each in the order found."""
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[name] for name in labelled.classes.values()])
    files = np.array([os.fsencode(image) for image in labelled.classes])
    return Split(labelled.folder, files, labels).select(np.argsort(labels, kind="stable"))
