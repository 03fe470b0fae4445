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

from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.markers import OwnAffine

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
TransposedConvolution = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Weighted = nn.Linear | Convolution | TransposedConvolution

NONLINEARITIES: tuple[type[nn.Module], ...] = (
    *(nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softplus, nn.Softsign),
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
)
_FUNCTION_NAMES = (
    *("sigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish", "softplus", "softsign"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu", "silu", "mish"),
)
_COMPUTING_METHODS = ("__call__", "forward", "_conv_forward", "_normalize")
_TRUSTED_PACKAGES = ("torch.nn.", "torch.ao.nn.", "torch._dynamo.", "bnrepro.models.inception.")


def _nonlinear_functions() -> set[Any]:
    """Return the nonlinearities as a graph names them.

    A method is a string, a function is itself, and a layer that is made on the spot is its class.
    """
    in_place_names = [f"{name}_" for name in _FUNCTION_NAMES]
    targets: set[Any] = set(NONLINEARITIES)
    for name in (*_FUNCTION_NAMES, *in_place_names):
        targets |= {name, getattr(F, name, name), getattr(torch, name, name)}
    return targets


NONLINEAR_FUNCTIONS = _nonlinear_functions()


def output_features(layer: Weighted) -> int:
    """Return the number of features, or of feature maps, that the layer makes."""
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def has_statistics(layer: nn.Module) -> bool:
    """Return whether the layer stores a running mean and variance."""
    return all(isinstance(getattr(layer, name, None), Tensor) for name in ("running_mean", "running_var"))


def require_statistics(layers: Sequence[nn.Module]) -> None:
    """Raise BadArgument if all of these BN layers were built to store no statistics."""
    if layers and all(isinstance(bn, _BatchNorm) and not has_statistics(bn) for bn in layers):
        raise BadArgument(f"{layers[0]} stores no statistics. Build it with track_running_stats=True.")


def is_batch_norm(layer: nn.Module) -> bool:
    """Return whether the layer is some form of BN: by its class, by its statistics, or by its name."""
    if isinstance(layer, _BatchNorm):
        return True
    if any(isinstance(getattr(layer, name, None), Tensor) for name in ("running_mean", "moving_mean")):
        return not isinstance(layer, _InstanceNorm)
    return "batchnorm" in type(layer).__name__.lower() and not any(layer.children())


def is_layer(module: nn.Module) -> bool:
    """Return whether the module is one node of a graph, rather than the steps in its forward."""
    return isinstance(module, (Weighted, OwnAffine, torch.jit.ScriptModule, *NONLINEARITIES)) or is_batch_norm(module)


def calls_its_children_whole(module: nn.Module) -> bool:
    """Return whether the module can be trusted, without reading its code, to do no more than call its children.

    Our Inception modules run several convolutions as one, which gives what calling each would.
    """
    is_trusted = type(module).__module__.startswith(_TRUSTED_PACKAGES)
    return is_trusted and not isinstance(module, nn.Sequential)


def has_hooks(layer: nn.Module) -> bool:
    """Return whether a forward hook runs with this layer, be it the layer's own or a global one."""
    on_all_layers = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    return bool(layer._forward_hooks or layer._forward_pre_hooks or on_all_layers)


def computes_as(layer: nn.Module, *classes: type[nn.Module]) -> bool:
    """Return whether the layer is of one of these classes, and neither a subclass nor itself overrides the code."""
    if any(name in vars(layer) for name in _COMPUTING_METHODS):
        return False
    return any(isinstance(layer, kind) and _inherits_the_code(type(layer), kind) for kind in classes)


def _inherits_the_code(subclass: type, base: type) -> bool:
    return all(getattr(subclass, name, None) is getattr(base, name, None) for name in _COMPUTING_METHODS)


def batch_norms(model: nn.Module) -> dict[str, Any]:
    """Return the model's BN layers by name, in the model's order."""
    return {name: layer for name, layer in model.named_modules() if is_batch_norm(layer)}


def has_broken_statistics(bn: Any) -> bool:
    """Return whether a stored mean or variance is not finite, or a variance is negative."""
    if not has_statistics(bn):
        return False
    is_sound = bn.running_mean.isfinite() & bn.running_var.isfinite() & (bn.running_var >= 0)
    return not is_sound.all()


def frozen_layers(model: nn.Module) -> list[str]:
    """Name the BN layers that were held still while the rest of the model trained, and relies on their statistics."""
    with_parameters = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    some_layer_learns = any(parameter.requires_grad for parameter in model.parameters())
    some_layer_trains = any(layer.training for layer in with_parameters)

    frozen = []
    learns = True  # of the latest layer with parameters, which a BN with affine=False goes by
    for name, layer in model.named_modules():
        own_parameters = list(layer.parameters(recurse=False))
        if own_parameters:
            learns = any(parameter.requires_grad for parameter in own_parameters)
        if not is_batch_norm(layer) or not has_statistics(layer) or has_broken_statistics(layer):
            continue
        frozen_by_class = not own_parameters and not isinstance(layer, _BatchNorm)  # as FrozenBatchNorm2d is
        frozen_by_gradients = some_layer_learns and (frozen_by_class or not learns)
        frozen_by_mode = some_layer_trains and not layer.training
        if frozen_by_gradients or frozen_by_mode:
            frozen.append(name)
    return frozen


def matching_layers(model: nn.Module, patterns: str | Sequence[str]) -> list[str]:
    """Name the BN layers that a pattern matches, or that lie in a module that it matches."""
    if isinstance(patterns, str):
        patterns = [patterns]
    names = list(batch_norms(model))
    chosen = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, str(pattern)) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            raise BadArgument(f"layers= has {pattern!r}, which matches no BN. The model has: {', '.join(names)}.")
        chosen |= matches
    return [name for name in names if name in chosen]
