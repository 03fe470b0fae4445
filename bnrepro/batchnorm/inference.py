"""Algorithm 2: population statistics, then each BN as one affine map, folded into the layer before it."""

import copy
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.layers import Affine, AnyBatchNorm, BatchNorm, Convolution, reduced_dims
from bnrepro.batchnorm.neighbours import neighbours, replace_child
from bnrepro.batchnorm.transform import batch_statistics

Model = TypeVar("Model", bound=nn.Module)


def _stored_statistics(bn: AnyBatchNorm) -> tuple[Tensor, Tensor]:
    if bn.running_mean is None or bn.running_var is None:
        raise ValueError(f"{bn} stores no statistics. Build it with track_running_stats=True.")
    return bn.running_mean, bn.running_var


@torch.no_grad()
def with_population_statistics(model: Model, batches: Iterable[Tensor]) -> Model:
    """A copy of the model, in eval mode, whose BN layers hold E[x] and Var[x] over these batches (step 10).

    Pass shuffled, full training batches. Dropout is off meanwhile, as it will be at inference. A batch may be
    an (input, label) pair, as a DataLoader gives.
    """
    model = copy.deepcopy(model).eval()
    layers = [layer for layer in model.modules() if isinstance(layer, AnyBatchNorm)]
    sums: dict[nn.Module, tuple[Tensor, Tensor, int]] = {}

    def observe(bn: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(bn, AnyBatchNorm)
        stored, _ = _stored_statistics(bn)
        x = inputs[0].to(torch.promote_types(stored.dtype, torch.float32))
        mu, var = (value.view_as(stored) for value in batch_statistics(x, reduced_dims(x, stored.dim())))
        m = x.numel() // stored.numel()
        if m < 2:
            raise ValueError("Population statistics need batches of at least two examples")
        means, variances, count = sums.get(bn, (0, 0, 0))
        sums[bn] = means + mu, variances + m / (m - 1) * var, count + 1

    hooks = [bn.train().register_forward_pre_hook(observe) for bn in layers]
    for batch in batches:
        model(batch if isinstance(batch, Tensor) else batch[0])
    for hook in hooks:
        hook.remove()
    if layers and not sums:
        raise ValueError("Population statistics need at least one batch")

    for bn in layers:
        if bn in sums:
            means, variances, count = sums[bn]
            stored_mean, stored_var = _stored_statistics(bn)
            stored_mean.copy_(means / count)
            stored_var.copy_(variances / count)
    return model.eval()


@torch.no_grad()
def as_affine(bn: AnyBatchNorm) -> Affine:
    """Step 11: y = gamma / sqrt(Var + eps) * x + (beta - gamma * E / sqrt(Var + eps))."""
    mean, var = _stored_statistics(bn)
    gamma, beta = (bn.gamma, bn.beta) if isinstance(bn, BatchNorm) else (bn.weight, bn.bias)
    scale = (1 if gamma is None else gamma) / torch.sqrt(var + bn.eps)
    return Affine(scale, (0 if beta is None else beta) - scale * mean)


@torch.no_grad()
def fold_batch_norm(model: nn.Module) -> nn.Module:
    """A copy of the model, in eval mode, that predicts the same and has no BN layers.

    A BN that follows a linear layer or a convolution in an nn.Sequential goes into that layer's weights, and
    leaves an nn.Identity. Any other becomes an `Affine`. A linear layer is taken to give [batch, feature].
    """
    holder = nn.ModuleList([copy.deepcopy(model)])  # so that the model may itself be a BN
    for parent, name, before, layer in neighbours(holder):
        if isinstance(layer, AnyBatchNorm):
            affine = as_affine(layer)
            if before and (folded := _folded(parent.get_submodule(before), layer, affine)):
                replace_child(parent, before, folded)
                replace_child(parent, name, nn.Identity())
            else:
                replace_child(parent, name, affine)
    return holder[0].eval()


def _folded(layer: nn.Module, bn: AnyBatchNorm, affine: Affine) -> nn.Module | None:
    # A subclass may compute something else, such as normalized weights.
    if type(layer) not in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return None
    assert isinstance(layer, nn.Linear | Convolution)
    across_maps = isinstance(layer, nn.Linear) and isinstance(bn, nn.BatchNorm2d | nn.BatchNorm3d)
    if affine.scale.shape != layer.weight.shape[:1] or across_maps:
        return None
    folded = copy.deepcopy(layer)  # its weights may be used elsewhere too
    folded.weight.mul_(affine.scale.view(-1, *[1] * (layer.weight.dim() - 1)))
    folded.bias = nn.Parameter(affine.shift + (0 if layer.bias is None else affine.scale * layer.bias))
    return folded
