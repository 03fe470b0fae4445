"""Estimate a model's statistics in several ways, and score each on the evaluation data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from bnrepro.batchnorm.population import store_statistics
from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.observing import Statistics
from bnrepro.measures.scores import Scores
from bnrepro.yours.diagnosing.running import Runner

SMALLISH_BATCH = 16

AGAIN = "training statistics"
ADAPTED = "evaluation statistics"
LARGER = "training statistics in larger batches"
AGAIN_WITH_FROZEN = "training statistics with frozen layers"
ADAPTED_WITH_FROZEN = "evaluation statistics with frozen layers"

# From the plainest. A later one is taken only if it clearly beats those before it.
FROM_TRAINING_DATA = (AGAIN, LARGER, AGAIN_WITH_FROZEN)
FROM_EVALUATION_DATA = (ADAPTED, ADAPTED_WITH_FROZEN)


class Cure(NamedTuple):
    """New statistics for some layers, and the model's scores with them."""

    statistics: Mapping[str, Statistics]
    scores: Scores


def survey(runner: Runner, layers: Sequence[str], batches: Sequence[Any], doing: str) -> Survey:
    """Gather what these BN layers see on the batches, in a copy of the model."""
    return Survey(copy_of(runner.model), layers, runner.showing_progress(batches, doing), runner.forward)


def in_larger_batches(runner: Runner, as_they_came: Survey) -> dict[str, Statistics] | None:
    """Return the statistics of a survey's small batches, once their examples are dealt into larger ones.

    None if they are not small or cannot be dealt. Also if they are biased, since then any estimate deals them.
    """
    if not as_they_came.populations or as_they_came.batch_size > SMALLISH_BATCH or as_they_came.is_biased:
        return None
    shuffled = runner.dealt_anew(as_they_came)
    return survey(runner, list(as_they_came.populations), shuffled, "larger batches").statistics()


def best_estimate(runner: Runner, as_they_came: Survey) -> dict[str, Statistics] | None:
    """Return a survey's statistics, from larger batches if its own are small."""
    larger = in_larger_batches(runner, as_they_came)
    return larger if larger else as_they_came.unbiased_statistics()


def with_statistics(model: nn.Module, statistics: Mapping[str, Statistics]) -> Any:
    """Return a copy of the model that stores these statistics."""
    return store_statistics(copy_of(model), statistics)
