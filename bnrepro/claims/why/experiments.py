"""The measurements behind the explanations of BN."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from bnrepro.claims.trained import Measure, OwnNetworks
from bnrepro.claims.why.rank import RANK_DEPTH
from bnrepro.claims.why.self_tuning import RATES_TRIED
from bnrepro.data.digits.images import Digits
from bnrepro.models.mnist.draws import initial_state
from bnrepro.models.mnist.network import as_tensors, build_network, layers_named
from bnrepro.models.mnist.settings import HIDDEN_UNITS, MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.plotting.choice import MNIST_PAIR
from bnrepro.runs.measurements import Finding

_SHIFT_EVERY, _SMOOTHNESS_EVERY, _BATCHES, _RANK_IMAGES = 500, 100, 5, 1000
_TUNING_ROWS = (10, 30, 100, 200, 500, 1000, 2000, 3000, 4000)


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


def _during_training(
    digits: Digits, network: str, seed: int, steps: int, every: int
) -> Iterator[tuple[int, nn.Sequential, list[tuple[Tensor, Tensor]], float]]:
    """Every so many steps of Figure 1's network: the step, a copy of the network, its next batches, and its rate."""
    settings = MnistSettings(preset="plain", bn=network == "bn", seed=seed)
    with closing(MnistTrainer(settings, digits)) as trainer:
        for step in range(0, steps, every):
            batches = [as_tensors(digits.train[members]) for members in trainer.order.batches(step, _BATCHES)]
            yield step, build_network(settings, trainer.state()), batches, settings.lr
            trainer.advance(step, min(every, steps - step))


def gradient_shift(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Each is a mean over layers and batches."""
    for step, now, batches, lr in _during_training(digits, network, seed, steps, _SHIFT_EVERY):
        means = np.mean([shift for batch in batches for shift in gradient_shifts(now, *batch, lr)], axis=0)
        for quantity, value in zip(("distance", "turn"), means.tolist(), strict=True):
            yield Finding(step, "gradient-shift", f"{network} seed={seed}", quantity, value)


def self_tuning(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """`network` is no-bn, bn or pinned, and after an @ the rate."""
    kind, rate = network.split("@")
    settings = MnistSettings(preset="plain", bn=kind != "no-bn", lr=float(rate), seed=seed)
    rows = sorted({0, *(row for row in _TUNING_ROWS if row < steps), steps})
    with closing(MnistTrainer(settings, digits)) as trainer, np.errstate(all="ignore"):
        weights = [trainer.state()[f"linear{layer}.weight"] for layer in range(1, settings.depth + 1)]
        pinned = [(weight, np.linalg.norm(weight, axis=1)) for weight in weights if kind == "pinned"]
        for done, row in itertools.pairwise([0, *rows]):
            for step in range(done, row):
                trainer.advance(step, 1)
                for weight, norms in pinned:
                    weight *= (norms / np.sqrt(np.einsum("ui,ui->u", weight, weight)))[:, None]
            effective = settings.lr / float(np.square(weights[1]).sum(axis=1).mean())
            yield Finding(row, "self-tuning", f"{network} seed={seed}", "effective-rate", effective)
        yield Finding(steps, "self-tuning", f"{network} seed={seed}", "accuracy", trainer.measure(steps).accuracy)


def soft_rank(outputs: Tensor) -> float:
    """sum(s^2)^2 / sum(s^4) of the singular values s. It is k for k equally strong directions."""
    squares = torch.linalg.svdvals(outputs.double()).square()
    return float(squares.sum().square() / squares.square().sum())


@torch.no_grad()
def rank(digits: Digits, network: str, seed: int, _steps: int) -> Iterator[Finding]:
    """`network` is no-bn or bn, and after an @ the activation. The images are one batch, and are not centred."""
    kind, activation = network.split("@")
    shape = {"depth": RANK_DEPTH, "activation": activation, "init_std": math.sqrt(2 / HIDDEN_UNITS)}
    settings = MnistSettings(preset="plain", bn=kind == "bn", seed=seed, **shape)
    untrained = build_network(settings, initial_state(settings, digits.train.pixels, digits.outputs)).train()
    outputs, _ = as_tensors(digits.train[:_RANK_IMAGES])
    for name, layer in untrained.named_children():
        outputs = layer(outputs)
        if name.startswith("nonlinearity"):
            quantity = name.replace("nonlinearity", "layer-")
            yield Finding(0, "rank", f"{network} seed={seed}", quantity, soft_rank(outputs))


def gradient_change(network: nn.Module, images: Tensor, labels: Tensor, lr: float) -> tuple[float, float]:
    """The loss; and how far its gradient on this batch moves over one step, divided by the step's length."""
    network = copy.deepcopy(network).train().double()
    parameters = list(network.parameters())

    def loss_and_gradient() -> tuple[float, Tensor]:
        loss = F.cross_entropy(network(images.double()), labels)
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, parameters))

    loss, before = loss_and_gradient()
    vector_to_parameters(parameters_to_vector(parameters).detach() - lr * before, parameters)
    return loss, float((loss_and_gradient()[1] - before).norm() / (lr * before.norm()))


def smoothness(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    for step, now, batches, lr in _during_training(digits, network, seed, steps, _SMOOTHNESS_EVERY):
        means = np.mean([gradient_change(now, *batch, lr) for batch in batches], axis=0)
        for quantity, value in zip(("loss", "change"), means.tolist(), strict=True):
            yield Finding(step, "smoothness", f"{network} seed={seed}", quantity, value)


MEASURES: dict[str, Measure] = {
    "gradient-shift": OwnNetworks(gradient_shift, MNIST_PAIR, 10_000),
    "self-tuning": OwnNetworks(
        self_tuning, [f"{k}@{rate}" for k in (*MNIST_PAIR, "pinned") for rate in RATES_TRIED], 5000
    ),
    "rank": OwnNetworks(rank, [f"{kind}@{each}" for kind in MNIST_PAIR for each in ("relu", "sigmoid")], 0),
    "smoothness": OwnNetworks(smoothness, MNIST_PAIR, 10_000),
}
