"""Make the experiments behind a diagnosis. All are on copies of the model, and on a sample of the batches."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.nn.modules.batchnorm import _BatchNorm

from bnrepro.batchnorm.survey import Survey
from bnrepro.introspection.batches import Forward
from bnrepro.introspection.copies import copy_of, require_values
from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.kinds import batch_norms, frozen_layers, has_statistics
from bnrepro.introspection.modes import kept_from, modules_with_two_modes
from bnrepro.introspection.observing import Statistics
from bnrepro.introspection.reshuffling import example_count, examples_in
from bnrepro.measures.gaps import distance
from bnrepro.measures.measure import GIVE_METRIC, Measure, by_metric, by_targets, is_a_loss, negated
from bnrepro.measures.scores import Gain, Metric, Scores
from bnrepro.progress import ProgressCallback
from bnrepro.yours.diagnosing import cures, repeating
from bnrepro.yours.diagnosing.cures import ADAPTED, ADAPTED_WITH_FROZEN, AGAIN, AGAIN_WITH_FROZEN, LARGER, Cure
from bnrepro.yours.diagnosing.locating import Culprits, Gap, find_culprits
from bnrepro.yours.diagnosing.running import AgreementTestbed, Runner, Testbed
from bnrepro.yours.diagnosing.sampling import sample_of

_LARGE_GAP = 0.05  # of a score between 0 and 1
_LARGE_SHARE = 0.2  # of any other score
# Without targets. Training mode is noisy, so even a sound eval() does not match all of it.
_LARGE_DISAGREEMENT = 0.3
_LEAST_AGREEMENT_GAINED = 0.05
_DIFFERENT_DATA = 0.15  # standard deviations between two sets of statistics, beyond their noise
_BATCHES_TRIED = 8  # to choose the measure, and to check a metric's direction


class Examination:
    """The model, its samples, and what each experiment on them gave.

    Attributes:
        model: A copy in eval().
        layers: Its BN layers that store statistics, by name.
        frozen: The names of those that were held still while others trained.
        switchable: The names of the modules that training mode switches.
        train, eval: What the BN layers that are not frozen saw on each sample.
        testbed: The evaluation sample with its measure.
        stored: The scores of plain eval() on that.
        on_eval, on_train: Both modes' scores on each sample. The second needs targets in the training batches.
        randomness, batch_dependence: How eval() changes when it is repeated, and in another batch.
        cures: Each that could be tried, by name.
        culprits: The modules that make the gap, if there is one.
    """

    def __init__(self, model: nn.Module, forward: Forward | None, progress: ProgressCallback) -> None:
        """Read what needs no data."""
        self.model = copy_of(model)
        require_values(self.model)
        self.layers = {name: bn for name, bn in batch_norms(self.model).items() if has_statistics(bn)}
        self.frozen = frozen_layers(self.model)
        self.frozen_but_training = [name for name in self.frozen if _updates_its_statistics(self.layers[name])]
        self.switchable = modules_with_two_modes(self.model)
        self.switches_only_layers = False
        self.model.eval()
        self.runner = Runner(self.model, kept_from(model, forward), progress)

    def run(self, train_batches: Iterable[Any], eval_batches: Iterable[Any], metric: Metric | None) -> None:
        """Make every experiment that does not depend on another's result, and then look for the gap's modules."""
        self.train_sample = sample_of(train_batches)
        self.eval_sample = sample_of(eval_batches)
        for sample, kind in ((self.eval_sample, "evaluation"), (self.train_sample, "training")):
            if not sample.batches:
                raise BadArgument(f"A diagnosis needs at least one batch of {kind} data.")
        unfrozen = [name for name in batch_norms(self.model) if name not in self.frozen]
        self.is_partly_frozen = 0 < len(self.frozen) < len(self.layers)
        surveyed = unfrozen if self.is_partly_frozen else list(batch_norms(self.model))
        self.train = cures.survey(self.runner, surveyed, self.train_sample.batches, "the training statistics")
        self.train.require_batches()
        self.eval = cures.survey(self.runner, surveyed, self.eval_sample.batches, "the evaluation statistics")

        self._repeat_eval()
        self._measure_gaps(metric)
        self._try_cures()
        self.culprits: Culprits | None = None
        if self.gap:
            scripted = {name for name, bn in self.layers.items() if isinstance(bn, ScriptModule)}
            plain = [name for name in self.switchable if name in self.measured_layers | scripted]
            others = [name for name in self.switchable if name not in plain]
            self.culprits = find_culprits(self.gap, plain, others)

    def _repeat_eval(self) -> None:
        batch = self.eval_sample.batches[0]
        if (example_count(batch) or 0) < repeating.FEWEST_EXAMPLES:
            batch = next(iter(self.runner.dealt_anew(self.eval)), batch)
        self.randomness = repeating.change_when_repeated(self.runner, batch)
        is_random_beyond_dropout = self.randomness and repeating.change_when_repeated(self.runner, batch, True)
        self.tests_other_batches = repeating.can_be_halved(self.model, batch) and not is_random_beyond_dropout
        self.batch_dependence = None
        if self.tests_other_batches:
            self.batch_dependence = repeating.change_in_another_batch(self.runner, batch)

    def _measure_gaps(self, metric: Metric | None) -> None:
        batches = self.eval_sample.batches
        shuffled = self.runner.dealt_anew(self.eval) if self.eval.is_biased else []
        few = list(enumerate((shuffled if shuffled else batches)[:_BATCHES_TRIED]))
        in_eval = [(output, batch) for _, output, batch in self.runner.outputs(few)]
        measure = by_metric(metric, batches) if metric else None
        in_training_mode = self._try_training_mode(few, measure)
        self.metric_is_a_loss = measure is not None and is_a_loss(measure, [in_eval, in_training_mode])
        if measure and self.metric_is_a_loss:
            measure = negated(measure)
        elif not measure:
            measure = by_targets(batches, in_eval + in_training_mode)

        self.has_targets = measure is not None
        if measure:
            self.testbed = Testbed(self.runner, batches, measure)
        else:  # on sorted or tiny batches, training mode would be nothing to aim at
            self.testbed = AgreementTestbed(self.runner, shuffled if shuffled else batches, self.switchable)
        self.stored = self.testbed.score("eval()")
        if not self.stored:
            raise BadArgument(_why_not_scored(metric))
        self.on_eval = self._gap_on(self.testbed, None if self.randomness else self.stored)
        self.on_train = None
        if measure and self._can_score(measure, self.train_sample.batches[0]):
            self.on_train = self._gap_on(Testbed(self.runner, self.train_sample.batches, measure))

    def _try_training_mode(self, few: list[tuple[int, Any]], measure: Measure | None) -> list[tuple[Any, Any]]:
        """Return training mode's outputs with their batches. If it cannot be run or scored, switch only the layers."""
        with suppress(Exception):  # a detector in train() wants its targets, and a user's code can raise anything
            tried = [(output, batch) for _, output, batch in self.runner.outputs(few, self.switchable)]
            if measure and tried:
                measure.score(*tried[0])
            return tried
        modules = dict(self.model.named_modules())
        self.switchable = [name for name in self.switchable if name in self.layers or not any(modules[name].children())]
        self.switches_only_layers = True
        return [(output, batch) for _, output, batch in self.runner.outputs(few, self.switchable)]

    def _can_score(self, measure: Measure, batch: Any) -> bool:
        ((_, output, placed),) = self.runner.outputs([(0, batch)])
        return bool(measure.score(output, placed))

    def _gap_on(self, testbed: Testbed, in_eval: Scores | None = None) -> Gap:
        if in_eval is None:
            in_eval = testbed.score("eval()", training=() if self.randomness else None)
        return Gap(testbed, testbed.score("training mode", self.switchable), in_eval)

    def _try_cures(self) -> None:
        estimates = {
            AGAIN: self.train.unbiased_statistics(),
            LARGER: cures.in_larger_batches(self.runner, self.train),
            ADAPTED: cures.best_estimate(self.runner, self.eval),
        }
        self.measured_layers = set(self.train.populations)
        if self.is_partly_frozen:
            for name, sample in ((AGAIN_WITH_FROZEN, self.train_sample), (ADAPTED_WITH_FROZEN, self.eval_sample)):
                of_all_layers = cures.survey(self.runner, list(self.layers), sample.batches, name)
                estimates[name] = cures.best_estimate(self.runner, of_all_layers)
                self.measured_layers |= set(of_all_layers.populations)
        self.cures: dict[str, Cure] = {}
        for name, statistics in estimates.items():
            if statistics:
                scores = self.testbed.score(name, model=cures.with_statistics(self.model, statistics))
                self.cures[name] = Cure(statistics, scores)

    @cached_property
    def large_gap(self) -> float:
        """The least difference between two scores that counts as large."""
        if not self.has_targets:
            return _LARGE_DISAGREEMENT
        values, _ = self.stored.columns()
        if self.testbed.measure.is_share or ((values >= 0) & (values <= 1)).all():
            return _LARGE_GAP
        return _LARGE_SHARE * abs(self.stored.mean)

    def gain_of_training_mode(self, gap: Gap) -> Gain:
        """Compare the two modes. Only a large gain is clear without targets, or on batches that were trained on."""
        gain = gap.in_training_mode.gain_over(gap.in_eval)
        must_be_large = gap is self.on_train or not self.has_targets
        return gain._replace(is_clear=False) if must_be_large and gain.mean < self.large_gap else gain

    @cached_property
    def gap(self) -> Gap | None:
        """The sample on which training mode is clearly ahead, if there is one."""
        for gap in (self.on_eval, self.on_train):
            if gap and self.gain_of_training_mode(gap).is_clear:
                return gap
        return None

    def helps(self, cure: str | None, over: str | None = None) -> bool:
        """Return whether the cure was tried, and clearly beats another, or else the stored statistics."""
        if cure not in self.cures:
            return False
        gain = self.cures[cure].scores.gain_over(self.cures[over].scores if over else self.stored)
        return gain.is_clear and (self.has_targets or gain.mean > _LEAST_AGREEMENT_GAINED)

    def _best_of(self, names: Iterable[str], best: str | None = None) -> str | None:
        for name in names:
            if self.helps(name) and self.helps(name, over=best):
                best = name
        return best

    @cached_property
    def best_from_training_data(self) -> str | None:
        return self._best_of(cures.FROM_TRAINING_DATA)

    @cached_property
    def best(self) -> str | None:
        """The cure to take. The evaluation data's statistics suit only it, so it must differ, and they must win."""
        if self.data_differs or self.train.mixing:
            return self._best_of(cures.FROM_EVALUATION_DATA, self.best_from_training_data)
        return self.best_from_training_data

    @cached_property
    def shift(self) -> dict[str, float]:
        """How far apart the two samples' statistics are, at each layer, by the fullest estimate of each."""
        of_train = [self.cures[name].statistics for name in reversed(cures.FROM_TRAINING_DATA) if name in self.cures]
        of_eval = [self.cures[name].statistics for name in reversed(cures.FROM_EVALUATION_DATA) if name in self.cures]
        if not of_eval:
            return {}
        return self.distances(of_train[0] if of_train else self.stored_statistics, of_eval[0])

    @property
    def data_differs(self) -> bool:
        """Whether the two samples are further apart than two of one population would be."""
        examples = [_count_examples(sample.batches) for sample in (self.train_sample, self.eval_sample)]
        noise = math.sqrt(sum(2 / count for count in examples))
        return max(self.shift.values(), default=0) > _DIFFERENT_DATA + noise

    @cached_property
    def still_fails_when_estimated_again(self) -> bool:
        """Whether training mode stays clearly ahead of the training batches' own statistics."""
        gap = self.on_train if self.on_train else self.on_eval
        if AGAIN not in self.cures:
            return self.gain_of_training_mode(gap).is_clear
        cure = self.cures[AGAIN_WITH_FROZEN if self.best_from_training_data == AGAIN_WITH_FROZEN else AGAIN]
        scores = cure.scores
        if gap is self.on_train:
            scores = gap.testbed.score(AGAIN, model=cures.with_statistics(self.model, cure.statistics))
        gain = gap.in_training_mode.gain_over(scores)
        return gain.is_clear and (self.has_targets or gain.mean > self.large_gap)

    def training_mode_on_shuffled_batches(self) -> float:
        """Return its score once the training examples are dealt into new batches. NaN if that cannot be measured."""
        testbed = Testbed(self.runner, self.runner.dealt_anew(self.train), self.testbed.measure)
        return testbed.score("shuffled batches", self.switchable).mean

    def statistics_with_dropout(self) -> dict[str, Statistics]:
        """Return the training batches' statistics with dropout on, which are what the moving averages aim at."""
        model = copy_of(self.model).train()
        for name in self.frozen:
            batch_norms(model)[name].eval()
        batches = self.runner.showing_progress(self.train_sample.batches, "the statistics with dropout")
        try:
            return Survey(model, self.train.populations, batches, self.runner.forward).statistics()
        except (BadArgument, AssertionError, TypeError, ValueError):  # a detector in train() wants its targets
            return {}

    @property
    def stored_statistics(self) -> dict[str, Statistics]:
        return {name: (bn.running_mean, bn.running_var) for name, bn in self.layers.items()}

    def distances(self, these: Mapping[str, Statistics], those: Mapping[str, Statistics]) -> dict[str, float]:
        """Return how far apart two sets of statistics are at each layer, in the order of `those`."""
        return {name: distance(self.layers[name], these[name], those[name]) for name in those if name in these}


def _updates_its_statistics(bn: nn.Module) -> bool:
    """Return whether a pass in the mode that this layer is in would move its stored statistics."""
    return isinstance(bn, _BatchNorm) and bn.training and bn.track_running_stats and bn.momentum != 0


def _count_examples(batches: Iterable[Any]) -> int:
    return sum(examples_in(batch) or 1 for batch in batches)


def _why_not_scored(metric: Metric | None) -> str:
    if metric:
        return "The metric must be given two evaluation batches or more, to show how noisy it is."
    return f"The model's output cannot be scored on two examples or more, so {GIVE_METRIC}"
