"""Forward and backward in torch, on any device and in any number of processes."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bnrepro.models.inception.backend import Backend
from bnrepro.models.inception.layers import layout_for


class TorchEngine:
    def __init__(self, network: nn.Module, backend: Backend, distributed: bool = False) -> None:
        self.network, self.backend = network, backend
        self.model = DistributedDataParallel(network) if distributed else network
        if distributed:
            # A 1x1 weight and its gradient can have different strides for the very same layout.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")

    def set_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        self.network.train().zero_grad()
        loss = F.cross_entropy(self._logits(self.model, images), labels)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        return self._logits(self.network.eval(), images)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        with self.backend.autocast():
            return model(images.contiguous(memory_format=layout_for(images.device))).float()
