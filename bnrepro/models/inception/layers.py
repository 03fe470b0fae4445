"""The layers of Figure 5 that torch lacks, or has only in a slow form."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.models.inception.architecture import DEPTH_MULTIPLIER


def layout_for(device: torch.device) -> torch.memory_format:
    """Return the memory format for maps and weights on this device.

    Channels-last is quicker, but on MPS it breaks BN's and pooling's backward (pytorch#175189 and #175190).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


class AveragePool(nn.AvgPool2d):
    """The mean of the part of each 3x3 window that lies inside the map.

    The zeros are added first, because CUDA's own padding gives channels-last maps a wrong gradient (pytorch#188344).
    """

    def __init__(self, stride: int) -> None:
        super().__init__(3, stride)

    def forward(self, x: Tensor) -> Tensor:
        padding = (1, 1, 1, 1)
        ones = x.new_ones(1, 1, *x.shape[2:], dtype=torch.promote_types(x.dtype, torch.float32))
        share_inside = super().forward(F.pad(ones, padding))
        mean_with_zeros = super().forward(F.pad(x, padding))
        return (mean_with_zeros / share_inside).to(x.dtype)


class SeparableConv(nn.Module):
    """A depthwise 7x7 convolution of stride 2, then a 1x1.

    Nothing comes between the two, so they run as one dense convolution with the product of their weights.
    That is the same function with the same gradients, and libraries run it several times faster.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        hidden = inputs * DEPTH_MULTIPLIER
        self.depthwise = nn.Conv2d(inputs, hidden, 7, stride=2, padding=3, groups=inputs, bias=False)
        self.pointwise = nn.Conv2d(hidden, outputs, 1, bias=bias)

    def dense_weight(self) -> Tensor:
        """Return the weight of the one 7x7 convolution that does what the two do."""
        depthwise = self.depthwise.weight.reshape(-1, DEPTH_MULTIPLIER, 7, 7)
        pointwise = self.pointwise.weight.reshape(-1, len(depthwise), DEPTH_MULTIPLIER)
        dense = torch.einsum("oim,imhw->oihw", pointwise, depthwise)
        return dense.contiguous(memory_format=layout_for(dense.device))

    def forward(self, x: Tensor) -> Tensor:
        if _has_hooks(self.depthwise, self.pointwise):
            return self.pointwise(self.depthwise(x))
        return F.conv2d(x, self.dense_weight(), self.pointwise.bias, stride=2, padding=3)


class LocalResponseNorm(nn.Module):
    """x / (1 + alpha/5 * sum of x^2 over five neighbouring channels)^0.75, as in Caffe's GoogLeNet.

    The sums are one product with a banded matrix, which is far quicker than torch's pooling over channels.
    """

    SIZE = 5
    band: Tensor

    def __init__(self, channels: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        distance = (torch.arange(channels)[:, None] - torch.arange(channels)).abs()
        band = torch.where(distance <= self.SIZE // 2, alpha / self.SIZE, 0.0)
        self.register_buffer("band", band[:, :, None, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weighted_squares = F.conv2d(x * x, self.band).to(self.band.dtype)
        inverse_root = torch.rsqrt(1 + weighted_squares)
        return (x * (inverse_root * inverse_root.sqrt())).to(x.dtype)


class Branches(nn.Module):
    """An Inception module: branches that read one input, with their outputs concatenated."""

    def __init__(self, **branches: nn.Sequential) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)

    def branches(self) -> list[nn.Sequential]:
        """Return the branches, in the order of their channels in the output."""
        return [branch for branch in self.children() if isinstance(branch, nn.Sequential)]

    def forward(self, x: Tensor) -> Tensor:
        branches = [list(branch) for branch in self.branches()]
        # The 1x1 convolutions that open the branches share their input, so they run as one.
        openers = [layers[0] for layers in branches if isinstance(layers[0], nn.Conv2d)]
        opened = iter(_convolve_together(x, openers))
        outputs = []
        for first, *rest in branches:
            y = next(opened) if isinstance(first, nn.Conv2d) else first(x)
            for layer in rest:
                y = layer(y)
            outputs.append(y)
        return torch.cat(outputs, dim=1)


def _has_hooks(*layers: nn.Module) -> bool:
    """Return whether any hook watches these layers. They must then run on their own, or they would bypass it."""
    for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        on_all_modules = getattr(nn.modules.module, f"_global{kind}")
        if on_all_modules or any(getattr(layer, kind) for layer in layers):
            return True
    return False


def _convolve_together(x: Tensor, convolutions: list[nn.Conv2d]) -> list[Tensor]:
    """Return each 1x1 convolution's output. They run as one wide convolution, unless they have hooks."""
    if _has_hooks(*convolutions):
        return [layer(x) for layer in convolutions]
    sizes = [layer.out_channels for layer in convolutions]
    weight = torch.cat([layer.weight for layer in convolutions])
    bias = None
    if any(layer.bias is not None for layer in convolutions):
        biases = [weight.new_zeros(layer.out_channels) if layer.bias is None else layer.bias for layer in convolutions]
        bias = torch.cat(biases)
    parts = F.conv2d(x, weight, bias).split(sizes, dim=1)
    return [part.clone(memory_format=layout_for(x.device)) for part in parts]
