"""Decide whether a BN may be folded into the layers before it."""

import torch
from torch import fx, nn

from bnrepro.batchnorm.graph.kinds import NONLINEAR_FUNCTIONS, NONLINEARITIES, computes_as, has_hooks, output_features
from bnrepro.batchnorm.graph.tracing import layer_of
from bnrepro.batchnorm.graph.wiring import Wiring, consumers, producer
from bnrepro.batchnorm.layers import BatchNorm, ConvBatchNorm, LinearBatchNorm, Weighted

_KEEP_THE_RANK = (nn.Linear, BatchNorm, nn.BatchNorm1d, nn.Dropout, nn.AlphaDropout, *NONLINEARITIES)


class CannotFold(Exception):
    """The message completes "an Affine layer, since ..."."""


def accepted_ranks(bn: nn.Module) -> set[int]:
    """The numbers of dimensions that the input of one of torch's or our BN layers can have."""
    if isinstance(bn, LinearBatchNorm):
        return {1 + len(bn.shape)}
    by_class = {nn.BatchNorm1d: {2, 3}, nn.BatchNorm2d: {4}, nn.BatchNorm3d: {5}, ConvBatchNorm: {3, 4, 5}}
    return next((ranks for kind, ranks in by_class.items() if isinstance(bn, kind)), {2, 3, 4, 5})


def layers_before(bn: nn.Module, features: torch.Size, ranks: set[int], wiring: Wiring) -> list[Weighted]:
    """The layers that make all of this BN's input and nothing else. Raises CannotFold if there are none."""
    if bn in wiring.hidden or bn not in wiring.calls:
        raise CannotFold("no traceable forward shows a layer before it")
    layers: list[Weighted] = []
    for call in wiring.calls[bn]:
        layer = layer_of(source := producer(call))
        if source is None or not isinstance(layer, Weighted):
            raise CannotFold("its input is not straight from a linear layer or a convolution")
        if not _has_plain_weights(layer):
            raise CannotFold("the layer before it has hooks, computed weights or a forward of its own")
        destinations = {layer_of(user) for each in wiring.calls[layer] for user in consumers(each)}
        if destinations != {bn} or layer in wiring.hidden or layer in wiring.read:
            raise CannotFold("the layer before it may also be used without it")
        _check_features(layer, bn, features, {2} if _is_flat(source) else ranks)
        layers.append(layer)
    return list(dict.fromkeys(layers))


def _has_plain_weights(layer: Weighted) -> bool:
    stored = "bias" in layer._parameters and type(layer._parameters.get("weight")) is nn.Parameter
    return stored and computes_as(layer, *Weighted.__args__) and not has_hooks(layer)


def _check_features(layer: Weighted, bn: nn.Module, features: torch.Size, ranks: set[int]) -> None:
    """A BN's features are dimension 1, and a linear layer's are the last."""
    if isinstance(bn, BatchNorm) and bn.features_last:
        same_dimension = isinstance(layer, nn.Linear)
    else:
        same_dimension = layer.weight.dim() in ranks
        if isinstance(layer, nn.Linear) and same_dimension and len(ranks) > 1:
            raise CannotFold("a linear layer folds only on [batch, feature] input (give example= to settle that)")
    if not same_dimension or features != (output_features(layer),):
        raise CannotFold("its features are not those of the layer before it")


def _is_flat(node: fx.Node | None) -> bool:
    """Whether the graph alone shows that this value is [batch, feature]."""
    if node is None:
        return False
    if (layer := layer_of(node)) is not None:
        if has_hooks(layer):
            return False
        if isinstance(layer, nn.Flatten) and computes_as(layer, nn.Flatten):
            return (layer.start_dim, layer.end_dim) == (1, -1)
        return computes_as(layer, *_KEEP_THE_RANK) and _is_flat(producer(node))
    if node.target in (torch.flatten, "flatten"):
        return (*node.args[1:], *node.kwargs.values()) == (1,) and "end_dim" not in node.kwargs
    if node.op == "call_method" and node.target in ("view", "reshape"):
        return len(node.args) == 3
    return node.op != "placeholder" and node.target in NONLINEAR_FUNCTIONS and _is_flat(producer(node))
