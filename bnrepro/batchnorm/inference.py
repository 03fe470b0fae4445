"""Algorithm 2, step 11: each BN as one affine map, folded into the layer before it."""

from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.layers import Affine, AnyBatchNorm, BatchNorm, ConvBatchNorm, LinearBatchNorm, RankCheck
from bnrepro.introspection.copies import Model, copy_of, finish_lazy_layers, require_values
from bnrepro.introspection.custom_layers import Parts, take_apart
from bnrepro.introspection.example import ExampleRun
from bnrepro.introspection.exceptions import BadArgument, Notices
from bnrepro.introspection.kinds import (
    TransposedConvolution,
    Weighted,
    computes_as,
    has_broken_statistics,
    has_hooks,
    has_statistics,
    is_batch_norm,
    require_statistics,
)
from bnrepro.introspection.pairs import CannotFold, layers_before, rank_to_insist_on
from bnrepro.introspection.wiring import Wiring

Replacements = dict[nn.Module, nn.Module]

_INSPECTED = "the model looks at its class or its attributes"
_BROKEN = "its stored statistics are not finite, or a variance is negative"


class _LeaveAlone(Exception):
    """A BN must stay as it is. The message completes "Left alone, since ..."."""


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
        parts = take_apart(bn, Affine)
        if parts is not None and parts.rest is None:
            return parts.affine
        raise BadArgument(f"{type(bn).__name__} may do more than BN, so no affine map can stand for it.")
    assert bn.running_mean is not None and bn.running_var is not None
    mean = _at_least_float32(bn.running_mean)
    var = _at_least_float32(bn.running_var)
    gamma = 1 if bn.weight is None else bn.weight
    beta = 0 if bn.bias is None else bn.bias
    scale = gamma / torch.sqrt(var + bn.eps)
    shift = beta - scale * mean
    return Affine(scale, shift, features_last=isinstance(bn, BatchNorm) and bn.features_last)


def _folded(layer: Weighted, affine: Affine) -> Weighted:
    """Return scale * (Wu + b) + shift as one layer, with weights scale * W and bias scale * b + shift."""
    scale: Tensor = affine.scale
    if isinstance(layer, TransposedConvolution):  # its weight is [input, output within the input's group, ...]
        inputs_per_group = len(layer.weight) // layer.groups
        scale = scale.view(layer.groups, -1).repeat_interleave(inputs_per_group, dim=0)
    trailing_ones = [1] * (layer.weight.dim() - scale.dim())
    folded = copy_of(layer)  # its weights may be tied to another layer's
    folded.weight.mul_(scale.view(*scale.shape, *trailing_ones))

    scaled_bias = 0 if layer.bias is None else affine.scale * layer.bias
    bias = affine.shift + scaled_bias
    folded.bias = nn.Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    extremes = torch.stack([*folded.weight.aminmax(), *folded.bias.aminmax()])  # quicker than testing each value
    if not extremes.isfinite().all():
        raise CannotFold("the folded weights would not be finite")
    return folded


