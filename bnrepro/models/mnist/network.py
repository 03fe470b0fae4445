"""The network of section 4.1 in torch, at any depth and with any normalization."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from bnrepro.batchnorm import LinearBatchNorm
from bnrepro.data.digits.images import BinaryImages
from bnrepro.models.mnist.settings import MnistSettings, papers_name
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
    """Build the network with these weights, which come from `initial_state` or from either engine's checkpoint.

    `readable_bn` takes the BN of batchnorm/ in place of torch's, which computes the same more quickly.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    fan_in = state["linear1.weight"].shape[1]
    for number in range(1, settings.depth + 1):
        layers[f"linear{number}"] = nn.Linear(fan_in, settings.width, bias=settings.has_bias)
        if settings.norm != "none" and settings.placement == "before":
            layers[settings.norm_name(number)] = _make_hidden_norm(settings, readable_bn)
        if settings.noise:
            layers[f"noise{number}"] = Perturbation()
        layers[f"nonlinearity{number}"] = NONLINEARITIES[settings.activation]()
        if settings.placement == "after":
            layers[settings.norm_name(number)] = _make_hidden_norm(settings, readable_bn)
        if settings.dropout:
            layers[f"dropout{number}"] = Perturbation()
        fan_in = settings.width
    output_layer = f"linear{settings.depth + 1}"
    classes = len(state[f"{output_layer}.bias"])
    layers[output_layer] = nn.Linear(fan_in, classes)

    network = nn.Sequential(layers)
    for name, tensor in checkpoint_tensors(network).items():
        if name in state:
            tensor.copy_(torch.tensor(state[name]))
    return network


def _make_hidden_norm(settings: MnistSettings, readable_bn: bool) -> nn.Module:
    if readable_bn and settings.bn and settings.affine:
        return LinearBatchNorm(settings.width)
    return make_norm(settings.norm, settings.width, affine=settings.affine)


def checkpoint_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the network's own tensors, not copies, under a checkpoint's names."""
    tensors = {}
    for name, tensor in network.state_dict().items():
        if name.endswith("_bn.num_batches_tracked"):
            continue
        tensors[papers_name(name)] = tensor
    return tensors


def layers_named(network: nn.Sequential, kind: str) -> list[nn.Module]:
    """Return the `linear`, `noise`, `nonlinearity` or `dropout` layers, in order."""
    return [layer for name, layer in network.named_children() if name.removeprefix(kind).isdigit()]


def as_tensors(images: BinaryImages) -> tuple[Tensor, Tensor]:
    """Return the pixels, as floats of [image, pixel], and the labels."""
    pixels = torch.from_numpy(images.unpacked()).float()
    labels = torch.tensor(images.labels, dtype=torch.long)
    return pixels, labels
