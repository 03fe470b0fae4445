"""Find the causes that explain an examination's measurements."""

import math
from typing import NamedTuple

from bnrepro.batchnorm.survey import SMALL_BATCH
from bnrepro.introspection.kinds import has_broken_statistics
from bnrepro.measures.gaps import distance
from bnrepro.text import first_few
from bnrepro.yours.examination import ADAPTED, AGAIN, STORED, TRAINING_MODE, Examination

# Distances between two sets of statistics, in standard deviations.
_DIFFERENT_DATA = 0.25
_DIFFERENT_PLACES = 0.25
_BEYOND_NOISE = 0.5
_CLEARLY_NEARER = 0.75  # the ratio of two distances
_FEW_VALUES = 4  # of a feature, in one batch


class Cause(NamedTuple):
    """One reason why a model is worse in eval(), with what to do about it."""

    id: str
    layer: str  # the first that is affected
    explanation: str
    advice: str


def find_causes(exam: Examination) -> list[Cause]:
    """Return the causes that the examination supports, the likeliest first."""
    broken = _not_finite(exam)
    of_training = _batch_dependence_causes(exam)
    if any(cause.id == "mixed-batches" for cause in of_training):  # which accounts for whatever either cure gains
        return broken + of_training

    of_statistics = []
    if exam.helps(AGAIN) and not broken:
        of_statistics.append(_stale_or_dropout(exam))
    if _data_is_shifted(exam, of_training):
        gain_from_estimating = exam.cures.mean(AGAIN) - exam.cures.mean(STORED)
        gain_from_adapting = exam.cures.mean(ADAPTED) - exam.cures.mean(AGAIN)
        if gain_from_estimating > gain_from_adapting:
            of_statistics.append(_shifted(exam))
        else:
            of_statistics.insert(0, _shifted(exam))

    if not of_training and _is_noisy(exam):
        # Noisy moving averages are the batch size's doing, unless they are far off.
        is_more_than_stale = any(cause.id != "stale" for cause in of_statistics)
        if is_more_than_stale or _staleness(exam) > _BEYOND_NOISE:
            return broken + of_statistics + _small_batch(exam)
        return broken + _small_batch(exam) + of_statistics
    return broken + of_training + of_statistics


def _batch_dependence_causes(exam: Examination) -> list[Cause]:
    """Return the reasons why the model needs each batch's own statistics, if it does."""
    scores = exam.on_train if exam.on_train else exam.on_eval  # the training batches may have no labels
    suspects = _shared_layer(exam) + _mixed_batches(exam) + _small_batch(exam)
    if suspects and scores.beats(TRAINING_MODE, STORED) and exam.still_fails_when_estimated_again():
        return suspects
    if _was_trained_on_biased_batches(exam):
        return _mixed_batches(exam)
    return []


def _data_is_shifted(exam: Examination, of_training: list[Cause]) -> bool:
    """Return whether the evaluation data's statistics are the best cure because that data differs."""
    if exam.best != ADAPTED:
        return False
    if _first_layer_is_shifted(exam):
        return True
    return not of_training and not _small_batch(exam)  # nothing else explains the gain


def _was_trained_on_biased_batches(exam: Examination) -> bool:
    """Return whether the stored variances are those within the batches. Then both modes may be poor alike."""
    shuffled = exam.statistics[AGAIN]
    # All three sets get the same means, so that only their variances are compared.
    stored = {}
    for name, (mean, _) in shuffled.items():
        _, stored_var = exam.stored[name]
        stored[name] = (mean, stored_var)
    within = {}
    for name, (_, within_var) in exam.train.statistics().items():
        if name in shuffled:
            mean, _ = shuffled[name]
            within[name] = (mean, within_var)
    return _is_clearly_nearer(exam.distances(stored, within), exam.distances(stored, shuffled))


def _is_noisy(exam: Examination) -> bool:
    """Return whether a BN has so few values that it spoils both modes alike, or larger batches of like data help."""
    for population in exam.train.populations.values():
        values_per_batch = population.spread.values / population.spread.batches
        if values_per_batch <= _FEW_VALUES:
            return True
    return exam.best == ADAPTED and not _first_layer_is_shifted(exam)


def _staleness(exam: Examination) -> float:
    """Return the largest distance between a layer's stored statistics and those of the training batches."""
    distances = exam.distances(exam.stored, exam.statistics[AGAIN])
    return max(distances.values(), default=0)


def _is_clearly_nearer(these: dict[str, float], those: dict[str, float]) -> bool:
    """Return whether the first distances are clearly the smaller, over all the layers together."""
    if not these:
        return False
    return math.hypot(*these.values()) < _CLEARLY_NEARER * math.hypot(*those.values())


