"""Algorithm 2, step 10: give each BN its population statistics, E[x] and Var[x], which survey.py adds up."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.batches import Forward
from bnrepro.introspection.copies import Model, copy_of, require_values
from bnrepro.introspection.exceptions import Notices
from bnrepro.introspection.kinds import (
    batch_norms,
    frozen_layers,
    has_broken_statistics,
    matching_layers,
    require_statistics,
)
from bnrepro.introspection.modes import kept_from
from bnrepro.introspection.observing import Statistics
from bnrepro.measures.harm import describe_harm

SHUFFLED = "Their examples were shuffled into new batches."
UNSHUFFLED = "They cannot be shuffled, and were used as they came."
NOT_FINITE = "The stored statistics are not finite, or a variance is negative"


def with_population_statistics(
    model: Model, batches: Iterable[Any], forward: Forward | None = None, *, layers: str | Sequence[str] | None = None
) -> Model:
    """Return a copy of the model, in eval mode, whose BN layers hold E[x] and Var[x] over these batches.

    Each batch is the input, a tuple that starts with the inputs, or a dict; for any other, `forward(model, batch)`
    runs the model. Dropout is off meanwhile, as it will be at inference.

    The frozen layers of a partly frozen model keep their statistics. All layers do if new statistics clearly make a
    classifier worse on these batches: less accurate or, without labels, less able to tell its classes apart.
    `layers`, such as ["head.*"], replaces the statistics of exactly those layers, whatever the result. One warning
    names all that was left out.

    Raises ValueError if no batch has two examples, if the model cannot run on a batch, or if no BN stores statistics.
    """
    original = measurable_copy(model)
    forward = kept_from(model, forward)
    result = copy_of(model).eval()
    notices = Notices(result)
    bns = batch_norms(result)
    if not bns:
        notices.add("The model has no BN layers.")

    if layers is None:
        frozen = frozen_layers(model)
        for name in frozen:
            notices.about(bns[name], "Left as it was, since it is frozen; layers= overrules that")
        chosen = [name for name in bns if name not in frozen]
    else:
        chosen = matching_layers(model, layers)
    caller_chose = layers is not None

    survey = Survey(result, chosen, batches if chosen else [], forward)
    survey.require_batches()
    survey.tell_of_exceptions(notices)
    statistics = _statistics_to_store(survey, notices, accept_bias=caller_chose)
    store_statistics(result, statistics)
    for bn in bns.values():
        if has_broken_statistics(bn):
            notices.about(bn, NOT_FINITE)

    # Without labels, harm is only a guess, which must not nag a caller who has chosen the layers.
    if statistics and (survey.is_labelled or not caller_chose):
        harm = describe_harm(original, result, survey.sample.batches(), forward, survey.is_labelled)
        if harm and caller_chose:
            notices.add(harm)
        elif harm:
            notices.add(f'{harm} So nothing was changed; layers="*" overrules that.')
            result = original
    notices.warn()
    return result


def _statistics_to_store(survey: Survey, notices: Notices, accept_bias: bool) -> dict[str, Statistics]:
    """Return each layer's new statistics. Biased batches that cannot be shuffled give none, unless `accept_bias`."""
    unbiased = survey.unbiased_statistics()
    if unbiased is not None:
        survey.tell_of_bias(notices, SHUFFLED)
        return unbiased
    if accept_bias:
        survey.tell_of_bias(notices, UNSHUFFLED)
        return survey.statistics()
    survey.tell_of_bias(notices, 'They cannot be shuffled, so nothing was changed; layers="*" overrules that.')
    return {}


def measurable_copy(model: Model) -> Model:
    """Return a copy in eval mode. Raises BadArgument if the model has no values, or stores no statistics."""
    model = copy_of(model).eval()
    require_values(model)
    require_statistics(list(batch_norms(model).values()))
    return model


@torch.no_grad()
def store_statistics(model: Model, statistics: Mapping[str, Statistics]) -> Model:
    """Overwrite the stored mean and variance of the named BN layers, and return the same model."""
    layers = batch_norms(model)
    for name, (mean, var) in statistics.items():
        layers[name].running_mean.copy_(mean)
        layers[name].running_var.copy_(var)
    return model
