"""For a model that trains well and fails in eval(): how far are its stored statistics from this data's?"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from bnrepro.batchnorm.population import NOT_FINITE, SHUFFLED, UNSHUFFLED, measurable_copy
from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.batches import Forward
from bnrepro.introspection.exceptions import Notices
from bnrepro.introspection.kinds import batch_norms, has_broken_statistics
from bnrepro.introspection.modes import kept_from
from bnrepro.measures.gaps import gap_table

if TYPE_CHECKING:
    import pandas as pd


def statistics_gap(model: nn.Module, loader: Iterable[Any], forward: Forward | None = None) -> "pd.DataFrame":
    """Return a DataFrame with a row for each BN layer, in the model's order. The model is not changed.

    `layer` is its name. `mean_gap` is the root mean square, over its features, of stored mean minus population mean,
    in population standard deviations: 0 is right. `variance_ratio` is the geometric mean of stored variance over
    population variance: 1 is right. Averages can hide a fault, so `worst_mean_gap` and `worst_variance_ratio` are
    those of `worst_feature` alone. A warning names any layer that could not be measured, whose row is NaN, and any
    whose stored statistics are not finite.

    Takes batches and raises ValueError as `with_population_statistics` does.
    """
    original = model
    model = measurable_copy(original)
    forward = kept_from(original, forward)
    notices = Notices(model)
    layers = batch_norms(model)
    if not layers:
        notices.add("The model has no BN layers.")
    survey = Survey(model, layers, loader, forward)
    survey.require_batches()
    survey.tell_of_exceptions(notices)
    statistics = survey.unbiased_statistics()
    if statistics:
        survey.tell_of_bias(notices, SHUFFLED)
    else:
        survey.tell_of_bias(notices, UNSHUFFLED)
        statistics = survey.statistics()
    for bn in layers.values():
        if has_broken_statistics(bn):
            notices.about(bn, NOT_FINITE)
    notices.warn()
    return gap_table(model, statistics)
