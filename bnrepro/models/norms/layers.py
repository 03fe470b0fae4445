"""The built-in normalizations. Each is made from (features, maps, affine), as `make_norm` explains."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bnrepro.models.norms.own_layer import own_layer

MOST_GROUPS = 32  # Wu and He's number
FEWEST_IN_A_GROUP = 8  # without positions to pool over, fewer would leave little but their signs
LARGEST_GHOST_BATCH = 16

EPS, MOMENTUM = 1e-5, 0.01
# Batch Renorm's bounds on r and d start as plain BN's, and relax to these. The steps are a tenth of that paper's.
LARGEST_R, LARGEST_D = 3, 5
PLAIN_UNTIL, R_RELAXED_AT, D_RELAXED_AT = 500, 4000, 2500


def no_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    return nn.Identity()


def batch_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """By torch's own kernel. batchnorm/ has the same layer written to be read."""
    return (nn.BatchNorm2d if maps else nn.BatchNorm1d)(features, affine=affine)


def layer_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Ba, Kiros and Hinton, 2016: statistics over all of one example's features."""
    # For feature maps, one group has the same statistics, and a gamma and beta for each map as BN has.
    return nn.GroupNorm(1, features, affine=affine) if maps else nn.LayerNorm(features, elementwise_affine=affine)


def group_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Wu and He, 2018: statistics over groups of one example's features."""
    most = max(1, min(MOST_GROUPS, features // FEWEST_IN_A_GROUP))
    groups = next(count for count in range(most, 0, -1) if features % count == 0)
    return nn.GroupNorm(groups, features, affine=affine)


class GhostBatchNorm(nn.Module):
    """Hoffer, Hubara and Soudry, 2017: BN on each slice of the batch, as if it were a batch."""

    def __init__(self, features: int, maps: bool, affine: bool) -> None:
        super().__init__()
        self.bn = batch_norm(features, maps, affine)

    def forward(self, x: Tensor) -> Tensor:
        slices = math.ceil(len(x) / LARGEST_GHOST_BATCH) if self.training else 1
        return torch.cat([self.bn(part) for part in x.tensor_split(slices)])


class BatchRenorm(nn.Module):
    """Ioffe, 2017: BN, corrected towards the moving averages that inference will use."""

    running_mean: Tensor
    running_std: Tensor
    batches_seen: Tensor

    def __init__(self, features: int, maps: bool, affine: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features), requires_grad=affine)
        self.bias = nn.Parameter(torch.zeros(features), requires_grad=affine)
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        features_last = x.movedim(1, -1).to(self.running_mean.dtype)
        if self.training:
            x_hat = self._renormalized(features_last)
        else:
            x_hat = (features_last - self.running_mean) / self.running_std
        y = torch.addcmul(self.bias, self.weight, x_hat)
        if self.training and y.requires_grad:
            y.register_hook(partial(self._count_update, self.batches_seen + 1))
        return y.movedim(-1, 1).to(x.dtype)

    def _count_update(self, updates: Tensor, _gradient: Tensor) -> None:
        """In the backward pass. A recurrent network calls the layer many times an update, and all set one count."""
        self.batches_seen.copy_(updates)

    def _renormalized(self, x: Tensor) -> Tensor:
        var, mu = torch.var_mean(x.flatten(0, -2), dim=0, correction=0)
        sigma = torch.sqrt(var + EPS)
        with torch.no_grad():  # r and d are constants to the gradient
            r_max, d_max = 1 + (LARGEST_R - 1) * self._relaxed(R_RELAXED_AT), LARGEST_D * self._relaxed(D_RELAXED_AT)
            r = (sigma / self.running_std).clamp(1 / r_max, r_max)
            d = ((mu - self.running_mean) / self.running_std).clamp(-d_max, d_max)
            self.running_mean.lerp_(mu, MOMENTUM)
            self.running_std.lerp_(sigma, MOMENTUM)
        return torch.addcmul(d, x - mu, r / sigma)

    def _relaxed(self, end: int) -> Tensor:
        """From 0 to 1. It stays a tensor, since reading the count would make the host wait for a GPU."""
        since_plain = (self.batches_seen - PLAIN_UNTIL).to(self.running_mean.dtype)
        return (since_plain / (end - PLAIN_UNTIL)).clamp(0, 1)


LAYERS: dict[str, Callable[[int, bool, bool], nn.Module]] = {
    "none": no_norm,
    "batch": batch_norm,
    "layer": layer_norm,
    "group": group_norm,
    "renorm": BatchRenorm,
    "ghost": GhostBatchNorm,
}


def make_norm(name: str, features: int, maps: bool = False, affine: bool = True) -> nn.Module:
    """A layer for inputs of [example, feature], or with `maps` of [example, feature, row, column]."""
    if name in LAYERS:
        return LAYERS[name](features, maps, affine)
    return own_layer(name)(features)
