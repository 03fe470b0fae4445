"""What Algorithm 2's population statistics are worth: against moving averages, and on shifted data."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.batchnorm import with_population_statistics
from bnrepro.claims.trained import Measure, Trained, Values, accuracy
from bnrepro.errors import BadInput
from bnrepro.models.mnist.network import as_tensors
from bnrepro.models.mnist.trainer import batch_order

_FLIPPED_SHARE = 0.1  # of a speckled image's pixels
# On every layer, since whether it helps is what these experiments measure.
_algorithm_2 = partial(with_population_statistics, layers="*")


def moving_average(trained: Trained) -> Values:
    """Measure the test accuracy with the run's moving averages, and with Algorithm 2's statistics."""
    images, labels = as_tensors(trained.test)
    yield "stats=moving", "accuracy", accuracy(trained.network, images, labels)
    with_population = _algorithm_2(trained.network, trained.training_batches())
    yield "stats=population", "accuracy", accuracy(with_population, images, labels)


def own_batch(trained: Trained) -> Values:
    """Measure the accuracy in test batches that are made up like the training batches.

    It is taken for each image alone, and with the statistics of its batch.
    """
    order = batch_order(trained.settings, trained.test)
    batch_count = max(1, len(trained.test) // trained.settings.batch_size)
    batches = [as_tensors(trained.test[members]) for members in order.batches(0, batch_count)]
    networks = {"alone": trained.network, "in-batch": copy.deepcopy(trained.network).train()}
    for condition, network in networks.items():
        accuracies = [accuracy(network, images, labels) for images, labels in batches]
        yield condition, "accuracy", sum(accuracies) / len(batches)


def thickened(images: Tensor, _random: torch.Generator) -> Tensor:
    """Grow every stroke by a pixel on each side."""
    side = math.isqrt(images.shape[1])
    if side * side != images.shape[1]:
        raise BadInput("The adaptation experiment needs square images.")
    return F.max_pool2d(images.view(-1, 1, side, side), 3, stride=1, padding=1).flatten(1)


def speckled(images: Tensor, random: torch.Generator) -> Tensor:
    """Flip a random tenth of the pixels."""
    is_flipped = torch.rand(images.shape, generator=random) < _FLIPPED_SHARE
    return torch.where(is_flipped, 1 - images, images)


def adaptation(trained: Trained) -> Values:
    """Measure the accuracy on shifted test images, before and after the statistics are recomputed.

    The new statistics come from shifted training images without their labels. No weight changes.
    """
    images, labels = as_tensors(trained.test)
    original = _algorithm_2(trained.network, trained.training_batches())
    shifts: dict[str, Callable[[Tensor, torch.Generator], Tensor]] = {"thickened": thickened, "speckled": speckled}
    for name, shift in shifts.items():
        random = torch.Generator().manual_seed(trained.settings.seed)
        shifted_images = shift(images, random)
        shifted_batches = (shift(batch, random) for batch in trained.training_batches())
        adapted = _algorithm_2(original, shifted_batches)
        yield f"{name} stats=original", "accuracy", accuracy(original, shifted_images, labels)
        yield f"{name} stats=recomputed", "accuracy", accuracy(adapted, shifted_images, labels)


MEASURES: dict[str, Measure] = {"moving-average": moving_average, "own-batch": own_batch, "adaptation": adaptation}
