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

# (condition, quantity, value)
Values = Iterator[tuple[str, str, float]]


@dataclass(frozen=True)
class Trained:
    settings: MnistSettings
    step: int
    network: nn.Sequential  # in eval mode
    train: BinaryImages
    test: BinaryImages

    @classmethod
    def open(cls, folder: Path, data: Path | None = None) -> "Trained":
        record, step, state = RunFolder(folder).read_trained()
        assert isinstance(record.settings, MnistSettings)
        digits = load_digits(data or (Path(record.data.path) if record.data.path else None))
        if (
            digits.ordered_for(record.settings.train_size, record.settings.holdout).fingerprint
            != record.data.fingerprint
        ):
            raise BadInput(f"{folder} was trained on other images. Give its own, {record.data.name}, as --data.")
        return cls(
            record.settings,
            step,
            build_network(record.settings, state, readable_bn=True).eval(),
            *choose_images(record.settings, digits),
        )

    def training_batches(self) -> Iterator[Tensor]:
        """Shuffled, full and of the run's own size, as Algorithm 2 asks."""
        order = BatchOrder(len(self.train), self.settings.batch_size, self.settings.seed)
        count = min(order.steps_an_epoch, max(1, _POPULATION_EXAMPLES // order.batch_size))
        return (as_tensors(self.train[members])[0] for members in order.batches(0, count))


@torch.no_grad()
def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((network(images).argmax(dim=1) == labels).double().mean())


class OwnNetworks(NamedTuple):
    findings: Callable[[Any, str, int, int], Iterator[Finding]]  # of (images, network, seed, steps)
    networks: Sequence[str]
    steps: int


Measure = Callable[[Trained], Values] | OwnNetworks
