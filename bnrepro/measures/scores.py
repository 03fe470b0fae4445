"""Score several models on the same batches, and tell a real difference from noise."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnrepro.introspection.batches import LABEL_NAMES, Forward, run, uncompiled
from bnrepro.introspection.devices import on_device_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.reshuffling import size_of, take

Metric = Callable[[Any, Any], Any]  # (output, batch) -> a number, where higher is better

_LEVEL = 0.005  # of the one-sided paired t-test
_LEAST_STANDARD_ERRORS = 2
_LEAST_GAIN = 0.01  # of the old score
_LEAST_PIECE = 16


class Scores:
    """Each model's score on each example or, with a metric, on each of so many pieces of each batch."""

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
            for some_outputs, examples in _cut(outputs, batch, self._pieces):
                values = {name: self._metric(output, examples) for name, output in some_outputs.items()}
                self._keep({name: _number(value) for name, value in values.items()}, size_of(examples) or 1)
            return
        labels = labels_in(batch)
        hits = {name: _hits(output, labels) for name, output in outputs.items()}
        if all(hits.values()):
            self._classes.update(labels[labels >= 0].tolist())
            for example in zip(*hits.values(), strict=True):
                self._keep(dict(zip(hits, example, strict=True)), 1)

    def _keep(self, values: dict[str, float], weight: int) -> None:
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
        """Return whether the gain is clear, and beyond the uncertainty of the score itself."""
        if not math.isfinite(self.mean(new)) or not math.isfinite(self.mean(old)):
            return math.isfinite(self.mean(new))
        values = self._values[new], self._values[old]
        alone = _LEAST_STANDARD_ERRORS * min(_standard_error(scores, self._weights) for scores in values)
        return self.mean(new) - self.mean(old) > alone and is_clear_gain(*values, _LEAST_GAIN, self._weights)

    def falls_short(self, name: str, level: float) -> bool:
        """Return whether the model's score is clearly below this level, or is NaN."""
        return (
            not self.mean(name) + _LEAST_STANDARD_ERRORS * _standard_error(self._values[name], self._weights) >= level
        )

    def beats_guessing(self, name: str) -> bool:
        """Return whether the accuracy is above that of always naming the commonest class."""
        return bool(self) and self.mean(name) > max(self._classes.values()) / self._classes.total()


def is_clear_gain(new: list[float], old: list[float], least: float, weights: list[int] | None = None) -> bool:
    """Return whether it passes a paired t-test, and is more than the share `least` of the old score."""
    from scipy.special import stdtrit

    if not weights:
        weights = [1] * len(old)
    gains = np.subtract(new, old)
    paired = stdtrit(len(gains) - 1, 1 - _LEVEL) * _standard_error(gains, weights)
    return bool(np.average(gains, weights=weights) > max(paired, least * abs(np.average(old, weights=weights))))


def _standard_error(values: Any, weights: list[int]) -> float:
    """The standard error of their weighted mean."""
    return math.sqrt(np.cov(values, aweights=weights) * np.square(weights).sum()) / sum(weights)


@torch.no_grad()
def score(models: Mapping[str, nn.Module], batches: Iterable[Any], forward: Forward | None, scores: Scores) -> Scores:
    """Run each model on each batch, add the results to `scores`, and return those."""
    first = next(iter(models.values()))
    with uncompiled(first):
        for batch in batches:
            scores.add({name: run(model, batch, forward) for name, model in models.items()}, on_device_of(first, batch))
    return scores


def _cut(outputs: Mapping[str, Any], batch: Any, pieces: int) -> list[tuple[Mapping[str, Any], Any]]:
    """Cut the outputs and the batch into so many pieces, or leave them whole if that cannot be done."""
    size = size_of([batch, *outputs.values()]) or 0
    pieces = min(pieces, size // _LEAST_PIECE)
    if pieces > 1 and all(isinstance(output, Tensor) for output in outputs.values()):
        with suppress(TypeError):
            return [take((outputs, batch), slice(start, None, pieces)) for start in range(pieces)]
    return [(outputs, batch)]


def _number(value: Any) -> float:
    try:
        return float(torch.as_tensor(value).cpu().double().mean())
    except (TypeError, RuntimeError):
        raise BadArgument(f"metric must give a number, and it gave a {type(value).__name__}.") from None


def labels_in(batch: Any) -> Any:
    """Return the integer tensor that the batch ends in, or None."""
    if isinstance(batch, Mapping):
        batch = [*batch.values(), *(batch[name] for name in LABEL_NAMES if name in batch)]
    last: Any = batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    whole = isinstance(last, Tensor) and not last.is_floating_point() and last.dtype is not torch.bool
    return last if whole and last.dim() else None


def logits_in(output: Any) -> Any:
    """Return the part of a model's output that holds its scores for the classes."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


def _hits(output: Any, labels: Any) -> list[float]:
    """Each example's share of right answers, or nothing if the output is not a score for each class of each label."""
    output = logits_in(output)
    if labels is None or not isinstance(output, Tensor):
        return []
    labels = labels.squeeze(1) if labels.dim() == output.dim() > 1 else labels
    for dim in (1, -1):  # the classes come second in a segmentation, and last in a tagged sequence
        if output.dim() > 1 and output.shape[dim] > 1 and output.select(dim, 0).shape == labels.shape:
            labels = labels.to(output.device)
            right = (output.argmax(dim) == labels) & ~output.isnan().any(dim)
            counted = labels >= 0  # torch's losses ignore the label -100
            return (right.reshape(len(labels), -1).sum(1) / counted.reshape(len(labels), -1).sum(1)).tolist()
    return []
