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
from bnrepro.claims.why.self_tuning import RATES_TRIED, WEIGHT_DECAY
from bnrepro.data.digits.images import Digits
from bnrepro.models.mnist.draws import initial_state
from bnrepro.models.mnist.network import as_tensors, build_network, layers_named
from bnrepro.models.mnist.settings import HIDDEN_UNITS, MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.plotting.choice import MNIST_PAIR
from bnrepro.runs.measurements import Finding

_SHIFT_EVERY = 500
_SMOOTHNESS_EVERY = 100
_BATCHES = 5  # that each measurement during training is averaged over
_RANK_IMAGES = 1000
_TUNING_STEPS = (10, 30, 100, 200, 500, 1000, 2000, 3000, 4000)


def gradient_shifts(network: nn.Sequential, images: Tensor, labels: Tensor, lr: float) -> Iterator[tuple[float, float]]:
    """Yield how far each linear layer's gradient moves when the layers below it are updated, from the second on.

    This is the measure of Santurkar et al. (2018): the distance between the two gradients, and 1 - their cosine.
    """
    network = copy.deepcopy(network).train().double()

    def gradients(*parameters: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(F.cross_entropy(network(images.double()), labels), parameters)

    parameters = list(network.parameters())
    before = dict(zip(parameters, gradients(*parameters), strict=True))
    later_weights = {layer.weight for layer in layers_named(network, "linear")[1:]}
    for parameter in parameters:  # from the input on, so that at each weight just the layers below it have moved
        if parameter in later_weights:
            old = before[parameter].flatten()
            new = gradients(parameter)[0].flatten()
            distance = float((new - old).norm())
            cosine = float(old @ new / (old.norm() * new.norm()))
            yield distance, 1 - cosine
        parameter.data -= lr * before[parameter]


def _during_training(
    digits: Digits, network: str, seed: int, steps: int, every: int
) -> Iterator[tuple[int, nn.Sequential, list[tuple[Tensor, Tensor]], float]]:
    """Train Figure 1's network. Every so many steps, yield the step, a copy of it, its next batches and its rate."""
    settings = MnistSettings(preset="plain", bn=network == "bn", seed=seed)
    with closing(MnistTrainer(settings, digits)) as trainer:
        for step in range(0, steps, every):
            batches = [as_tensors(digits.train[members]) for members in trainer.order.batches(step, _BATCHES)]
            yield step, build_network(settings, trainer.state()), batches, settings.lr
            trainer.advance(step, min(every, steps - step))


def gradient_shift(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Measure `gradient_shifts` during training, as means over layers and batches."""
    condition = f"{network} seed={seed}"
    for step, snapshot, batches, lr in _during_training(digits, network, seed, steps, _SHIFT_EVERY):
        shifts: list[tuple[float, float]] = []
        for images, labels in batches:
            shifts += gradient_shifts(snapshot, images, labels, lr)
        distance, turn = np.mean(shifts, axis=0).tolist()
        yield Finding(step, "gradient-shift", condition, "distance", distance)
        yield Finding(step, "gradient-shift", condition, "turn", turn)


def self_tuning(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Measure the second hidden layer's effective rate during training, and the final accuracy.

    `network` is no-bn, bn, pinned or decayed, and after an @ the rate. The last two have BN. A pinned one's units keep
    their norms, and a decayed one has weight decay.
    """
    kind, rate = network.split("@")
    weight_decay = WEIGHT_DECAY if kind == "decayed" else 0.0
    settings = MnistSettings(preset="plain", bn=kind != "no-bn", lr=float(rate), seed=seed, weight_decay=weight_decay)
    condition = f"{network} seed={seed}"
    logged_steps = sorted({0, *(step for step in _TUNING_STEPS if step < steps), steps})
    with closing(MnistTrainer(settings, digits)) as trainer, np.errstate(all="ignore"):
        weights = [trainer.state()[f"linear{layer}.weight"] for layer in range(1, settings.depth + 1)]
        initial_norms = [np.linalg.norm(weight, axis=1) for weight in weights]
        for steps_done, logged_step in itertools.pairwise([0, *logged_steps]):
            for step in range(steps_done, logged_step):
                trainer.advance(step, 1)
                if kind == "pinned":
                    _restore_norms(weights, initial_norms)
            mean_squared_norm = float(np.square(weights[1]).sum(axis=1).mean())
            yield Finding(logged_step, "self-tuning", condition, "effective-rate", settings.lr / mean_squared_norm)
        yield Finding(steps, "self-tuning", condition, "accuracy", trainer.measure(steps).accuracy)


def _restore_norms(weights: list[np.ndarray], norms: list[np.ndarray]) -> None:
    """Scale each unit's weights, in place, back to its norm."""
    for weight, wanted in zip(weights, norms, strict=True):
        current = np.sqrt(np.einsum("ui,ui->u", weight, weight))
        weight *= (wanted / current)[:, None]


def soft_rank(outputs: Tensor) -> float:
    """Return sum(s^2)^2 / sum(s^4) of the singular values s. It is k for k equally strong directions."""
    squares = torch.linalg.svdvals(outputs.double()).square()
    return float(squares.sum().square() / squares.square().sum())


@torch.no_grad()
def rank(digits: Digits, network: str, seed: int, _steps: int) -> Iterator[Finding]:
    """Measure the soft rank of each layer's output in a deep, untrained network.

    `network` is no-bn or bn, and after an @ the activation. The images are one batch, and are not centred.
    """
    kind, activation = network.split("@")
    shape = {"depth": RANK_DEPTH, "activation": activation, "init_std": math.sqrt(2 / HIDDEN_UNITS)}
    settings = MnistSettings(preset="plain", bn=kind == "bn", seed=seed, **shape)
    state = initial_state(settings, digits.train.pixels, digits.outputs)
    untrained = build_network(settings, state).train()
    outputs, _ = as_tensors(digits.train[:_RANK_IMAGES])
    for name, layer in untrained.named_children():
        outputs = layer(outputs)
        if name.startswith("nonlinearity"):
            quantity = name.replace("nonlinearity", "layer-")
            yield Finding(0, "rank", f"{network} seed={seed}", quantity, soft_rank(outputs))


def gradient_change(network: nn.Module, images: Tensor, labels: Tensor, lr: float) -> tuple[float, float]:
    """Return the loss, and how far its gradient on this batch moves over one step, divided by the step's length."""
    network = copy.deepcopy(network).train().double()
    parameters = list(network.parameters())

    def loss_and_gradient() -> tuple[float, Tensor]:
        loss = F.cross_entropy(network(images.double()), labels)
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, parameters))

    loss, before = loss_and_gradient()
    updated = parameters_to_vector(parameters).detach() - lr * before
    vector_to_parameters(updated, parameters)
    _, after = loss_and_gradient()
    step_length = lr * before.norm()
    return loss, float((after - before).norm() / step_length)


