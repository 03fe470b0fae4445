"""For a model that trains well and fails in eval(): how far are its stored statistics from this data's?"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import Notices
from bnrepro.batchnorm.graph.batches import Forward
from bnrepro.batchnorm.graph.kinds import batch_norms, has_broken_statistics
from bnrepro.batchnorm.population import NOT_FINITE, SHUFFLED, UNSHUFFLED, measurable_copy
from bnrepro.batchnorm.survey import Statistics, Survey

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["mean_gap", "variance_ratio", "worst_feature", "worst_mean_gap", "worst_variance_ratio"]


def statistics_gap(model: nn.Module, loader: Iterable[Any], forward: Forward | None = None) -> "pd.DataFrame":
    """A DataFrame with a row for each BN layer, in the model's order. The model is not changed.

    `layer` is its name. `mean_gap` is the root mean square, over its features, of stored mean minus population mean,
    in population standard deviations: 0 is right. `variance_ratio` is the geometric mean of stored variance over
    population variance: 1 is right. Averages can hide a fault, so `worst_mean_gap` and `worst_variance_ratio` are
    those of `worst_feature` alone. A warning names any layer that could not be measured, whose row is NaN, and any
    whose stored statistics are not finite.

    Takes batches and raises ValueError as `with_population_statistics` does.
    """
    model = measurable_copy(model)
    notices, layers = Notices(model), batch_norms(model)
    if not layers:
        notices.add("The model has no BN layers.")
    survey = Survey(model, layers, loader, forward)
    survey.require_batches()
    survey.tell_of_exceptions(notices)
    statistics = survey.unbiased_statistics()
    survey.tell_of_bias(notices, SHUFFLED if statistics else UNSHUFFLED)
    for bn in filter(has_broken_statistics, layers.values()):
        notices.about(bn, NOT_FINITE)
    notices.warn()
    return gap_table(model, statistics or survey.statistics())


def gap_table(model: nn.Module, statistics: Mapping[str, Statistics]) -> "pd.DataFrame":
    import pandas as pd

    rows = []
    for name, bn in batch_norms(model).items():
        rows.append({"layer": name} | (_row(bn, statistics[name]) if name in statistics else {}))
    return pd.DataFrame(rows, columns=["layer", *_COLUMNS]).astype({"worst_feature": "Int64"})


def distance(bn: Any, stored: Statistics, population: Statistics) -> float:
    """One number for a layer: about how many standard deviations its normalized values are off."""
    return float(_squared_distances(*_gaps(bn, stored, population)).mean().sqrt())


def _row(bn: Any, population: Statistics) -> dict[str, Any]:
    gaps, ratios = _gaps(bn, (bn.running_mean, bn.running_var), population)
    worst = int(_squared_distances(gaps, ratios).argmax())  # NaN counts as the largest
    values: tuple[Any, ...] = (
        gaps.square().mean().sqrt(),
        ratios.log().mean().exp(),
        worst,
        gaps[worst],
        ratios[worst],
    )
    return dict(zip(_COLUMNS, map(float, values), strict=True))


def _gaps(bn: Any, stored: Statistics, population: Statistics) -> tuple[Tensor, Tensor]:
    """Each feature's mean gap and variance ratio."""
    eps = getattr(bn, "eps", 1e-5) or 1e-12  # as in the layer, it keeps a constant feature from dividing by zero
    (stored_mean, stored_var), (mean, var) = stored, population
    gaps = (stored_mean.detach() - mean).abs() / (var + eps).sqrt()
    return gaps.flatten(), ((stored_var.detach().to(var) + eps) / (var + eps)).flatten()


def _squared_distances(gaps: Tensor, ratios: Tensor) -> Tensor:
    return gaps.square() + (ratios.log() / 2).square()
