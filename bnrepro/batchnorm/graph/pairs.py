"""Decide whether a BN may be folded into the layers before it."""

import torch
from torch import nn

from bnrepro.batchnorm.graph.kinds import NONLINEAR_FUNCTIONS, NONLINEARITIES, computes_as, has_hooks, output_features
from bnrepro.batchnorm.graph.nodes import Node, consumers, producers
from bnrepro.batchnorm.graph.wiring import Wiring
from bnrepro.batchnorm.layers import BatchNorm, ConvBatchNorm, LinearBatchNorm, Weighted

_KEEP_THE_RANK = (nn.Linear, BatchNorm, nn.BatchNorm1d, nn.Dropout, nn.AlphaDropout, *NONLINEARITIES)
_OTHER_FEATURES = "its features are not those of the layer before it"


class CannotFold(Exception):
    """The message completes "an Affine layer, since ..."."""


def accepted_ranks(bn: nn.Module) -> set[int]:
    """The numbers of dimensions that the input of one of torch's or our BN layers can have."""
    if isinstance(bn, LinearBatchNorm):
        return {1 + len(bn.shape)}
    by_class = {nn.BatchNorm1d: {2, 3}, nn.BatchNorm2d: {4}, nn.BatchNorm3d: {5}, ConvBatchNorm: {3, 4, 5}}
    return next((ranks for kind, ranks in by_class.items() if isinstance(bn, kind)), {2, 3, 4, 5})


def layers_before(bn: nn.Module, features: torch.Size, wiring: Wiring) -> list[Weighted]:
    """The layers that make all of this BN's input and nothing else. Raises CannotFold if there are none."""
    if bn in wiring.hidden or not wiring.calls[bn]:
        raise CannotFold("no code that could be followed shows a layer before it")
    layers = list({source.target: None for call in wiring.calls[bn] for source in producers(call)})
    for layer in layers:
        if not isinstance(layer, Weighted):
            raise CannotFold("its input is not always straight from a linear layer or a convolution")
        if not _has_plain_weights(layer):
            raise CannotFold("the layer before it has hooks, computed weights or a forward of its own")
        destinations = {user.target for call in wiring.calls[layer] for user in consumers(call)}
        if destinations != {bn} or layer in wiring.hidden or layer in wiring.read:
            raise CannotFold("some method or path may also use the layer before it without it")
        if features != (output_features(layer),):
            raise CannotFold(_OTHER_FEATURES)
    return layers


def rank_to_insist_on(
    bn: nn.Module, layers: list[Weighted], accepted: set[int], seen: set[int] | None, wiring: Wiring
) -> int | None:
    """A BN's features are dimension 1. The layer's are too only if its output has as many dimensions as its weight.

    Returns that number, or None if no other can reach the BN. `seen` has those of the example.
    """
    if getattr(bn, "features_last", False):
        if not all(isinstance(layer, nn.Linear) for layer in layers):
            raise CannotFold(_OTHER_FEATURES)
        return None
    rank, *others = {layer.weight.dim() for layer in layers}
    if others or rank not in accepted or (seen and seen != {rank}):
        raise CannotFold(_OTHER_FEATURES)
    # A linear layer keeps any dimensions before its features, and a convolution takes one example without a batch.
    wrong = accepted - {2} if rank == 2 else accepted & {rank - 1}
    if not wrong or all(map(_is_flat, wiring.calls[bn])):
        return None
    if not seen and 2 in {rank, *wrong}:
        raise CannotFold("that depends on the number of dimensions of its input (give example= to settle it)")
    return rank


def _has_plain_weights(layer: Weighted) -> bool:
    stored = "bias" in layer._parameters and type(layer._parameters.get("weight")) is nn.Parameter
    return stored and computes_as(layer, *Weighted.__args__) and not has_hooks(layer)


def _is_flat(node: Node) -> bool:
    """Whether the code alone shows that this value is [batch, feature]."""
    layer, arguments = node.target, node.args[1:]
    if layer in (torch.flatten, "flatten"):
        return arguments in [(1,), (("start_dim", 1),)]
    if layer in ("view", "reshape"):
        return len(arguments) == 2
    if not isinstance(layer, nn.Module):
        return layer in NONLINEAR_FUNCTIONS and all(map(_is_flat, producers(node)))
    if has_hooks(layer):
        return False
    if computes_as(layer, nn.Flatten):
        return (layer.start_dim, layer.end_dim) == (1, -1)
    return computes_as(layer, *_KEEP_THE_RANK) and all(map(_is_flat, producers(node)))
