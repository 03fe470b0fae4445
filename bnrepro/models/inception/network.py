"""The network of Figure 5, built from its table."""

import math
from collections import OrderedDict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.batchnorm.layers import PerActivationBatchNorm
from bnrepro.data.randomness import Purpose, torch_seed
from bnrepro.models.inception.architecture import (
    MODULES,
    STEM_CHANNELS,
    TOWER_FILTERS,
    TOWER_LOSS_WEIGHT,
    TOWER_READS,
    TOWER_UNITS,
    ModuleRow,
    scaled,
    tower_pool,
)
from bnrepro.models.inception.layers import AveragePool, Branches, LocalResponseNorm, SeparableConv, layout_for
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.norms.layers import make_norm
from bnrepro.settings import is_other_norm
from bnrepro.torch_state import borrowed_generators


class Inception(nn.Module):
    """The body of Figure 5, and its classifier. The side tower only helps to train them: see `TrainingLoss`."""

    def __init__(self, body: nn.Sequential, head: nn.Sequential, side_tower: nn.Sequential | None) -> None:
        super().__init__()
        self.body = body
        self.head = head
        self.side_tower = side_tower

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


class TrainingLoss(nn.Module):
    """What training minimises. It is a module so that DistributedDataParallel can wrap it."""

    def __init__(self, network: Inception) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whole loss, and the main classifier's part of it, which is the one that is logged."""
        x = images
        tower_loss: Tensor | float = 0.0
        for name, module in self.network.body.named_children():
            x = module(x)
            if name == TOWER_READS and self.network.side_tower is not None:
                tower_loss = F.cross_entropy(self.network.side_tower(x).float(), labels)
        main_loss = F.cross_entropy(self.network.head(x).float(), labels)
        return main_loss + TOWER_LOSS_WEIGHT * tower_loss, main_loss.detach()


@borrowed_generators()
def build_network(settings: InceptionSettings, classes: int) -> Inception:
    """Build the network with its seed's initial weights, which are the same with or without BN or the side tower."""
    torch.default_generator.manual_seed(torch_seed(Purpose.LAYERS, settings.seed))  # for a user's own layer
    stem, channels = _stem(settings)
    body: OrderedDict[str, nn.Module] = OrderedDict(stem=stem)
    output_channels = {}
    for row in MODULES:
        body[row.name], channels = _module(settings, row, channels)
        output_channels[row.name] = channels
    head = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(settings.dropout), nn.Linear(channels, classes)
    )
    side_tower = _side_tower(settings, output_channels[TOWER_READS], classes) if settings.side_tower else None
    network = Inception(nn.Sequential(body), head, side_tower)
    _initialize(network, settings)
    return network.to(memory_format=torch.channels_last)


def move_to_device(network: Inception, device: torch.device) -> Inception:
    """Move the network to the device, in the layout that suits it, and return it."""
    return network.to(device, memory_format=layout_for(device))  # type: ignore[call-overload]


def count_parameters(network: nn.Module) -> int:
    """Return how many numbers the network learns."""
    return sum(parameter.numel() for parameter in network.parameters())


def weighted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Conv2d | nn.Linear]]:
    """Yield the convolutions and linear layers with their names, but none inside a user's normalization."""
    for name, layer in module.named_children():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            yield prefix + name, layer
        elif type(layer) in (nn.Sequential, Branches, SeparableConv):
            yield from weighted_layers(layer, f"{prefix}{name}.")


def _nonlinearity(settings: InceptionSettings, channels: int, last_hidden: bool = False) -> list[nn.Module]:
    """Return the layers of g(x), or of g(BN(x)) as in section 3.2."""
    g = nn.ReLU(inplace=not is_other_norm(settings.norm)) if settings.activation == "relu" else nn.Sigmoid()
    if settings.norm == "none":
        return [g]
    if last_hidden and settings.per_activation_bn:
        side = math.ceil(settings.image_size / 32)
        return [PerActivationBatchNorm((channels, side, side)), g]
    return [make_norm(settings.norm, channels, maps=True), g]


