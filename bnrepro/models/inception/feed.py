"""Batches for one process: from memory for the small preset, and streamed from disk for the paper's."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from bnrepro.data.photos import augment, crops
from bnrepro.data.photos.decoding import in_parallel, load_image
from bnrepro.data.photos.image_folder import Split
from bnrepro.data.photos.image_set import ImageSet
from bnrepro.data.randomness import Purpose, generator
from bnrepro.models.inception.dataset import batch_order
from bnrepro.models.inception.settings import InceptionSettings

Batch = tuple[Tensor, Tensor]


class Feed:
    """Gives one process its batches of images and labels, on its device."""

    def __init__(
        self, settings: InceptionSettings, images: ImageSet, device: torch.device, workers: int, rank: int = 0
    ) -> None:
        self.settings = settings
        self.images = images
        self.device = device
        self.workers = workers
        self.rank = rank
        self.order = batch_order(settings, images)
        self.in_memory = settings.preset == "small"
        if self.in_memory:
            side = crops.framing_side(settings.image_size)
            self.train_squares, self.validation_squares = images.squares(side, workers)

    def training(self, first_step: int) -> Generator[Batch, None, None]:
        """Yield the batches from this step on. Each depends only on the seed, its step and the process's rank."""
        settings = self.settings
        size = settings.image_size
        # The stream is lazy, so it decodes nothing if the images are in memory.
        streamed = in_parallel(self._random_crop, self._places(first_step), self.workers, 3 * settings.batch_size)
        with closing(streamed):
            for step in itertools.count(first_step):
                members = self._members(step)
                random = generator(Purpose.AUGMENT, settings.seed, step, self.rank)
                if self.in_memory:
                    pixels = augment.random_shifts(
                        self.train_squares.pixels, self.train_squares.rows[members], size, random
                    )
                else:
                    pixels = np.stack([next(streamed) for _ in members])
                distortion = augment.draw_distortion(pixels, settings.distortion, settings.pixel_unit, random)
                arrays = [self.images.train.labels[members], *distortion]
                labels, *uploaded_distortion = augment.upload(arrays, self.device)
                yield augment.distorted(uploaded_distortion, settings.pixel_unit), labels

    def validation(self) -> Iterator[Batch]:
        """Yield the central crops of this process's share. The shares make up each image exactly once."""
        split = self.images.validation
        size = self.settings.image_size
        batch_size = max(32, self.settings.batch_size)
        share = np.arange(self.rank, len(split), self.settings.processes)
        streamed = stream_crops(split.select(share), size, 1, self.workers)
        for start in range(0, len(share), batch_size):
            members = share[start : start + batch_size]
            if self.in_memory:
                pixels = crops.centre(self.validation_squares[members], size)
            else:
                pixels = np.concatenate([next(streamed) for _ in members])
            labels, uploaded_pixels = augment.upload([split.labels[members], pixels], self.device)
            yield augment.normalized(uploaded_pixels, self.settings.pixel_unit), labels

    def _members(self, step: int) -> np.ndarray:
        """Return the indices of this process's images in the step's global batch."""
        global_batch = self.order.batches(step, 1)
        return global_batch.reshape(self.settings.processes, -1)[self.rank]

    def _places(self, first_step: int) -> Iterator[tuple[int, int, int]]:
        """Yield the step, the slot in the batch and the index of every image to train on, without end."""
        for step in itertools.count(first_step):
            for slot, index in enumerate(self._members(step)):
                yield step, slot, index

    def _random_crop(self, place: tuple[int, int, int]) -> np.ndarray:
        step, slot, index = place
        random = generator(Purpose.CROP, self.settings.seed, step, self.rank, slot)
        return crops.random_crop(load_image(self.images.train.path(index)), self.settings.image_size, random)


def stream_crops(split: Split, size: int, count: int, workers: int) -> Iterator[np.ndarray]:
    """Yield each image's `count` evaluation crops, as [crop, row, column, colour]."""

    def cut(index: int) -> np.ndarray:
        largest_side = 2 * size if count == 144 else crops.framing_side(size)
        return crops.evaluation_crops(load_image(split.path(index), at_least=largest_side), size, count)

    return in_parallel(cut, range(len(split)), workers, ahead=64 // count)
