"""Why does this model work in train() and fail in eval(), and what cures it?"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from bnrepro.introspection.batches import Forward
from bnrepro.introspection.exceptions import Notices
from bnrepro.measures.gaps import gap_table
from bnrepro.measures.measure import ACCURACY
from bnrepro.measures.scores import Metric
from bnrepro.measures.targets import commonest_share, labels_in
from bnrepro.terminal import progress_display
from bnrepro.torch_state import borrowed_generators, devices_of
from bnrepro.yours.diagnosing.causes import Cause, find_causes
from bnrepro.yours.diagnosing.cures import (
    ADAPTED,
    ADAPTED_WITH_FROZEN,
    AGAIN,
    AGAIN_WITH_FROZEN,
    LARGER,
    with_statistics,
)
from bnrepro.yours.diagnosing.examination import Examination
from bnrepro.yours.diagnosing.wording import format_gap, format_score, list_modules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURES = {
    AGAIN: "Estimating the statistics again",
    ADAPTED: "Estimating them from the evaluation inputs",
    LARGER: "Estimating them from larger training batches",
    AGAIN_WITH_FROZEN: "Estimating those of the frozen layers again too",
    ADAPTED_WITH_FROZEN: "Estimating them all from the evaluation inputs",
}


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found. It prints as the symptom, the cause and the cure."""

    causes: list[str]  # ids, the likeliest first
    modules: list[str]  # those that make the gap between the two modes
    layers: pd.DataFrame  # a row for each BN
    cures: pd.DataFrame  # cure, metric, gain, taken
    model: nn.Module  # a copy in eval mode, with the best cure if one clearly helps
    _text: str

    def __repr__(self) -> str:
        return self._text

    def plot(self) -> "Figure":
        """Draw the gaps between the stored statistics and the data's, by layer."""
        from bnrepro.yours.diagnosing.gap_figure import draw_gaps

        return draw_gaps(self.layers)


def diagnose(
    model: nn.Module,
    train_batches: Iterable[Any],
    eval_batches: Iterable[Any],
    metric: Metric | None = None,
    forward: Forward | None = None,
    *,
    progress: bool = True,
) -> Diagnosis:
    """Find out by experiment whether this model is worse in eval(), why, and what cures it. It is not changed.

    Give the training batches as training had them. Batches and `forward` are as for `with_population_statistics`, and
    large data is sampled. The targets that a batch ends in decide the score. Without any, the outputs of the two modes
    are compared. `metric(output, batch)` gives a score of your own, where higher is better.

    Raises BadInput if the model cannot run on the batches, or its output cannot be scored.
    """
    devices = devices_of(model) if isinstance(model, nn.Module) else set()  # the examination refuses anything else
    with borrowed_generators(*devices), progress_display(progress) as show:
        exam = Examination(model, forward, show)
        exam.run(train_batches, eval_batches, metric)
        causes = find_causes(exam)
    lines = [*_describe_symptom(exam), *_describe_findings(exam, causes), *_describe_omissions(exam, causes)]
    return Diagnosis(
        causes=[cause.id for cause in causes],
        modules=exam.culprits.modules if exam.culprits else [],
        layers=_layer_table(exam),
        cures=_cure_table(exam),
        model=with_statistics(exam.model, exam.cures[exam.best].statistics) if exam.best else exam.model,
        _text="\n".join(lines),
    )


def _cure_table(exam: Examination) -> pd.DataFrame:
    """Return a row for the two usual cures and any other that was tried: its score, its gain, and if it was taken."""
    names = [name for name in _CURES if name in (AGAIN, ADAPTED, *exam.cures)]
    cures = pd.DataFrame({"cure": names})
    cures["metric"] = [exam.cures[name].scores.mean if name in exam.cures else math.nan for name in names]
    cures["gain"] = cures["metric"] - exam.stored.mean
    cures["taken"] = cures["cure"] == exam.best
    return cures


def _layer_table(exam: Examination) -> pd.DataFrame:
    """Return a row for each BN, with the gaps between its stored statistics and those of both sets of batches."""
    tables = []
    for survey, cures in ((exam.train, (AGAIN_WITH_FROZEN, AGAIN)), (exam.eval, (ADAPTED_WITH_FROZEN, ADAPTED))):
        estimates = [exam.cures[name].statistics for name in cures if name in exam.cures]
        statistics = estimates[0] if estimates else survey.statistics()  # biased, but all that there is
        tables.append(gap_table(exam.model, statistics))
    of_train, of_eval = tables
    return of_train.join(of_eval.drop(columns="layer").add_prefix("eval_"))


def _describe_symptom(exam: Examination) -> list[str]:
    """Return the scores of the two modes, and the modules that make any gap between them."""
    in_eval = format_score(exam, exam.stored.mean)
    gap = exam.gap if exam.gap else exam.on_eval
    training = format_score(exam, gap.in_training_mode.mean)
    if not exam.has_targets:
        line = f"There are no targets. If training mode's outputs score 100%, those of eval() score {in_eval}."
    elif gap is exam.on_train:
        line = (
            f"On its training batches this model scores {training} in training mode, and "
            f"{format_score(exam, gap.in_eval.mean)} in eval(). On the evaluation data it scores {in_eval}."
        )
    elif not exam.gap and not _training_mode_suits_evaluation(exam):
        line = f"In eval() this model scores {in_eval}."
    else:
        line = f"In training mode this model scores {training}, and in eval() {in_eval}."
    if exam.has_targets and exam.testbed.measure.name != ACCURACY:
        line += f" The score is {exam.testbed.measure.name}, where higher is better."
    if not exam.culprits:
        return [line]
    score = format_score(exam, exam.culprits.score)
    return [line, f"Switching only {list_modules(exam, exam.culprits.modules)} to training mode gives {score}."]


