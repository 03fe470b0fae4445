"""Section 2's example: normalization that the gradient step does not know about.

One layer, x = Wu + b, is normalized and fitted to one-hot labels by squared error. The labels' mean is not
zero, so the gradient keeps asking for a shift that the centring takes away again.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.batchnorm.transform import batch_statistics
from bnrepro.data.digits.loading import Digits
from bnrepro.data.order import BatchOrder
from bnrepro.mnist.network import as_tensors
from bnrepro.runs.measurements import Finding

NETWORKS = ("centred-outside", "scaled-outside", "bn")
STEPS, ROWS = 2000, 20
_BATCH, _RATE, _INIT_STD, _EPS = 60, 0.1, 0.1, 1e-5
_EVALUATED = 1000


def _normalized(x: Tensor, normalization: str) -> Tensor:
    mu, var = batch_statistics(x if normalization == "bn" else x.detach(), (0,))
    return x - mu if normalization == "centred-outside" else (x - mu) / torch.sqrt(var + _EPS)


def findings(digits: Digits, normalization: str, seed: int, steps: int = STEPS) -> Iterator[Finding]:
    random = torch.Generator().manual_seed(seed)
    weight = (_INIT_STD * torch.randn(digits.outputs, digits.train.pixels, generator=random)).requires_grad_()
    bias = torch.zeros(digits.outputs, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], _RATE)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        outputs = _normalized(F.linear(images, weight, bias), normalization)
        return F.mse_loss(outputs, F.one_hot(labels, digits.outputs).float())

    test = as_tensors(digits.test[:_EVALUATED])
    for step, members in enumerate(BatchOrder(len(digits.train), _BATCH, seed).batches(0, steps + 1)):
        if step % (steps // ROWS) == 0:
            for quantity, value in (("loss", loss(*test)), ("bias", bias.norm()), ("weights", weight.norm())):
                yield Finding(step, "bias-growth", f"{normalization} seed={seed}", quantity, value.item())
        optimizer.zero_grad()
        loss(*as_tensors(digits.train[members])).backward()
        optimizer.step()
