"""Find the targets in a batch and the predictions in an output, and score one against the other."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from bnrepro.introspection.batches import LABEL_NAMES
from bnrepro.measures.scores import Score

_UNLABELLED_PIXEL = 255  # by the convention of VOC and Cityscapes


def targets_in(batch: Any) -> Any:
    """Return the tensor that the batch ends in, after its input. None if it has no such tensor."""
    if isinstance(batch, Mapping):
        named_labels = [batch[name] for name in LABEL_NAMES if name in batch]
        batch = [*batch.values(), *named_labels]  # so that an item with a label's name comes last
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return None
    last = batch[-1]
    return last if isinstance(last, Tensor) and last.dim() > 0 else None


def labels_in(batch: Any) -> Any:
    """Return the integer tensor that the batch ends in, or None."""
    targets = targets_in(batch)
    if targets is None or targets.is_floating_point() or targets.dtype is torch.bool:
        return None
    return targets


def commonest_share(batches: Iterable[Any]) -> float:
    """Return the accuracy of always naming the commonest class, on batches that end in labels."""
    counts: Counter[int] = Counter()
    for batch in batches:
        labels = labels_in(batch)
        classes, occurrences = labels[labels >= 0].cpu().unique(return_counts=True)
        counts.update(dict(zip(classes.tolist(), occurrences.tolist(), strict=True)))
    return max(counts.values(), default=0) / max(1, counts.total())


def logits_in(output: Any) -> Any:
    """Return the part of a model's output that holds its predictions."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    if isinstance(output, tuple | list):
        return output[0]
    return getattr(output, "logits", output)


def classes_last(output: Any, labels: Any) -> tuple[Tensor, Tensor] | None:
    """Return the logits [example, ..., class] and their labels on the CPU. None unless each label has a score a class.

    A label that does not count is negative, as it is for torch's losses.
    """
    logits = logits_in(output)
    if labels is None or not isinstance(logits, Tensor) or logits.dim() < 2:
        return None
    if labels.dim() == logits.dim():  # such as a column of labels
        labels = labels.squeeze(1)
    for dim in (1, -1):  # the classes come second in a segmentation, and last in a tagged sequence
        classes = logits.shape[dim]
        if classes > 1 and logits.select(dim, 0).shape == labels.shape:
            labels = labels.cpu().long()
            if labels.dim() > 1 and classes <= _UNLABELLED_PIXEL:
                labels = labels.masked_fill(labels == _UNLABELLED_PIXEL, -1)
            return logits.cpu().movedim(dim, -1), labels
    return None


def accuracies(output: Any, labels: Any) -> list[Score]:
    """Return each example's share of right answers. Empty unless the output scores each class for each label."""
    matched = classes_last(output, labels)
    if matched is None:
        return []
    logits, labels = matched
    is_right = (logits.argmax(-1) == labels) & ~logits.isnan().any(-1)
    right = is_right.reshape(len(labels), -1).sum(1)
    counted = (labels >= 0).reshape(len(labels), -1).sum(1)
    return as_scores(right / counted)


def side_by_side(output: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """Return the predictions and the targets as floats [example, value] on the CPU. None unless they have one shape."""
    predictions = logits_in(output)
    if targets is None or not isinstance(predictions, Tensor) or predictions.squeeze().shape != targets.squeeze().shape:
        return None
    examples = len(targets)
    return predictions.cpu().float().reshape(examples, -1), targets.cpu().float().reshape(examples, -1)


def as_scores(values: Tensor) -> list[Score]:
    return [Score(value) for value in values.tolist()]
