"""Without labels: does one classifier tell the examples apart more cleanly than another?"""

import math
from statistics import mean

import torch
from torch import Tensor

from bnrepro.measures.scores import is_clear_gain

_COMMON_SIZE = 2.0  # of the logits, so that a model gains nothing by being more confident about everything
_FEWEST_EXAMPLES = 32
_LEAST_GAIN = 0.03
_LEAST_INFORMATION = 0.3  # in nats. Two classes that are told apart for certain give 0.69


def separates_better(logits: Tensor, rival: Tensor) -> bool:
    """Return whether `logits` tell classes apart more cleanly than `rival`. Both are [example, class].

    Outputs that do not fall into classes, as a regression's, never do.
    """
    if len(logits) < _FEWEST_EXAMPLES or not logits.isfinite().all():
        return False
    if logits.shape[1] == 1:
        logits = torch.cat([logits, -logits], 1) / 2  # one logit stands for two classes
        rival = torch.cat([rival, -rival], 1) / 2
    if mean(_information(logits)) < _LEAST_INFORMATION:
        return False
    order = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
    classless = _resized(logits).gather(0, order)  # each class's scores, dealt to other examples
    pairs = [(logits, rival), (_resized(logits), _resized(rival)), (_resized(logits), _resized(classless))]
    return all(is_clear_gain(_information(one), _information(other), _LEAST_GAIN) for one, other in pairs)


def _resized(logits: Tensor) -> Tensor:
    centred = logits - logits.mean(1, keepdim=True)
    return centred * _COMMON_SIZE / centred.square().mean().sqrt()


def _information(logits: Tensor) -> list[float]:
    """How far each prediction lies from the average one. The mean is the mutual information of input and class."""
    predictions = logits.log_softmax(1)
    average = predictions.logsumexp(0) - math.log(len(logits))
    return (predictions.exp() * (predictions - average)).sum(1).tolist()
