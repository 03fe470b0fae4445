"""The built-in normalizations. Each is made from (features, maps, affine), as `make_norm` explains."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bnrepro.grouping import count_groups
from bnrepro.models.norms import EPS, MOMENTUM, RENORM_MOMENTUM, count_ghost_batches, renorm_limits
from bnrepro.models.norms.own_layer import own_layer


def no_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Return a layer that passes its input on."""
    return nn.Identity()


def batch_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Return torch's own BN. batchnorm/ has the same layer written to be read."""
    if maps:
        return nn.BatchNorm2d(features, affine=affine)
    return nn.BatchNorm1d(features, affine=affine)


def layer_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Return a layer that takes its statistics over all of one example's features (Ba, Kiros and Hinton, 2016)."""
    if maps:  # one group has the same statistics, and a gamma and beta for each map as BN has
        return nn.GroupNorm(1, features, affine=affine)
    return nn.LayerNorm(features, elementwise_affine=affine)


def group_norm(features: int, maps: bool, affine: bool) -> nn.Module:
    """Return a layer that takes its statistics over groups of one example's features (Wu and He, 2018)."""
    return nn.GroupNorm(count_groups(features), features, affine=affine)


class GhostBatchNorm(nn.Module):
    """BN on each slice of the batch, as if it were a batch (Hoffer, Hubara and Soudry, 2017)."""

    def __init__(self, features: int, maps: bool, affine: bool) -> None:
        super().__init__()
        self.bn = batch_norm(features, maps, affine)

    def forward(self, x: Tensor) -> Tensor:
        slices = count_ghost_batches(len(x)) if self.training else 1
        return torch.cat([self.bn(part) for part in x.tensor_split(slices)])


class BatchRenorm(nn.Module):
    """BN, corrected towards the moving averages that inference will use (Ioffe, 2017)."""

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
        """Set the count of updates, from the backward pass.

        A recurrent network calls the layer many times an update, and all of those calls set the same count.
        """
        self.batches_seen.copy_(updates)

    def _renormalized(self, x: Tensor) -> Tensor:
        """Return x_hat = (x - mu) / sigma * r + d for an x with its features last, and update the moving averages."""
        var, mu = torch.var_mean(x.flatten(0, -2), dim=0, correction=0)
        sigma = torch.sqrt(var + EPS)
        with torch.no_grad():  # r and d are constants to the gradient
            # The count stays a tensor, since reading it would make the host wait for a GPU.
            r_max, d_max = renorm_limits(self.batches_seen.to(self.running_mean.dtype))
            r = (sigma / self.running_std).clamp(1 / r_max, r_max)
            d = ((mu - self.running_mean) / self.running_std).clamp(-d_max, d_max)
            self.running_mean.lerp_(mu, RENORM_MOMENTUM)
            self.running_std.lerp_(sigma, RENORM_MOMENTUM)
        return torch.addcmul(d, x - mu, r / sigma)


class PartialBatchNorm(nn.Module):
    """A part of BN: it leaves out the centring or the scaling, or keeps the statistics that it is given."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, features: int, maps: bool, affine: bool, centres: bool = True, scales: bool = True, is_fixed: bool = False
    ) -> None:
        super().__init__()
        self.centres = centres
        self.scales = scales
        self.is_fixed = is_fixed
        self.affine = affine
        if affine:
            self.weight = nn.Parameter(torch.ones(features))
            self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        y = x.movedim(1, -1).to(self.running_mean.dtype)
        if self.training and not self.is_fixed:
            mu, var = self._measure(y.flatten(0, -2))
        else:
            mu, var = self.running_mean, self.running_var
        if self.centres:
            y = y - mu
        if self.scales:
            y = y / torch.sqrt(var + EPS)
        if self.affine:
            y = torch.addcmul(self.bias, self.weight, y)
        return y.movedim(-1, 1).to(x.dtype)

    def _measure(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's mean and variance, and update the moving averages as BN does."""
        m = len(rows)
        var, mu = torch.var_mean(rows, dim=0, correction=0)
        with torch.no_grad():
            self.running_mean.lerp_(mu, MOMENTUM)
            self.running_var.lerp_(var * m / (m - 1), MOMENTUM)
        return mu, var


LAYERS: dict[str, Callable[[int, bool, bool], nn.Module]] = {
    "none": no_norm,
    "batch": batch_norm,
    "layer": layer_norm,
    "group": group_norm,
    "renorm": BatchRenorm,
    "ghost": GhostBatchNorm,
    "centre": partial(PartialBatchNorm, scales=False),
    "scale": partial(PartialBatchNorm, centres=False),
    "fixed": partial(PartialBatchNorm, is_fixed=True),
}


def make_norm(name: str, features: int, maps: bool = False, affine: bool = True) -> nn.Module:
    """Return the named norm's layer, for [example, feature], or with `maps` for [example, feature, row, column].

    `affine` says whether it learns a gamma and beta. A user's layer is told only the number of features.
    """
    if name in LAYERS:
        return LAYERS[name](features, maps, affine)
    return own_layer(name)(features)
