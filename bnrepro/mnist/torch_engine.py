"""The plain engine: autograd and SGD, to read and to check the fused one against."""

import numpy as np
import torch
import torch.nn.functional as F

from bnrepro.data.mnist import BinaryImages
from bnrepro.mnist.draws import Perturbations
from bnrepro.mnist.network import WatchedSigmoid, as_tensors, build_network
from bnrepro.runs.checkpoint import State
from bnrepro.runs.logs import PERCENTILES
from bnrepro.settings import MnistSettings


class TorchEngine:
    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        torch.set_num_threads(1)  # at this size a second thread is slower
        self.train, (self.test_images, _) = train, as_tensors(test)
        self.network = build_network(state)
        self.sigmoids = [layer for layer in self.network if isinstance(layer, WatchedSigmoid)]
        self.optimizer = torch.optim.SGD(self.network.parameters(), settings.lr)

    def train_on(self, batches: np.ndarray, perturbations: Perturbations) -> np.ndarray:
        self.network.train()
        losses = []
        for step, members in enumerate(batches):
            self._perturb(*(None if each is None else each[step] for each in perturbations))
            images, labels = as_tensors(self.train[members])
            loss = F.cross_entropy(self.network(images), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return np.array(losses)

    @torch.no_grad()
    def evaluate(self, layers: range, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        self._perturb(noise, keep=None)
        logits = self.network.eval()(self.test_images)
        inputs = torch.stack([self.sigmoids[layer].last_input.T for layer in layers])
        return logits.T.numpy(), np.moveaxis(np.percentile(inputs.numpy(), PERCENTILES, axis=-1), 0, -1)

    def _perturb(self, noise: np.ndarray | None, keep: np.ndarray | None) -> None:
        for layer, sigmoid in enumerate(self.sigmoids):
            sigmoid.noise = None if noise is None else torch.from_numpy(noise[layer])
            sigmoid.keep = None if keep is None else torch.from_numpy(keep[layer])

    def state(self) -> State:
        return {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}
