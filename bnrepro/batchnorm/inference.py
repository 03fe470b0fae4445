"""Algorithm 2, step 11: each BN as one affine map, folded into the layer before it."""

from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import BadArgument, Notices
from bnrepro.batchnorm.graph.copies import Model, copy_of, finish_lazy_layers, require_values
from bnrepro.batchnorm.graph.custom_layers import Parts, take_apart
from bnrepro.batchnorm.graph.example import ExampleRun
from bnrepro.batchnorm.graph.kinds import computes_as, has_broken_statistics, has_hooks, has_statistics, is_batch_norm
from bnrepro.batchnorm.graph.pairs import CannotFold, accepted_ranks, layers_before, rank_to_insist_on
from bnrepro.batchnorm.graph.wiring import Wiring
from bnrepro.batchnorm.layers import Affine, AnyBatchNorm, BatchNorm, RankCheck, TransposedConvolution, Weighted
from bnrepro.batchnorm.population import require_statistics

Replacements = dict[nn.Module, nn.Module]
_INSPECTED = "Left alone, since the model looks at its class or its attributes"
_BROKEN = "its stored statistics are not finite, or a variance is negative"


@torch.no_grad()
def as_affine(bn: AnyBatchNorm) -> Affine:
    """Step 11: y = gamma / sqrt(Var + eps) * x + (beta - gamma * E / sqrt(Var + eps)).

    Takes a BN layer and returns its `Affine`. Raises ValueError if it stores no statistics, or does more than BN.
    """
    require_statistics([bn])
    require_values(bn)
    if has_broken_statistics(bn):
        raise BadArgument(f"No affine map can stand for {bn}, since {_BROKEN}.")
    if not _is_plain(bn):
        if (parts := take_apart(bn)) and parts.rest is None:
            return parts.affine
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
        scale = scale.view(layer.groups, -1).repeat_interleave(len(layer.weight) // layer.groups, dim=0)
    folded = copy_of(layer)  # its weights may be tied to another layer's
    folded.weight.mul_(scale.view(*scale.shape, *[1] * (layer.weight.dim() - scale.dim())))
    bias = affine.shift + (0 if layer.bias is None else affine.scale * layer.bias)
    folded.bias = nn.Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    if not (folded.weight.isfinite().all() and folded.bias.isfinite().all()):
        raise CannotFold("the folded weights would not be finite")
    return folded


def fold_batch_norm(model: Model, example: Any = None) -> Model:
    """A copy of the model, of its class and in eval mode, that predicts the same with its BN layers folded away.

    A BN that alone reads a linear layer or a convolution, on every path through every method, goes into that
    layer's weights. It leaves an nn.Identity, or the activation that it had built in. Any other BN becomes an `Affine`,
    or stays if no affine map can stand for it. One warning names both kinds.

    `example` is a batch of input, or a tuple of the forward's arguments. It settles whether a layer's features are
    those of the nn.BatchNorm1d after it, and the copy is checked on it.

    Raises ValueError if no BN stores statistics, if the model cannot run on the example, or if that check fails.
    """
    model = copy_of(model)
    require_values(model)
    finish_lazy_layers(model)
    model.eval()
    notices = Notices(model)
    layers = [layer for layer in model.modules() if is_batch_norm(layer)]
    require_statistics(layers)
    with torch.no_grad():
        run = None if example is None else ExampleRun(model, example)
        if layers:
            wiring, dtypes = Wiring(model), {parameter.dtype for parameter in model.parameters()}
            replacements: Replacements = {}
            for bn in layers:
                planned, shortfall = _plan(bn, wiring, run.ranks.get(bn) if run else None, dtypes)
                if planned and wiring.tells_apart(bn, planned[bn]):
                    planned, shortfall = {}, _INSPECTED
                replacements |= planned
                if shortfall:
                    notices.about(bn, shortfall)
            if wiring.hidden.intersection(layers):
                wiring.name_the_unreadable(notices)
            model = copy_of(model, replacements)
            model.eval()
        if run and run.outputs:
            run.check(model)
        elif run:
            notices.add("The result is not checked, since the model's output holds no tensor.")
    notices.warn()
    return model


def _plan(
    bn: nn.Module, wiring: Wiring, seen: set[int] | None, dtypes: set[torch.dtype]
) -> tuple[Replacements, str | None]:
    """The layers to replace for this BN and, unless that folds it, what to tell the caller."""
    if not has_statistics(bn):
        return {}, "Left alone, since it has no running_mean and running_var"
    if has_broken_statistics(bn):
        return {}, f"Left alone, since {_BROKEN}"
    if isinstance(bn, torch.jit.ScriptModule):
        return {}, "Left alone, since it is compiled by TorchScript"
    if has_hooks(bn):
        return {}, "Left alone, since it has hooks"
    if bn in wiring.read or any(call.keywords for call in wiring.calls.get(bn, [])):
        return {}, _INSPECTED
    if isinstance(bn, AnyBatchNorm) and _is_plain(bn):
        parts: Parts | None = Parts(as_affine(bn), accepted_ranks(bn))
    elif any(dtype != bn.running_mean.dtype for dtype in dtypes):
        return {}, "Left alone, since it may do more than BN, such as change the precision"
    else:
        parts = take_apart(bn)
        # On [batch, feature] alone, a layer that normalizes the last dimension cannot be told from a BN.
        if parts is None or not (seen <= parts.ranks if seen else parts.ranks != {2}):
            return {}, "Left alone, since it may do more than BN"
    assert parts is not None
    affine, accepted, rest = parts
    try:
        before = layers_before(bn, affine.scale.shape, wiring)
        rank = rank_to_insist_on(bn, before, accepted, seen, wiring)
        stand_in = _in_turn(RankCheck(rank) if rank else None, rest)
        return {bn: stand_in} | {layer: _folded(layer, affine) for layer in before}, None
    except CannotFold as reason:
        return {bn: _in_turn(affine, rest)}, f"Not folded but made an Affine layer, since {reason}"


def _in_turn(first: nn.Module | None, second: nn.Module | None) -> nn.Module:
    return nn.Sequential(first, second) if first and second else first or second or nn.Identity()


def _is_plain(bn: nn.Module) -> bool:
    return computes_as(bn, BatchNorm, *AnyBatchNorm.__args__)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
