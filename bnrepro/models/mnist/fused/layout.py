"""Lay the network out in padded arrays for the kernels, and name their parts as the torch engine's checkpoint does."""

import numpy as np

from bnrepro.data.digits.images import BinaryImages
from bnrepro.grouping import count_groups
from bnrepro.models import norms
from bnrepro.models.mnist.fused import first_layer, normalizing, passes, units
from bnrepro.models.mnist.fused.products import MOST_ROWS
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.simd.vector import LANES
from bnrepro.models.trainer import State

EVALUATED_TOGETHER = 120


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class Layout:
    """The arrays of one network, on images of so many pixels and classes."""

    def __init__(self, settings: MnistSettings, pixels: int, classes: int) -> None:
        self.settings = settings
        self.pixels = pixels
        self.classes = classes
        self.row_length = _round_up(max(settings.width, classes), first_layer.PANEL)

    def new_parameters(self) -> passes.Parameters:
        """Return zeros in the shape of the parameters."""
        depth = self.settings.depth
        inputs = _round_up(self.settings.width, LANES)
        rows_of_parts = [self.pixels, depth * inputs, depth + 1, depth, depth]
        matrix = aligned_zeros(sum(rows_of_parts), self.row_length)
        first_weight, later_weights, bias, gamma, beta = np.split(matrix, np.cumsum(rows_of_parts[:-1]))
        return passes.Parameters(matrix, first_weight, later_weights.reshape(depth, inputs, -1), bias, gamma, beta)

    def new_network(self) -> passes.Network:
        """Return a network whose weights are zero, and whose norm has seen nothing yet."""
        settings = self.settings
        has_norm = settings.norm != "none"
        nonlinearity = units.NONLINEARITIES.index(settings.activation)
        follows_norm = has_norm and settings.placement == "before"
        norm = normalizing.Norm(
            over_units=settings.norm in ("layer", "group"),
            centres=settings.norm != "scale",
            scales=settings.norm != "centre",
            is_fixed=settings.norm == "fixed",
            renormalizes=settings.norm == "renorm",
            momentum=norms.RENORM_MOMENTUM if settings.norm == "renorm" else norms.MOMENTUM,
            eps=norms.EPS,
            width=settings.width,
        )
        net = passes.Network(
            parameters=self.new_parameters(),
            vectors=aligned_zeros(settings.depth, normalizing.VECTORS, self.row_length),
            norm=norm,
            width=settings.width,
            classes=self.classes,
            has_bias=settings.has_bias,
            has_norm=has_norm,
            has_affine=settings.affine,
            after_bias=units.IDENTITY if follows_norm else nonlinearity,
            after_norm=nonlinearity if follows_norm else units.IDENTITY,
        )
        net.parameters.gamma[:, : settings.width] = 1
        net.vectors[:, (normalizing.RUNNING_SPREAD, normalizing.R, normalizing.NOISE_SCALE)] = 1
        return net

    @property
    def slices(self) -> int:
        """The number of parts of a batch, or of an example's units, that have statistics of their own."""
        if self.settings.norm == "ghost":
            return norms.count_ghost_batches(self.settings.batch_size)
        if self.settings.norm == "group":
            return count_groups(self.settings.width)
        return 1

    def new_scratch(self, net: passes.Network, images: BinaryImages) -> passes.Scratch:
        """Return working memory for training and evaluating on such images."""
        depth = self.settings.depth
        length = self.row_length
        # Products read a whole tile of rows, and transposes a whole block.
        rows = _round_up(max(self.settings.batch_size, EVALUATED_TOGETHER), LANES) + max(MOST_ROWS, LANES)
        statistics_columns = rows if net.norm.over_units else length

        # What the backward pass does not need is overwritten, which keeps more in the cache.
        z = aligned_zeros(depth + 1, rows, length)
        x_hat = z if net.after_bias == units.IDENTITY or not net.has_norm else aligned_zeros(depth, rows, length)
        h = aligned_zeros(depth, rows, length) if net.has_norm else z

        bytes_an_image = images.bits.shape[1]
        by_pixel = first_layer.BatchByPixel(
            columns=np.zeros((bytes_an_image, first_layer.EXAMPLES_A_WORD), np.uint8),
            lit=np.zeros(images.pixels + 1, np.uint64),
        )
        is_class = np.arange(_round_up(self.classes, LANES)) < self.classes
        return passes.Scratch(
            z=z,
            x_hat=x_hat,
            h=h,
            u=aligned_zeros(rows, length),
            d_z=aligned_zeros(2, rows, length),
            d_affine=aligned_zeros(2, length),
            statistics=aligned_zeros(depth, self.slices, normalizing.STATISTICS, statistics_columns),
            turned=aligned_zeros(2, length, rows),
            transposed=aligned_zeros(length, length),
            last_four=aligned_zeros(2, 4, length),
            ones=np.ones(length, np.float32),
            is_class=is_class.astype(np.float32),
            by_pixel=by_pixel,
            sums_before=aligned_zeros(images.pixels + 1, length),
        )

    def learning_parts(self, parameters: passes.Parameters) -> State:
        """Return a view of each part that learns, under the name that torch's network has for it."""
        settings = self.settings
        parts = {}
        weights = [parameters.first_weight, *parameters.later_weights[:, : settings.width]]
        for layer, weight in enumerate(weights, start=1):
            is_hidden = layer <= settings.depth
            outputs = settings.width if is_hidden else self.classes
            parts[f"linear{layer}.weight"] = weight[:, :outputs].T  # torch has [output, input]
            if settings.has_bias or not is_hidden:
                parts[f"linear{layer}.bias"] = parameters.bias[layer - 1, :outputs]
        if settings.norm != "none" and settings.affine:
            parts |= self._gammas_and_betas(parameters)
        return parts

    def stored_parts(self, net: passes.Network) -> State:
        """Return a view of each array that torch's norms hold, but do not learn."""
        settings = self.settings
        if settings.norm == "none" or net.norm.over_units:
            return {}
        parts = {}
        spread = "running_std" if net.norm.renormalizes else "running_var"
        for name, vectors in zip(self.norm_names(), net.vectors, strict=True):
            parts[f"{name}.running_mean"] = vectors[normalizing.RUNNING_MEAN, : settings.width]
            parts[f"{name}.{spread}"] = vectors[normalizing.RUNNING_SPREAD, : settings.width]
        if net.norm.renormalizes and not settings.affine:
            parts |= self._gammas_and_betas(net.parameters)
        return parts

    def norm_names(self) -> list[str]:
        """Return the name of the module that holds each hidden layer's gamma, beta and statistics."""
        inner = ".bn" if self.settings.norm == "ghost" else ""
        return [self.settings.norm_name(layer) + inner for layer in range(1, self.settings.depth + 1)]

    def _gammas_and_betas(self, parameters: passes.Parameters) -> State:
        parts = {}
        for layer, name in enumerate(self.norm_names()):
            parts[f"{name}.weight"] = parameters.gamma[layer, : self.settings.width]
            parts[f"{name}.bias"] = parameters.beta[layer, : self.settings.width]
        return parts

    def parameters_by_row(self) -> np.ndarray:
        """Return how many values in each row of the parameters' matrix learn."""
        marks = self.new_parameters()
        for part in self.learning_parts(marks).values():
            part[...] = 1
        return np.count_nonzero(marks.matrix, axis=1)
