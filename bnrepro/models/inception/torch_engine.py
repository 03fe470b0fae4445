"""Forward and backward in torch, on any device and in any number of processes."""

import warnings

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bnrepro.models.inception.backend import Backend
from bnrepro.models.inception.layers import layout_for
from bnrepro.models.inception.network import Inception, TrainingLoss
from bnrepro.models.trainer import ProcessGroup


class TorchInceptionEngine:
    """Computes a network's gradients and predictions with autograd. Several processes average their gradients."""

    def __init__(self, network: Inception, backend: Backend, processes: ProcessGroup | None = None) -> None:
        self.network = network
        self.backend = backend
        self.loss: TrainingLoss | DistributedDataParallel = TrainingLoss(network)
        if processes and processes.size > 1:
            self.loss = DistributedDataParallel(self.loss, process_group=processes.gradient_group)

    def set_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Give each parameter its gradient on this batch, and return the main classifier's loss."""
        self.network.train().zero_grad()
        with self.backend.autocast():
            total_loss, main_loss = self.loss(_laid_out(images), labels)
        with warnings.catch_warnings():
            # A 1x1 weight and its gradient can have different strides for the very same layout.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            total_loss.backward()
        return main_loss

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return the logits in fp32, with the network in inference mode."""
        with self.backend.autocast():
            return self.network.eval()(_laid_out(images)).float()


def _laid_out(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=layout_for(images.device))