def _convolution(
    settings: InceptionSettings, inputs: int, outputs: int, size: int, stride: int = 1, last_hidden: bool = False
) -> list[nn.Module]:
    """Return a convolution, followed by its normalization and its nonlinearity."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=not settings.bn)
    return [layer, *_nonlinearity(settings, outputs, last_hidden)]


def _stem(settings: InceptionSettings) -> tuple[nn.Sequential, int]:
    """Return the layers below the first Inception module, and the channels of their output."""
    first, second, third = [scaled(channels, settings.width) for channels in STEM_CHANNELS]
    layers: list[nn.Module] = [SeparableConv(3, first, bias=not settings.bn)]
    layers += _nonlinearity(settings, first)
    layers.append(nn.MaxPool2d(3, stride=2, padding=1))
    if settings.lrn:
        layers.append(LocalResponseNorm(first, settings.lrn_alpha))
    layers += _convolution(settings, first, second, size=1)
    layers += _convolution(settings, second, third, size=3)
    if settings.lrn:
        layers.append(LocalResponseNorm(third, settings.lrn_alpha))
    layers.append(nn.MaxPool2d(3, stride=2, padding=1))
    return nn.Sequential(*layers), third


def _module(settings: InceptionSettings, row: ModuleRow, inputs: int) -> tuple[Branches, int]:
    """Return the Inception module of a row in Figure 5, and the channels of its output."""
    one = scaled(row.one, settings.width)
    three_reduce = scaled(row.three_reduce, settings.width)
    three = scaled(row.three, settings.width)
    double_reduce = scaled(row.double_reduce, settings.width)
    double = scaled(row.double, settings.width)
    projection = scaled(row.projection, settings.width)
    is_last = row is MODULES[-1]

    branches = {}
    if one:
        branches["one"] = nn.Sequential(*_convolution(settings, inputs, one, size=1, last_hidden=is_last))
    branches["three"] = nn.Sequential(
        *_convolution(settings, inputs, three_reduce, size=1),
        *_convolution(settings, three_reduce, three, size=3, stride=row.stride, last_hidden=is_last),
    )
    branches["two_threes"] = nn.Sequential(
        *_convolution(settings, inputs, double_reduce, size=1),
        *_convolution(settings, double_reduce, double, size=3),
        *_convolution(settings, double, double, size=3, stride=row.stride, last_hidden=is_last),
    )

    pool_layers = _convolution(settings, inputs, projection, size=1, last_hidden=is_last) if projection else []
    if row.pool == "max":
        pool_layers.insert(0, nn.MaxPool2d(3, row.stride, padding=1))
    else:
        # An average commutes with a 1x1 convolution, and has fewer channels to cover after it.
        pool_layers.insert(1, AveragePool(row.stride))
    branches["pool"] = nn.Sequential(*pool_layers)
    pool_channels = projection if projection else inputs
    return Branches(**branches), one + three + double + pool_channels


def _side_tower(settings: InceptionSettings, inputs: int, classes: int) -> nn.Sequential:
    """Return the auxiliary classifier, for a map with `inputs` channels."""
    pool = tower_pool(settings.image_size)
    filters = scaled(TOWER_FILTERS, settings.width)
    units = scaled(TOWER_UNITS, settings.width)
    return nn.Sequential(
        nn.AvgPool2d(pool.window, pool.stride),
        *_convolution(settings, inputs, filters, 1),
        nn.Flatten(),
        nn.Linear(filters * pool.output_side**2, units, bias=not settings.bn),
        nn.Unflatten(1, (units, 1, 1)),  # every normalization in Inception is given feature maps
        *_nonlinearity(settings, units),
        nn.Flatten(),
        nn.Linear(units, classes),
    )


@torch.no_grad()
def _initialize(network: nn.Module, settings: InceptionSettings) -> None:
    """Draw the weights from the seed, zero the biases, and give BN's beta its initial value."""
    generator = torch.Generator().manual_seed(settings.seed)
    for name, layer in weighted_layers(network):
        # Xavier is as Caffe defines it and its GoogLeNet uses it, 1 / fan-in. He et al. (2015) double that to
        # make up for a ReLU, and none follows the depthwise convolution.
        doubled = settings.init == "he" and not name.endswith("depthwise")
        fan_in = layer.weight[0].numel()
        variance = (2 if doubled else 1) / fan_in
        gain = settings.init_gain if isinstance(layer, nn.Conv2d) else 1
        bound = math.sqrt(3 * variance) * gain
        layer.weight.uniform_(-bound, bound, generator=generator)
        if layer.bias is not None:
            layer.bias.zero_()
    if settings.initial_beta:
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.bias.fill_(settings.initial_beta)
            elif isinstance(norm, PerActivationBatchNorm):
                norm.beta.fill_(settings.initial_beta)
