"""What Algorithm 2's population statistics are worth: against moving averages, and on shifted data."""

import copy
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bnrepro.batchnorm import with_population_statistics
from bnrepro.claims.trained import Measure, Trained, Values, accuracy
from bnrepro.errors import BadInput
from bnrepro.models.mnist.network import as_tensors
from bnrepro.models.mnist.trainer import batch_order

_FLIPPED = 0.1
_algorithm_2 = partial(with_population_statistics, layers="*")  # whether it helps is what these experiments measure


def moving_average(trained: Trained) -> Values:
    test = as_tensors(trained.test)
    yield "stats=moving", "accuracy", accuracy(trained.network, *test)
    population = _algorithm_2(trained.network, trained.training_batches())
    yield "stats=population", "accuracy", accuracy(population, *test)


def own_batch(trained: Trained) -> Values:
    """Test batches made up like the training batches: each image alone, and with its batch's statistics."""
    settings = trained.settings
    members = batch_order(settings, trained.test).batches(0, max(1, len(trained.test) // settings.batch_size))
    batches = [as_tensors(trained.test[each]) for each in members]
    for condition, network in (("alone", trained.network), ("in-batch", copy.deepcopy(trained.network).train())):
        yield condition, "accuracy", sum(accuracy(network, *batch) for batch in batches) / len(batches)


def thickened(images: Tensor, _random: torch.Generator) -> Tensor:
    """Every stroke grows by a pixel on each side."""
    side = math.isqrt(images.shape[1])
    if side * side != images.shape[1]:
        raise BadInput("The adaptation experiment needs square images.")
    return F.max_pool2d(images.view(-1, 1, side, side), 3, stride=1, padding=1).flatten(1)


def speckled(images: Tensor, random: torch.Generator) -> Tensor:
    return torch.where(torch.rand(images.shape, generator=random) < _FLIPPED, 1 - images, images)


def adaptation(trained: Trained) -> Values:
    """The new statistics come from shifted training images without their labels. No weight changes."""
    images, labels = as_tensors(trained.test)
    original = _algorithm_2(trained.network, trained.training_batches())
    for shift in (thickened, speckled):
        random = torch.Generator().manual_seed(trained.settings.seed)
        shifted = shift(images, random)
        adapted = _algorithm_2(original, (shift(batch, random) for batch in trained.training_batches()))
        yield f"{shift.__name__} stats=original", "accuracy", accuracy(original, shifted, labels)
        yield f"{shift.__name__} stats=recomputed", "accuracy", accuracy(adapted, shifted, labels)


MEASURES: dict[str, Measure] = {"moving-average": moving_average, "own-batch": own_batch, "adaptation": adaptation}
