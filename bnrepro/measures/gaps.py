"""Measure how far one mean and variance of a BN layer lie from another."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from bnrepro.introspection.kinds import batch_norms
from bnrepro.introspection.observing import Statistics

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["layer", "mean_gap", "variance_ratio", "worst_feature", "worst_mean_gap", "worst_variance_ratio"]


def gap_table(model: nn.Module, statistics: Mapping[str, Statistics]) -> "pd.DataFrame":
    """Compare each BN's stored statistics with these. `batchnorm.statistics_gap` describes the columns."""
    import pandas as pd

    rows = []
    for name, bn in batch_norms(model).items():
        row: dict[str, Any] = {"layer": name}
        if name in statistics:
            row |= _gap_columns(bn, statistics[name])
        rows.append(row)
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"worst_feature": "Int64"})


def distance(bn: Any, stored: Statistics, population: Statistics) -> float:
    """Return about how many standard deviations the layer's normalized values are off, with `stored` in use."""
    gaps, ratios = _gaps_and_ratios(bn, stored, population)
    return float(_squared_distances(gaps, ratios).mean().sqrt())


def _gap_columns(bn: Any, population: Statistics) -> dict[str, float]:
    """Return one layer's cells in the table: its gaps over all features, and those of its worst feature."""
    gaps, ratios = _gaps_and_ratios(bn, (bn.running_mean, bn.running_var), population)
    worst = int(_squared_distances(gaps, ratios).argmax())  # NaN counts as the largest
    return {
        "mean_gap": float(gaps.square().mean().sqrt()),
        "variance_ratio": float(ratios.log().mean().exp()),
        "worst_feature": float(worst),
        "worst_mean_gap": float(gaps[worst]),
        "worst_variance_ratio": float(ratios[worst]),
    }


def _gaps_and_ratios(bn: Any, stored: Statistics, population: Statistics) -> tuple[Tensor, Tensor]:
    """Return each feature's gap between the means, in standard deviations, and its ratio of the variances."""
    eps = getattr(bn, "eps", 1e-5)
    if not eps:
        eps = 1e-12  # so that a constant feature does not divide by zero
    stored_mean, stored_var = stored
    mean, var = population
    gaps = (stored_mean.detach() - mean).abs() / (var + eps).sqrt()
    ratios = (stored_var.detach().to(var) + eps) / (var + eps)
    return gaps.flatten(), ratios.flatten()


def _squared_distances(gaps: Tensor, ratios: Tensor) -> Tensor:
    """Join each feature's two errors. Half the log of a ratio of variances is the relative error of the deviation."""
    return gaps.square() + (ratios.log() / 2).square()