def _training_mode_suits_evaluation(exam: Examination) -> bool:
    """Return whether its score on the evaluation batches means anything. On sorted or tiny ones it does not."""
    return bool(exam.on_eval.in_training_mode) and not (exam.has_targets and exam.eval.is_biased)


def _describe_findings(exam: Examination, causes: list[Cause]) -> list[str]:
    """Return the causes with their evidence, the cures that were tried, and the advice."""
    cures = [_describe_cure(exam, name) for name in _CURES if name in exam.cures]
    if causes:
        first, *others = causes
        found = [f"Cause: {first.evidence}", *(f"Also: {cause.evidence}" for cause in others)]
        return [*found, *cures, *(cause.advice for cause in causes)]
    if exam.gap or exam.best:
        return ["No known cause explains that.", *cures]
    if _only_guesses(exam):
        return ["That is no better than guessing, in either mode. Check the labels and the training, or give metric=."]
    largest_gap = _largest_possible_gap(exam)
    if math.isinf(largest_gap):
        return ["There is too little data to tell whether eval() falls short."]
    if largest_gap >= exam.large_gap:
        return [
            f"There is too little data to tell: eval() may fall short by up to {format_gap(exam, largest_gap)}.",
            *cures,
        ]
    return [f"No problem found. If eval() falls short, it is by at most {format_gap(exam, largest_gap)}."]


def _largest_possible_gap(exam: Examination) -> float:
    """Return the most that training mode or a cure may gain, for all that this data shows."""
    gains = [cure.scores.gain_over(exam.stored) for cure in exam.cures.values()]
    if _training_mode_suits_evaluation(exam):
        gains.append(exam.gain_of_training_mode(exam.on_eval))
    elif exam.on_train:
        gains.append(exam.gain_of_training_mode(exam.on_train))
    return max(0, max((gain.at_most for gain in gains), default=math.inf))


def _only_guesses(exam: Examination) -> bool:
    """Return whether no mode is more accurate than always naming the commonest class."""
    all_labels = [labels_in(batch) for batch in exam.eval_sample.batches]
    if exam.testbed.measure.name != ACCURACY or any(labels is None or labels.dim() > 1 for labels in all_labels):
        return False
    by_guessing = commonest_share(exam.eval_sample.batches)
    is_lopsided = by_guessing > 1 - 2 * exam.large_gap  # then even a good model may not beat that
    scores = [exam.stored.mean, exam.on_eval.in_training_mode.mean]
    return not is_lopsided and not any(score > by_guessing for score in scores)


def _describe_cure(exam: Examination, name: str) -> str:
    """Return a sentence with the cure's score, and whether it helps."""
    scores = exam.cures[name].scores
    gain = scores.gain_over(exam.stored)
    if name == exam.best:
        verdict = "and the returned model has that cure"
    elif exam.helps(name):
        verdict = "which helps too" if exam.best else "but is not taken, since that data is like the training data"
    elif gain.mean > 0 and gain.at_most >= exam.large_gap:
        verdict = "but there is too little data to tell whether that helps"
    else:
        verdict = "so that is no cure"
    return f"{_CURES[name]} gives {format_score(exam, scores.mean)}, {verdict}."


def _describe_omissions(exam: Examination, causes: list[Cause]) -> list[str]:
    """Return a line for each kind of layer, batch or experiment that was left out."""
    notices = Notices(exam.train.model)
    for sample, kind in ((exam.train_sample, "training"), (exam.eval_sample, "evaluation")):
        if sample.origin:
            notices.add(f"This rests on {sample.origin} {kind} batches, drawn at random.")
    if exam.metric_is_a_loss:
        notices.add("Your metric is higher when each example gets another's output. So it was taken for a loss.")
    if exam.switches_only_layers:
        notices.add("The whole model cannot be scored in train(), so only its single layers were switched.")
    if not exam.tests_other_batches:
        notices.add("Not tested: whether an example's output in eval() depends on its batch.")
    may_move = [name for name in exam.frozen if name in exam.switchable and name in exam.measured_layers]
    if may_move and not any(cause.id == "frozen-but-training" for cause in causes):
        layers = list_modules(exam, may_move)
        notices.add(f"Frozen by requires_grad alone, so that train() would move their statistics: {layers}.")
    exam.train.tell_of_exceptions(notices)
    untried = [name for name in (AGAIN, ADAPTED) if name not in exam.cures]
    if not exam.layers:
        notices.add("The model has no BN layers that store statistics.")
    elif untried and exam.train.populations:
        notices.add(f"Not tried, since the batches give no sound estimate: {' and '.join(untried)}.")
    if exam.eval.not_finite:
        notices.add(
            f"{exam.eval.not_finite} of {exam.eval.batch_count} evaluation batches give values that are not finite."
        )
    return notices.lines()
