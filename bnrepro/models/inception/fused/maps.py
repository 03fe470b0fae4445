"""Feature maps as the kernels see them, and what every stage between two maps has."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bnrepro.models.inception.fused import BATCH
from bnrepro.models.simd.jit import aligned_zeros


def zero_map(side: int, channels: int) -> np.ndarray:
    # The spare channel stops positions a power of two apart from sharing cache sets.
    # The spare position gives 1x1 maps the same Numba type.
    return aligned_zeros(max(side * side, 2), channels + 1, BATCH)[: side * side, :channels]


@dataclass
class Map:
    """A feature map and the loss's gradient to it."""

    side: int
    values: np.ndarray
    gradient: np.ndarray

    @classmethod
    def zeros(cls, side: int, channels: int) -> "Map":
        return cls(side, zero_map(side, channels), zero_map(side, channels))

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    def part(self, first: int, count: int) -> "Map":
        return Map(self.side, self.values[:, first : first + count], self.gradient[:, first : first + count])


def array_of(tensor: Tensor | None) -> np.ndarray:
    assert tensor is not None
    return tensor.detach().numpy()


def gradient_of(parameter: Tensor) -> np.ndarray:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return array_of(parameter.grad)


class Stage:
    """`backward` sets x's gradient, or adds to it if a later stage reads x too and so has set it."""

    x: Map
    y: Map
    accumulates = False

    def forward(self, training: bool) -> None:
        raise NotImplementedError

    def backward(self) -> None:
        raise NotImplementedError
