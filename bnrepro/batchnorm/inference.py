"""Algorithm 2, step 11: each BN as one affine map, folded into the layer before it."""

from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import BadArgument, Notices
from bnrepro.batchnorm.graph.copies import Model, copy_of
from bnrepro.batchnorm.graph.example import ExampleRun
from bnrepro.batchnorm.graph.kinds import computes_as, has_hooks, has_statistics, is_batch_norm
from bnrepro.batchnorm.graph.lookalikes import measure_affine
from bnrepro.batchnorm.graph.pairs import CannotFold, accepted_ranks, layers_before
from bnrepro.batchnorm.graph.wiring import Wiring, nearest
from bnrepro.batchnorm.layers import Affine, AnyBatchNorm, BatchNorm, TransposedConvolution, Weighted
from bnrepro.batchnorm.population import require_statistics, with_population_statistics

__all__ = ["as_affine", "fold_batch_norm", "with_population_statistics"]

Replacements = dict[nn.Module, nn.Module]
_INSPECTED = "Left alone, since a forward looks at its class or its attributes"


@torch.no_grad()
def as_affine(bn: AnyBatchNorm) -> Affine:
    """Step 11: y = gamma / sqrt(Var + eps) * x + (beta - gamma * E / sqrt(Var + eps)).

    Takes a BN layer and returns its `Affine`. Raises ValueError if it stores no statistics, or does more than BN.
    """
    require_statistics([bn])
    if not _is_plain(bn):
        if measured := measure_affine(copy_of(bn).eval()):
            return measured.affine
        raise BadArgument(f"{type(bn).__name__} may do more than BN, so no affine map can stand for it.")
    assert bn.running_mean is not None and bn.running_var is not None
    mean, var = _widened(bn.running_mean), _widened(bn.running_var)
    gamma, beta = (bn.gamma, bn.beta) if isinstance(bn, BatchNorm) else (bn.weight, bn.bias)
    scale = (1 if gamma is None else gamma) / torch.sqrt(var + bn.eps)
    shift = (0 if beta is None else beta) - scale * mean
    return Affine(scale, shift, features_last=isinstance(bn, BatchNorm) and bn.features_last)


def _folded(layer: Weighted, affine: Affine) -> Weighted:
    """scale * (Wu + b) + shift is one layer, with weights scale * W and bias scale * b + shift."""
    scale: Tensor = affine.scale
    if isinstance(layer, TransposedConvolution):  # its weight is [input, output within the input's group, ...]
        scale = scale.view(layer.groups, -1).repeat_interleave(layer.in_channels // layer.groups, dim=0)
    folded = copy_of(layer)  # its weights may be tied to another layer's
    folded.weight.mul_(scale.view(*scale.shape, *[1] * (layer.weight.dim() - scale.dim())))
    bias = affine.shift + (0 if layer.bias is None else affine.scale * layer.bias)
    folded.bias = nn.Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    if not (folded.weight.isfinite().all() and folded.bias.isfinite().all()):
        raise CannotFold("the folded weights would not be finite")
    return folded


def fold_batch_norm(model: Model, example: Any = None) -> Model:
    """A copy of the model, of its class and in eval mode, that predicts the same with its BN layers folded away.

    A BN that alone reads a linear layer or a convolution goes into that layer's weights, and leaves an nn.Identity.
    Any other plain BN becomes an `Affine`, and a layer that does more than BN stays. One warning names both kinds.

    `example` is a batch of input, or a tuple of the forward's arguments. It settles whether a linear layer's features
    are those of the nn.BatchNorm1d after it, and the copy is checked on it.

    Raises ValueError if no BN stores statistics, if the model cannot run on the example, or if that check fails.
    """
    model = copy_of(model)
    model.eval()
    notices = Notices(model)
    layers = [layer for layer in model.modules() if is_batch_norm(layer)]
    require_statistics(layers)
    with torch.no_grad():
        run = None if example is None else ExampleRun(model, example)
        if layers:
            wiring, dtypes = Wiring(model), {parameter.dtype for parameter in model.parameters()}
            plans = {bn: _plan(bn, wiring, run.ranks.get(bn) if run else None, dtypes) for bn in layers}
            model = _carry_out(model, plans, wiring)
            for bn, (_, shortfall) in plans.items():
                if shortfall:
                    notices.about(bn, shortfall)
        if run and run.outputs:
            run.check(model)
        elif run:
            notices.add("The result is not checked, since the model's output holds no tensor.")
    notices.warn()
    return model


def _plan(
    bn: nn.Module, wiring: Wiring, ranks: set[int] | None, dtypes: set[torch.dtype]
) -> tuple[Replacements, str | None]:
    """The layers to replace for this BN and, unless that folds it, what to tell the caller."""
    if not has_statistics(bn):
        return {}, "Left alone, since it has no running_mean and running_var"
    if has_hooks(bn):
        return {}, "Left alone, since it has hooks"
    if bn in wiring.read or any(call.kwargs for call in wiring.calls.get(bn, [])):
        return {}, _INSPECTED
    if isinstance(bn, AnyBatchNorm) and _is_plain(bn):
        affine, ranks = as_affine(bn), ranks or accepted_ranks(bn)
    elif any(dtype != bn.running_mean.dtype for dtype in dtypes):
        return {}, "Left alone, since it may do more than BN, such as change the precision"
    # On [batch, feature] alone, a layer that normalizes the last dimension cannot be told from a BN.
    elif (measured := measure_affine(bn)) and (ranks <= measured.ranks if ranks else measured.ranks != {2}):
        affine, ranks = measured.affine, ranks or measured.ranks
    else:
        return {}, "Left alone, since it may do more than BN"
    try:
        before = layers_before(bn, affine.scale.shape, ranks, wiring)
        return {bn: nn.Identity()} | {layer: _folded(layer, affine) for layer in before}, None
    except CannotFold as reason:
        return {bn: affine}, f"Not folded but made an Affine layer, since {reason}"


def _carry_out(model: Model, plans: dict[nn.Module, tuple[Replacements, str | None]], wiring: Wiring) -> Model:
    """Make the replacements, less those that some forward notices, as with isinstance(layer, nn.BatchNorm1d)."""
    while True:
        replacements = {old: new for planned, _ in plans.values() for old, new in planned.items()}
        result = copy_of(model, replacements)
        result.eval()
        changed = wiring.forwards_that_differ(result) if replacements else []
        if not changed:
            return result
        for bn in nearest(model, changed, [bn for bn, (planned, _) in plans.items() if planned]):
            plans[bn] = {}, _INSPECTED


def _is_plain(bn: nn.Module) -> bool:
    return computes_as(bn, BatchNorm, *AnyBatchNorm.__args__)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
