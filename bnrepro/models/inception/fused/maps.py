"""Feature maps as the kernels see them, the windows that read them, and what every stage between two maps has."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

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


class Groups(NamedTuple):
    """Pairs of numbers in groups: group k is `pairs[starts[k]:starts[k + 1]]`."""

    starts: np.ndarray
    pairs: np.ndarray


class Windows(NamedTuple):
    """Every (output position, input position, tap of the kernel) that lies inside the map, three ways."""

    output_side: int
    by_output: Groups  # of (input, tap)
    by_input: Groups  # of (output, tap)
    by_tap: Groups  # of (output, input)


def _group(links: np.ndarray, column: int, groups: int) -> Groups:
    ordered = links[np.argsort(links[:, column], kind="stable")]
    starts = np.searchsorted(ordered[:, column], np.arange(groups + 1))
    # Unsigned, so that Numba does not test each index for wrapping round.
    return Groups(starts.astype(np.uint32), np.delete(ordered, column, axis=1).astype(np.uint32, order="C"))


def _windows(output_side: int, links: np.ndarray, taps_in_kernel: int) -> Windows:
    """`links` has a row of (output, input, tap) for each product."""
    by_input = _group(links, 1, links[:, 1].max() + 1)
    return Windows(output_side, _group(links, 0, output_side**2), by_input, _group(links, 2, taps_in_kernel))


@cache
def windows(side: int, size: int, stride: int) -> Windows:
    """The windows of a size x size kernel, padded by half its size, on a side x side map."""
    output_side = (side - 1) // stride + 1
    row, column, tap_row, tap_column = np.indices((output_side, output_side, size, size)).reshape(4, -1)
    y, x = row * stride + tap_row - size // 2, column * stride + tap_column - size // 2
    inside = (y >= 0) & (y < side) & (x >= 0) & (x < side)
    links = row * output_side + column, y * side + x, tap_row * size + tap_column
    return _windows(output_side, np.stack(links, axis=1)[inside], taps_in_kernel=size * size)


def row_windows(side: int, size: int, stride: int, pitch: int) -> Windows:
    """The same with a row of the kernel as one tap, on a map whose padded rows are `pitch` pixels long.

    Windows start only at every `stride`-th pixel, and the inputs are counted in those.
    """
    output_side = (side - 1) // stride + 1
    row, column, tap = np.indices((output_side, output_side, size)).reshape(3, -1)
    y = row * stride + tap - size // 2
    inside = (y >= 0) & (y < side)
    links = row * output_side + column, y * pitch // stride + column, tap
    return _windows(output_side, np.stack(links, axis=1)[inside], taps_in_kernel=size)
