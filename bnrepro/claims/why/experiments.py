"""The measurements behind the explanations of BN."""

import copy
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.claims.trained import Measure, OwnNetworks
from bnrepro.data.digits.images import Digits
from bnrepro.models.mnist.network import as_tensors, build_network, layers_named
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.runs.measurements import Finding

EVERY, BATCHES = 500, 5


def gradient_shifts(network: nn.Sequential, images: Tensor, labels: Tensor, lr: float) -> Iterator[tuple[float, float]]:
    """Santurkar et al. (2018) take a layer's gradient twice: before and after the layers below it are updated.

    For each linear layer after the first, this gives the distance between the two, and 1 - their cosine.
    """
    network = copy.deepcopy(network).train().double()

    def gradients(*parameters: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(F.cross_entropy(network(images.double()), labels), parameters)

    parameters = list(network.parameters())
    before = dict(zip(parameters, gradients(*parameters), strict=True))
    later_weights = {layer.weight for layer in layers_named(network, "linear")[1:]}
    for parameter in parameters:  # from the input on, so that at each weight just the layers below it have moved
        if parameter in later_weights:
            old, new = before[parameter].flatten(), gradients(parameter)[0].flatten()
            yield float((new - old).norm()), 1 - float(old @ new / (old.norm() * new.norm()))
        parameter.data -= lr * before[parameter]


def gradient_shift(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Over the first fifth of Figure 1's training, where BN makes its gain. Each is a mean over layers and batches."""
    settings = MnistSettings(preset="plain", bn=network == "bn", seed=seed)
    with closing(MnistTrainer(settings, digits)) as trainer:
        for step in range(0, steps, EVERY):
            now = build_network(settings, trainer.state())
            batches = (as_tensors(digits.train[members]) for members in trainer.order.batches(step, BATCHES))
            means = np.mean([shift for batch in batches for shift in gradient_shifts(now, *batch, settings.lr)], axis=0)
            for quantity, value in zip(("distance", "turn"), means.tolist(), strict=True):
                yield Finding(step, "gradient-shift", f"{network} seed={seed}", quantity, value)
            trainer.advance(step, EVERY)


MEASURES: dict[str, Measure] = {"gradient-shift": OwnNetworks(gradient_shift, ("no-bn", "bn"), 10_000)}
