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

_ALGEBRA_IMAGES = 60
_WEIGHT_FACTOR = 7.0  # the a of section 3.3
_JACOBIAN_IMAGES = 100

# Of the layer whose bias grows.
_LOGGED_ROWS = 20
_BATCH_SIZE = 60
_RATE = 0.1
_INIT_STD = 0.1
_EPS = 1e-5
_TEST_IMAGES = 1000


def algebra(trained: Trained) -> Values:
    """Measure the error of each exact claim, on one batch of training images."""
    images, labels = as_tensors(trained.train[:_ALGEBRA_IMAGES])
    images = images.double()
    network = copy.deepcopy(trained.network).double()
    yield "", "identity", identity_error(network, images)
    yield "", "folding", folding_error(network, images)
    yield "", "bias-cancelled", bias_error(network, images)
    yield "", "scale-invariance", scaling_error(network, images, labels)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference, as a share of the largest expected value."""
    error = (actual - expected).abs().max() / expected.abs().max()
    return float(error.detach())


def _hidden_linears(network: nn.Sequential) -> list[nn.Linear]:
    *hidden, _output = [layer for layer in network if isinstance(layer, nn.Linear)]
    return hidden


def identity_error(network: nn.Sequential, images: Tensor, eps: float = 1e-5) -> float:
    """Return how far BN(x) lies from x, with gamma = sqrt(Var[x] + eps) and beta = E[x]."""
    x = network[0](images)
    gamma = torch.sqrt(x.var(0, correction=0, keepdim=True) + eps)
    beta = x.mean(0, keepdim=True)
    y, *_ = batch_normalize(x, gamma, beta, eps=eps)
    return _relative_error(y, x)


def folding_error(network: nn.Sequential, images: Tensor) -> float:
    """Return how far the logits at inference move when BN is folded, or when each image is predicted alone."""
    together = network.eval()(images)
    one_by_one = torch.cat([network(image[None]) for image in images])
    folded = fold_batch_norm(network)(images)
    return max(_relative_error(folded, together), _relative_error(one_by_one, together))


def bias_error(network: nn.Sequential, images: Tensor) -> float:
    """Return how far the logits in training move when a random bias is put before each BN."""
    unbiased = copy.deepcopy(network).train()
    biased = copy.deepcopy(network).train()
    random = torch.Generator().manual_seed(0)
    for layer in _hidden_linears(biased):
        layer.bias = nn.Parameter(torch.randn(layer.out_features, generator=random, dtype=images.dtype))
    return _relative_error(biased(images), unbiased(images))


def scaling_error(network: nn.Sequential, images: Tensor, labels: Tensor) -> float:
    """Return how far the quantities that section 3.3 calls invariant move when the weights are scaled."""
    scaled = _scale_invariants(network, images, labels, a=_WEIGHT_FACTOR)
    unscaled = _scale_invariants(network, images, labels, a=1.0)
    return max(_relative_error(actual, expected) for actual, expected in zip(scaled, unscaled, strict=True))


def _scale_invariants(network: nn.Sequential, images: Tensor, labels: Tensor, a: float) -> list[Tensor]:
    """Return the logits, the input's gradient and a times each weight's gradient, with weights a times as large."""
    scaled = copy.deepcopy(network).train()
    for layer in scaled:
        if isinstance(layer, BatchNorm):
            layer.eps = 0.0
    weights = [layer.weight for layer in _hidden_linears(scaled)]
    for weight in weights:
        weight.data *= a
    u = images.clone().requires_grad_()
    logits = scaled(u)
    d_u, *d_weights = torch.autograd.grad(F.cross_entropy(logits, labels), [u, *weights])
    return [logits, d_u, *(a * gradient for gradient in d_weights)]


def layer_jacobians(network: nn.Sequential, images: Tensor) -> list[Tensor]:
    """Return the Jacobians from each hidden layer to the next, as [image, output, input].

    With BN they lead from one x_hat to the next, and without it from one Wu + b to the next.
    """
    layers = [layer for layer in network.eval() if not isinstance(layer, Perturbation)]
    nonlinearities = layers_named(network, "nonlinearity")
    places = [place for place, layer in enumerate(layers) if layer in nonlinearities]
    jacobians = []
    for start, end in itertools.pairwise(places):
        below = nn.Sequential(*layers[:start])
        between = nn.Sequential(*layers[start:end])
        inputs = below(images).detach().requires_grad_()
        outputs = between(inputs).sum(dim=0)  # images do not affect each other at inference
        rows = [torch.autograd.grad(output, inputs, retain_graph=True)[0] for output in outputs]
        matrices = torch.stack(rows, dim=1)
        lower = below[-1]
        upper = between[-1]
        if isinstance(lower, BatchNorm) and isinstance(upper, BatchNorm):
            matrices = matrices * lower.gamma / upper.gamma[:, None]  # from between y's to between x_hats
        jacobians.append(matrices.detach())
    return jacobians


def jacobian(trained: Trained) -> Values:
    """Measure the singular values of each layer's Jacobian, as geometric means over test images."""
    images, _ = as_tensors(trained.test[:_JACOBIAN_IMAGES])
    for layer, matrices in enumerate(layer_jacobians(trained.network, images), start=2):
        logarithms = torch.linalg.svdvals(matrices.double()).log()
        yield f"layer={layer}", "mean-abs-log", float(logarithms.abs().mean())
        geometric_means = logarithms.mean(dim=0).exp()
        for rank, value in enumerate(geometric_means.tolist(), start=1):
            yield f"layer={layer} rank={rank}", "singular-value", value


def _normalized(x: Tensor, normalization: str) -> Tensor:
    """Normalize a batch. Only "bn" lets the gradient flow through the statistics."""
    mu, var = batch_statistics(x if normalization == "bn" else x.detach(), (0,))
    if normalization == "centred-outside":
        return x - mu
    return (x - mu) / torch.sqrt(var + _EPS)


def bias_growth(digits: Digits, normalization: str, seed: int, steps: int) -> Iterator[Finding]:
    """Fit one normalized layer, x = Wu + b, to one-hot labels by squared error, and measure its loss and its norms.

    The labels' mean is not zero, so the gradient keeps asking for a shift that the centring takes away.
    """
    random = torch.Generator().manual_seed(seed)
    weight = _INIT_STD * torch.randn(digits.outputs, digits.train.pixels, generator=random)
    weight.requires_grad_()
    bias = torch.zeros(digits.outputs, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], _RATE)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        outputs = _normalized(F.linear(images, weight, bias), normalization)
        return F.mse_loss(outputs, F.one_hot(labels, digits.outputs).float())

    test_images, test_labels = as_tensors(digits.test[:_TEST_IMAGES])
    order = BatchOrder(len(digits.train), _BATCH_SIZE, seed)
    log_every = max(1, steps // _LOGGED_ROWS)
    for step, members in enumerate(order.batches(0, steps + 1)):
        if step % log_every == 0:
            quantities = {"loss": loss(test_images, test_labels), "bias": bias.norm(), "weights": weight.norm()}
            for quantity, value in quantities.items():
                yield Finding(step, "bias-growth", f"{normalization} seed={seed}", quantity, value.item())
        images, labels = as_tensors(digits.train[members])
        optimizer.zero_grad()
        loss(images, labels).backward()
        optimizer.step()


MEASURES: dict[str, Measure] = {
    "algebra": algebra,
    "jacobian": jacobian,
    "bias-growth": OwnNetworks(bias_growth, networks=("centred-outside", "scaled-outside", "bn"), steps=2000),
}