def _not_finite(exam: Examination) -> list[Cause]:
    """Return the cause `not-finite`, if a layer stores statistics that cannot be used."""
    broken = [name for name, bn in exam.layers.items() if has_broken_statistics(bn)]
    if not broken:
        return []
    explanation = f"the statistics stored in {_list_layers(broken)} are not finite, or a variance is negative."
    advice = "One batch with NaN or an overflow is enough for that, so look at the data, and at any use of float16."
    return [Cause("not-finite", broken[0], explanation, advice)]


def _stale_or_dropout(exam: Examination) -> Cause:
    """Return why the stored statistics do not fit the training batches: `dropout-before`, or else `stale`."""
    without_dropout = exam.distances(exam.stored, exam.statistics[AGAIN])
    with_dropout = exam.distances(exam.stored, exam.statistics_with_dropout())
    layer = _first_layer_affected(without_dropout)
    if _is_clearly_nearer(with_dropout, without_dropout):
        explanation = "dropout before a BN raises its variance in training, so the stored variance is wrong without it."
        advice = "Next time, put the dropout after the last BN."
        return Cause("dropout-before", layer, explanation, advice)
    explanation = (
        "its stored statistics do not fit the training batches. "
        f"They are up to {_staleness(exam):.2g} standard deviations off."
    )
    advice = "Moving averages lag behind if training is short, their momentum is low, or the weights are averaged."
    return Cause("stale", layer, explanation, advice)


def _shifted(exam: Examination) -> Cause:
    """Return the cause `shifted`, with how far the evaluation data lies from the training data."""
    train = exam.statistics[AGAIN] if exam.statistics[AGAIN] else exam.stored
    distances = exam.distances(train, exam.statistics[ADAPTED])
    explanation = (
        "the evaluation data differs from the training data. "
        f"Their statistics are up to {max(distances.values()):.2g} standard deviations apart."
    )
    advice = "Check that both are preprocessed in the same way."
    return Cause("shifted", _first_layer_affected(distances), explanation, advice)


def _first_layer_is_shifted(exam: Examination) -> bool:
    """Return whether the two sets of data differ at the first BN, whose input does not depend on the batching."""
    train = {name: population.overall for name, population in exam.train.populations.items()}
    distances = exam.distances(exam.statistics[ADAPTED], train)
    at_first_layer = next(iter(distances.values()), 0)
    return at_first_layer > _DIFFERENT_DATA


def _mixed_batches(exam: Examination) -> list[Cause]:
    """Return the cause `mixed-batches`, if the training batches differ more than chance allows."""
    mixing = exam.train.mixing
    if not mixing:
        return []
    explanation = (
        "its batches come from different populations. "
        f"They differ up to {max(mixing.values()):.0f} times more than chance allows."
    )
    advice = "Train on shuffled batches that mix all classes and domains, or give each domain its own BN."
    return [Cause("mixed-batches", next(iter(mixing)), explanation, advice)]


def _shared_layer(exam: Examination) -> list[Cause]:
    """Return the cause `shared-layer`, if one BN is called at several places whose inputs differ."""
    shared = []
    for name, places in exam.train.places.items():
        bn = exam.layers[name]
        first = places[0].overall
        if any(distance(bn, place.overall, first) > _DIFFERENT_PLACES for place in places.values()):
            shared.append(name)
    if not shared:
        return []
    explanation = f"one BN serves several places, whose inputs differ: {_list_layers(shared)}."
    advice = "No one set of statistics suits them all, so give each place a BN of its own, and train again."
    return [Cause("shared-layer", shared[0], explanation, advice)]


def _small_batch(exam: Examination) -> list[Cause]:
    """Return the cause `small-batch`, if the training batches are small."""
    if not exam.train.populations or exam.train.batch_size > SMALL_BATCH:
        return []
    explanation = f"with batches of {exam.train.batch_size:.0f}, the network leans on each batch's own statistics."
    advice = "Train with larger batches, or with GroupNorm, LayerNorm or Batch Renormalization in place of BN."
    return [Cause("small-batch", next(iter(exam.train.populations)), explanation, advice)]


def _first_layer_affected(distances: dict[str, float]) -> str:
    """Return the first layer that is at least half as far off as the worst."""
    worst = max(distances.values())
    return next(name for name, gap in distances.items() if not gap < worst / 2)  # so written that NaN counts


def _list_layers(names: list[str]) -> str:
    return first_few([shown_name(name) for name in names], most=3)


def shown_name(layer: str) -> str:
    """Return a layer's name for a message. A model that is itself a BN has the empty name."""
    return layer if layer else "the model itself"
