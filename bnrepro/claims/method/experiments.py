"""The measurements behind sections 2 and 3. The exact claims are checked in float64."""

import copy
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bnrepro.batchnorm.inference import fold_batch_norm
from bnrepro.batchnorm.layers import BatchNorm
from bnrepro.batchnorm.transform import batch_normalize, batch_statistics
from bnrepro.claims.trained import Measure, OwnNetworks, Trained, Values
from bnrepro.data.digits.images import Digits
from bnrepro.data.order import BatchOrder
from bnrepro.models.mnist.network import Perturbation, as_tensors, layers_named
from bnrepro.runs.measurements import Finding

_SCALE = 7.0
_JACOBIAN_IMAGES = 100
# Of the layer whose bias grows.
_ROWS, _BATCH, _RATE, _INIT_STD, _EPS, _EVALUATED = 20, 60, 0.1, 0.1, 1e-5, 1000


def algebra(trained: Trained) -> Values:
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


def layer_jacobians(network: nn.Sequential, images: Tensor) -> list[Tensor]:
    """From the second hidden layer on, [image, output, input]: between x_hats with BN, and between Wu + b's without."""
    layers = [layer for layer in network.eval() if not isinstance(layer, Perturbation)]
    nonlinear = [place for place, layer in enumerate(layers) if layer in layers_named(network, "nonlinearity")]
    jacobians = []
    for start, end in itertools.pairwise(nonlinear):
        u = nn.Sequential(*layers[:start])(images).detach().requires_grad_()
        outputs = nn.Sequential(*layers[start:end])(u).sum(dim=0)  # images do not affect each other at inference
        matrices = torch.stack([torch.autograd.grad(output, u, retain_graph=True)[0] for output in outputs], dim=1)
        before, after = layers[start - 1], layers[end - 1]
        if isinstance(before, BatchNorm) and isinstance(after, BatchNorm):
            matrices = matrices * before.gamma / after.gamma[:, None]
        jacobians.append(matrices.detach())
    return jacobians


def jacobian(trained: Trained) -> Values:
    images, _ = as_tensors(trained.test[:_JACOBIAN_IMAGES])
    for layer, matrices in enumerate(layer_jacobians(trained.network, images), start=2):
        logarithms = torch.linalg.svdvals(matrices.double()).log()
        yield f"layer={layer}", "mean-abs-log", float(logarithms.abs().mean())
        for rank, value in enumerate(logarithms.mean(dim=0).exp().tolist(), start=1):
            yield f"layer={layer} rank={rank}", "singular-value", value


def _normalized(x: Tensor, normalization: str) -> Tensor:
    mu, var = batch_statistics(x if normalization == "bn" else x.detach(), (0,))
    return x - mu if normalization == "centred-outside" else (x - mu) / torch.sqrt(var + _EPS)


def bias_growth(digits: Digits, normalization: str, seed: int, steps: int) -> Iterator[Finding]:
    """One layer, x = Wu + b, is normalized and fitted to one-hot labels by squared error.

    The labels' mean is not zero, so the gradient keeps asking for a shift that the centring takes away.
    """
    random = torch.Generator().manual_seed(seed)
    weight = (_INIT_STD * torch.randn(digits.outputs, digits.train.pixels, generator=random)).requires_grad_()
    bias = torch.zeros(digits.outputs, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], _RATE)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        outputs = _normalized(F.linear(images, weight, bias), normalization)
        return F.mse_loss(outputs, F.one_hot(labels, digits.outputs).float())

    test = as_tensors(digits.test[:_EVALUATED])
    for step, members in enumerate(BatchOrder(len(digits.train), _BATCH, seed).batches(0, steps + 1)):
        if step % max(1, steps // _ROWS) == 0:
            for quantity, value in (("loss", loss(*test)), ("bias", bias.norm()), ("weights", weight.norm())):
                yield Finding(step, "bias-growth", f"{normalization} seed={seed}", quantity, value.item())
        optimizer.zero_grad()
        loss(*as_tensors(digits.train[members])).backward()
        optimizer.step()


MEASURES: dict[str, Measure] = {
    "algebra": algebra,
    "jacobian": jacobian,
    "bias-growth": OwnNetworks(bias_growth, ("centred-outside", "scaled-outside", "bn"), 2000),
}
