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
        return self._axes.get(x)

    def follow(self, operation: str, inputs: Sequence[Tensor], output: Tensor) -> None:
        if output.dim() == 0 or output.layout != torch.strided or output.is_nested:
            return
        if operation in _PRODUCTS:
            self._axes[output] = _axis_of_product(inputs, output)
        elif operation in FEATURE_AXES:
            self._axes[output] = FEATURE_AXES[operation] % output.dim()
        elif known := [part for part in inputs if self.of(part) is not None]:
            source = max(known, key=Tensor.numel)
            is_view = output._is_view() and output is not source
            self._axes[output] = (_axis_in_view if is_view else _axis_in_copy)(source, self._axes[source], output)
        elif operation in ("layer_norm", "rms_norm"):
            self._axes[output] = output.dim() - 1


def _axis_of_product(inputs: Sequence[Tensor], output: Tensor) -> int:
    """The last one that the weights can have given it, whichever side they are on."""
    sizes = {size for part in inputs if isinstance(part, nn.Parameter) for size in part.shape}
    return max((axis for axis, size in enumerate(output.shape) if size in sizes), default=output.dim() - 1)


def _axis_in_view(source: Tensor, axis: int, view: Tensor) -> int | None:
    """A transpose, a slice or a reshape keeps the distance in memory from one feature to the next."""
    if source.shape[axis] == 1:
        return view.shape.index(1) if 1 in view.shape else None
    if source.dim() == 2 and view.dim() > 2 and source.shape[axis] not in view.shape[1:]:
        return None  # the features are unflattened into maps
    alike = (part for part in range(view.dim()) if view.stride(part) == source.stride(axis) and view.shape[part] > 1)
    return next(alike, None)


def _axis_in_copy(source: Tensor, axis: int, output: Tensor) -> int | None:
    """Arithmetic, pooling and joining leave the features in their place, counted from one end or the other."""
    if output.dim() == source.dim():
        return axis
    from_end = axis + output.dim() - source.dim()
    places = [from_end] if axis == source.dim() - 1 else [axis, from_end]
    return next(
        (part for part in places if 0 <= part < output.dim() and output.shape[part] == source.shape[axis]), None
    )


class UnitValues(NamedTuple):
    values: np.ndarray  # [value, unit]
    drawn_from: int  # so many values of part unit

    @classmethod
    def of(cls, x: Tensor, axis: int | None) -> Self:
        """Without an axis, the whole tensor is one unit."""
        x = x.detach().unsqueeze(-1) if axis is None else x.detach().movedim(axis, -1)
        x = torch.func.debug_unwrap(x.unsqueeze(0))  # under vmap, this brings back the batch
        count = x.shape[:-1].numel()
        with torch._C._DisableFuncTorch():
            places = np.unravel_index(_spread(min(count, MOST_VALUES), count), x.shape[:-1])
            return cls(
                x.detach()[tuple(torch.tensor(part, device=x.device) for part in places)].float().cpu().numpy(), count
            )

    def joined(self, other: "UnitValues") -> "UnitValues":
        """Each has its share of the values."""
        count = self.drawn_from + other.drawn_from
        share = min(1, MOST_VALUES / count)
        parts = [part.values[_spread(round(share * part.drawn_from), len(part.values))] for part in (self, other)]
        return UnitValues(np.concatenate(parts), count)


def _spread(wanted: int, count: int) -> np.ndarray:
    """Multiples of the golden ratio fall evenly and in no pattern, so they favour no row or column of a map."""
    return np.arange(count) if wanted >= count else np.sort(np.arange(wanted) * 0.6180339887 % 1 * count).astype(int)
