"""What an experiment measures: a finished MNIST run as a torch network, or networks that it trains itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.data.digits.images import BinaryImages
from bnrepro.data.digits.loading import load_digits
from bnrepro.data.order import BatchOrder
from bnrepro.errors import BadInput
from bnrepro.models.mnist.network import as_tensors, build_network
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import choose_images
from bnrepro.runs.folder import RunFolder
from bnrepro.runs.measurements import Finding

_POPULATION_EXAMPLES = 12_000

# What an experiment finds in one run, as (condition, quantity, value).
Values = Iterator[tuple[str, str, float]]


@dataclass(frozen=True)
class Trained:
    """A finished MNIST run, opened as a torch network beside its images."""

    settings: MnistSettings
    step: int
    network: nn.Sequential  # in eval mode
    train: BinaryImages
    test: BinaryImages

    @classmethod
    def open(cls, folder: Path, data: Path | None = None) -> "Trained":
        """Load the run's checkpoint, and its images from `data` or else from where it found them."""
        record, step, state = RunFolder(folder).read_trained()
        settings = record.settings
        assert isinstance(settings, MnistSettings)
        if data is None and record.data.path:
            data = Path(record.data.path)
        digits = load_digits(data)
        fingerprint = digits.ordered_for(settings.train_size, settings.holdout).fingerprint
        if fingerprint != record.data.fingerprint:
            raise BadInput(f"{folder} was trained on other images. Give its own, {record.data.name}, as --data.")
        network = build_network(settings, state, readable_bn=True).eval()
        train, test = choose_images(settings, digits)
        return cls(settings, step, network, train, test)

    def training_batches(self) -> Iterator[Tensor]:
        """Yield batches of training images as Algorithm 2 asks: shuffled, full and of the run's own size."""
        order = BatchOrder(len(self.train), self.settings.batch_size, self.settings.seed)
        enough_batches = max(1, _POPULATION_EXAMPLES // order.batch_size)
        for members in order.batches(0, min(order.steps_an_epoch, enough_batches)):
            images, _labels = as_tensors(self.train[members])
            yield images


@torch.no_grad()
def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Return the share of the images that the network, in the mode that it is in, classifies correctly."""
    predictions = network(images).argmax(dim=1)
    return float((predictions == labels).double().mean())


class OwnNetworks(NamedTuple):
    """The code of an experiment that trains its own networks. `findings` is called for each network and seed."""

    findings: Callable[[Any, str, int, int], Iterator[Finding]]  # of (images, network, seed, steps)
    networks: Sequence[str]
    steps: int


Measure = Callable[[Trained], Values] | OwnNetworks
