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
    resized = _resized(logits)
    generator = torch.Generator().manual_seed(0)
    order = torch.rand(logits.shape, generator=generator).argsort(0)
    classless = resized.gather(0, order)  # each class's scores, dealt to other examples
    return (
        _is_more_informative(logits, rival)
        and _is_more_informative(resized, _resized(rival))
        and _is_more_informative(resized, _resized(classless))
    )


def _is_more_informative(logits: Tensor, rival: Tensor) -> bool:
    return is_clear_gain(_information(logits), _information(rival), _LEAST_GAIN)


def _resized(logits: Tensor) -> Tensor:
    """Centre each example's logits, and scale them all to a root mean square of _COMMON_SIZE."""
    centred = logits - logits.mean(1, keepdim=True)
    return centred * _COMMON_SIZE / centred.square().mean().sqrt()


def _information(logits: Tensor) -> list[float]:
    """Return each prediction's KL divergence from the average prediction.

    Their mean is the mutual information of input and class.
    """
    log_predictions = logits.log_softmax(1)
    log_average = log_predictions.logsumexp(0) - math.log(len(logits))
    divergences = (log_predictions.exp() * (log_predictions - log_average)).sum(1)
    return divergences.tolist()
