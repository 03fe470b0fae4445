"""The network of section 4.1 in torch, at any depth and with any normalization."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from bnrepro.batchnorm import LinearBatchNorm
from bnrepro.data.digits.images import BinaryImages
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms.layers import make_norm
from bnrepro.models.trainer import State

NONLINEARITIES: dict[str, type[nn.Module]] = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


class Perturbation(nn.Module):
    """A step's noise or dropout. The engine draws it, so that both engines see the same."""

    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def build_network(settings: MnistSettings, state: State, readable_bn: bool = False) -> nn.Sequential:
    """The network that has these weights, from `initial_state` or from either engine's checkpoint.

    `readable_bn` takes the BN of batchnorm/ in place of torch's, which computes the same more quickly.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    inputs = state["linear1.weight"].shape[1]
    for n in range(1, settings.depth + 1):
        layers[f"linear{n}"] = nn.Linear(inputs, settings.width, bias=settings.has_bias)
        if settings.norm != "none" and settings.placement == "before":
            layers[f"linear{n}_{'bn' if settings.bn else 'norm'}"] = _norm(settings, readable_bn)
        if settings.noise:
            layers[f"noise{n}"] = Perturbation()
        layers[f"nonlinearity{n}"] = NONLINEARITIES[settings.activation]()
        if settings.placement == "after":
            layers[f"nonlinearity{n}_{'bn' if settings.bn else 'norm'}"] = _norm(settings, readable_bn)
        if settings.dropout:
            layers[f"dropout{n}"] = Perturbation()
        inputs = settings.width
    last = f"linear{settings.depth + 1}"
    layers[last] = nn.Linear(inputs, len(state[f"{last}.bias"]))

    network = nn.Sequential(layers)
    for name, tensor in checkpoint_tensors(network).items():
        if name in state:
            tensor.copy_(torch.tensor(state[name]))
    return network


def _norm(settings: MnistSettings, readable_bn: bool) -> nn.Module:
    if readable_bn and settings.bn and settings.affine:
        return LinearBatchNorm(settings.width)
    return make_norm(settings.norm, settings.width, affine=settings.affine)


def checkpoint_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The network's own tensors. BN's go by the paper's names, whichever layer computes it."""
    return {
        name.replace("_bn.weight", "_bn.gamma").replace("_bn.bias", "_bn.beta"): tensor
        for name, tensor in network.state_dict().items()
        if not name.endswith("_bn.num_batches_tracked")
    }


def layers_named(network: nn.Sequential, kind: str) -> list[nn.Module]:
    """The `linear`, `noise`, `nonlinearity` or `dropout` layers, in order."""
    return [layer for name, layer in network.named_children() if name.removeprefix(kind).isdigit()]


def as_tensors(images: BinaryImages) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(images.unpacked()).float(), torch.tensor(images.labels, dtype=torch.long)
