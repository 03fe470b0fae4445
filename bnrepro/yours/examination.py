"""Make the measurements behind a diagnosis.

All are made on copies, in at most four passes over the training batches and six over the evaluation batches.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import nn

from bnrepro.batchnorm.population import measurable_copy, store_statistics
from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.batches import Forward, require_iterable, run_on_batch
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.devices import on_device_of
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.kinds import batch_norms, frozen_layers, has_statistics
from bnrepro.introspection.observing import Statistics
from bnrepro.introspection.reshuffling import per_example_tensors
from bnrepro.measures.gaps import distance
from bnrepro.measures.scores import Metric, Scores, labels_in, score

# The ways to run a model. The last two are the cures.
TRAINING_MODE = "training mode"  # each BN normalizes by its batch
STORED = "stored"  # eval(), with the statistics that the model came with
AGAIN = "training statistics"  # eval(), with statistics estimated again from the training batches
ADAPTED = "evaluation statistics"  # eval(), with statistics estimated from the evaluation inputs

_ENOUGH_BATCHES = 8  # with fewer, a metric's noise is estimated from pieces of them
_GIVE_METRIC = "give metric=lambda output, batch: ..., where higher is better."


class Examination:
    """Surveys a model's BN layers on both sets of batches, and scores the model with and without each cure.

    Attributes:
        models: The model as it came, under STORED, and a copy with each cure that could be tried.
        layers: The BN layers that store statistics, by name.
        stored: Those layers' stored means and variances.
        frozen: The names of the layers that are left alone.
        train, eval: What the BN layers saw on each set of batches.
        on_train, on_eval: The scores of TRAINING_MODE and STORED on each set of batches.
        statistics: Each cure's means and variances. Empty if the batches give no sound estimate.
        cures: The scores of `models` on the evaluation batches.
    """

    def __init__(
        self,
        model: nn.Module,
        train_batches: Iterable[Any],
        eval_batches: Iterable[Any],
        metric: Metric | None,
        forward: Forward | None,
    ) -> None:
        self.models = {STORED: measurable_copy(model)}
        self.layers = {name: bn for name, bn in batch_norms(self.models[STORED]).items() if has_statistics(bn)}
        self.stored = {name: (bn.running_mean, bn.running_var) for name, bn in self.layers.items()}
        frozen = frozen_layers(model)
        self.frozen = frozen if len(frozen) < len(self.layers) else []  # else there would be nothing to try
        self.metric = metric
        self._forward = forward
        self._train_batches = _repeatable(train_batches)
        self._eval_batches = _repeatable(eval_batches)
        self._eval_batch = next(iter(self._eval_batches), None)
        if self._eval_batch is None:
            raise BadArgument("A diagnosis needs at least one batch of evaluation data.")
        if not metric and labels_in(self._eval_batch) is None:
            raise BadArgument(f"The evaluation batches do not end in integer labels, so {_GIVE_METRIC}")

        self.on_train = self._empty_scores(self._train_batches)
        self.on_eval = self._empty_scores(self._eval_batches)
        self.train = self._survey(self._train_batches, self.on_train)
        self.train.require_batches()
        self.eval = self._survey(self._eval_batches, self.on_eval)

        self.statistics: dict[str, dict[str, Statistics]] = {AGAIN: {}, ADAPTED: {}}
        for cure, survey in ((AGAIN, self.train), (ADAPTED, self.eval)):
            statistics = survey.unbiased_statistics()
            if statistics:
                self.statistics[cure] = statistics
                self.models[cure] = store_statistics(copy_of(self.models[STORED]), statistics)

        self.cures = score(self.models, self._eval_batches, forward, self._empty_scores(self._eval_batches))
        if not self.cures:
            if metric:
                raise BadArgument(
                    "The metric must be finite on two evaluation batches or more, to show how noisy it is."
                )
            raise BadArgument(
                f"The model's output is not a score for each class of two or more labels, so {_GIVE_METRIC}"
            )

    def helps(self, cure: str, over: str = STORED) -> bool:
        """Return whether the cure was tried, and clearly beats `over` on the evaluation batches."""
        return cure in self.models and self.cures.beats(cure, over)

    @property
    def best(self) -> str:
        """The cure to take, or STORED. The evaluation data's statistics suit only it, so they must beat both."""
        best = AGAIN if self.helps(AGAIN) else STORED
        if self.helps(ADAPTED) and self.helps(ADAPTED, over=best):
            return ADAPTED
        return best

    def distances(self, these: Mapping[str, Statistics], those: Mapping[str, Statistics]) -> dict[str, float]:
        """Return how far apart two sets of statistics are at each layer, in the order of `those`."""
        return {name: distance(self.layers[name], these[name], those[name]) for name in those if name in these}

    def statistics_with_dropout(self) -> dict[str, Statistics]:
        """Return the training batches' statistics with dropout on, which are what the moving averages aim at.

        They are empty for biased batches, which have already had their second pass.
        """
        if self.train.is_biased:
            return {}
        model = copy_of(self.models[STORED]).train()
        for name in self.frozen:
            batch_norms(model)[name].eval()
        try:
            return Survey(model, self.train.populations, self._train_batches, self._forward).statistics()
        except (BadArgument, AssertionError, TypeError, ValueError):  # a detector in train() wants its targets
            return {}

    def still_fails_when_estimated_again(self) -> bool:
        """Return whether training mode stays ahead of new statistics, on the training batches if they can be scored."""
        if AGAIN not in self.models:
            return True
        if not self.on_train:
            return self.cures.falls_short(AGAIN, self.on_eval.mean(TRAINING_MODE))
        scores = self._empty_scores(self._train_batches)
        score({AGAIN: self.models[AGAIN]}, self._train_batches, self._forward, scores)
        return scores.falls_short(AGAIN, self.on_train.mean(TRAINING_MODE))

    def _survey(self, batches: Iterable[Any], scores: Scores) -> Survey:
        """Survey the layers that are not frozen, and meanwhile add each batch's results to `scores`.

        eval() is thus scored beside training mode on the very same batches, however the loader shuffles.
        """
        model = self.models[STORED]

        def score_both_modes(output: Any, batch: Any) -> None:
            has_labels = len(per_example_tensors(batch)) >= len(per_example_tensors(self._eval_batch))
            if has_labels or not self.metric:
                outputs = {TRAINING_MODE: output, STORED: run_on_batch(model, batch, self._forward)}
                scores.add(outputs, on_device_of(model, batch))

        names = [name for name in batch_norms(model) if name not in self.frozen]
        return Survey(copy_of(model), names, batches, self._forward, score_both_modes)

    def _empty_scores(self, batches: Iterable[Any]) -> Scores:
        """Return new Scores for these batches, which cut them into pieces if they are few."""
        count = _known_length(batches)
        if 0 < count < _ENOUGH_BATCHES:
            return Scores(self.metric, pieces=2 * _ENOUGH_BATCHES // count)
        return Scores(self.metric)


def _repeatable(batches: Iterable[Any]) -> Iterable[Any]:
    """Return the batches in a form that can be looped over several times."""
    require_iterable(batches)
    return list(batches) if isinstance(batches, Iterator) else batches


def _known_length(batches: Iterable[Any]) -> int:
    """Return the number of batches, or 0 if it is unknown."""
    if not isinstance(batches, Sized):
        return 0
    try:
        return len(batches)
    except TypeError:  # a DataLoader of a stream
        return 0
