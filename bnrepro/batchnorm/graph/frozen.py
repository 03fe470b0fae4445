"""Choose the BN layers whose statistics may be replaced."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnrepro.batchnorm.exceptions import BadArgument
from bnrepro.batchnorm.graph.kinds import has_statistics, is_batch_norm


def batch_norms(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if is_batch_norm(layer)}


def has_broken_statistics(bn: Any) -> bool:
    if not has_statistics(bn):
        return False
    return not (bn.running_mean.isfinite() & bn.running_var.isfinite() & (bn.running_var >= 0)).all()


def frozen_layers(model: nn.Module) -> list[str]:
    """The BN layers that were held still while the rest of the model trained, and came to rely on their statistics."""
    weighted = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    some_learn = any(parameter.requires_grad for parameter in model.parameters())
    some_train = any(layer.training for layer in weighted)
    frozen, learns = [], True
    for name, layer in model.named_modules():
        if own := list(layer.parameters(recurse=False)):
            learns = any(parameter.requires_grad for parameter in own)
        if not is_batch_norm(layer) or not has_statistics(layer) or has_broken_statistics(layer):
            continue
        # With affine=False, torch's BN goes by the layer before it. FrozenBatchNorm2d has no parameters either.
        still = not learns or not (own or isinstance(layer, _BatchNorm))
        if (some_learn and still) or (some_train and not layer.training):
            frozen.append(name)
    return frozen


def matching_layers(model: nn.Module, patterns: str | Sequence[str]) -> list[str]:
    """The BN layers that a pattern names, or that lie in a module that it names."""
    names, chosen = list(batch_norms(model)), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {name for name in names if fnmatchcase(name, str(pattern)) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            raise BadArgument(f"layers= has {pattern!r}, which matches no BN. The model has: {', '.join(names)}.")
        chosen |= matches
    return [name for name in names if name in chosen]
