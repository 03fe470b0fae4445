"""The plain engine: autograd and torch's optimizers. It covers every setting, and is the fused one's check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.data.digits.images import BinaryImages
from bnrepro.data.randomness import Purpose, torch_seed
from bnrepro.models.mnist.draws import Perturbations
from bnrepro.models.mnist.network import as_tensors, build_network, checkpoint_tensors, layers_named
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.models.torch_training import make_optimizer, optimizer_tensors
from bnrepro.models.trainer import State
from bnrepro.torch_state import seed_generators


class TorchMnistEngine:
    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings, self.train, (self.test_images, _) = settings, train, as_tensors(test)
        seed_generators(torch_seed(Purpose.LAYERS, settings.seed))
        self.network = build_network(settings, state)
        self.optimizer = make_optimizer(settings.optimizer, self.network, settings.lr)
        self.noises, self.dropouts = (layers_named(self.network, kind) for kind in ("noise", "dropout"))

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        self.network.train()
        losses = np.empty(len(batches), np.float32)
        with self._watching(inputs):
            for n, (images, labels) in enumerate(zip(*as_tensors(self.train[batches]), strict=True)):
                self._prepare(step + n, *(None if each is None else each[n] for each in perturbations))
                loss = F.cross_entropy(self.network(images), labels)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                losses[n] = loss.item()
        return losses

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        images, labels = as_tensors(self.train[batch])
        self._prepare(step, *(None if each is None else each[0] for each in perturbations))
        with self._watching(inputs):
            loss = F.cross_entropy(self.network.train()(images), labels)
        weights = [layer.get_parameter("weight") for layer in layers_named(self.network, "linear")[:-1]]
        return np.array([float(gradient.double().norm()) for gradient in torch.autograd.grad(loss, weights)])

    @torch.no_grad()
    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        self._prepare(0, noise, keep=None)
        with self._watching(inputs):
            return self.network.eval()(self.test_images).T.numpy()

    def state(self) -> State:
        tensors = checkpoint_tensors(self.network) | optimizer_tensors(self.optimizer, self.network)
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def _prepare(self, step: int, noise: np.ndarray | None, keep: np.ndarray | None) -> None:
        """Set all that is random in a step."""
        if self.settings.norm not in NORM_TITLES:  # a user's layer may draw from torch's generator
            torch.default_generator.manual_seed(torch_seed(Purpose.LAYERS, self.settings.seed, step))
        for n, layer in enumerate(self.noises):
            layer.scale, layer.shift = torch.tensor([1.0, 0.0]) if noise is None else torch.from_numpy(noise[n])
        for n, layer in enumerate(self.dropouts):
            layer.scale = torch.tensor(1.0) if keep is None else torch.from_numpy(keep[n])

    @contextmanager
    def _watching(self, inputs: np.ndarray) -> Iterator[None]:
        """Fill inputs [layer, unit, example] with what the last nonlinearities are given meanwhile."""
        seen: list[list[Tensor]] = [[] for _ in inputs]
        with ExitStack() as hooks:
            for layer, kept in zip(layers_named(self.network, "nonlinearity")[::-1], seen[::-1], strict=False):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, kept=kept: kept.append(x[0].detach())))
            yield
        for units, kept in zip(inputs, seen, strict=True):
            torch.from_numpy(units).copy_(torch.cat(kept).T)
