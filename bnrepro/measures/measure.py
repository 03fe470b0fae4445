"""Choose how to score a model's output: by the user's metric, by the kind of its targets, or without any."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnrepro.introspection.devices import map_tensors
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.reshuffling import example_count, per_example_tensors, take
from bnrepro.measures.scores import Metric, Score, Scores
from bnrepro.measures.targets import (
    accuracies,
    as_scores,
    classes_last,
    labels_in,
    logits_in,
    side_by_side,
    targets_in,
)

GIVE_METRIC = "give metric=lambda output, batch: ..., where higher is better."
_ENOUGH_BATCHES = 8  # with fewer, a metric's noise is estimated from pieces of them
_LEAST_PIECE = 16  # examples
_MOST_VALUES_COMPARED = 256  # of one example's output


class Measure(NamedTuple):
    """A way to score outputs. `score(output, batch)` is empty for a batch that has nothing to score against."""

    name: str
    score: Callable[[Any, Any], list[Score]]
    is_share: bool = True  # it is 1 at best, and is shown in percent


ACCURACY = "accuracy"


def by_metric(metric: Metric, batches: Sequence[Any]) -> Measure:
    """Return the measure that the user's metric gives, on batches like these."""
    pieces = 2 * _ENOUGH_BATCHES // len(batches) if len(batches) < _ENOUGH_BATCHES else 1
    tensors_in_a_batch = len(per_example_tensors(batches[0]))

    def score(output: Any, batch: Any) -> list[Score]:
        if len(per_example_tensors(batch)) < tensors_in_a_batch:  # a training batch without labels
            return []
        scores = []
        for piece_of_output, piece in _cut(output, batch, pieces):
            examples = example_count(piece)
            scores.append(Score(_as_number(metric(piece_of_output, piece)), examples if examples else 1))
        return scores

    return Measure("your metric", score, is_share=False)


def is_a_loss(measure: Measure, by_mode: Sequence[Sequence[tuple[Any, Any]]]) -> bool:
    """Return whether the score rises when each example gets another's output. Each mode has outputs with batches."""
    gains = []
    for tried in by_mode:
        real = Scores()
        swapped = Scores()
        for number, (output, batch) in enumerate(tried):
            real.by_batch[number] = measure.score(output, batch)
            if example_count([output, batch]):
                of_others = map_tensors(lambda tensor: tensor.flip(0) if tensor.dim() else tensor, output)
                swapped.by_batch[number] = measure.score(of_others, batch)
        gains.append(swapped.gain_over(real))
    return any(gain.is_clear for gain in gains) and not any(gain.mean < 0 for gain in gains)


def negated(measure: Measure) -> Measure:
    """Return the measure with its sign turned."""

    def score(output: Any, batch: Any) -> list[Score]:
        return [Score(-value, weight) for value, weight in measure.score(output, batch)]

    return Measure(f"the negative of {measure.name}", score, is_share=False)


