"""The convolutions as stages: in fp32, in bf16 on vectors, or in bf16 on matrix tiles."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from bnrepro.models.inception.fused import BATCH, convolution, packing, tiled
from bnrepro.models.inception.fused.maps import Map, Stage, array_of, gradient_of, row_windows, windows
from bnrepro.models.inception.layers import SeparableConv
from bnrepro.models.simd import transposing
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.simd.tiles import TILE


def _by_tap(weight: np.ndarray) -> np.ndarray:
    """View a channels-last weight as [output, tap, input], in the same memory. A linear layer's has one tap."""
    outputs, inputs = weight.shape[:2]
    return np.reshape(np.moveaxis(weight, 1, -1), (outputs, -1, inputs), copy=False)


def _whole_tiles(count: int) -> int:
    """Round up to a multiple of a tile's side."""
    return math.ceil(count / TILE) * TILE


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint32)


class Packer:
    """Rounds maps to bf16, into room that all stages share so that it stays in the cache.

    A module's branches read the same map, which is then packed only once.
    """

    def __init__(self) -> None:
        self.room: dict[tuple[object, ...], np.ndarray] = {}
        self.holds: dict[tuple[object, ...], np.ndarray] = {}  # the map that was last packed into each room

    def forget(self) -> None:
        """Have every map packed anew. Call it before the maps get new values."""
        self.holds.clear()

    def by_channel(self, x: np.ndarray) -> np.ndarray:
        """Return the map packed as [position, pair of channels, example]."""
        return self._packed(packing.pack_channels, x, x.shape[1] // 2, BATCH)

    def by_example(self, x: np.ndarray, role: str = "gradient") -> np.ndarray:
        """Return the map packed as [position, channel, pair of examples].

        The role keeps two maps of one shape apart.
        """
        return self._packed(packing.pack_examples, x, x.shape[1], BATCH // 2, role)

    def transposed(self, x: np.ndarray) -> np.ndarray:
        """Return the map packed as [position, pair of examples, channel], for the matrix tiles."""
        return self._packed(tiled.pack_examples_transposed, x, BATCH // 2, x.shape[1])

    def _packed(self, pack: Callable[..., None], x: np.ndarray, rows: int, columns: int, role: str = "") -> np.ndarray:
        """Return the room for maps of this shape and role, after packing x into it unless it is there already."""
        key = pack, x.shape, role
        if key not in self.room:
            whole = aligned_zeros(len(x), _whole_tiles(rows) + 1, _whole_tiles(columns))
            self.room[key] = whole[: len(x), :rows]
        if self.holds.get(key) is not x:
            pack(self.room[key], x)
            self.holds[key] = x
        return self.room[key]


class Convolution(Stage):
    """A convolution in fp32. It leaves the bias to the `Nonlinearity` after it."""

    def __init__(self, x: Map, weight: Tensor, stride: int) -> None:
        self.weight = _by_tap(array_of(weight))
        self.d_weight = _by_tap(gradient_of(weight))
        size = math.isqrt(self.weight.shape[1])
        self.windows = windows(x.side, size, stride, padding=size // 2)
        self.x = x
        self.y = Map.zeros(self.windows.output_side, len(weight))

    def forward(self, training: bool) -> None:
        convolution.convolve(self.y.values, self.x.values, self.weight, *self.windows.by_output, False, None)

    def backward(self) -> None:
        convolution.weight_gradient(self.d_weight, self.y.gradient, self.x.values, *self.windows.by_tap, None)
        convolution.convolve(
            self.x.gradient, self.y.gradient, self.weight.T, *self.windows.by_input, self.accumulates, None
        )


class Bf16Convolution(Convolution):
    """A convolution whose factors are rounded to bf16, two to a lane. Sums, and all that is stored, stay fp32."""

    def __init__(self, x: Map, weight: Tensor, stride: int, packer: Packer) -> None:
        super().__init__(x, weight, stride)
        self.packer = packer
        outputs, taps, inputs = self.weight.shape
        # The weights, packed in pairs of inputs for the forward pass, and in pairs of outputs for the backward pass.
        # The spare rows are for tiles that overhang.
        self.weight_by_input = aligned_zeros(outputs + 2 * TILE, taps, inputs // 2)[:outputs]
        self.weight_by_output = aligned_zeros(outputs // 2 + 2 * TILE, taps, inputs)[: outputs // 2]
        # The arguments of the two kernels that pack them.
        self.neighbours = _bits(self.weight_by_input).reshape(-1), _bits(self.weight).reshape(-1)
        self.rows = _bits(self.weight_by_output).reshape(outputs // 2, -1), _bits(self.weight).reshape(outputs, -1)

    def forward(self, training: bool) -> None:
        packing.pack_neighbours(*self.neighbours)
        x = self.packer.by_channel(self.x.values)
        convolution.convolve(self.y.values, x, self.weight_by_input, *self.windows.by_output, False, True)

    def backward(self) -> None:
        d_y = self.packer.by_example(self.y.gradient)
        x = self.packer.by_example(self.x.values, "input")
        convolution.weight_gradient(self.d_weight, d_y, x, *self.windows.by_tap, True)
        packing.pack_rows(*self.rows)
        d_y = self.packer.by_channel(self.y.gradient)
        convolution.convolve(
            self.x.gradient, d_y, self.weight_by_output.T, *self.windows.by_input, self.accumulates, True
        )


class TiledConvolution(Bf16Convolution):
    """A bf16 convolution on matrix tiles, which want the weights transposed in memory for the backward pass."""

    def __init__(self, x: Map, weight: Tensor, stride: int, packer: Packer) -> None:
        super().__init__(x, weight, stride, packer)
        outputs, taps, inputs = self.weight.shape
        self.sums = aligned_zeros(tiled.BLOCK, tiled.BLOCK)
        transposed_weight = aligned_zeros(taps * inputs + 2 * TILE, _whole_tiles(outputs // 2))
        # `turning` holds the arguments of `transposing.transpose`. `turned` is its result, as [input, tap, pair].
        self.turning = transposed_weight, self.weight_by_output.reshape(outputs // 2, -1), outputs // 2, taps * inputs
        self.turned = transposed_weight[: taps * inputs].reshape(taps, inputs, -1).swapaxes(0, 1)

    def forward(self, training: bool) -> None:
        packing.pack_neighbours(*self.neighbours)
        x = self.packer.by_channel(self.x.values)
        tiled.convolve(self.y.values, x, self.weight_by_input, *self.windows.by_output, False, self.sums)

    def backward(self) -> None:
        d_y, x = self.packer.by_example(self.y.gradient), self.packer.transposed(self.x.values)
        tiled.weight_gradient(self.d_weight, d_y, x, *self.windows.by_tap, self.sums)
        packing.pack_rows(*self.rows)
        transposing.transpose(*self.turning)
        d_y = self.packer.by_channel(self.y.gradient)
        tiled.convolve(self.x.gradient, d_y, self.turned, *self.windows.by_input, self.accumulates, self.sums)


def _viewed_as(weight: Tensor, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and its gradient in that shape, in the same memory."""
    values = np.reshape(array_of(weight), shape, copy=False)
    gradient = np.reshape(gradient_of(weight), shape, copy=False)
    return values, gradient


class FirstConvolution(Stage):
    """The stem's separable convolution, run as a dense one whose weight is the product of its two weights.

    Three input channels make too short an inner loop. So the image is padded at its sides, and a whole row of
    the window, 7 pixels of 3 colours that lie together in memory, is one tap with 21 channels.
    """

    def __init__(self, side: int, layer: SeparableConv) -> None:
        self.depthwise, self.d_depthwise = _viewed_as(layer.depthwise.weight, 3, -1, 7, 7)
        self.pointwise, self.d_pointwise = _viewed_as(layer.pointwise.weight, -1, 3, self.depthwise.shape[1])
        pitch = side + 6 + side % 2  # pixels in a row with its padding, made even for the stride of 2
        padded = aligned_zeros(side + 1, pitch, 3, BATCH)  # the last row is for tiles that overhang
        # Three views of that memory: without the padding, as one long position, and as the windows' overlapping rows.
        self.image = padded[:side, 3 : 3 + side]
        self.pixels = padded.reshape(1, -1, BATCH)
        _, pixel_stride, colour_stride, example_stride = padded.strides
        self.rows = as_strided(
            padded, shape=(side * pitch // 2, 21, BATCH), strides=(2 * pixel_stride, colour_stride, example_stride)
        )
        self.windows = row_windows(side, size=7, stride=2, pitch=pitch)
        self.y = Map.zeros(self.windows.output_side, layer.pointwise.out_channels)

    def forward(self, training: bool) -> None:
        dense = np.einsum("oim,imhw->ohwi", self.pointwise, self.depthwise, order="C")
        self._convolve(dense.reshape(len(dense), 7, 21))

    def backward(self) -> None:
        d_dense = np.zeros((self.y.channels, 7, 8, 3), np.float32)  # a spare pixel, since inputs go in fours
        self._weight_gradient(d_dense.reshape(len(d_dense), 7, 24))
        d_dense = np.ascontiguousarray(d_dense[:, :, :7].transpose(0, 3, 1, 2))
        np.einsum("oihw,imhw->oim", d_dense, self.depthwise, out=self.d_pointwise)
        np.einsum("oihw,oim->imhw", d_dense, self.pointwise, out=self.d_depthwise)

    def _convolve(self, weight: np.ndarray) -> None:
        """Set y's values, given the dense weight as [output, row of the window, 21]."""
        convolution.convolve(self.y.values, self.rows, weight, *self.windows.by_output, False, None)

    def _weight_gradient(self, d_weight: np.ndarray) -> None:
        """Set the dense weight's gradient, which is [output, row of the window, 24]."""
        convolution.weight_gradient(d_weight, self.y.gradient, self.rows, *self.windows.by_tap, None)


class Bf16FirstConvolution(FirstConvolution):
    """The first convolution in bf16.

    The image is packed whole, and the windows' rows are overlapping views of it, two pixels or six colours apart.
    """

    PAIRS = 11  # of inputs to a tap. The weights are zero past their 21

    def __init__(self, side: int, layer: SeparableConv, packer: Packer) -> None:
        super().__init__(side, layer)
        self.packer = packer
        # The spare rows are for tiles that overhang.
        self.padded_weight = aligned_zeros(self.y.channels + tiled.BLOCK, 7, 2 * self.PAIRS)
        self.packed_weight = aligned_zeros(self.y.channels + tiled.BLOCK, 7, self.PAIRS)

    def _factors(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows' rows and the weight, both packed in pairs of inputs."""
        self.padded_weight[: len(weight), :, :21] = weight
        packing.pack_neighbours(_bits(self.packed_weight).ravel(), _bits(self.padded_weight).ravel())
        pairs = self.packer.by_channel(self.pixels)[0]
        rows = as_strided(pairs, (len(self.rows), self.PAIRS, BATCH), (3 * pairs.strides[0], *pairs.strides))
        return rows, self.packed_weight[: len(weight)]

    def _convolve(self, weight: np.ndarray) -> None:
        rows, packed_weight = self._factors(weight)
        convolution.convolve(self.y.values, rows, packed_weight, *self.windows.by_output, False, True)

    def _weight_gradient(self, d_weight: np.ndarray) -> None:
        colours = self.packer.by_example(self.pixels, "input")[0]
        rows = as_strided(colours, (len(self.rows), 21, BATCH // 2), (6 * colours.strides[0], *colours.strides))
        d_y = self.packer.by_example(self.y.gradient)
        convolution.weight_gradient(d_weight, d_y, rows, *self.windows.by_tap, True)


class TiledFirstConvolution(Bf16FirstConvolution):
    """The first convolution in bf16 on matrix tiles. A tap's pairs of inputs are padded to fill a tile."""

    PAIRS = TILE

    def __init__(self, side: int, layer: SeparableConv, packer: Packer) -> None:
        super().__init__(side, layer, packer)
        self.sums = aligned_zeros(tiled.BLOCK, tiled.BLOCK)

    def _convolve(self, weight: np.ndarray) -> None:
        tiled.convolve(self.y.values, *self._factors(weight), *self.windows.by_output, False, self.sums)

    def _weight_gradient(self, d_weight: np.ndarray) -> None:
        transposed_pixels = self.packer.transposed(self.pixels)[0]
        rows = as_strided(
            transposed_pixels,
            (len(self.rows), TILE, 21),
            (6 * transposed_pixels.strides[1], *transposed_pixels.strides),
        )
        tiled.weight_gradient(d_weight, self.packer.by_example(self.y.gradient), rows, *self.windows.by_tap, self.sums)
