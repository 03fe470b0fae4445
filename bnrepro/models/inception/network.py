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
    """The network with its seed's initial weights, which are the same with and without BN, or the side tower."""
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


def moved(network: Inception, device: torch.device) -> Inception:
    return network.to(device, memory_format=layout_for(device))  # type: ignore[call-overload]


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def weighted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Conv2d | nn.Linear]]:
    """The convolutions and the linear layers, but none that a user's normalization has inside it."""
    for name, layer in module.named_children():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            yield prefix + name, layer
        elif type(layer) in (nn.Sequential, Branches, SeparableConv):
            yield from weighted_layers(layer, f"{prefix}{name}.")


def _nonlinearity(settings: InceptionSettings, channels: int, last_hidden: bool = False) -> list[nn.Module]:
    """g(x), or g(BN(x)) as in section 3.2."""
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
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=not settings.bn)
    return [layer, *_nonlinearity(settings, outputs, last_hidden)]


def _stem(settings: InceptionSettings) -> tuple[nn.Sequential, int]:
    first, second, third = (scaled(channels, settings.width) for channels in STEM_CHANNELS)
    stem = nn.Sequential(
        SeparableConv(3, first, bias=not settings.bn),
        *_nonlinearity(settings, first),
        nn.MaxPool2d(3, stride=2, padding=1),
        *([LocalResponseNorm(first, settings.lrn_alpha)] if settings.lrn else []),
        *_convolution(settings, first, second, 1),
        *_convolution(settings, second, third, 3),
        *([LocalResponseNorm(third, settings.lrn_alpha)] if settings.lrn else []),
        nn.MaxPool2d(3, stride=2, padding=1),
    )
    return stem, third


def _module(settings: InceptionSettings, row: ModuleRow, inputs: int) -> tuple[Branches, int]:
    one, three_reduce, three, double_reduce, double, projection = (
        scaled(channels, settings.width)
        for channels in (row.one, row.three_reduce, row.three, row.double_reduce, row.double, row.projection)
    )
    last = row is MODULES[-1]
    branches = {
        "one": _convolution(settings, inputs, one, 1, last_hidden=last) if one else [],
        "three": [
            *_convolution(settings, inputs, three_reduce, 1),
            *_convolution(settings, three_reduce, three, 3, row.stride, last),
        ],
        "two_threes": [
            *_convolution(settings, inputs, double_reduce, 1),
            *_convolution(settings, double_reduce, double, 3),
            *_convolution(settings, double, double, 3, row.stride, last),
        ],
        "pool": _convolution(settings, inputs, projection, 1, last_hidden=last) if projection else [],
    }
    if row.pool == "max":
        branches["pool"].insert(0, nn.MaxPool2d(3, row.stride, padding=1))
    else:
        # An average commutes with a 1x1 convolution, and has fewer channels to cover after it.
        branches["pool"].insert(1, AveragePool(row.stride))
    module = Branches(**{name: nn.Sequential(*layers) for name, layers in branches.items() if layers})
    return module, one + three + double + (projection or inputs)


def _side_tower(settings: InceptionSettings, inputs: int, classes: int) -> nn.Sequential:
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
    generator = torch.Generator().manual_seed(settings.seed)
    for name, layer in weighted_layers(network):
        # Xavier is as Caffe defines it and its GoogLeNet uses it, 1 / fan-in. He et al. (2015) double that to
        # make up for a ReLU, and none follows the depthwise convolution.
        doubled = settings.init == "he" and not name.endswith("depthwise")
        variance = (2 if doubled else 1) / layer.weight[0].numel()
        bound = math.sqrt(3 * variance) * (settings.init_gain if isinstance(layer, nn.Conv2d) else 1)
        layer.weight.uniform_(-bound, bound, generator=generator)
        if layer.bias is not None:
            layer.bias.zero_()
    if settings.initial_beta:
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.bias.fill_(settings.initial_beta)
            elif isinstance(norm, PerActivationBatchNorm):
                norm.beta.fill_(settings.initial_beta)
