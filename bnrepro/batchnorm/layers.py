"""Algorithm 1 as layers, and the affine map that replaces them at inference."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnrepro.batchnorm.synchronizing import mend_replacement
from bnrepro.batchnorm.transform import batch_normalize


def _spread(values: Tensor, x: Tensor) -> Tensor:
    """Shape per-feature values to broadcast over x's batch and any positions after the features."""
    return values.reshape([1] + list(values.shape) + [1] * (x.dim() - 1 - values.dim()))


def reduced_dims(x: Tensor, feature_dims: int) -> tuple[int, ...]:
    """The dimensions that make up one activation's mini-batch: the batch, and any positions (3.2)."""
    return (0, *range(1 + feature_dims, x.dim()))


class BatchNorm(_BatchNorm):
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
        self.num_features, self.affine, self.track_running_stats = math.prod(self.shape), True, True

    def accepts(self, x: Tensor) -> bool:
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
        gamma, beta = _spread(self.gamma, x), _spread(self.beta, x)
        if not self.training:  # section 3.1
            x_hat = (x - _spread(self.running_mean, x)) / torch.sqrt(_spread(self.running_var, x) + self.eps)
            return (gamma * x_hat + beta).to(x.dtype)

        m = x.numel() // self.gamma.numel()
        if m < 2:
            raise ValueError("BN needs at least two values of each activation to train; use a larger batch")
        y, mu, var = batch_normalize(x, gamma, beta, reduced_dims(x, len(self.shape)), self.eps)
        unbiased = var * (m / (m - 1))
        weight = self._weight_of_next_batch()
        self.running_mean.lerp_(mu.reshape(self.shape).to(self.running_mean), weight)
        self.running_var.lerp_(unbiased.reshape(self.shape).to(self.running_var), weight)
        return y

    def _weight_of_next_batch(self) -> float:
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
        """TorchScript cannot hold a backward pass written in Python, so it gets torch's kernel."""
        rows = x.flatten(0, -2) if self.features_last else x.flatten(1, self.gamma.dim())
        mean, var, gamma, beta = self.running_mean, self.running_var, self.gamma.view(-1), self.beta.view(-1)
        weight = self._weight_of_next_batch() if self.training else 0.0
        y = F.batch_norm(rows, mean.view(-1), var.view(-1), gamma, beta, self.training, weight, self.eps)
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


class Affine(nn.Module):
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
    if features_last:
        return torch.addcmul(shift, scale, x).to(x.dtype)
    if scale.dim() > 1 or scale.dtype != torch.promote_types(x.dtype, torch.float32):
        return torch.addcmul(_spread(shift, x), _spread(scale, x), x).to(x.dtype)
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


TorchBatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
AnyBatchNorm = BatchNorm | TorchBatchNorm
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
TransposedConvolution = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Weighted = nn.Linear | Convolution | TransposedConvolution
