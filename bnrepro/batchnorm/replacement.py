"""Put another layer in each BN's place, to see what BN is worth in a model. This is no part of the paper."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.layers import Affine, AnyBatchNorm, BatchNorm
from bnrepro.batchnorm.substitutes import Bias, FrozenBatchNorm, OnLastDimension
from bnrepro.grouping import count_groups
from bnrepro.introspection.copies import Model, copy_of, finish_lazy_layers, require_values
from bnrepro.introspection.custom_layers import take_apart
from bnrepro.introspection.exceptions import BadArgument, Notices
from bnrepro.introspection.kinds import batch_norms, computes_as, has_hooks, has_statistics, matching_layers

Substitute = str | Callable[[int], nn.Module]

_NAMES = ("group", "layer", "frozen", "none")
_USUAL_EPS = 1e-5


class _CannotReplace(Exception):
    """A BN must stay. The message completes "Left alone, since ..."."""


class _Contents(NamedTuple):
    """What a BN hands on to the layer that takes its place."""

    features: int
    gamma: nn.Parameter | None
    beta: nn.Parameter | None
    eps: float
    activation: nn.Module | None = None  # whatever the layer does after BN


def replace_batch_norm(model: Model, norm: Substitute, *, layers: str | Sequence[str] | None = None) -> Model:
    """Return a copy of the model, of its class, with another layer in each BN's place.

    `norm` is "group", "layer", "frozen", "none", or a function that makes a layer from the number of features.
    The first three keep each BN's gamma and beta, and "none" keeps its beta as a bias. A built-in activation stays.
    `layers`, such as ["backbone.*"], replaces only those. One warning names each BN that had to stay.

    Raises ValueError if `norm` is none of these, or if the model has no BN.
    """
    if isinstance(norm, nn.Module) or not (callable(norm) or norm in _NAMES):
        raise BadArgument(f"Give {', '.join(map(repr, _NAMES))} or a function of the number of features, not {norm!r}.")
    model = copy_of(model)
    finish_lazy_layers(model)
    bns = batch_norms(model)
    if not bns:
        raise BadArgument("The model has no BN layers.")
    chosen = list(bns) if layers is None else matching_layers(model, layers)

    notices = Notices(model)
    replacements = {}
    for name in chosen:
        bn = bns[name]
        require_values(bn)
        try:
            replacements[bn] = _replacement_for(bn, norm, model)
        except _CannotReplace as reason:
            notices.about(bn, f"Left alone, since {reason}")
    notices.warn()
    return copy_of(model, replacements)


def _replacement_for(bn: nn.Module, norm: Substitute, model: nn.Module) -> nn.Module:
    """Return all that takes this BN's place, with its device, dtype and mode. Raises _CannotReplace."""
    contents = _contents_of(bn)
    layer = _make_substitute(bn, contents, norm)
    for tensor in (*bn.parameters(), *bn.buffers(), *model.parameters()):
        if tensor.is_floating_point():
            layer.to(tensor.device, tensor.dtype)
            break
    if isinstance(bn, BatchNorm) and bn.features_last:
        layer = OnLastDimension(layer)
    if contents.activation is not None:
        layer = nn.Sequential(layer, contents.activation)
    return layer.train(bn.training)


def _contents_of(bn: Any) -> _Contents:
    """Return the BN's gamma, beta and activation. Raises _CannotReplace if it may do something else."""
    if isinstance(bn, torch.jit.ScriptModule):
        raise _CannotReplace("it is compiled by TorchScript")
    if has_hooks(bn):
        raise _CannotReplace("it has hooks")
    if isinstance(bn, BatchNorm) and len(bn.shape) > 1:
        raise _CannotReplace("it normalizes each position on its own")
    if computes_as(bn, *AnyBatchNorm.__args__):
        return _Contents(bn.num_features, bn.weight, bn.bias, bn.eps)

    with torch.no_grad():
        parts = take_apart(bn, Affine)
    # On [batch, feature] alone, a layer that normalizes the last dimension cannot be told from a BN.
    if parts is None or parts.ranks == {2}:
        raise _CannotReplace("it may do more than BN")
    # Such a class may call gamma and beta anything, so they are worked out from its affine map.
    eps = getattr(bn, "eps", _USUAL_EPS)
    scale = parts.affine.scale.detach()
    gamma = scale * torch.sqrt(bn.running_var.flatten() + eps)
    beta = parts.affine.shift.detach() + scale * bn.running_mean.flatten()
    learns = any(parameter.requires_grad for parameter in bn.parameters())
    return _Contents(len(scale), nn.Parameter(gamma, learns), nn.Parameter(beta, learns), eps, parts.rest)


def _make_substitute(bn: Any, contents: _Contents, norm: Substitute) -> nn.Module:
    """Return the layer that `norm` asks for, for an input with its features in dimension 1."""
    features, gamma, beta, eps, _ = contents
    if callable(norm):
        layer = norm(features)
        if not isinstance(layer, nn.Module):
            raise BadArgument(f"The function must make a torch.nn.Module, and it made a {type(layer).__name__}.")
        return layer
    if norm == "none":
        return nn.Identity() if beta is None else Bias(beta)
    if norm == "frozen":
        if not has_statistics(bn):
            raise _CannotReplace("it stores no statistics to freeze")
        mean: Tensor = bn.running_mean.flatten()
        var: Tensor = bn.running_var.flatten()
        frozen_gamma = torch.ones_like(mean) if gamma is None else gamma
        frozen_beta = torch.zeros_like(mean) if beta is None else beta
        return FrozenBatchNorm(frozen_gamma, frozen_beta, mean, var, eps)

    # One group has LayerNorm's statistics, and a gamma and beta for each feature map as BN has.
    groups = count_groups(features) if norm == "group" else 1
    group_norm = nn.GroupNorm(groups, features, eps, affine=gamma is not None)
    group_norm.register_parameter("weight", gamma)
    group_norm.register_parameter("bias", beta)
    return group_norm
