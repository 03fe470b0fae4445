"""Algorithm 1 as layers, and the affine map that replaces them at inference."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from bnrepro.batchnorm.synchronizing import mend_replacement
from bnrepro.batchnorm.transform import batch_normalize
from bnrepro.introspection.markers import OwnAffine, OwnBatchNorm


def _broadcastable(values: Tensor, x: Tensor) -> Tensor:
    """Shape per-feature values to broadcast over x's batch and any positions after the features."""
    position_dims = x.dim() - 1 - values.dim()
    return values.reshape([1] + list(values.shape) + [1] * position_dims)


def reduced_dims(x: Tensor, feature_dims: int) -> tuple[int, ...]:
    """Return the dimensions that make up one activation's mini-batch: the batch, and any positions (3.2)."""
    return (0, *range(1 + feature_dims, x.dim()))


class BatchNorm(OwnBatchNorm):
    """BN with one gamma and beta for each entry of `shape`, the dimensions that follow the batch.

    While training it keeps moving averages, where `momentum` is a new batch's weight. In eval mode it uses
    those, or the population statistics that `with_population_statistics` has put in their place.

    With `features_last`, the features are the last dimension, where a linear layer puts them, and any
    dimensions between it and the batch are positions.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    features_last: bool = False

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        features_last: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # the base class computes nothing here; torch's utilities find BN layers by it
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.eps = eps
        self.momentum = momentum
        self.features_last = features_last
        self.gamma = nn.Parameter(torch.ones(self.shape))
        self.beta = nn.Parameter(torch.zeros(self.shape))
        self.register_buffer("running_mean", torch.zeros(self.shape))
        self.register_buffer("running_var", torch.ones(self.shape))
        self.register_buffer("num_batches_tracked", torch.tensor(0), persistent=False)
        # torch's utilities expect these of every BN layer.
        self.num_features = math.prod(self.shape)
        self.affine = True
        self.track_running_stats = True

    def accepts(self, x: Tensor) -> bool:
        """Return whether x has this layer's features right after the batch."""
        return x.shape[1 : 1 + len(self.shape)] == self.shape

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._in_torchscript(x)
        elif isinstance(x, fx.Proxy):  # one node in a torch.fx graph, as torch's own layers are
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x,), {})
        elif self.features_last and x.dim() > 2:
            return self._normalize(x.flatten(0, -2)).reshape(x.shape)
        else:
            return self._normalize(x)

    def _normalize(self, x: Tensor) -> Tensor:
        if not self.accepts(x):
            raise ValueError(f"{self} cannot take an input of shape {tuple(x.shape)}")
        gamma = _broadcastable(self.gamma, x)
        beta = _broadcastable(self.beta, x)
        if not self.training:  # section 3.1
            stored_mean = _broadcastable(self.running_mean, x)
            stored_var = _broadcastable(self.running_var, x)
            x_hat = (x - stored_mean) / torch.sqrt(stored_var + self.eps)
            return (gamma * x_hat + beta).to(x.dtype)

        m = x.numel() // self.gamma.numel()
        if m < 2:
            raise ValueError("BN needs at least two values of each activation to train; use a larger batch")
        y, mu, var = batch_normalize(x, gamma, beta, reduced_dims(x, len(self.shape)), self.eps)
        unbiased_var = var * (m / (m - 1))
        weight = self._weight_of_next_batch()
        self.running_mean.lerp_(mu.reshape(self.shape).to(self.running_mean), weight)
        self.running_var.lerp_(unbiased_var.reshape(self.shape).to(self.running_var), weight)
        return y

    def _weight_of_next_batch(self) -> float:
        """Count a batch, and return its weight in the moving averages."""
        self.num_batches_tracked.add_(1)
        if self.momentum is None:  # a plain average over all batches
            return 1 / float(self.num_batches_tracked)
        else:
            return self.momentum

    # The rest of the class is not in the paper. It lets the layer stand where torch's own would.

    __jit_unused_properties__ = ("weight", "bias")
    weight = property(lambda self: self.gamma)
    bias = property(lambda self: self.beta)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        mend_replacement(self, caller=sys._getframe(1))  # convert_sync_batchnorm asks this once it has replaced us
        return super().named_children()

    def _in_torchscript(self, x: Tensor) -> Tensor:
        """Normalize by torch's kernel, since TorchScript cannot hold a backward pass written in Python."""
        rows = x.flatten(0, -2) if self.features_last else x.flatten(1, self.gamma.dim())
        mean = self.running_mean.view(-1)
        var = self.running_var.view(-1)
        gamma = self.gamma.view(-1)
        beta = self.beta.view(-1)
        weight = self._weight_of_next_batch() if self.training else 0.0
        y = F.batch_norm(rows, mean, var, gamma, beta, self.training, weight, self.eps)
        return y.reshape(x.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also take the state of one of torch's BN layers."""
        for theirs, ours in (("weight", "gamma"), ("bias", "beta")):
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        if "num_batches_tracked" in self._non_persistent_buffers_set:  # a subclass may save its count
            state_dict.pop(prefix + "num_batches_tracked", None)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.shape}, eps={self.eps}, momentum={self.momentum}"


class LinearBatchNorm(BatchNorm):
    """After a fully connected layer: each feature is normalized over the batch."""

    def accepts(self, x: Tensor) -> bool:
        return x.shape[1:] == self.shape


class ConvBatchNorm(BatchNorm):
    """After a convolution: each feature map is normalized over the batch and all positions (3.2)."""

    def accepts(self, x: Tensor) -> bool:
        return x.dim() > 2 and super().accepts(x)


class PerActivationBatchNorm(LinearBatchNorm):
    """After a convolution, but with every position on its own (4.2.3). `shape` is (maps, height, width)."""


class Affine(OwnAffine):
    """y = scale * x + shift: a BN whose statistics are fixed (Algorithm 2, step 11)."""

    def __init__(self, scale: Tensor, shift: Tensor, *, features_last: bool = False) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale)
        self.shift = nn.Parameter(shift)
        self.features_last = features_last

    def forward(self, x: Tensor) -> Tensor:
        return _scale_and_shift(x, self.scale, self.shift, self.features_last)


@fx.wrap
def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, features_last: bool) -> Tensor:
    """Return scale * x + shift. It is one node in a torch.fx graph, which cannot trace its branches."""
    if features_last:
        return torch.addcmul(shift, scale, x).to(x.dtype)
    if scale.dim() > 1 or scale.dtype != torch.promote_types(x.dtype, torch.float32):
        return torch.addcmul(_broadcastable(shift, x), _broadcastable(scale, x), x).to(x.dtype)
    # BN's own kernel is the quickest. With a mean and a variance of 0, and an eps of 1, it only scales and shifts.
    zeros = torch.zeros_like(scale)
    return torch.batch_norm(x, scale, shift, zeros, zeros, False, 0.0, 1.0, True)


class RankCheck(nn.Identity):
    """Stands where a BN was folded that is right only for inputs with this many dimensions."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def forward(self, x: Tensor) -> Tensor:
        torch._assert(x.dim() == self.rank, "A BN was folded for inputs with another number of dimensions.")
        return x


AnyBatchNorm = BatchNorm | nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
