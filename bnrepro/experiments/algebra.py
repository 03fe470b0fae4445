"""Section 3's exact claims, checked in float64 on a trained network and real images."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.batchnorm import BatchNorm, batch_normalize, fold_batch_norm
from bnrepro.experiments.trained import Trained, Values
from bnrepro.mnist.network import as_tensors

_SCALE = 7.0


def measure(trained: Trained) -> Values:
    images, labels = as_tensors(trained.train[:60])
    network, images = copy.deepcopy(trained.network).double(), images.double()
    yield "", "identity", identity_error(network, images)
    yield "", "folding", folding_error(network, images)
    yield "", "bias-cancelled", bias_error(network, images)
    yield "", "scale-invariance", scaling_error(network, images, labels)


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).abs().max() / expected.abs().max()).detach())


def _hidden_linears(network: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in network if isinstance(layer, nn.Linear)][:-1]


def identity_error(network: nn.Sequential, images: Tensor, eps: float = 1e-5) -> float:
    x = network[0](images)
    gamma, beta = torch.sqrt(x.var(0, correction=0, keepdim=True) + eps), x.mean(0, keepdim=True)
    return _error(batch_normalize(x, gamma, beta, eps=eps)[0], x)


def folding_error(network: nn.Sequential, images: Tensor) -> float:
    together = network.eval()(images)
    alone = torch.cat([network(image[None]) for image in images])
    return max(_error(fold_batch_norm(network)(images), together), _error(alone, together))


def bias_error(network: nn.Sequential, images: Tensor) -> float:
    plain, biased = copy.deepcopy(network).train(), copy.deepcopy(network).train()
    random = torch.Generator().manual_seed(0)
    for layer in _hidden_linears(biased):
        layer.bias = nn.Parameter(torch.randn(layer.out_features, generator=random, dtype=images.dtype))
    return _error(biased(images), plain(images))


def scaling_error(network: nn.Sequential, images: Tensor, labels: Tensor) -> float:
    def outcomes(a: float) -> list[Tensor]:
        scaled, u = copy.deepcopy(network).train(), images.clone().requires_grad_()
        for layer in scaled:
            if isinstance(layer, BatchNorm):
                layer.eps = 0.0
        weights = [layer.weight for layer in _hidden_linears(scaled)]
        for weight in weights:
            weight.data *= a
        logits = scaled(u)
        d_u, *d_weights = torch.autograd.grad(F.cross_entropy(logits, labels), [u, *weights])
        return [logits, d_u, *(a * gradient for gradient in d_weights)]

    return max(map(_error, outcomes(_SCALE), outcomes(1.0)))
