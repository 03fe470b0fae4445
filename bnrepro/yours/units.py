"""Which axis of a tensor holds its units, and a sample of each unit's values."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# A unit's percentiles come from at most this many of its values, evenly spread over the batch and the positions.
MOST_VALUES = 4096

_PRODUCTS = ("matmul", "rmatmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "tensordot")
# Where each of torch's layers puts its features.
FEATURE_AXES = {
    **dict.fromkeys(["linear", "bilinear", "embedding", "embedding_bag", *_PRODUCTS], -1),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], -1),
    **dict.fromkeys(["multi_head_attention_forward", "scaled_dot_product_attention"], -1),
    **{f"{kind}{sides}d": -1 - sides for kind in ("conv", "conv_transpose") for sides in (1, 2, 3)},
    **dict.fromkeys(["batch_norm", "group_norm", "instance_norm"], 1),
}


class UnitAxes:
    """A tensor's units are the features of the layer that made it, wherever later operations have moved them."""

    def __init__(self) -> None:
        self._axes = WeakIdKeyDictionary()

    def of(self, x: Tensor) -> int | None:
        """Return the axis that holds the tensor's units, or None if that is not known."""
        return self._axes.get(x)

    def follow(self, operation: str, inputs: Sequence[Tensor], output: Tensor) -> None:
        """Note which axis of an operation's output holds the units."""
        if output.dim() == 0 or output.layout != torch.strided or output.is_nested:
            return
        if operation in _PRODUCTS:
            self._axes[output] = _axis_of_product(inputs, output)
        elif operation in FEATURE_AXES:
            self._axes[output] = FEATURE_AXES[operation] % output.dim()
        elif known := [tensor for tensor in inputs if self.of(tensor) is not None]:
            source = max(known, key=Tensor.numel)
            if output._is_view() and output is not source:
                self._axes[output] = _axis_in_view(source, self._axes[source], output)
            else:
                self._axes[output] = _axis_in_copy(source, self._axes[source], output)
        elif operation in ("layer_norm", "rms_norm"):
            self._axes[output] = output.dim() - 1


def _axis_of_product(inputs: Sequence[Tensor], output: Tensor) -> int:
    """Return the last axis that the weights can have given the product, whichever side they are on."""
    weight_sizes: set[int] = set()
    for tensor in inputs:
        if isinstance(tensor, nn.Parameter):
            weight_sizes.update(tensor.shape)
    axes = [axis for axis, size in enumerate(output.shape) if size in weight_sizes]
    return max(axes, default=output.dim() - 1)


def _axis_in_view(source: Tensor, axis: int, view: Tensor) -> int | None:
    """Find the source's axis in a transpose, a slice or a reshape, which keep its stride."""
    if source.shape[axis] == 1:
        return view.shape.index(1) if 1 in view.shape else None
    if source.dim() == 2 and view.dim() > 2 and source.shape[axis] not in view.shape[1:]:
        return None  # the features are unflattened into maps
    for candidate in range(view.dim()):
        if view.stride(candidate) == source.stride(axis) and view.shape[candidate] > 1:
            return candidate
    return None


def _axis_in_copy(source: Tensor, axis: int, output: Tensor) -> int | None:
    """Find the source's axis after arithmetic, pooling or joining, which keep its place from one end or the other."""
    if output.dim() == source.dim():
        return axis
    from_end = axis + output.dim() - source.dim()
    candidates = [from_end] if axis == source.dim() - 1 else [axis, from_end]
    for candidate in candidates:
        if 0 <= candidate < output.dim() and output.shape[candidate] == source.shape[axis]:
            return candidate
    return None


class UnitValues(NamedTuple):
    """A sample of the values that each of a layer's units has had."""

    values: np.ndarray  # [value, unit]
    drawn_from: int  # so many values of each unit

    @classmethod
    def of(cls, x: Tensor, axis: int | None) -> Self:
        """Sample a tensor whose units lie along this axis. Without an axis, the whole tensor is one unit."""
        x = x.detach().unsqueeze(-1) if axis is None else x.detach().movedim(axis, -1)
        x = torch.func.debug_unwrap(x.unsqueeze(0))  # under vmap, this brings back the batch
        count = x.shape[:-1].numel()
        with torch._C._DisableFuncTorch():
            chosen = _evenly_spread(min(count, MOST_VALUES), count)
            coordinates = np.unravel_index(chosen, x.shape[:-1])
            index = tuple(torch.tensor(coordinate, device=x.device) for coordinate in coordinates)
            return cls(x.detach()[index].float().cpu().numpy(), count)

    def joined(self, other: "UnitValues") -> "UnitValues":
        """Return one sample, in which each of the two has its share of the values."""
        count = self.drawn_from + other.drawn_from
        share = min(1, MOST_VALUES / count)
        parts = []
        for sample in (self, other):
            wanted = round(share * sample.drawn_from)
            parts.append(sample.values[_evenly_spread(wanted, len(sample.values))])
        return UnitValues(np.concatenate(parts), count)


def _evenly_spread(wanted: int, count: int) -> np.ndarray:
    """Choose `wanted` indices below `count`.

    Multiples of the golden ratio fall evenly and in no pattern, so they favour no row or column of a map.
    """
    if wanted >= count:
        return np.arange(count)
    fractions = np.arange(wanted) * 0.6180339887 % 1
    return np.sort(fractions * count).astype(int)