def smoothness(digits: Digits, network: str, seed: int, steps: int) -> Iterator[Finding]:
    """Measure `gradient_change` during training, as means over batches."""
    condition = f"{network} seed={seed}"
    for step, snapshot, batches, lr in _during_training(digits, network, seed, steps, _SMOOTHNESS_EVERY):
        by_batch = [gradient_change(snapshot, images, labels, lr) for images, labels in batches]
        loss, change = np.mean(by_batch, axis=0).tolist()
        yield Finding(step, "smoothness", condition, "loss", loss)
        yield Finding(step, "smoothness", condition, "change", change)


_SELF_TUNING_KINDS = (*MNIST_PAIR, "pinned", "decayed")
_SELF_TUNING_NETWORKS = [f"{kind}@{rate}" for kind, rate in itertools.product(_SELF_TUNING_KINDS, RATES_TRIED)]
_RANK_NETWORKS = ["no-bn@relu", "no-bn@sigmoid", "bn@relu", "bn@sigmoid"]


MEASURES: dict[str, Measure] = {
    "gradient-shift": OwnNetworks(gradient_shift, networks=MNIST_PAIR, steps=10_000),
    "self-tuning": OwnNetworks(self_tuning, networks=_SELF_TUNING_NETWORKS, steps=5000),
    "rank": OwnNetworks(rank, networks=_RANK_NETWORKS, steps=0),
    "smoothness": OwnNetworks(smoothness, networks=MNIST_PAIR, steps=10_000),
}
