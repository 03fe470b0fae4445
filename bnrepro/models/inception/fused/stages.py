"""Nonlinearities, pools and LRN as stages: the kernel calls that run each forward and backward between two maps."""

import torch
from torch import Tensor, nn

from bnrepro.models.inception.fused import nonlinearity, pooling
from bnrepro.models.inception.fused.maps import Map, Stage, array_of, gradient_of, windows, zero_map
from bnrepro.models.inception.layers import LocalResponseNorm
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.simd.vector import LANES


class Nonlinearity(Stage):
    """g(BN(x)) given a BN layer, or g(x + b) given a bias."""

    def __init__(self, x: Map, before: nn.BatchNorm2d | Tensor, relu: bool) -> None:
        # The backward kernels work in place, so x and y share one gradient.
        self.x, self.y = x, Map(x.side, zero_map(x.side, x.channels), x.gradient)
        self.relu = relu
        self.moments, self.sums = aligned_zeros(3, x.channels), aligned_zeros(2, x.channels, LANES)
        self.moments[nonlinearity.INVERSE_STD] = 1
        self.bn = before if isinstance(before, nn.BatchNorm2d) else None
        gamma, shift = (torch.ones(x.channels), before) if isinstance(before, Tensor) else before.parameters()
        self.gamma, self.d_gamma = array_of(gamma), gradient_of(gamma)
        self.shift, self.d_shift = array_of(shift), gradient_of(shift)
        if self.bn:
            self.running = array_of(self.bn.running_mean), array_of(self.bn.running_var)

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
        self.inverse_root = zero_map(x.side, x.channels)
        self.window = layer.SIZE // 2, layer.alpha / layer.SIZE

    def forward(self, training: bool) -> None:
        pooling.response_norm(self.y.values, self.inverse_root, self.x.values, *self.window)

    def backward(self) -> None:
        x = self.x
        pooling.response_norm_backward(x.gradient, self.y.gradient, x.values, self.inverse_root, *self.window)
