"""Every layer but the convolutions as a stage: the calls that run it forward and backward between two maps."""

import numpy as np
import torch
from torch import Tensor, nn

from bnrepro.models.inception.fused import BATCH, nonlinearity, pooling
from bnrepro.models.inception.fused.maps import Map, Stage, array_of, gradient_of, windows, zero_map
from bnrepro.models.inception.layers import AveragePool, LocalResponseNorm
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.simd.vector import LANES


class Nonlinearity(Stage):
    """g(BN(x)) given a BN layer, or g(x + b) given a bias."""

    def __init__(self, x: Map, before: nn.BatchNorm2d | Tensor, relu: bool) -> None:
        self.x = x
        # The backward kernels work in place, so x and y share one gradient.
        self.y = Map(x.side, zero_map(x.side, x.channels), x.gradient)
        self.relu = relu
        self.moments = aligned_zeros(3, x.channels)
        self.moments[nonlinearity.INVERSE_STD] = 1
        self.sums = aligned_zeros(2, x.channels, LANES)

        self.bn: nn.BatchNorm2d | None = None
        if isinstance(before, Tensor):  # a bias is a BN whose mean stays 0, and whose deviation and gamma stay 1
            gamma = torch.ones(x.channels)
            shift = before
        else:
            self.bn = before
            gamma = before.weight
            shift = before.bias
            self.running_mean = array_of(before.running_mean)
            self.running_var = array_of(before.running_var)
        self.gamma = array_of(gamma)
        self.d_gamma = gradient_of(gamma)
        self.shift = array_of(shift)
        self.d_shift = gradient_of(shift)

    def forward(self, training: bool) -> None:
        if self.bn and training:
            nonlinearity.take_batch_statistics(
                self.x.values,
                self.moments,
                self.sums,
                self.running_mean,
                self.running_var,
                self.bn.momentum,
                self.bn.eps,
            )
        elif self.bn:
            nonlinearity.take_stored_statistics(self.moments, self.running_mean, self.running_var, self.bn.eps)
        nonlinearity.activate(self.y.values, self.x.values, self.moments, self.gamma, self.shift, self.relu)

    def backward(self) -> None:
        gradient = self.y.gradient
        z = self.x.values
        nonlinearity.sum_gradients(
            self.d_gamma, self.d_shift, gradient, z, self.moments, self.shift, self.sums, self.relu
        )
        if self.bn:
            nonlinearity.through_statistics(gradient, z, self.moments, self.d_gamma, self.d_shift)


class Pool(Stage):
    """A max pool or an average pool."""

    def __init__(self, x: Map, layer: nn.MaxPool2d | nn.AvgPool2d | nn.AdaptiveAvgPool2d) -> None:
        if isinstance(layer, nn.AdaptiveAvgPool2d):  # the classifier's, over the whole map
            pooled = windows(x.side, x.side, stride=1, padding=0)
        elif isinstance(layer, AveragePool):  # it pads by itself, so torch's attribute is 0
            pooled = windows(x.side, layer.kernel_size, layer.stride, padding=1)
        else:
            pooled = windows(x.side, layer.kernel_size, layer.stride, layer.padding)
        self.x = x
        self.y = Map.zeros(pooled.output_side, x.channels)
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


class Flatten(Stage):
    """Turns a map into one of a single position, in torch's order: each channel's positions lie together."""

    def __init__(self, x: Map) -> None:
        self.x = x
        self.y = Map.zeros(1, x.channels * x.side**2)
        by_channel = (x.channels, x.side**2, BATCH)
        # y in x's shape, in the same memory.
        self.unflattened_values = np.reshape(self.y.values, by_channel, copy=False).swapaxes(0, 1)
        self.unflattened_gradient = np.reshape(self.y.gradient, by_channel, copy=False).swapaxes(0, 1)

    def forward(self, training: bool) -> None:
        self.unflattened_values[:] = self.x.values

    def backward(self) -> None:
        self.x.gradient[:] = self.unflattened_gradient


class ResponseNorm(Stage):
    """Local response normalization."""

    def __init__(self, x: Map, layer: LocalResponseNorm) -> None:
        self.x = x
        self.y = Map.zeros(x.side, x.channels)
        self.inverse_root = zero_map(x.side, x.channels)
        self.reach = layer.SIZE // 2
        self.weight = layer.alpha / layer.SIZE

    def forward(self, training: bool) -> None:
        pooling.response_norm(self.y.values, self.inverse_root, self.x.values, self.reach, self.weight)

    def backward(self) -> None:
        x = self.x
        pooling.response_norm_backward(
            x.gradient, self.y.gradient, x.values, self.inverse_root, self.reach, self.weight
        )
