"""The photographs of an Inception run. Nothing here imports torch, so bad data is refused at once."""

import os
from pathlib import Path

from bnrepro.data.names import data_name
from bnrepro.data.order import BatchOrder
from bnrepro.data.photos.crops import framing_side
from bnrepro.data.photos.image_folder import list_images
from bnrepro.data.photos.image_set import ImageSet, check_images
from bnrepro.data.photos.imagenette import IMAGENETTE_CLASSES, fetch_imagenette
from bnrepro.data.splitting import report_copies
from bnrepro.errors import BadInput
from bnrepro.machine import usable_cores
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.trainer import MOST_SKIPPED_NAMED, DataRecord

_MOST_DECODED_BYTES = 4 * 10**9
_MOST_DECODING_WORKERS = 16


def open_images(data: Path | None, settings: InceptionSettings, workers: int) -> tuple[ImageSet, DataRecord]:
    """Return the checked images in `data`, and their record. Raises BadInput.

    `data` is a folder, or a CSV of file names and labels. Without it, the small preset fetches Imagenette.
    """
    if data is None and settings.preset == "paper":
        raise BadInput("The paper preset needs --data, the folder that holds ImageNet's train/ and val/.")
    root = (data or fetch_imagenette()).resolve()
    listing = list_images(root)
    count = len(listing.train) + len(listing.validation)
    most = most_images_in_memory(settings.image_size)
    if settings.preset == "small" and count > most:
        raise BadInput(
            f"The small preset keeps its images in memory and takes at most {most:,}, but {root} has {count:,}. "
            "Use --preset paper, which streams them, with a lower --width and --image-size if you like."
        )
    images = check_images(listing, workers)
    if listing.is_set_aside:
        images = images.without_copies_to_train_on()
    images = images.holding_out(settings.holdout)
    report_copies(*images.contents, root)
    return images, DataRecord(
        name=data_name(root),
        fingerprint=images.fingerprint,
        path=str(root),
        classes=len(images.classes),
        training_images=len(images.train),
        evaluated_images=len(images.validation),
        is_imagenette=set(images.classes) == IMAGENETTE_CLASSES,
        skipped_images=len(images.skipped),
        skipped=images.skipped_names(root)[:MOST_SKIPPED_NAMED],
    )


def most_images_in_memory(image_size: int) -> int:
    """Return how many images the small preset takes, since it keeps them all decoded."""
    return _MOST_DECODED_BYTES // (3 * framing_side(image_size) ** 2)


def batch_order(settings: InceptionSettings, images: ImageSet) -> BatchOrder:
    """Return the order of the run's batches. Raises BadInput if the images do not fill one batch."""
    return BatchOrder(len(images.train), settings.global_batch, settings.seed, settings.thorough_shuffle)


def decoding_workers(asked: int | None = None) -> int:
    """Return how many threads decode images: as many as were asked for, or else this process's share of the cores."""
    if asked is not None:
        return asked
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, usable_cores() // processes)
    return min(share, _MOST_DECODING_WORKERS)
