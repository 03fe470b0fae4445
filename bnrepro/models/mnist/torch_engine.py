"""The plain engine: autograd and torch's optimizers. It covers every setting, and is the fused one's check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.data.digits.images import BinaryImages
from bnrepro.data.randomness import Purpose, torch_seed
from bnrepro.models.mnist.draws import Perturbations
from bnrepro.models.mnist.network import as_tensors, build_network, checkpoint_tensors, layers_named
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORMS
from bnrepro.models.torch_training import make_optimizer, optimizer_tensors
from bnrepro.models.trainer import State
from bnrepro.torch_state import seed_generators


class TorchMnistEngine:
    """An `Engine`, as trainer.py describes it, around the network of network.py."""

    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings = settings
        self.train_images = train
        self.test_pixels, _ = as_tensors(test)
        seed_generators(torch_seed(Purpose.LAYERS, settings.seed))
        self.network = build_network(settings, state)
        self.optimizer = make_optimizer(settings.optimizer, self.network, settings.lr)
        self.weights = [layer.get_parameter("weight") for layer in layers_named(self.network, "linear")]
        self.noise_layers = layers_named(self.network, "noise")
        self.dropout_layers = layers_named(self.network, "dropout")

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        self.network.train()
        pixels, labels = as_tensors(self.train_images[batches])
        losses = np.empty(len(batches), np.float32)
        with self._recording_inputs(inputs):
            for index in range(len(batches)):
                noise, keep = _of_one_step(perturbations, index)
                self._set_randomness(step + index, noise, keep)
                loss = F.cross_entropy(self.network(pixels[index]), labels[index])
                self.optimizer.zero_grad()
                loss.backward()
                self._add_weight_decay()
                self.optimizer.step()
                losses[index] = loss.item()
        return losses

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        self.network.train()
        pixels, labels = as_tensors(self.train_images[batch])
        noise, keep = _of_one_step(perturbations, 0)
        self._set_randomness(step, noise, keep)
        with self._recording_inputs(inputs):
            loss = F.cross_entropy(self.network(pixels), labels)
        gradients = torch.autograd.grad(loss, self.weights[:-1])
        return np.array([float(gradient.double().norm()) for gradient in gradients])

    @torch.no_grad()
    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        self._set_randomness(0, noise, keep=None)
        self.network.eval()
        with self._recording_inputs(inputs):
            logits = self.network(self.test_pixels)
        return logits.T.numpy()

    def state(self) -> State:
        tensors = checkpoint_tensors(self.network) | optimizer_tensors(self.optimizer, self.network)
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def _add_weight_decay(self) -> None:
        for weight in self.weights:
            if self.settings.weight_decay and weight.grad is not None:
                weight.grad.add_(weight.detach(), alpha=self.settings.weight_decay)

    def _set_randomness(self, step: int, noise: np.ndarray | None, keep: np.ndarray | None) -> None:
        """Set all that is random in a step. None switches the noise or the dropout off."""
        if self.settings.norm not in NORMS:  # a user's layer may draw from torch's generator
            torch.default_generator.manual_seed(torch_seed(Purpose.LAYERS, self.settings.seed, step))
        for index, layer in enumerate(self.noise_layers):
            if noise is None:
                layer.scale = torch.tensor(1.0)
                layer.shift = torch.tensor(0.0)
            else:
                layer.scale, layer.shift = torch.from_numpy(noise[index])
        for index, layer in enumerate(self.dropout_layers):
            layer.scale = torch.tensor(1.0) if keep is None else torch.from_numpy(keep[index])

    @contextmanager
    def _recording_inputs(self, inputs: np.ndarray) -> Iterator[None]:
        """Fill `inputs` [layer, unit, example] with what the last nonlinearities are given inside this context."""
        nonlinearities = layers_named(self.network, "nonlinearity")
        first_recorded = len(nonlinearities) - len(inputs)
        batches_by_layer = []
        with ExitStack() as hooks:
            for layer in nonlinearities[first_recorded:]:
                batches: list[Tensor] = []
                batches_by_layer.append(batches)
                hooks.enter_context(layer.register_forward_pre_hook(partial(_append_input, batches)))
            yield
        for layer_inputs, batches in zip(inputs, batches_by_layer, strict=True):
            torch.from_numpy(layer_inputs).copy_(torch.cat(batches).T)


def _append_input(batches: list[Tensor], _layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    batches.append(arguments[0].detach())


def _of_one_step(perturbations: Perturbations, index: int) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the noise and the dropout mask of one step of the stretch."""
    noise = None if perturbations.noise is None else perturbations.noise[index]
    keep = None if perturbations.keep is None else perturbations.keep[index]
    return noise, keep