def fold_batch_norm(model: Model, example: Any = None) -> Model:
    """Return a copy of the model, of its class and in eval mode, that predicts the same with its BN layers folded away.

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
            seen_ranks = run.ranks if run else {}
            replacements = _plan_replacements(model, layers, seen_ranks, notices)
            model = copy_of(model, replacements)
            model.eval()
        if run and run.outputs:
            run.check(model)
        elif run:
            notices.add("The result is not checked, since the model's output holds no tensor.")
    notices.warn()
    return model


def _plan_replacements(
    model: nn.Module, bns: list[nn.Module], seen_ranks: dict[nn.Module, set[int]], notices: Notices
) -> Replacements:
    """Decide what replaces each BN and the layers before it, and note each BN that is not folded.

    `seen_ranks` has the numbers of dimensions of each BN's inputs on the example.
    """
    wiring = Wiring(model)
    dtypes = {parameter.dtype for parameter in model.parameters()}
    replacements: Replacements = {}
    for bn in bns:
        seen = seen_ranks.get(bn)
        try:
            _require_replaceable(bn, wiring)
            parts = _affine_and_rest(bn, seen, dtypes)
        except _LeaveAlone as reason:
            notices.about(bn, f"Left alone, since {reason}")
            continue

        shortfall = None
        try:
            planned = _plan_fold(bn, parts, seen, wiring)
        except CannotFold as reason:
            planned = {bn: _in_turn(parts.affine, parts.rest)}
            shortfall = f"Not folded but made an Affine layer, since {reason}"

        if wiring.tells_apart(bn, planned[bn]):
            notices.about(bn, f"Left alone, since {_INSPECTED}")
            continue
        replacements |= planned
        if shortfall:
            notices.about(bn, shortfall)
    if wiring.hidden.intersection(bns):
        wiring.name_the_unreadable(notices)
    return replacements


def _require_replaceable(bn: nn.Module, wiring: Wiring) -> None:
    """Raise _LeaveAlone if the BN has no usable statistics, or if the model would miss it."""
    if not has_statistics(bn):
        raise _LeaveAlone("it has no running_mean and running_var")
    if has_broken_statistics(bn):
        raise _LeaveAlone(_BROKEN)
    if isinstance(bn, torch.jit.ScriptModule):
        raise _LeaveAlone("it is compiled by TorchScript")
    if has_hooks(bn):
        raise _LeaveAlone("it has hooks")
    if bn in wiring.read or any(call.keywords for call in wiring.calls.get(bn, [])):
        raise _LeaveAlone(_INSPECTED)


def _affine_and_rest(bn: nn.Module, seen: set[int] | None, dtypes: set[torch.dtype]) -> Parts[Affine]:
    """Split a BN into its affine map and whatever follows that. Raises _LeaveAlone if it cannot be split."""
    if isinstance(bn, AnyBatchNorm) and _is_plain(bn):
        return Parts(as_affine(bn), _accepted_ranks(bn))
    if any(dtype != bn.running_mean.dtype for dtype in dtypes):
        raise _LeaveAlone("it may do more than BN, such as change the precision")
    parts = take_apart(bn, Affine)
    if parts is not None:
        # On [batch, feature] alone, a layer that normalizes the last dimension cannot be told from a BN.
        is_certain = seen <= parts.ranks if seen else parts.ranks != {2}
        if is_certain:
            return parts
    raise _LeaveAlone("it may do more than BN")


def _plan_fold(bn: nn.Module, parts: Parts[Affine], seen: set[int] | None, wiring: Wiring) -> Replacements:
    """Return the replacements that fold this BN into the layers before it. Raises CannotFold."""
    before = layers_before(bn, parts.affine.scale.shape, wiring)
    rank = rank_to_insist_on(bn, before, parts.ranks, seen, wiring)
    rank_check = RankCheck(rank) if rank else None
    replacements = {bn: _in_turn(rank_check, parts.rest)}
    for layer in before:
        replacements[layer] = _folded(layer, parts.affine)
    return replacements


def _accepted_ranks(bn: AnyBatchNorm) -> set[int]:
    """Return the numbers of dimensions that this layer's input can have."""
    if isinstance(bn, LinearBatchNorm):
        return {1 + len(bn.shape)}
    if isinstance(bn, nn.BatchNorm1d):
        return {2, 3}
    if isinstance(bn, nn.BatchNorm2d):
        return {4}
    if isinstance(bn, nn.BatchNorm3d):
        return {5}
    if isinstance(bn, ConvBatchNorm):
        return {3, 4, 5}
    return {2, 3, 4, 5}


def _in_turn(first: nn.Module | None, second: nn.Module | None) -> nn.Module:
    """Return one module that runs those of the two that are given."""
    modules = [module for module in (first, second) if module is not None]
    if not modules:
        return nn.Identity()
    if len(modules) == 1:
        return modules[0]
    return nn.Sequential(*modules)


def _is_plain(bn: nn.Module) -> bool:
    """Return whether this is one of torch's or our BN layers, with none of its code overridden."""
    return computes_as(bn, *AnyBatchNorm.__args__)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
