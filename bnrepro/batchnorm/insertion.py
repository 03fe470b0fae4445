"""Put BN into a network (Algorithm 2, steps 1 to 5, placed as in section 3.2)."""

from typing import Any

from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import Notices
from bnrepro.batchnorm.graph.copies import Model, copy_of, finish_lazy_layers
from bnrepro.batchnorm.graph.kinds import output_features
from bnrepro.batchnorm.graph.sites import Sites
from bnrepro.batchnorm.layers import BatchNorm, ConvBatchNorm, LinearBatchNorm, Weighted


class Normalized(nn.Module):
    """A layer and then its BN, under the layer's name. Attributes such as `weight` are still the layer's."""

    def __init__(self, layer: nn.Module, bn: nn.Module) -> None:
        super().__init__()
        self.layer, self.bn, self.training = layer, bn, layer.training

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.layer(x))

    def __getattr__(self, name: str) -> Any:
        if name in ("layer", "bn") or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.layer, name)


def insert_batch_norm(model: Model, eps: float = 1e-5, momentum: float = 0.1) -> Model:
    """A copy of the model, of its class, in which each g(Wu + b) has become g(BN(Wu)).

    That is wherever a nonlinearity, as a layer or a function, follows a linear layer or a convolution. The bias
    goes, since beta does its work. In an nn.Sequential the BN takes the name of the layer before it, with "_bn"
    added, and layers that are named by position are numbered anew. Elsewhere the layer becomes a `Normalized`.
    An output sigmoid or tanh gets no BN. One warning names the layers that lead to a nonlinearity and got none.

    `eps` and `momentum` are the new layers'. Raises ValueError if the model cannot be copied.
    """
    model = copy_of(model)
    finish_lazy_layers(model)
    notices, sites = Notices(model), Sites(model)

    def bn_after(layer: Weighted) -> BatchNorm:
        linear, weight = isinstance(layer, nn.Linear), next(layer.parameters())
        bn = (LinearBatchNorm if linear else ConvBatchNorm)(output_features(layer), eps, momentum, features_last=linear)
        return bn.to(weight.device, weight.dtype).train(layer.training)

    wrappers: dict[nn.Module, nn.Module] = {layer: Normalized(layer, bn_after(layer)) for layer in sites.in_graphs}
    for layer in (*wrappers, *sites.only_in_sequences):
        if "bias" in layer._parameters:
            layer.register_parameter("bias", None)
    for sequence, names in sites.in_sequences.items():
        _insert_after(sequence, {name: bn_after(getattr(sequence, name)) for name in names})

    for layer, reason in sites.passed_over.items():
        notices.about(layer, f"No BN, since {reason}")
    if sites.passed_over:
        sites.wiring.name_the_unreadable(notices)
    if not (wrappers or sites.in_sequences):
        notices.add("No BN was inserted: that takes a linear layer or a convolution, and then a nonlinearity.")
    notices.warn()
    return copy_of(model, wrappers) if wrappers else model


def _insert_after(sequence: nn.Module, bns: dict[str, BatchNorm]) -> None:
    layers: list[tuple[str, nn.Module | None]] = []
    for name, layer in sequence._modules.items():
        layers.append((name, layer))
        if name in bns:
            taken = f"{name}_bn" in sequence._modules
            layers.append((f"{name}_inserted_bn" if taken else f"{name}_bn", bns[name]))
    by_position = all(name.isdigit() for name in sequence._modules)
    sequence._modules = {str(place) if by_position else name: layer for place, (name, layer) in enumerate(layers)}
