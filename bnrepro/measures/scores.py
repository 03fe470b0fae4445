"""Score several models on the same batches, and tell a real difference from noise."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnrepro.introspection.batches import LABEL_NAMES, Forward, run_on_batch, uncompiled
from bnrepro.introspection.devices import on_device_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.reshuffling import example_count, take

Metric = Callable[[Any, Any], Any]  # (output, batch) -> a number, where higher is better

_LEVEL = 0.005  # of the one-sided paired t-test
_LEAST_STANDARD_ERRORS = 2
_LEAST_GAIN = 0.01  # of the old score
_LEAST_PIECE = 16  # examples


class Scores:
    """Each model's score on each example or, with a metric, on each of so many pieces of each batch.

    It is false until it holds two scores, since one says nothing about the noise.
    """

    def __init__(self, metric: Metric | None = None, pieces: int = 1) -> None:
        self._metric = metric
        self._pieces = pieces
        self._values: dict[str, list[float]] = defaultdict(list)
        self._weights: list[int] = []
        self._classes: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return len(self._weights) > 1

    def add(self, outputs: Mapping[str, Any], batch: Any) -> None:
        """Score each model's output on one batch."""
        if self._metric:
            self._add_metric(self._metric, outputs, batch)
        else:
            self._add_accuracy(outputs, batch)

    def _add_metric(self, metric: Metric, outputs: Mapping[str, Any], batch: Any) -> None:
        for piece_outputs, piece in _cut(outputs, batch, self._pieces):
            results = {name: metric(output, piece) for name, output in piece_outputs.items()}
            values = {name: _as_number(result) for name, result in results.items()}
            examples = example_count(piece)
            self._keep(values, weight=examples if examples else 1)

    def _add_accuracy(self, outputs: Mapping[str, Any], batch: Any) -> None:
        labels = labels_in(batch)
        accuracies = {name: _accuracy_by_example(output, labels) for name, output in outputs.items()}
        if not all(accuracies.values()):
            return
        self._classes.update(labels[labels >= 0].tolist())
        names = list(accuracies)
        for of_one_example in zip(*accuracies.values(), strict=True):
            self._keep(dict(zip(names, of_one_example, strict=True)), weight=1)

    def _keep(self, values: dict[str, float], weight: int) -> None:
        """Store one score for each model, unless none of them is finite."""
        if any(map(math.isfinite, values.values())):  # or else the data is at fault
            self._weights.append(weight)
            for name, value in values.items():
                self._values[name].append(value)

    def mean(self, name: str) -> float:
        """Return the model's mean score, or NaN if too little was scored."""
        if not self or name not in self._values:
            return math.nan
        return float(np.average(self._values[name], weights=self._weights))

    def beats(self, new: str, old: str) -> bool:
        """Return whether `new` clearly gains on `old`, by more than the uncertainty of the score itself."""
        new_mean = self.mean(new)
        old_mean = self.mean(old)
        if not math.isfinite(new_mean):
            return False
        if not math.isfinite(old_mean):
            return True
        uncertainty = min(self._uncertainty(new), self._uncertainty(old))
        exceeds_uncertainty = new_mean - old_mean > uncertainty
        return exceeds_uncertainty and is_clear_gain(self._values[new], self._values[old], _LEAST_GAIN, self._weights)

    def falls_short(self, name: str, level: float) -> bool:
        """Return whether the model's score is clearly below this level, or is NaN."""
        reaches_level = self.mean(name) + self._uncertainty(name) >= level
        return not reaches_level

    def beats_guessing(self, name: str) -> bool:
        """Return whether the accuracy is above that of always naming the commonest class."""
        if not self:
            return False
        commonest_share = max(self._classes.values()) / self._classes.total()
        return self.mean(name) > commonest_share

    def _uncertainty(self, name: str) -> float:
        """Return how far chance may have moved the model's mean score."""
        return _LEAST_STANDARD_ERRORS * _standard_error(self._values[name], self._weights)


