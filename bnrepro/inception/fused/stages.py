"""Each torch layer as a stage: the kernel calls that run it forward and backward between two maps."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn

from bnrepro.inception.fused import BATCH, convolution, nonlinearity, packing, pooling
from bnrepro.inception.fused.windows import row_windows, windows
from bnrepro.inception.layers import LocalResponseNorm, SeparableConv
from bnrepro.simd.jit import aligned_zeros
from bnrepro.simd.vector import LANES


def _zero_map(side: int, channels: int, lanes: int = BATCH) -> np.ndarray:
    # The spare channel stops positions a power of two apart from sharing cache sets.
    # The spare position gives 1x1 maps the same Numba type.
    return aligned_zeros(max(side * side, 2), channels + 1, lanes)[: side * side, :channels]


@dataclass
class Map:
    """A feature map and the loss's gradient to it."""

    side: int
    values: np.ndarray
    gradient: np.ndarray

    @classmethod
    def zeros(cls, side: int, channels: int) -> "Map":
        return cls(side, _zero_map(side, channels), _zero_map(side, channels))

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    def part(self, first: int, count: int) -> "Map":
        return Map(self.side, self.values[:, first : first + count], self.gradient[:, first : first + count])


class PackedMaps(dict[tuple[int, int, str], tuple[np.ndarray, np.ndarray]]):
    """Room for a map packed by channel and by example. Stages share it, so that it stays in the cache."""

    def __missing__(self, key: tuple[int, int, str]) -> tuple[np.ndarray, np.ndarray]:
        side, channels, _role = key
        self[key] = _zero_map(side, channels // 2), _zero_map(side, channels, BATCH // 2)
        return self[key]


def _array(tensor: Tensor | None) -> np.ndarray:
    assert tensor is not None
    return tensor.detach().numpy()


def _gradient(parameter: Tensor) -> np.ndarray:
    parameter.grad = torch.zeros_like(parameter)
    return _array(parameter.grad)


def _by_tap(weight: np.ndarray) -> np.ndarray:
    """A channels-last weight as [output, tap, input], in the same memory."""
    return np.reshape(weight.transpose(0, 2, 3, 1), (len(weight), -1, weight.shape[1]), copy=False)


class Stage:
    """`backward` sets x's gradient, or adds to it if a later stage reads x too and so has set it."""

    x: Map
    y: Map
    accumulates = False

    def forward(self, training: bool) -> None:
        raise NotImplementedError

    def backward(self) -> None:
        raise NotImplementedError


class Convolution(Stage):
    """Without the bias, which the `Nonlinearity` after it adds."""

    def __init__(self, x: Map, weight: Tensor, stride: int) -> None:
        self.windows = windows(x.side, weight.shape[-1], stride)
        self.x, self.y = x, Map.zeros(self.windows.output_side, len(weight))
        self.weight, self.d_weight = _by_tap(_array(weight)), _by_tap(_gradient(weight))

    def forward(self, training: bool) -> None:
        convolution.convolve(self.y.values, self.x.values, self.weight, *self.windows.by_output, False, None)

    def backward(self) -> None:
        self.d_weight.fill(0)
        convolution.weight_gradient(self.d_weight, self.y.gradient, self.x.values, *self.windows.by_tap, None)
        convolution.convolve(
            self.x.gradient, self.y.gradient, self.weight.T, *self.windows.by_input, self.accumulates, None
        )


class Bf16Convolution(Convolution):
    """The same with factors rounded to bf16, two to a lane. Sums, and everything that is stored, stay fp32."""

    def __init__(self, x: Map, weight: Tensor, stride: int, room: PackedMaps) -> None:
        super().__init__(x, weight, stride)
        outputs, taps, inputs = self.weight.shape
        self.weight_by_input = aligned_zeros(outputs, taps, inputs // 2)
        self.weight_by_output = aligned_zeros(outputs // 2, taps, inputs)
        self.neighbours = [each.view(np.uint32).reshape(-1) for each in (self.weight_by_input, self.weight)]
        self.rows = [each.view(np.uint32).reshape(len(each), -1) for each in (self.weight_by_output, self.weight)]
        self.x_by_channel, self.x_by_example = room[x.side, inputs, "input"]
        self.g_by_channel, self.g_by_example = room[self.y.side, outputs, "gradient"]

    def forward(self, training: bool) -> None:
        packing.pack_neighbours(*self.neighbours)
        packing.pack_channels(self.x_by_channel, self.x.values)
        convolution.convolve(
            self.y.values, self.x_by_channel, self.weight_by_input, *self.windows.by_output, False, True
        )

    def backward(self) -> None:
        packing.pack_examples(self.x_by_example, self.x.values)
        packing.pack_examples(self.g_by_example, self.y.gradient)
        self.d_weight.fill(0)
        convolution.weight_gradient(self.d_weight, self.g_by_example, self.x_by_example, *self.windows.by_tap, True)
        packing.pack_rows(*self.rows)
        packing.pack_channels(self.g_by_channel, self.y.gradient)
        convolution.convolve(
            self.x.gradient, self.g_by_channel, self.weight_by_output.T, *self.windows.by_input, self.accumulates, True
        )


class FirstConvolution(Stage):
    """The separable one. Autograd takes the dense weight's gradient back to its two factors.

    Three input channels make too short an inner loop. So the image is padded at its sides, and a whole row of
    the window, 7 pixels of 3 colours that lie together in memory, is one tap with 21 channels.
    """

    def __init__(self, side: int, layer: SeparableConv) -> None:
        self.layer = layer
        padded = aligned_zeros(side + 1, side + 6, 3, BATCH)  # the last row is for tiles that overhang
        self.image = padded[:side, 3:-3]
        self.rows = as_strided(padded, (side * (side + 6), 21, BATCH), padded.strides[1:])
        self.windows = row_windows(side, size=7, stride=2)
        self.y = Map.zeros(self.windows.output_side, layer.pointwise.out_channels)

    def forward(self, training: bool) -> None:
        self.weight = self.layer.dense_weight().permute(0, 2, 3, 1).flatten(2)
        convolution.convolve(self.y.values, self.rows, _array(self.weight), *self.windows.by_output, False, None)

    def backward(self) -> None:
        d_weight = torch.zeros_like(self.weight)
        convolution.weight_gradient(_array(d_weight), self.y.gradient, self.rows, *self.windows.by_tap, None)
        self.layer.depthwise.weight.grad = self.layer.pointwise.weight.grad = None
        self.weight.backward(d_weight)


class Nonlinearity(Stage):
    """g(BN(x)) given a BN layer, or g(x + b) given a bias."""

    def __init__(self, x: Map, before: nn.BatchNorm2d | Tensor, relu: bool) -> None:
        # The backward kernels work in place, so x and y share one gradient.
        self.x, self.y = x, Map(x.side, _zero_map(x.side, x.channels), x.gradient)
        self.relu = relu
        self.moments, self.sums = aligned_zeros(3, x.channels), aligned_zeros(2, x.channels, LANES)
        self.moments[nonlinearity.INVERSE_STD] = 1
        self.bn = before if isinstance(before, nn.BatchNorm2d) else None
        gamma, shift = (torch.ones(x.channels), before) if isinstance(before, Tensor) else before.parameters()
        self.gamma, self.d_gamma = _array(gamma), _gradient(gamma)
        self.shift, self.d_shift = _array(shift), _gradient(shift)
        if self.bn:
            self.running = _array(self.bn.running_mean), _array(self.bn.running_var)

    def forward(self, training: bool) -> None:
        if self.bn and training:
            nonlinearity.take_batch_statistics(
                self.x.values, self.moments, self.sums, *self.running, self.bn.momentum, self.bn.eps
            )
        elif self.bn:
            nonlinearity.take_stored_statistics(self.moments, *self.running, self.bn.eps)
        nonlinearity.activate(self.y.values, self.x.values, self.moments, self.gamma, self.shift, self.relu)

    def backward(self) -> None:
        g, z = self.y.gradient, self.x.values
        nonlinearity.sum_gradients(self.d_gamma, self.d_shift, g, z, self.moments, self.shift, self.sums, self.relu)
        if self.bn:
            nonlinearity.through_statistics(g, z, self.moments, self.d_gamma, self.d_shift)


class Pool(Stage):
    def __init__(self, x: Map, layer: nn.MaxPool2d | nn.AvgPool2d) -> None:
        pooled = windows(x.side, layer.kernel_size, layer.stride)
        self.x, self.y = x, Map.zeros(pooled.output_side, x.channels)
        self.windows = pooled.by_output
        self.takes_maximum = isinstance(layer, nn.MaxPool2d)

    def forward(self, training: bool) -> None:
        pool = pooling.max_pool if self.takes_maximum else pooling.average_pool
        pool(self.y.values, self.x.values, *self.windows)

    def backward(self) -> None:
        x, y = self.x, self.y
        if not self.accumulates:
            x.gradient.fill(0)
        if self.takes_maximum:
            pooling.max_pool_backward(x.gradient, y.gradient, x.values, y.values, *self.windows)
        else:
            pooling.average_pool_backward(x.gradient, y.gradient, *self.windows)


class ResponseNorm(Stage):
    def __init__(self, x: Map, layer: LocalResponseNorm) -> None:
        self.x, self.y = x, Map.zeros(x.side, x.channels)
        self.inverse_root = _zero_map(x.side, x.channels)
        self.window = layer.SIZE // 2, layer.ALPHA / layer.SIZE

    def forward(self, training: bool) -> None:
        pooling.response_norm(self.y.values, self.inverse_root, self.x.values, *self.window)

    def backward(self) -> None:
        x = self.x
        pooling.response_norm_backward(x.gradient, self.y.gradient, x.values, self.inverse_root, *self.window)
