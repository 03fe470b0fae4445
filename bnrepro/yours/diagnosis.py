"""Why does this model work in train() and fail in eval(), and what cures it?"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from bnrepro.introspection.batches import Forward
from bnrepro.introspection.exceptions import Notices
from bnrepro.introspection.kinds import batch_norms
from bnrepro.measures.gaps import gap_table
from bnrepro.measures.scores import Metric
from bnrepro.torch_state import borrowed_generators, devices_of
from bnrepro.yours.causes import Cause, find_causes
from bnrepro.yours.examination import ADAPTED, AGAIN, STORED, TRAINING_MODE, Examination

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURES = {
    AGAIN: "Estimating the statistics again",
    ADAPTED: "Estimating the statistics from the evaluation inputs",
}


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """Prints as the symptom, the cause and the cure."""

    causes: list[str]  # ids, the likeliest first
    layers: pd.DataFrame  # a row for each BN
    cures: pd.DataFrame  # cure, metric, gain, taken
    model: nn.Module  # a copy in eval mode, with the best cure if one clearly helps
    _text: str

    def __repr__(self) -> str:
        return self._text

    def plot(self) -> "Figure":
        """The gaps between the stored statistics and the data's, by layer."""
        from bnrepro.yours.gap_figure import draw_gaps

        return draw_gaps(self.layers)


def diagnose(
    model: nn.Module,
    train_batches: Iterable[Any],
    eval_batches: Iterable[Any],
    metric: Metric | None = None,
    forward: Forward | None = None,
) -> Diagnosis:
    """Find out whether BN makes this model worse in eval(), why, and what cures it. The model is not changed.

    Give the training batches as training had them. Batches and `forward` are as for `with_population_statistics`.
    `metric(output, batch)` gives a number, and higher is better. Without it, batches that end in integer labels are
    scored by accuracy. Each cure is tried on a copy, and taken only if its gain is beyond the evaluation's noise.

    Raises BadInput if the model cannot run on the batches, or its output cannot be scored.
    """
    devices = devices_of(model) if isinstance(model, nn.Module) else set()  # the examination refuses anything else
    with borrowed_generators(*devices):
        exam = Examination(model, train_batches, eval_batches, metric, forward)
        causes = find_causes(exam)
    cures = pd.DataFrame({"cure": list(_CURES)})
    cures["metric"] = [exam.cures.mean(cure) for cure in _CURES]
    cures["gain"] = cures["metric"] - exam.cures.mean(STORED)
    cures["taken"] = cures["cure"] == exam.best
    text = "\n".join([*_story(exam, causes), *_left_out(exam)])
    return Diagnosis([cause.id for cause in causes], _layers(exam), cures, exam.models[exam.best], text)


def _layers(exam: Examination) -> pd.DataFrame:
    train = gap_table(exam.models[STORED], exam.statistics[AGAIN] or exam.train.statistics())
    evaluation = gap_table(exam.models[STORED], exam.statistics[ADAPTED] or exam.eval.statistics())
    return train.join(evaluation.drop(columns="layer").add_prefix("eval_"))


def _story(exam: Examination, causes: list[Cause]) -> list[str]:
    """Return the lines that give the symptom, the causes, the cures that were tried, and the advice."""
    if not causes and not exam.train.populations:
        return [_symptom(exam, on_train=False), "No BN could be examined."]
    if not causes:
        verdict = "No known cause explains that" if exam.on_eval.beats(TRAINING_MODE, STORED) else "No problem found"
        return [_symptom(exam, on_train=False), f"{verdict}, and new statistics do not clearly help."]
    first, *others = causes
    on_train = exam.on_train.beats(TRAINING_MODE, STORED) and not exam.on_eval.beats(TRAINING_MODE, STORED)
    return [
        f"{_symptom(exam, on_train)} The first layer affected is {first.layer or 'the model itself'}.",
        f"Cause: {first.explanation}",
        *(f"Also: {cause.explanation}" for cause in others),
        *(_trial(exam, cure) for cure in _CURES if cure in exam.models),
        first.advice,
    ]


def _symptom(exam: Examination, on_train: bool) -> str:
    scores = exam.on_train if on_train else exam.on_eval
    training = _shown(exam, scores.mean(TRAINING_MODE))
    stored = _shown(exam, scores.mean(STORED))
    in_eval = _shown(exam, exam.cures.mean(STORED))
    if on_train:
        return (
            f"On its training batches this model scores {training} in training mode, and {stored} in eval(). "
            f"On the evaluation data it scores {in_eval}."
        )
    if not scores or (exam.eval.is_biased and not scores.beats(TRAINING_MODE, STORED)):
        return f"In eval() this model scores {in_eval}."  # training mode means nothing on sorted or tiny batches
    return f"In training mode this model scores {training}, and in eval() {in_eval}."


def _trial(exam: Examination, cure: str) -> str:
    if cure == exam.best:
        verdict = "and the returned model has that cure"
    else:
        verdict = "which helps too" if exam.helps(cure) else "so that is no cure"
    return f"{_CURES[cure]} gives {_shown(exam, exam.cures.mean(cure))}, {verdict}."


def _shown(exam: Examination, score: float) -> str:
    if math.isnan(score):
        return "NaN"
    return f"{score:.4g}" if exam.metric else f"{score:.1%}"


def _left_out(exam: Examination) -> list[str]:
    """Return a line for each kind of layer, batch or cure that was not examined."""
    notices = Notices(exam.train.model)
    layers = batch_norms(exam.train.model)
    exam.train.tell_of_exceptions(notices)
    for name in exam.frozen:
        notices.about(layers[name], "Not examined, since it is frozen")
    if not exam.layers:
        notices.add("The model has no BN layers that store statistics.")
    elif untried := [cure for cure in _CURES if cure not in exam.models]:
        notices.add(f"Not tried, since the batches give no sound estimate: {' and '.join(untried)}.")
    if exam.eval.not_finite:
        notices.add(
            f"{exam.eval.not_finite} of {exam.eval.batch_count} evaluation batches give values that are not finite."
        )
    return notices.lines()
