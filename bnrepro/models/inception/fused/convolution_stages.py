"""A convolution as a stage: in fp32, in bf16 on vectors, or in bf16 on matrix tiles."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from bnrepro.models.inception.fused import BATCH, convolution, packing, tiled
from bnrepro.models.inception.fused.maps import Map, Stage, array_of, gradient_of
from bnrepro.models.inception.fused.windows import windows
from bnrepro.models.simd import transposing
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.simd.tiles import TILE


def _by_tap(weight: np.ndarray) -> np.ndarray:
    """A channels-last weight as [output, tap, input], in the same memory."""
    return np.reshape(weight.transpose(0, 2, 3, 1), (len(weight), -1, weight.shape[1]), copy=False)


def _whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


class Packer:
    """Rounds maps to bf16, into room that all stages share so that it stays in the cache.

    A module's branches read the same map, which is then packed only once.
    """

    def __init__(self) -> None:
        self.room: dict[tuple[object, ...], np.ndarray] = {}
        self.holds: dict[tuple[object, ...], np.ndarray] = {}

    def forget(self) -> None:
        """The maps are about to get new values."""
        self.holds.clear()

    def by_channel(self, x: np.ndarray) -> np.ndarray:
        return self._packed(packing.pack_channels, x, x.shape[1] // 2, BATCH)

    def by_example(self, x: np.ndarray, role: str = "gradient") -> np.ndarray:
        """The role keeps two maps of one shape apart."""
        return self._packed(packing.pack_examples, x, x.shape[1], BATCH // 2, role)

    def transposed(self, x: np.ndarray) -> np.ndarray:
        return self._packed(tiled.pack_examples_transposed, x, BATCH // 2, x.shape[1])

    def _packed(self, pack: Callable[..., None], x: np.ndarray, rows: int, columns: int, role: str = "") -> np.ndarray:
        key = pack, x.shape, role
        if key not in self.room:
            whole = aligned_zeros(len(x), _whole_tiles(rows) + 1, _whole_tiles(columns))
            self.room[key] = whole[: len(x), :rows]
        if self.holds.get(key) is not x:
            pack(self.room[key], x)
            self.holds[key] = x
        return self.room[key]


class Convolution(Stage):
    """Without the bias, which the `Nonlinearity` after it adds."""

    def __init__(self, x: Map, weight: Tensor, stride: int) -> None:
        self.windows = windows(x.side, weight.shape[-1], stride)
        self.x, self.y = x, Map.zeros(self.windows.output_side, len(weight))
        self.weight, self.d_weight = _by_tap(array_of(weight)), _by_tap(gradient_of(weight))

    def forward(self, training: bool) -> None:
        convolution.convolve(self.y.values, self.x.values, self.weight, *self.windows.by_output, False, None)

    def backward(self) -> None:
        convolution.weight_gradient(self.d_weight, self.y.gradient, self.x.values, *self.windows.by_tap, None)
        convolution.convolve(
            self.x.gradient, self.y.gradient, self.weight.T, *self.windows.by_input, self.accumulates, None
        )


class Bf16Convolution(Convolution):
    """The same with factors rounded to bf16, two to a lane. Sums, and everything that is stored, stay fp32."""

    def __init__(self, x: Map, weight: Tensor, stride: int, packer: Packer) -> None:
        super().__init__(x, weight, stride)
        self.packer = packer
        outputs, taps, inputs = self.weight.shape
        # The spare rows are for tiles that overhang.
        self.weight_by_input = aligned_zeros(outputs + 2 * TILE, taps, inputs // 2)[:outputs]
        self.weight_by_output = aligned_zeros(outputs // 2 + 2 * TILE, taps, inputs)[: outputs // 2]
        self.neighbours = [each.view(np.uint32).reshape(-1) for each in (self.weight_by_input, self.weight)]
        self.rows = [each.view(np.uint32).reshape(len(each), -1) for each in (self.weight_by_output, self.weight)]

    def forward(self, training: bool) -> None:
        packing.pack_neighbours(*self.neighbours)
        x = self.packer.by_channel(self.x.values)
        convolution.convolve(self.y.values, x, self.weight_by_input, *self.windows.by_output, False, True)

    def backward(self) -> None:
        g, x = self.packer.by_example(self.y.gradient), self.packer.by_example(self.x.values, "input")
        convolution.weight_gradient(self.d_weight, g, x, *self.windows.by_tap, True)
        packing.pack_rows(*self.rows)
        g = self.packer.by_channel(self.y.gradient)
        convolution.convolve(
            self.x.gradient, g, self.weight_by_output.T, *self.windows.by_input, self.accumulates, True
        )


class TiledConvolution(Bf16Convolution):
    """The same products on matrix tiles, which want the weights transposed in memory for the backward pass."""

    def __init__(self, x: Map, weight: Tensor, stride: int, packer: Packer) -> None:
        super().__init__(x, weight, stride, packer)
        outputs, taps, inputs = self.weight.shape
        self.sums = aligned_zeros(tiled.BLOCK, tiled.BLOCK)
        turned = aligned_zeros(taps * inputs + 2 * TILE, _whole_tiles(outputs // 2))
        self.turning = turned, self.weight_by_output.reshape(outputs // 2, -1), outputs // 2, taps * inputs
        self.turned = turned[: taps * inputs].reshape(taps, inputs, -1).swapaxes(0, 1)

    def forward(self, training: bool) -> None:
        packing.pack_neighbours(*self.neighbours)
        x = self.packer.by_channel(self.x.values)
        tiled.convolve(self.y.values, x, self.weight_by_input, *self.windows.by_output, False, self.sums)

    def backward(self) -> None:
        g, x = self.packer.by_example(self.y.gradient), self.packer.transposed(self.x.values)
        tiled.weight_gradient(self.d_weight, g, x, *self.windows.by_tap, self.sums)
        packing.pack_rows(*self.rows)
        transposing.transpose(*self.turning)
        g = self.packer.by_channel(self.y.gradient)
        tiled.convolve(self.x.gradient, g, self.turned, *self.windows.by_input, self.accumulates, self.sums)
