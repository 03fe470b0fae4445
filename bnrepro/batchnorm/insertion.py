"""Put BN into a network (Algorithm 2, steps 1 to 5, placed as in section 3.2)."""

import copy
from typing import TypeVar

from torch import nn

from bnrepro.batchnorm.layers import ConvBatchNorm, Convolution, LinearBatchNorm
from bnrepro.batchnorm.neighbours import neighbours

Model = TypeVar("Model", bound=nn.Module)

NONLINEARITIES: tuple[type[nn.Module], ...] = (
    *(nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softplus, nn.Softsign),
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
)


def insert_batch_norm(model: Model, eps: float = 1e-5, momentum: float = 0.1) -> Model:
    """A copy of the model in which each g(Wu + b) has become g(BN(Wu)).

    That is wherever, in an nn.Sequential, a nonlinearity follows a linear layer or a convolution. The bias
    goes, since beta does its work. The new layer takes the name of the one before it, with "_bn" added;
    layers that are named by position are numbered anew.
    """
    model = copy.deepcopy(model)
    for parent, name, before, layer in neighbours(model):
        weighted = parent.get_submodule(before) if before else None
        if isinstance(layer, NONLINEARITIES) and isinstance(weighted, nn.Linear | Convolution):
            kind = LinearBatchNorm if isinstance(weighted, nn.Linear) else ConvBatchNorm
            bn = kind(len(weighted.weight), eps, momentum).to(weighted.weight).train(parent.training)
            weighted.register_parameter("bias", None)
            layers = list(parent._modules.items())
            layers.insert(list(parent._modules).index(name), (f"{before}_bn", bn))
            parent._modules = dict(layers)
    for parent in model.modules():
        if isinstance(parent, nn.Sequential) and all(name.removesuffix("_bn").isdigit() for name in parent._modules):
            parent._modules = {str(place): layer for place, layer in enumerate(parent._modules.values())}
    return model
