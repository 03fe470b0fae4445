"""Put BN into a network (Algorithm 2, steps 1 to 5, placed as in section 3.2)."""

from typing import Any

from torch import Tensor, nn

from bnrepro.batchnorm.layers import BatchNorm, ConvBatchNorm, LinearBatchNorm
from bnrepro.introspection.copies import Model, copy_of, finish_lazy_layers
from bnrepro.introspection.exceptions import Notices
from bnrepro.introspection.kinds import Weighted, output_features
from bnrepro.introspection.sites import Sites


class Normalized(nn.Module):
    """A layer and then its BN, under the layer's name. Attributes such as `weight` are still the layer's."""

    def __init__(self, layer: nn.Module, bn: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.bn = bn
        self.training = layer.training

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.layer(x))

    def __getattr__(self, name: str) -> Any:
        if name in ("layer", "bn") or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.layer, name)


def insert_batch_norm(model: Model, eps: float = 1e-5, momentum: float = 0.1) -> Model:
    """Return a copy of the model, of its class, in which each g(Wu + b) has become g(BN(Wu)).

    That is wherever a nonlinearity, as a layer or a function, follows a linear layer or a convolution. The bias
    goes, since beta does its work. In an nn.Sequential the BN takes the name of the layer before it, with "_bn"
    added, and layers that are named by position are numbered anew. Elsewhere the layer becomes a `Normalized`.
    An output sigmoid or tanh gets no BN. One warning names the layers that lead to a nonlinearity and got none.

    `eps` and `momentum` are the new layers'. Raises ValueError if the model cannot be copied.
    """
    model = copy_of(model)
    finish_lazy_layers(model)
    notices = Notices(model)
    sites = Sites(model)

    wrappers: dict[nn.Module, nn.Module] = {}
    for weighted in sites.in_graphs:
        wrappers[weighted] = Normalized(weighted, _batch_norm_for(weighted, eps, momentum))
    for layer in (*wrappers, *sites.only_in_sequences):
        if "bias" in layer._parameters:
            layer.register_parameter("bias", None)
    for sequence, names in sites.in_sequences.items():
        bns = {name: _batch_norm_for(getattr(sequence, name), eps, momentum) for name in names}
        _insert_after(sequence, bns)

    for layer, reason in sites.passed_over.items():
        notices.about(layer, f"No BN, since {reason}")
    if sites.passed_over:
        sites.wiring.name_the_unreadable(notices)
    if not (wrappers or sites.in_sequences):
        notices.add("No BN was inserted: that takes a linear layer or a convolution, and then a nonlinearity.")
    notices.warn()
    return copy_of(model, wrappers) if wrappers else model


def _batch_norm_for(layer: Weighted, eps: float, momentum: float) -> BatchNorm:
    """Make the BN that follows this layer, with the layer's device, dtype and mode."""
    features = output_features(layer)
    if isinstance(layer, nn.Linear):
        bn: BatchNorm = LinearBatchNorm(features, eps, momentum, features_last=True)
    else:
        bn = ConvBatchNorm(features, eps, momentum)
    weight = next(layer.parameters())
    return bn.to(weight.device, weight.dtype).train(layer.training)


def _insert_after(sequence: nn.Module, bns: dict[str, BatchNorm]) -> None:
    """Put each BN into the nn.Sequential, after the layer whose name is its key."""
    layers: list[tuple[str, nn.Module | None]] = []
    for name, layer in sequence._modules.items():
        layers.append((name, layer))
        if name in bns:
            bn_name = f"{name}_bn"
            if bn_name in sequence._modules:
                bn_name = f"{name}_inserted_bn"
            layers.append((bn_name, bns[name]))

    named_by_position = all(name.isdigit() for name in sequence._modules)
    if named_by_position:
        layers = [(str(position), layer) for position, (_, layer) in enumerate(layers)]
    sequence._modules = dict(layers)
