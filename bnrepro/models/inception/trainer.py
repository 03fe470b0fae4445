"""SGD with momentum on Inception (section 4.2), for the one loop to drive."""

import logging
import math
from collections.abc import Generator
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.data.photos.image_set import ImageSet
from bnrepro.data.randomness import Purpose, torch_seed
from bnrepro.models.inception.backend import Backend
from bnrepro.models.inception.feed import Batch, Feed
from bnrepro.models.inception.gradient_check import check_gradients
from bnrepro.models.inception.network import build_network, move_to_device
from bnrepro.models.inception.optimizer import DelayedSgd
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.torch_engine import TorchInceptionEngine
from bnrepro.models.norms import NORM_TITLES
from bnrepro.models.trainer import Measurement, ProcessGroup, State
from bnrepro.torch_state import seed_generators

log = logging.getLogger(__name__)

NETWORK_PREFIX = "network."


class InceptionTrainer:
    """The `Trainer` of an Inception run, in one of its processes. It holds the backend's settings until closed."""

    def __init__(
        self, settings: InceptionSettings, images: ImageSet, backend: Backend, processes: ProcessGroup
    ) -> None:
        if backend.device.type != "cpu":
            check_gradients(settings, backend.device, backend.precision)
        if backend.note:
            log.info("%s", backend.note)
        self.cleanup = ExitStack()
        self.cleanup.enter_context(backend.applied())
        self.settings = settings
        self.processes = processes
        self.training_images = len(images.train)
        self.execution = backend.describe()
        self.stride = 1 if settings.preset == "paper" and backend.device.type == "cpu" else 10
        self.feed = Feed(settings, images, backend.device, backend.workers, processes.rank)
        self.batches: Generator[Batch, None, None] | None = None
        self.network = move_to_device(build_network(settings, len(images.classes)), backend.device)
        if backend.engine == "fused":
            from bnrepro.models.inception.fused.engine import FusedInceptionEngine
            from bnrepro.models.simd.jit import aligned_zeros

            self.optimizer = DelayedSgd(self.network, settings, joined_in=aligned_zeros)
            self.engine: FusedInceptionEngine | TorchInceptionEngine = FusedInceptionEngine(
                self.network, settings.image_size, backend.precision
            )
        else:
            self.optimizer = DelayedSgd(self.network, settings)
            self.engine = TorchInceptionEngine(self.network, backend, processes)

    def advance(self, step: int, count: int) -> np.ndarray:
        if self.batches is None:
            self.batches = self.feed.training(step)
        losses = []
        for current_step in range(step, step + count):
            if self.settings.dropout or self.settings.norm not in NORM_TITLES:  # a user's layer may draw too
                seed = torch_seed(Purpose.DROPOUT, self.settings.seed, current_step, self.processes.rank)
                seed_generators(seed, self.feed.device)
            images, labels = next(self.batches)
            losses.append(self.engine.set_gradients(images, labels))
            self.optimizer.step(current_step, self.settings.learning_rate(current_step, self.training_images))
        own_losses = torch.stack(losses).cpu().numpy()
        return self.processes.total(own_losses) / self.processes.size

    def measure(self, step: int) -> Measurement:
        if self.processes.size > 1:  # each process has moving averages of its own, and the first's are saved
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, src=0, group=self.processes.gradient_group)
        count, top1, top5, total_loss = self.processes.total(self._validation_sums()).tolist()
        statistics_are_finite = all(buffer.isfinite().all() for buffer in self.network.buffers())
        loss = total_loss / count if statistics_are_finite else math.nan
        columns = {
            "top5": top5 / count,
            "lr": self.settings.learning_rate(step, self.training_images),
            "examples": step * self.settings.global_batch,
            "evaluated": int(count),
        }
        return Measurement(top1 / count, loss, columns)

    def _validation_sums(self) -> np.ndarray:
        """Return the number of this process's validation images, its top-1 and top-5 hits, and its summed loss."""
        count = 0
        top1 = 0
        top5 = 0
        total_loss = 0.0
        for images, labels in self.feed.validation():
            logits = self.engine.predict(images)
            ranks = rank_of_label(logits, labels)
            count += len(labels)
            top1 += int((ranks < 1).sum())
            top5 += int((ranks < 5).sum())
            total_loss += float(F.cross_entropy(logits, labels, reduction="sum"))
        return np.array([count, top1, top5, total_loss])

    def _tensors(self) -> dict[str, Tensor]:
        """Return the tensors of a checkpoint, by name. These are not copies."""
        return self.network.state_dict(prefix=NETWORK_PREFIX) | self.optimizer.tensors()

    def state(self) -> State:
        return {name: tensor.cpu().numpy() for name, tensor in self._tensors().items()}

    def restore(self, state: State) -> None:
        # In place: fused SGD silently pairs the wrong elements if momentum and weights differ in layout.
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.tensor(state[name]))

    def close(self) -> None:
        if self.batches:
            self.batches.close()
        self.cleanup.close()


def rank_of_label(scores: Tensor, labels: Tensor) -> Tensor:
    """Return each label's place among its example's scores, from 0. In a tie the first class leads, as in argmax."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    return (order == labels[:, None]).int().argmax(dim=1)