def _cut(output: Any, batch: Any, pieces: int) -> list[tuple[Any, Any]]:
    """Cut the output and the batch into so many pieces, or leave them whole if that cannot be done."""
    size = example_count([batch, output])
    pieces = min(pieces, size // _LEAST_PIECE) if size else 1
    if pieces > 1 and isinstance(output, Tensor):
        with suppress(TypeError):
            return [take((output, batch), slice(start, None, pieces)) for start in range(pieces)]
    return [(output, batch)]


def _as_number(value: Any) -> float:
    """Return the mean of what a metric gave. Raises BadArgument if that is not numeric."""
    try:
        return float(torch.as_tensor(value).cpu().double().mean())
    except (TypeError, RuntimeError):
        raise BadArgument(f"metric must give a number, and it gave a {type(value).__name__}.") from None


def by_targets(batches: Sequence[Any], tried: Sequence[tuple[Any, Any]]) -> Measure | None:
    """Return the measure that suits the batches' targets, or None if they have none that the output predicts.

    `tried` has some pairs of an output and its batch.
    """
    output, batch = tried[0]
    matched = classes_last(output, labels_in(batch))
    if matched:
        return Measure(ACCURACY, _checked_accuracies)
    if side_by_side(output, targets_in(batch)) is None:
        return None

    all_targets = [targets_in(batch).cpu().float() for batch in batches]
    if all(map(_is_a_distribution, all_targets)):
        return Measure(ACCURACY, _accuracies_by_likeliest_class)
    if all(((targets == 0) | (targets == 1)).all() for targets in all_targets):
        # The output may be a logit or a probability.
        threshold = max((0.0, 0.5), key=lambda value: _mean_score(partial(_overlaps, value), tried))
        name = ACCURACY if all_targets[0][0].numel() == 1 else "the Dice overlap"
        return Measure(name, partial(_overlaps, threshold))
    by_example = [targets.reshape(len(targets), -1) for targets in all_targets]
    variance = variance_among_examples(by_example)
    return Measure("the share of variance explained", partial(_explained_targets, variance))


def _mean_score(score: Callable[[Any, Any], list[Score]], tried: Sequence[tuple[Any, Any]]) -> float:
    values = []
    for output, batch in tried:
        values += [scored.value for scored in score(output, batch)]
    return float(np.mean(values))


def _checked_accuracies(output: Any, batch: Any) -> list[Score]:
    """Return the accuracies. Refuse labels that name no class, as an example's index would."""
    matched = classes_last(output, labels_in(batch))
    if matched:
        logits, labels = matched
        if labels.max() >= logits.shape[-1]:
            raise BadArgument(
                f"The batches end in numbers up to {int(labels.max()):,}, but the model scores {logits.shape[-1]:,} "
                f"classes. If those are no labels, leave them out, or {GIVE_METRIC}"
            )
    return accuracies(output, labels_in(batch))


def _is_a_distribution(targets: Tensor) -> bool:
    """Return whether the targets are one-hot or smoothed labels, along dimension 1."""
    if targets.dim() < 2 or targets.shape[1] < 2:
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-3).all())


def _accuracies_by_likeliest_class(output: Any, batch: Any) -> list[Score]:
    targets = targets_in(batch)
    if side_by_side(output, targets) is None:
        return []
    return accuracies(output, targets.float().argmax(1))


def _overlaps(threshold: float, output: Any, batch: Any) -> list[Score]:
    """Return each example's Dice overlap of yes-or-no answers. For a single answer, that is whether it is right."""
    matched = side_by_side(output, targets_in(batch))
    if matched is None:
        return []
    predictions, targets = matched
    says_yes = (predictions > threshold).float()
    both = (says_yes * targets).sum(1)
    either = says_yes.sum(1) + targets.sum(1)
    overlaps = torch.where(either > 0, 2 * both / either, 1.0)
    return as_scores(overlaps.masked_fill(predictions.isnan().any(1), 0))


def _explained_targets(variance: float, output: Any, batch: Any) -> list[Score]:
    matched = side_by_side(output, targets_in(batch))
    return explained(*matched, variance) if matched else []


def explained(values: Tensor, wanted: Tensor, variance: float) -> list[Score]:
    """Return 1 less each example's squared error, as a share of this variance. The mean of those is R squared."""
    squared_errors = (values - wanted).square().mean(1)
    return as_scores(1 - squared_errors / variance)


def variance_among_examples(by_batch: Sequence[Tensor]) -> float:
    """Return the variance of values [example, place] at each place, averaged. Without shared places, that of all."""
    has_shared_places = len({values.shape[1] for values in by_batch}) == 1
    if not has_shared_places:
        by_batch = [values.reshape(-1, 1) for values in by_batch]
    joined = torch.cat(list(by_batch))
    variance = float((joined - joined.nanmean(0)).square().nanmean())
    return variance if variance > 0 else 1.0


def digest(output: Any) -> Tensor | None:
    """Return a few of each example's output values, as floats [example, value] on the CPU. None if it has no floats."""
    candidates = per_example_tensors(logits_in(output))
    if isinstance(output, Mapping | tuple | list):
        candidates += per_example_tensors(output)
    for tensor in candidates:
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.reshape(len(tensor), -1)
            stride = values.shape[1] // _MOST_VALUES_COMPARED | 1  # odd, so as not to follow one column of a picture
            return values[:, ::stride].cpu().float().clone()
    return None
