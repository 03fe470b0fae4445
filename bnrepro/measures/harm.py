"""Have new statistics made a classifier worse?"""

from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.introspection.batches import Forward, run_on_batch, uncompiled
from bnrepro.introspection.reshuffling import example_count
from bnrepro.measures.scores import Scores
from bnrepro.measures.separation import separates_better
from bnrepro.measures.targets import accuracies, commonest_share, labels_in, logits_in


@torch.no_grad()
def describe_harm(
    old: nn.Module, new: nn.Module, batches: list[Any], forward: Forward | None, is_labelled: bool
) -> str | None:
    """Return a sentence for the user if the new model is clearly the worse classifier of these batches."""
    if is_labelled:
        before = _accuracies(old, batches, forward)
        if before:
            return _describe_lost_accuracy(before, _accuracies(new, batches, forward), batches)

    old_logits = _all_logits(old, batches, forward)
    new_logits = _all_logits(new, batches, forward)
    if len(old_logits) == len(new_logits) and separates_better(old_logits, new_logits):
        return "New statistics blur the classes that the model tells apart, as when it has learned to rely on the old."
    return None


def _accuracies(model: nn.Module, batches: list[Any], forward: Forward | None) -> Scores:
    scores = Scores()
    with uncompiled(model):
        for number, batch in enumerate(batches):
            scores.by_batch[number] = accuracies(run_on_batch(model, batch, forward), labels_in(batch))
    return scores


def _describe_lost_accuracy(before: Scores, after: Scores, batches: list[Any]) -> str | None:
    """Return a sentence if the old model beats both guessing and the new one."""
    if not (before.mean > commonest_share(batches) and before.beats(after)):
        return None
    return f"New statistics lower the accuracy on these batches from {before.mean:.1%} to {after.mean:.1%}."


def _all_logits(model: nn.Module, batches: list[Any], forward: Forward | None) -> Tensor:
    """Return the outputs as [example, class], or an empty tensor if they are anything else."""
    by_batch = []
    with uncompiled(model):
        for batch in batches:
            logits = logits_in(run_on_batch(model, batch, forward))
            if not (isinstance(logits, Tensor) and logits.dim() in (1, 2) and len(logits) == example_count(batch)):
                return torch.empty(0)
            by_batch.append(logits.cpu().float().reshape(len(logits), -1))
    class_counts = {logits.shape[1] for logits in by_batch}
    return torch.cat(by_batch) if len(class_counts) == 1 else torch.empty(0)
