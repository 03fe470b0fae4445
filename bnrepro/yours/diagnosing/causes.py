"""Name the causes that an examination's experiments show, each with its evidence."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from bnrepro.batchnorm.survey import SMALL_BATCH
from bnrepro.introspection.kinds import has_broken_statistics
from bnrepro.introspection.reshuffling import per_example_tensors
from bnrepro.measures.gaps import distance
from bnrepro.yours.diagnosing.cures import AGAIN, AGAIN_WITH_FROZEN, FROM_EVALUATION_DATA, LARGER, SMALLISH_BATCH
from bnrepro.yours.diagnosing.examination import Examination
from bnrepro.yours.diagnosing.wording import format_score, list_modules

_DIFFERENT_PLACES = 0.25  # standard deviations between two sets of statistics
_BEYOND_NOISE = 0.5
_CLEARLY_NEARER = 0.75  # the ratio of two distances
_FEW_VALUES = 4  # of a feature, in one batch
_HIGH_MOMENTUM = 0.5
_MUCH_LEFT = 0.05  # of a moving average's first value
_FREEZE = 'replace_batch_norm(pretrained, "frozen")'


class Cause(NamedTuple):
    """One reason why a model is worse in eval(), with its evidence and what to do about it."""

    id: str
    evidence: str
    advice: str


def find_causes(exam: Examination) -> list[Cause]:
    """Return the causes that the experiments support, the likeliest first."""
    causes = _not_finite(exam) + _random_in_eval(exam) + _batch_in_eval(exam) + _other_layer(exam)
    if exam.culprits and not exam.culprits.needs_bn:  # new statistics can only make up for those modules
        return causes + _frozen_but_training(exam)
    of_batches = _of_the_batches(exam)
    if any(cause.id == "mixed-batches" for cause in of_batches):  # which accounts for whatever a cure gains
        return causes + of_batches + _frozen_but_training(exam)

    stale = [] if _not_finite(exam) else _stale_or_dropout(exam)
    is_far_off = max(_staleness(exam).values(), default=0) > _BEYOND_NOISE
    if any(cause.id == "small-batch" for cause in of_batches) and not is_far_off:
        stale = []  # small batches make moving averages noisy
    shifted = _shifted(exam)
    if stale and shifted and _estimating_again_gains_more(exam):
        of_statistics = stale + _frozen_but_training(exam) + shifted
    elif stale and _frozen_layers_are_the_stale_ones(exam):
        of_statistics = shifted + _frozen_but_training(exam) + stale
    else:
        of_statistics = shifted + stale + _frozen_but_training(exam)
    if of_batches or not _has_few_values(exam):
        return causes + of_batches + of_statistics

    # Few values spoil both modes alike, and make moving averages noisy. Those are to blame only if they are far off.
    if shifted or is_far_off:
        return causes + of_statistics + _small_batch(exam)
    return causes + _small_batch(exam) + of_statistics


def _not_finite(exam: Examination) -> list[Cause]:
    broken = [name for name, bn in exam.layers.items() if has_broken_statistics(bn)]
    if not broken:
        return []
    evidence = f"the statistics stored in {list_modules(exam, broken)} are not finite, or a variance is negative."
    advice = "One batch with NaN or an overflow is enough for that, so look at the data, and at any use of float16."
    return [Cause("not-finite", evidence, advice)]


def _random_in_eval(exam: Examination) -> list[Cause]:
    change = exam.randomness
    if not change:
        return []
    evidence = (
        f"eval() is random. The same batch, run twice, gives outputs that differ by {change.size:.0%} of their spread. "
        f"They first differ in {list_modules(exam, [change.module])}."
    )
    if exam.has_targets and exam.on_eval.in_eval.beats(exam.stored):
        evidence += f" With torch's dropout off, eval() scores {format_score(exam, exam.on_eval.in_eval.mean)}."
    advice = "Unless that is meant, look there for an F.dropout without training=self.training, or for other noise."
    return [Cause("random-in-eval", evidence, advice)]


def _batch_in_eval(exam: Examination) -> list[Cause]:
    change = exam.batch_dependence
    if not change:
        return []
    evidence = (
        f"in eval(), an example's output depends on its batch. It moves by {change.size:.0%} of the outputs' spread "
        f"when half of the batch is left out. That starts in {list_modules(exam, [change.module])}."
    )
    advice = (
        "Look there for a BN with track_running_stats=False, one that is made inside forward, "
        "or a mean or an attention over the wrong dimension."
    )
    return [Cause("batch-in-eval", evidence, advice)]


def _other_layer(exam: Examination) -> list[Cause]:
    if not exam.culprits or not exam.culprits.others:
        return []
    evidence = f"what makes the gap is no plain BN: {list_modules(exam, exam.culprits.others)}."
    advice = (
        "Compare what that does in the two modes. Statistics that it stores may not suit single examples, or be stale. "
        "What it drops in training must be rescaled."
    )
    return [Cause("other-layer", evidence, advice)]


def _frozen_but_training(exam: Examination) -> list[Cause]:
    """Return this cause if frozen layers came in train(), or if the network needs their batch's statistics."""
    layers = exam.frozen_but_training
    seen = "are in train()"
    if not layers and exam.culprits and _frozen_layers_are_the_stale_ones(exam):
        layers = [name for name in exam.frozen if name in exam.switchable]
        seen = "were trained with their batch's statistics"
    if not layers:
        return []
    evidence = (
        f"layers that are frozen by requires_grad=False {seen}, so their statistics still move: "
        f"{list_modules(exam, layers)}."
    )
    advice = f"If they are meant to be frozen, train again from {_FREEZE}, whose layers stay so after train()."
    return [Cause("frozen-but-training", evidence, advice)]


