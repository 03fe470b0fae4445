"""What kind of layer is this? Does it compute only what its class is known for, and is it frozen?"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from bnrepro.batchnorm.exceptions import BadArgument
from bnrepro.batchnorm.layers import Affine, Weighted

NONLINEARITIES: tuple[type[nn.Module], ...] = (
    *(nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softplus, nn.Softsign),
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
)
_FUNCTION_NAMES = (
    *("sigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish", "softplus", "softsign"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu", "silu", "mish"),
)
# As a graph names them: methods by a string, functions by themselves, and layers made on the spot by their class.
# A final "_" means in place.
NONLINEAR_FUNCTIONS = {
    target
    for name in (*_FUNCTION_NAMES, *(f"{name}_" for name in _FUNCTION_NAMES))
    for target in (name, getattr(F, name, name), getattr(torch, name, name))
} | set(NONLINEARITIES)


def output_features(layer: Weighted) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def has_statistics(layer: nn.Module) -> bool:
    return all(isinstance(getattr(layer, name, None), Tensor) for name in ("running_mean", "running_var"))


def is_batch_norm(layer: nn.Module) -> bool:
    """Whether the layer is some form of BN: by its class, by its statistics, or by its name."""
    if isinstance(layer, _BatchNorm):
        return True
    if any(isinstance(getattr(layer, name, None), Tensor) for name in ("running_mean", "moving_mean")):
        return not isinstance(layer, _InstanceNorm)
    return "batchnorm" in type(layer).__name__.lower() and not any(layer.children())


def is_layer(module: nn.Module) -> bool:
    """Whether the module is one node of a graph, rather than the steps in its forward."""
    return isinstance(module, (Weighted, Affine, torch.jit.ScriptModule, *NONLINEARITIES)) or is_batch_norm(module)


def calls_its_children_whole(module: nn.Module) -> bool:
    """Our Inception modules run several convolutions as one, which gives what calling each would."""
    trusted = type(module).__module__.startswith(
        ("torch.nn.", "torch.ao.nn.", "torch._dynamo.", "bnrepro.models.inception.")
    )
    return trusted and not isinstance(module, nn.Sequential)


def has_hooks(layer: nn.Module) -> bool:
    on_all_layers = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    return bool(layer._forward_hooks or layer._forward_pre_hooks or on_all_layers)


def computes_as(layer: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the layer is of one of these classes, and neither a subclass nor the instance overrides its code."""
    methods = ("__call__", "forward", "_conv_forward", "_normalize")
    return not any(name in vars(layer) for name in methods) and any(
        isinstance(layer, kind)
        and all(getattr(type(layer), name, None) is getattr(kind, name, None) for name in methods)
        for kind in classes
    )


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
