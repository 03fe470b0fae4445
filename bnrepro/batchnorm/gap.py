"""For a model that trains well and fails in eval(): how far are its stored statistics from this data's?"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from bnrepro.batchnorm.exceptions import Notices
from bnrepro.batchnorm.graph.batches import Forward
from bnrepro.batchnorm.graph.copies import copy_of
from bnrepro.batchnorm.graph.kinds import is_batch_norm
from bnrepro.batchnorm.population import Population, measure_populations

if TYPE_CHECKING:
    import pandas as pd


def statistics_gap(model: nn.Module, loader: Iterable[Any], forward: Forward | None = None) -> "pd.DataFrame":
    """A DataFrame with a row for each BN layer, in the model's order. The model is not changed.

    `layer` is its name. `mean_gap` is the root mean square, over its features, of stored mean minus population mean,
    in population standard deviations: 0 is right. `variance_ratio` is the geometric mean of stored variance over
    population variance: 1 is right. Both are NaN for a layer that could not be measured, which a warning names.

    Takes batches and raises ValueError as `with_population_statistics` does, which is also the cure.
    """
    import pandas as pd

    model = copy_of(model)
    notices = Notices(model)
    populations = measure_populations(model, loader, forward, notices)
    rows = [
        (name, *(_gap(bn, populations[bn]) if bn in populations else (math.nan, math.nan)))
        for name, bn in model.named_modules()
        if is_batch_norm(bn)
    ]
    notices.warn()
    return pd.DataFrame(rows, columns=["layer", "mean_gap", "variance_ratio"])


def _gap(bn: Any, population: Population) -> tuple[float, float]:
    eps = getattr(bn, "eps", 1e-5)  # as in the layer, it keeps a constant feature from dividing by zero
    var = population.var + eps
    mean_gap = ((bn.running_mean - population.mean).square() / var).mean().sqrt()
    variance_ratio = ((bn.running_var.to(var) + eps) / var).log().mean().exp()
    return float(mean_gap), float(variance_ratio)