def _frozen_layers_are_the_stale_ones(exam: Examination) -> bool:
    if exam.is_partly_frozen:
        return exam.best_from_training_data == AGAIN_WITH_FROZEN
    return bool(exam.frozen) and exam.best_from_training_data is not None


def _of_the_batches(exam: Examination) -> list[Cause]:
    """Return the reasons why the network needs each batch's own statistics, if it does."""
    suspects = _shared_layer(exam) + _mixed_batches(exam) + _small_batch(exam)
    if suspects and exam.gap and exam.still_fails_when_estimated_again:
        return suspects
    if _mixed_batches(exam) and _was_trained_on_these_batches(exam):  # then both modes may be poor alike
        return _mixed_batches(exam)
    if exam.best_from_training_data == LARGER and exam.helps(LARGER, over=AGAIN):
        return _small_batch(exam, largest=SMALLISH_BATCH)
    return []


def _was_trained_on_these_batches(exam: Examination) -> bool:
    """Return whether training had such unlike batches. Otherwise the loader that we were given is only sorted."""
    if exam.on_train and exam.train.labels_are_sorted:
        # A network that learned from shuffled batches is lost on sorted ones, and at home on shuffled ones.
        on_shuffled = exam.training_mode_on_shuffled_batches()
        on_sorted = exam.on_train.in_training_mode.mean
        in_eval = exam.on_train.in_eval.mean
        is_at_home = on_shuffled - on_sorted > 2 * exam.large_gap and abs(on_shuffled - in_eval) < exam.large_gap
        if not is_at_home and exam.testbed.measure.is_share and in_eval < 1 - 2 * exam.large_gap:
            return True
    if AGAIN not in exam.cures:
        return False

    # Are the stored variances those within the batches? All sets get the same means, so that only variances count.
    shuffled = exam.cures[AGAIN].statistics
    stored = {name: (mean, exam.layers[name].running_var) for name, (mean, _) in shuffled.items()}
    within = {name: (shuffled[name][0], var) for name, (_, var) in exam.train.statistics().items() if name in shuffled}
    return _is_clearly_nearer(exam.distances(stored, within), exam.distances(stored, shuffled))


def _mixed_batches(exam: Examination) -> list[Cause]:
    mixing = exam.train.mixing
    if not mixing:
        return []
    what = "are sorted by class" if exam.train.labels_are_sorted else "come from different populations"
    evidence = (
        f"its training batches {what}. They differ up to {max(mixing.values()):.0f} times more than chance allows."
    )
    advice = "Train on shuffled batches that mix all classes and domains, or give each domain its own BN."
    return [Cause("mixed-batches", evidence, advice)]


def _shared_layer(exam: Examination) -> list[Cause]:
    shared = {}
    for name, places in exam.train.places.items():
        apart = max(distance(exam.layers[name], place.overall, places[0].overall) for place in places.values())
        if apart > _DIFFERENT_PLACES:
            shared[name] = apart
    if not shared:
        return []
    evidence = (
        f"one BN serves several places, whose inputs are up to {max(shared.values()):.2g} standard deviations apart: "
        f"{list_modules(exam, list(shared))}."
    )
    advice = "No one set of statistics suits them all, so give each place a BN of its own, and train again."
    return [Cause("shared-layer", evidence, advice)]


def _small_batch(exam: Examination, largest: int = SMALL_BATCH) -> list[Cause]:
    if not exam.train.populations or exam.train.batch_size > largest:
        return []
    evidence = f"with batches of {exam.train.batch_size:.0f}, the network leans on each batch's own statistics."
    advice = (
        f"If it was pretrained, train again from {_FREEZE}. "
        "Otherwise train with larger batches, or with GroupNorm or LayerNorm in place of BN."
    )
    return [Cause("small-batch", evidence, advice)]


def _has_few_values(exam: Examination) -> bool:
    spreads = [population.spread for population in exam.train.populations.values()]
    return any(spread.values / spread.batches <= _FEW_VALUES for spread in spreads)


