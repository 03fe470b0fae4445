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
    """Return zeros of [position, channel, example], for a map of side x side positions."""
    # The spare channel stops positions a power of two apart from sharing cache sets.
    return aligned_zeros(side * side, channels + 1, BATCH)[:, :channels]


@dataclass
class Map:
    """A feature map and the loss's gradient to it."""

    side: int
    values: np.ndarray
    gradient: np.ndarray

    @classmethod
    def zeros(cls, side: int, channels: int) -> "Map":
        """Return a new map whose values and gradient are zero."""
        return cls(side, zero_map(side, channels), zero_map(side, channels))

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    def part(self, first: int, count: int) -> "Map":
        """Return `count` of the channels from `first` on, in the same memory."""
        channels = slice(first, first + count)
        return Map(self.side, self.values[:, channels], self.gradient[:, channels])


def array_of(tensor: Tensor | None) -> np.ndarray:
    """Return the tensor as an array, in the same memory."""
    assert tensor is not None
    return tensor.detach().numpy()


def gradient_of(parameter: Tensor) -> np.ndarray:
    """Return the parameter's gradient as an array, in the same memory. A missing gradient starts at zero."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return array_of(parameter.grad)


class Stage:
    """One layer of the fused engine, which reads the map x and writes the map y."""

    x: Map
    y: Map
    accumulates = False  # whether a later stage reads x too, and so has already set its gradient

    def forward(self, training: bool) -> None:
        """Set y's values."""
        raise NotImplementedError

    def backward(self) -> None:
        """Set the parameters' gradients, and x's. If the stage `accumulates`, add to x's instead."""
        raise NotImplementedError


class Groups(NamedTuple):
    """Pairs of numbers in groups: group k is `pairs[starts[k]:starts[k + 1]]`."""

    starts: np.ndarray
    pairs: np.ndarray


class Windows(NamedTuple):
    """Every (output position, input position, tap of the kernel) that lies inside the map, grouped in three ways."""

    output_side: int
    by_output: Groups  # of (input, tap)
    by_input: Groups  # of (output, tap)
    by_tap: Groups  # of (output, input)


def _group(links: np.ndarray, column: int, groups: int) -> Groups:
    """Group the links by their number in one column. The other two columns make the pairs."""
    ordered = links[np.argsort(links[:, column], kind="stable")]
    starts = np.searchsorted(ordered[:, column], np.arange(groups + 1))
    pairs = np.delete(ordered, column, axis=1)
    # Unsigned, so that Numba does not test each index for wrapping round.
    return Groups(starts.astype(np.uint32), pairs.astype(np.uint32, order="C"))


def _windows_from_links(output_side: int, links: np.ndarray, taps_in_kernel: int) -> Windows:
    """Group `links`, which has a row of (output position, input position, tap) for each product."""
    return Windows(
        output_side,
        by_output=_group(links, column=0, groups=output_side**2),
        by_input=_group(links, column=1, groups=links[:, 1].max() + 1),
        by_tap=_group(links, column=2, groups=taps_in_kernel),
    )


@cache
def windows(side: int, size: int, stride: int, padding: int) -> Windows:
    """Return the windows of a size x size kernel on a side x side map."""
    output_side = (side + 2 * padding - size) // stride + 1
    row, column, tap_row, tap_column = np.indices((output_side, output_side, size, size)).reshape(4, -1)
    input_row = row * stride + tap_row - padding
    input_column = column * stride + tap_column - padding
    inside = (input_row >= 0) & (input_row < side) & (input_column >= 0) & (input_column < side)

    output_position = row * output_side + column
    input_position = input_row * side + input_column
    tap = tap_row * size + tap_column
    links = np.stack([output_position, input_position, tap], axis=1)
    return _windows_from_links(output_side, links[inside], taps_in_kernel=size * size)


def row_windows(side: int, size: int, stride: int, pitch: int) -> Windows:
    """Return windows in which a row of the kernel is one tap, on a map whose padded rows are `pitch` pixels long.

    Windows start only at every `stride`-th pixel, and the inputs are counted in those.
    """
    output_side = (side - 1) // stride + 1
    row, column, tap = np.indices((output_side, output_side, size)).reshape(3, -1)
    input_row = row * stride + tap - size // 2
    inside = (input_row >= 0) & (input_row < side)

    output_position = row * output_side + column
    input_position = input_row * pitch // stride + column
    links = np.stack([output_position, input_position, tap], axis=1)
    return _windows_from_links(output_side, links[inside], taps_in_kernel=size)
