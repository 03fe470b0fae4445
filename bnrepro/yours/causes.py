"""From an examination to its causes."""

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
    of_statistics = [_stale_or_dropout(exam)] if exam.helps(AGAIN) and not broken else []
    if exam.best == ADAPTED and (_first_layer_is_shifted(exam) or not (of_training or _small_batch(exam))):
        gain_from_estimating = exam.cures.mean(AGAIN) - exam.cures.mean(STORED)
        gain_from_adapting = exam.cures.mean(ADAPTED) - exam.cures.mean(AGAIN)
        if gain_from_estimating > gain_from_adapting:
            of_statistics.append(_shifted(exam))
        else:
            of_statistics.insert(0, _shifted(exam))
    if not of_training and _is_noisy(exam):
        # Noisy moving averages are the batch size's doing, unless they are far off.
        far = any(cause.id != "stale" for cause in of_statistics) or _staleness(exam) > _BEYOND_NOISE
        if far:
            return broken + of_statistics + _small_batch(exam)
        return broken + _small_batch(exam) + of_statistics
    return broken + of_training + of_statistics


def _batch_dependence_causes(exam: Examination) -> list[Cause]:
    """The reasons why the model needs each batch's own statistics, if it does."""
    scores = exam.on_train or exam.on_eval
    suspects = [*_shared_layer(exam), *_mixed_batches(exam), *_small_batch(exam)]
    if suspects and scores.beats(TRAINING_MODE, STORED) and exam.still_fails_when_estimated_again():
        return suspects
    return _mixed_batches(exam) if _was_trained_on_biased_batches(exam) else []


def _was_trained_on_biased_batches(exam: Examination) -> bool:
    """Return whether the stored variances are those within the batches. Then both modes may be poor alike."""
    shuffled = exam.statistics[AGAIN] or {}
    stored = {name: (mean, exam.stored[name][1]) for name, (mean, _) in shuffled.items()}
    within = {name: (shuffled[name][0], var) for name, (_, var) in exam.train.statistics().items() if name in shuffled}
    return _is_nearer(exam.distances(stored, within), exam.distances(stored, shuffled))


def _is_noisy(exam: Examination) -> bool:
    """Whether a BN has so few values that it spoils both modes alike, or larger batches of the same data help."""
    values = [layer.spread.values / layer.spread.batches for layer in exam.train.populations.values()]
    return min(values, default=math.inf) <= _FEW_VALUES or (exam.best == ADAPTED and not _first_layer_is_shifted(exam))


def _staleness(exam: Examination) -> float:
    return max(exam.distances(exam.stored, exam.statistics[AGAIN] or {}).values(), default=0)


def _is_nearer(these: dict[str, float], those: dict[str, float]) -> bool:
    return bool(these) and math.hypot(*these.values()) < _CLEARLY_NEARER * math.hypot(*those.values())


def _not_finite(exam: Examination) -> list[Cause]:
    if not (broken := [name for name, bn in exam.layers.items() if has_broken_statistics(bn)]):
        return []
    explanation = f"the statistics stored in {_listed(broken)} are not finite, or a variance is negative."
    advice = "One batch with NaN or an overflow is enough for that, so look at the data, and at any use of float16."
    return [Cause("not-finite", broken[0], explanation, advice)]


def _stale_or_dropout(exam: Examination) -> Cause:
    without = exam.distances(exam.stored, exam.statistics[AGAIN] or {})
    if _is_nearer(exam.distances(exam.stored, exam.statistics_with_dropout()), without):
        explanation = "dropout before a BN raises its variance in training, so the stored variance is wrong without it."
        return Cause(
            "dropout-before",
            _first_layer_affected(without),
            explanation,
            "Next time, put the dropout after the last BN.",
        )
    explanation = (
        "its stored statistics do not fit the training batches. "
        f"They are up to {_staleness(exam):.2g} standard deviations off."
    )
    advice = "Moving averages lag behind if training is short, their momentum is low, or the weights are averaged."
    return Cause("stale", _first_layer_affected(without), explanation, advice)


def _shifted(exam: Examination) -> Cause:
    distances = exam.distances(exam.statistics[AGAIN] or exam.stored, exam.statistics[ADAPTED] or {})
    explanation = (
        "the evaluation data differs from the training data. "
        f"Their statistics are up to {max(distances.values()):.2g} standard deviations apart."
    )
    return Cause(
        "shifted", _first_layer_affected(distances), explanation, "Check that both are preprocessed in the same way."
    )


def _first_layer_is_shifted(exam: Examination) -> bool:
    """Return whether the two sets of data differ at the first BN, whose input does not depend on the batching."""
    train = {name: population.overall for name, population in exam.train.populations.items()}
    distances = exam.distances(exam.statistics[ADAPTED] or {}, train)
    return next(iter(distances.values()), 0) > _DIFFERENT_DATA


def _mixed_batches(exam: Examination) -> list[Cause]:
    if not (mixing := exam.train.mixing):
        return []
    explanation = (
        "its batches come from different populations. "
        f"They differ up to {max(mixing.values()):.0f} times more than chance allows."
    )
    advice = "Train on shuffled batches that mix all classes and domains, or give each domain its own BN."
    return [Cause("mixed-batches", next(iter(mixing)), explanation, advice)]


def _shared_layer(exam: Examination) -> list[Cause]:
    shared = []
    for name, places in exam.train.places.items():
        bn = exam.layers[name]
        first = places[0].overall
        if any(distance(bn, place.overall, first) > _DIFFERENT_PLACES for place in places.values()):
            shared.append(name)
    explanation = f"one BN serves several places, whose inputs differ: {_listed(shared)}."
    advice = "No one set of statistics suits them all, so give each place a BN of its own, and train again."
    return [Cause("shared-layer", shared[0], explanation, advice)] if shared else []


def _small_batch(exam: Examination) -> list[Cause]:
    if not exam.train.populations or exam.train.batch_size > SMALL_BATCH:
        return []
    explanation = f"with batches of {exam.train.batch_size:.0f}, the network leans on each batch's own statistics."
    advice = "Train with larger batches, or with GroupNorm, LayerNorm or Batch Renormalization in place of BN."
    return [Cause("small-batch", next(iter(exam.train.populations)), explanation, advice)]


def _first_layer_affected(distances: dict[str, float]) -> str:
    """The first layer that is at least half as far off as the worst."""
    worst = max(distances.values())
    return next(name for name, gap in distances.items() if not gap < worst / 2)


def _listed(names: list[str]) -> str:
    return first_few([name or "the model itself" for name in names], most=3)
