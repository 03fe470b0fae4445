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
from bnrepro.yours.causes import Cause, find_causes, shown_name
from bnrepro.yours.examination import ADAPTED, AGAIN, STORED, TRAINING_MODE, Examination

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURES = {
    AGAIN: "Estimating the statistics again",
    ADAPTED: "Estimating the statistics from the evaluation inputs",
}


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found. It prints as the symptom, the cause and the cure."""

    causes: list[str]  # ids, the likeliest first
    layers: pd.DataFrame  # a row for each BN
    cures: pd.DataFrame  # cure, metric, gain, taken
    model: nn.Module  # a copy in eval mode, with the best cure if one clearly helps
    _text: str

    def __repr__(self) -> str:
        return self._text

    def plot(self) -> "Figure":
        """Draw the gaps between the stored statistics and the data's, by layer."""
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
    lines = _describe_findings(exam, causes) + _describe_omissions(exam)
    return Diagnosis(
        causes=[cause.id for cause in causes],
        layers=_layer_table(exam),
        cures=_cure_table(exam),
        model=exam.models[exam.best],
        _text="\n".join(lines),
    )


def _cure_table(exam: Examination) -> pd.DataFrame:
    """Return a row for each cure, with its score, its gain, and whether it was taken."""
    cures = pd.DataFrame({"cure": list(_CURES)})
    cures["metric"] = [exam.cures.mean(cure) for cure in _CURES]
    cures["gain"] = cures["metric"] - exam.cures.mean(STORED)
    cures["taken"] = cures["cure"] == exam.best
    return cures


def _layer_table(exam: Examination) -> pd.DataFrame:
    """Return a row for each BN, with the gaps between its stored statistics and those of both sets of batches."""
    tables = {}
    for cure, survey in ((AGAIN, exam.train), (ADAPTED, exam.eval)):
        statistics = exam.statistics[cure]
        if not statistics:
            statistics = survey.statistics()  # biased, but all that there is
        tables[cure] = gap_table(exam.models[STORED], statistics)
    eval_columns = tables[ADAPTED].drop(columns="layer").add_prefix("eval_")
    return tables[AGAIN].join(eval_columns)


def _describe_findings(exam: Examination, causes: list[Cause]) -> list[str]:
    """Return the lines that give the symptom, the causes, the cures that were tried, and the advice."""
    if not causes and not exam.train.populations:
        return [_describe_symptom(exam, on_train=False), "No BN could be examined."]
    shows_on_eval = exam.on_eval.beats(TRAINING_MODE, STORED)
    if not causes:
        verdict = "No known cause explains that" if shows_on_eval else "No problem found"
        return [_describe_symptom(exam, on_train=False), f"{verdict}, and new statistics do not clearly help."]

    first, *others = causes
    shows_on_train = exam.on_train.beats(TRAINING_MODE, STORED)
    symptom = _describe_symptom(exam, on_train=shows_on_train and not shows_on_eval)
    lines = [f"{symptom} The first layer affected is {shown_name(first.layer)}.", f"Cause: {first.explanation}"]
    lines += [f"Also: {cause.explanation}" for cause in others]
    lines += [_describe_cure(exam, cure) for cure in _CURES if cure in exam.models]
    lines.append(first.advice)
    return lines


def _describe_symptom(exam: Examination, on_train: bool) -> str:
    """Return the scores in training mode and in eval(), on the training batches or on the evaluation data."""
    scores = exam.on_train if on_train else exam.on_eval
    training = _format_score(exam, scores.mean(TRAINING_MODE))
    stored = _format_score(exam, scores.mean(STORED))
    in_eval = _format_score(exam, exam.cures.mean(STORED))
    if on_train:
        return (
            f"On its training batches this model scores {training} in training mode, and {stored} in eval(). "
            f"On the evaluation data it scores {in_eval}."
        )
    if not scores or (exam.eval.is_biased and not scores.beats(TRAINING_MODE, STORED)):
        return f"In eval() this model scores {in_eval}."  # training mode means nothing on sorted or tiny batches
    return f"In training mode this model scores {training}, and in eval() {in_eval}."


def _describe_cure(exam: Examination, cure: str) -> str:
    """Return a sentence with the cure's score, and whether it helps."""
    if cure == exam.best:
        verdict = "and the returned model has that cure"
    elif exam.helps(cure):
        verdict = "which helps too"
    else:
        verdict = "so that is no cure"
    return f"{_CURES[cure]} gives {_format_score(exam, exam.cures.mean(cure))}, {verdict}."


def _format_score(exam: Examination, score: float) -> str:
    """Format an accuracy as a percentage, and the user's metric as a plain number."""
    if math.isnan(score):
        return "NaN"
    return f"{score:.4g}" if exam.metric else f"{score:.1%}"


def _describe_omissions(exam: Examination) -> list[str]:
    """Return a line for each kind of layer, batch or cure that was not examined."""
    notices = Notices(exam.train.model)
    layers = batch_norms(exam.train.model)
    exam.train.tell_of_exceptions(notices)
    for name in exam.frozen:
        notices.about(layers[name], "Not examined, since it is frozen")
    untried = [cure for cure in _CURES if cure not in exam.models]
    if not exam.layers:
        notices.add("The model has no BN layers that store statistics.")
    elif untried:
        notices.add(f"Not tried, since the batches give no sound estimate: {' and '.join(untried)}.")
    if exam.eval.not_finite:
        notices.add(
            f"{exam.eval.not_finite} of {exam.eval.batch_count} evaluation batches give values that are not finite."
        )
    return notices.lines()