def is_clear_gain(new: list[float], old: list[float], least: float, weights: list[int] | None = None) -> bool:
    """Return whether the gain passes a paired t-test, and is more than the share `least` of the old score."""
    from scipy.special import stdtrit

    if not weights:
        weights = [1] * len(old)
    gains = np.subtract(new, old)
    critical_t = stdtrit(len(gains) - 1, 1 - _LEVEL)
    least_significant = critical_t * _standard_error(gains, weights)
    least_worthwhile = least * abs(np.average(old, weights=weights))
    mean_gain = np.average(gains, weights=weights)
    return bool(mean_gain > max(least_significant, least_worthwhile))


def _standard_error(values: Any, weights: list[int]) -> float:
    """Return the standard error of the values' weighted mean."""
    variance = np.cov(values, aweights=weights)
    return math.sqrt(variance * np.square(weights).sum()) / sum(weights)


@torch.no_grad()
def score(models: Mapping[str, nn.Module], batches: Iterable[Any], forward: Forward | None, scores: Scores) -> Scores:
    """Run each model on each batch, add the results to `scores`, and return those."""
    first = next(iter(models.values()))
    with uncompiled(first):
        for batch in batches:
            outputs = {name: run_on_batch(model, batch, forward) for name, model in models.items()}
            scores.add(outputs, on_device_of(first, batch))
    return scores


def _cut(outputs: Mapping[str, Any], batch: Any, pieces: int) -> list[tuple[Mapping[str, Any], Any]]:
    """Cut the outputs and the batch into so many pieces, or leave them whole if that cannot be done."""
    size = example_count([batch, *outputs.values()])
    if size is None:
        return [(outputs, batch)]
    pieces = min(pieces, size // _LEAST_PIECE)
    if pieces > 1 and all(isinstance(output, Tensor) for output in outputs.values()):
        with suppress(TypeError):
            return [take((outputs, batch), slice(start, None, pieces)) for start in range(pieces)]
    return [(outputs, batch)]


def _as_number(value: Any) -> float:
    """Return the mean of what a metric gave. Raises BadArgument if that is not numeric."""
    try:
        return float(torch.as_tensor(value).cpu().double().mean())
    except (TypeError, RuntimeError):
        raise BadArgument(f"metric must give a number, and it gave a {type(value).__name__}.") from None


def labels_in(batch: Any) -> Any:
    """Return the integer tensor that the batch ends in, or None."""
    if isinstance(batch, Mapping):
        named_labels = [batch[name] for name in LABEL_NAMES if name in batch]
        batch = [*batch.values(), *named_labels]  # so that an item with a label's name comes last
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return None
    last = batch[-1]
    if not isinstance(last, Tensor) or last.dim() == 0:
        return None
    if last.is_floating_point() or last.dtype is torch.bool:
        return None
    return last


def logits_in(output: Any) -> Any:
    """Return the part of a model's output that holds its scores for the classes."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    if isinstance(output, tuple | list):
        return output[0]
    return getattr(output, "logits", output)


def _accuracy_by_example(output: Any, labels: Any) -> list[float]:
    """Return each example's share of right answers. Empty unless the output scores each class for each label."""
    logits = logits_in(output)
    if labels is None or not isinstance(logits, Tensor) or logits.dim() < 2:
        return []
    if labels.dim() == logits.dim():  # such as a column of labels
        labels = labels.squeeze(1)
    for dim in (1, -1):  # the classes come second in a segmentation, and last in a tagged sequence
        if logits.shape[dim] > 1 and logits.select(dim, 0).shape == labels.shape:
            labels = labels.to(logits.device)
            is_right = (logits.argmax(dim) == labels) & ~logits.isnan().any(dim)
            is_counted = labels >= 0  # torch's losses ignore the label -100
            right = is_right.reshape(len(labels), -1).sum(1)
            counted = is_counted.reshape(len(labels), -1).sum(1)
            return (right / counted).tolist()
    return []
