"""Algorithm 2, step 10: give each BN its population statistics, E[x] and Var[x], which survey.py adds up."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnrepro.batchnorm.exceptions import BadArgument, Notices
from bnrepro.batchnorm.graph.batches import Forward, run, uncompiled
from bnrepro.batchnorm.graph.copies import Model, copy_of, require_values
from bnrepro.batchnorm.graph.kinds import (
    batch_norms,
    frozen_layers,
    has_broken_statistics,
    has_statistics,
    matching_layers,
)
from bnrepro.batchnorm.graph.reshuffling import size_of
from bnrepro.batchnorm.graph.scores import Scores, logits_in, score
from bnrepro.batchnorm.graph.separation import separates_better
from bnrepro.batchnorm.survey import Statistics, Survey

SHUFFLED = "Their examples were shuffled into new batches."
UNSHUFFLED = "They cannot be shuffled, and were used as they came."
NOT_FINITE = "The stored statistics are not finite, or a variance is negative"


def with_population_statistics(
    model: Model, batches: Iterable[Any], forward: Forward | None = None, *, layers: str | Sequence[str] | None = None
) -> Model:
    """A copy of the model, in eval mode, whose BN layers hold E[x] and Var[x] over these batches.

    Each batch is the input, a tuple that starts with the inputs, or a dict; for any other, `forward(model, batch)`
    runs the model. Dropout is off meanwhile, as it will be at inference.

    The frozen layers of a partly frozen model keep their statistics. All layers do if new statistics clearly make a
    classifier worse on these batches: less accurate or, without labels, less able to tell its classes apart.
    `layers`, such as ["head.*"], replaces the statistics of exactly those layers, whatever the result. One warning
    names all that was left out.

    Raises ValueError if no batch has two examples, if the model cannot run on a batch, or if no BN stores statistics.
    """
    original, result = measurable_copy(model), copy_of(model).eval()
    notices = Notices(result)
    bns = batch_norms(result)
    if not bns:
        notices.add("The model has no BN layers.")
    frozen = frozen_layers(model) if layers is None else []
    for name in frozen:
        notices.about(bns[name], "Left as it was, since it is frozen; layers= overrules that")
    chosen = [name for name in bns if name not in frozen] if layers is None else matching_layers(model, layers)

    survey = Survey(result, chosen, batches if chosen else [], forward)
    survey.require_batches()
    survey.tell_of_exceptions(notices)
    statistics = survey.unbiased_statistics()
    if statistics is not None:
        survey.tell_of_bias(notices, SHUFFLED)
    elif layers is None:
        survey.tell_of_bias(notices, 'They cannot be shuffled, so nothing was changed; layers="*" overrules that.')
    else:
        survey.tell_of_bias(notices, UNSHUFFLED)
        statistics = survey.statistics()
    store(result, statistics or {})

    for bn in filter(has_broken_statistics, bns.values()):
        notices.about(bn, NOT_FINITE)
    is_checked = statistics and (layers is None or survey.is_labelled)  # a guess must not nag a caller who has chosen
    if is_checked and (harm := _harm(original, result, survey, forward)):
        notices.add(harm + (' So nothing was changed; layers="*" overrules that.' if layers is None else ""))
        result = original if layers is None else result
    notices.warn()
    return result


@torch.no_grad()
def _harm(old: nn.Module, new: nn.Module, survey: Survey, forward: Forward | None) -> str:
    """What to say if the new model is clearly the worse classifier of the batches' examples."""
    batches = survey.sample.batches()
    if survey.is_labelled and (scores := score({"old": old, "new": new}, batches, forward, Scores())):
        if not (scores.beats_guessing("old") and scores.beats("old", "new")):
            return ""
        before, after = scores.mean("old"), scores.mean("new")
        return f"New statistics lower the accuracy on these batches from {before:.1%} to {after:.1%}."
    logits, new_logits = (_logits(model, batches, forward) for model in (old, new))
    if len(logits) == len(new_logits) and separates_better(logits, new_logits):
        return "New statistics blur the classes that the model tells apart, as when it has learned to rely on the old."
    return ""


def _logits(model: nn.Module, batches: list[Any], forward: Forward | None) -> Tensor:
    """[example, class], or empty if the output is anything else."""
    rows = []
    with uncompiled(model):
        for batch in batches:
            logits = logits_in(run(model, batch, forward))
            if not (isinstance(logits, Tensor) and logits.dim() in (1, 2) and len(logits) == size_of(batch)):
                return torch.empty(0)
            rows.append(logits.cpu().float().reshape(len(logits), -1))
    return torch.cat(rows) if len({each.shape[1] for each in rows}) == 1 else torch.empty(0)


def measurable_copy(model: Model) -> Model:
    """A copy in eval mode, or a refusal if there is nothing to measure with."""
    model = copy_of(model).eval()
    require_values(model)
    require_statistics(list(batch_norms(model).values()))
    return model


@torch.no_grad()
def store(model: Model, statistics: Mapping[str, Statistics]) -> Model:
    layers = batch_norms(model)
    for name, (mean, var) in statistics.items():
        layers[name].running_mean.copy_(mean)
        layers[name].running_var.copy_(var)
    return model


def require_statistics(layers: Sequence[nn.Module]) -> None:
    if layers and all(isinstance(bn, _BatchNorm) and not has_statistics(bn) for bn in layers):
        raise BadArgument(f"{layers[0]} stores no statistics. Build it with track_running_stats=True.")
