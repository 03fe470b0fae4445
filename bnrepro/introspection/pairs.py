"""Decide whether a BN may be folded into the layers before it."""

import torch
from torch import nn

from bnrepro.introspection.kinds import (
    NONLINEAR_FUNCTIONS,
    NONLINEARITIES,
    Weighted,
    computes_as,
    has_hooks,
    output_features,
)
from bnrepro.introspection.markers import OwnBatchNorm
from bnrepro.introspection.nodes import Node, producers
from bnrepro.introspection.wiring import Wiring

_KEEP_THE_RANK = (nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.AlphaDropout, *NONLINEARITIES)
_OTHER_FEATURES = "its features are not those of the layer before it"


class CannotFold(Exception):
    """A BN cannot go into the layer before it. The message completes "an Affine layer, since ..."."""


def layers_before(bn: nn.Module, features: torch.Size, wiring: Wiring) -> list[Weighted]:
    """Return the layers that make all of this BN's input and nothing else. Raises CannotFold if there are none."""
    if bn in wiring.hidden or not wiring.calls[bn]:
        raise CannotFold("no code that could be followed shows a layer before it")
    sources = []
    for call in wiring.calls[bn]:
        sources += [producer.target for producer in producers(call)]
    layers = list(dict.fromkeys(sources))
    for layer in layers:
        if not isinstance(layer, Weighted):
            raise CannotFold("its input is not always straight from a linear layer or a convolution")
        if not _has_plain_weights(layer):
            raise CannotFold("the layer before it has hooks, computed weights or a forward of its own")
        destinations = {user.target for user in wiring.users_of(layer)}
        if destinations != {bn} or layer in wiring.hidden or layer in wiring.read:
            raise CannotFold("some method or path may also use the layer before it without it")
        if features != (output_features(layer),):
            raise CannotFold(_OTHER_FEATURES)
    return layers


def rank_to_insist_on(
    bn: nn.Module, layers: list[Weighted], accepted: set[int], seen: set[int] | None, wiring: Wiring
) -> int | None:
    """Return the rank that the folded BN's input must be checked for, or None if no wrong one can reach it.

    A rank is a number of dimensions. A BN's features are dimension 1, and the layer's are too only if its output has
    the rank of its weight. `accepted` has the ranks that the BN takes, and `seen` those that it got on the example.
    """
    if getattr(bn, "features_last", False):
        if not all(isinstance(layer, nn.Linear) for layer in layers):
            raise CannotFold(_OTHER_FEATURES)
        return None
    rank, *others = {layer.weight.dim() for layer in layers}
    if others or rank not in accepted or (seen and seen != {rank}):
        raise CannotFold(_OTHER_FEATURES)
    if rank == 2:  # noqa: SIM108
        # A linear layer keeps any dimensions before its features.
        wrong = accepted - {2}
    else:
        # A convolution takes one example without a batch.
        wrong = accepted & {rank - 1}
    if not wrong or all(map(_is_flat, wiring.calls[bn])):
        return None
    if not seen and 2 in {rank, *wrong}:
        raise CannotFold("that depends on the number of dimensions of its input (give example= to settle it)")
    return rank


def _has_plain_weights(layer: Weighted) -> bool:
    """Return whether the layer computes Wu + b from its stored parameters, and nothing else."""
    stored = "bias" in layer._parameters and type(layer._parameters.get("weight")) is nn.Parameter
    return stored and computes_as(layer, *Weighted.__args__) and not has_hooks(layer)


def _is_flat(node: Node) -> bool:
    """Return whether the code alone shows that this value is [batch, feature]."""
    layer = node.target
    arguments = node.args[1:]  # those after the tensor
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
    keeps_the_rank = computes_as(layer, *_KEEP_THE_RANK, *OwnBatchNorm.__subclasses__())
    return keeps_the_rank and all(map(_is_flat, producers(node)))