def _staleness(exam: Examination) -> dict[str, float]:
    """Return each layer's distance from its stored statistics to those of the training data that help most."""
    cure = exam.best_from_training_data
    return exam.distances(exam.stored_statistics, exam.cures[cure].statistics) if cure else {}


def _stale_or_dropout(exam: Examination) -> list[Cause]:
    """Return why the stored statistics do not fit the training batches, if new ones from those help."""
    staleness = _staleness(exam)
    if not staleness:
        return []
    worst = max(staleness, key=staleness.__getitem__)
    how_far = f"{staleness[worst]:.2g} standard deviations off in {list_modules(exam, [worst])}"
    if not exam.train.is_biased and exam.best_from_training_data == AGAIN:
        with_dropout = exam.distances(exam.stored_statistics, exam.statistics_with_dropout())
        if _is_clearly_nearer(with_dropout, staleness):
            evidence = (
                f"dropout before a BN raises its variance in training. The stored statistics are {how_far}, "
                f"and {with_dropout.get(worst, 0):.2g} with dropout on."
            )
            return [Cause("dropout-before", evidence, "Next time, put the dropout after the last BN.")]
    evidence = f"its stored statistics do not fit the training batches. They are {how_far}."
    return [Cause("stale", evidence, _why_stale(exam.layers[worst]))]


def _why_stale(bn: Any) -> str:
    """Say what this layer's momentum and its count of batches tell."""
    momentum = getattr(bn, "momentum", 0.1)
    tracked = getattr(bn, "num_batches_tracked", None)
    if tracked is not None and int(tracked) == 0:
        return "That layer has counted no batch. Did it train in eval(), or were only its weights loaded or averaged?"
    if momentum is None:
        return "Its momentum of None averages over all of training, whose first batches no longer fit. Use 0.1."
    if momentum >= _HIGH_MOMENTUM:
        return (
            f"Its momentum of {momentum:g} is so high that little but the last batch counts. "
            f"In torch the momentum is the new batch's weight, so Keras's {momentum:g} is {1 - momentum:.2g} here."
        )
    if tracked is not None and (1 - momentum) ** int(tracked) > _MUCH_LEFT:
        return (
            f"With a momentum of {momentum:g}, {int(tracked):,} batches leave {(1 - momentum) ** int(tracked):.0%} of "
            "the first values in its moving averages. Raise the momentum, or train for longer."
        )
    return (
        f"Its moving averages, with a momentum of {momentum:g}, have not kept up. That happens if the weights or the "
        "data changed quickly at the end, or if the weights were averaged."
    )


def _shifted(exam: Examination) -> list[Cause]:
    if exam.best not in FROM_EVALUATION_DATA or not exam.data_differs:
        return []
    worst = max(exam.shift, key=exam.shift.__getitem__)
    evidence = (
        "the evaluation data differs from the training data. Their statistics are "
        f"{exam.shift[worst]:.2g} standard deviations apart in {list_modules(exam, [worst])}."
    )
    in_training = _describe_inputs(exam.train_sample.batches)
    in_evaluation = _describe_inputs(exam.eval_sample.batches)
    if in_training and in_evaluation:
        evidence += f" The inputs have {in_training} in training, and {in_evaluation} in the evaluation."
    advice = (
        "First check that both are preprocessed in the same way, as by Normalize. "
        "The returned model suits only inputs like the evaluation's, and may be worse on any others."
    )
    return [Cause("shifted", evidence, advice)]


def _describe_inputs(batches: Sequence[Any]) -> str:
    """Return the mean and the deviation of the batches' first tensor in words, or "" if that holds no floats."""
    means = []
    mean_squares = []
    for batch in batches:
        inputs = per_example_tensors(batch)[:1]
        if not inputs or not inputs[0].is_floating_point():
            return ""
        means.append(float(inputs[0].float().mean()))
        mean_squares.append(float(inputs[0].float().square().mean()))
    mean = sum(means) / len(batches)
    variance = sum(mean_squares) / len(batches) - mean**2
    return f"a mean of {mean:.2g} and a deviation of {math.sqrt(max(variance, 0)):.2g}"


def _estimating_again_gains_more(exam: Examination) -> bool:
    """Return whether the training statistics gain more than the evaluation's then add."""
    assert exam.best and exam.best_from_training_data
    again = exam.cures[exam.best_from_training_data].scores.mean
    return again - exam.stored.mean > exam.cures[exam.best].scores.mean - again


def _is_clearly_nearer(these: dict[str, float], those: dict[str, float]) -> bool:
    """Return whether the first distances are clearly the smaller, over all the layers together."""
    if not these:
        return False
    return math.hypot(*these.values()) < _CLEARLY_NEARER * math.hypot(*those.values())
