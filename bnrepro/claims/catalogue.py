"""Every claim, figure, sweep and experiment, by name. A claim's definition is committed before its runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from bnrepro.claims.inception import asynchrony, ensemble, variants
from bnrepro.claims.inception.sweeps import FIG3
from bnrepro.claims.limits import batches, gradient_growth, recurrent, statistics
from bnrepro.claims.method import algebra, construction, depth, jacobian, rates, regularisation
from bnrepro.claims.mnist import speed_and_drift, tuning
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Judgement, Reading, read
from bnrepro.claims.why import parts, rank, self_tuning, shift, smoothness
from bnrepro.errors import BadInput
from bnrepro.figures.figure1 import fig1_figure
from bnrepro.figures.figure2 import fig2_figure
from bnrepro.figures.figure3 import fig3_figure
from bnrepro.figures.figure4 import fig4_figure
from bnrepro.figures.own_loop import own_curves, own_table
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.curves import curves_figure
from bnrepro.plotting.drawing import Drawing, Drawn, draw_from
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.sweep import sweep_figure
from bnrepro.plotting.tracked import tracked_figure
from bnrepro.race.tuning import FIRST_TRIALS
from bnrepro.runs.discovery import Found, Need
from bnrepro.runs.evidence import Evidence
from bnrepro.runs.intervals import survive_holm
from bnrepro.runs.record import TrackSettings
from bnrepro.settings import look_up
from bnrepro.sweeps.grid import Sweep

Named = TypeVar("Named", Drawing, Sweep, Experiment)


@dataclass(frozen=True)
class Subject:
    """A heading of `--help`. It holds its claims' figures, sweeps and experiments, and any that are listed here."""

    heading: str
    claims: Sequence[Claim] = ()
    figures: Sequence[Drawing] = ()
    needs: Sequence[Need] = ()

    def contents(self) -> list[Drawing | Need]:
        """Return its figures and needs, those of its claims among them, with repeats."""
        items: list[Drawing | Need] = list(self.figures)
        for claim in self.claims:
            items += claim.figures
            items += claim.needs
        items += self.needs
        return items


_MNIST = Subject(
    "Figure 1, on MNIST",
    speed_and_drift.CLAIMS,
    figures=[fig1_figure],
    needs=[tuning.ACCURACY_TRIALS, speed_and_drift.LEARNING_RATE_HOLDOUT],
)
_INCEPTION = Subject(
    "Figures 2 to 4, with Inception",
    [*variants.CLAIMS, *ensemble.CLAIMS, *asynchrony.CLAIMS],
    figures=[fig2_figure, fig3_figure, fig4_figure],
    needs=[FIG3, *FIRST_TRIALS.values(), variants.WEIGHT_NORMS, variants.GRADIENT_RATIO],
)
_ANY_RUNS = Subject("For any runs", figures=[curves_figure, sweep_figure])
_METHOD = Subject(
    "The method",
    [*algebra.CLAIMS, *depth.CLAIMS, *construction.CLAIMS, *jacobian.CLAIMS, *rates.CLAIMS, *regularisation.CLAIMS],
)
_WHY = Subject("Why BN works", [*shift.CLAIMS, *parts.CLAIMS, *self_tuning.CLAIMS, *rank.CLAIMS, *smoothness.CLAIMS])
_LIMITS = Subject("BN's limits", [*statistics.CLAIMS, *recurrent.CLAIMS, *batches.CLAIMS, *gradient_growth.CLAIMS])

_IN_A_NEWCOMERS_ORDER = (_MNIST, _INCEPTION, _ANY_RUNS, _METHOD, _WHY, _LIMITS)
_IN_THE_PAPERS_ORDER = (_METHOD, _MNIST, _WHY, _INCEPTION, _LIMITS)


def by_heading(kind: type[Named]) -> dict[str, list[Named]]:
    """Group the items of one kind by heading. One that several subjects have is listed once, under the first."""
    listed: dict[str, list[Named]] = {}
    seen = set()
    for subject in _IN_A_NEWCOMERS_ORDER:
        for item in subject.contents():
            if isinstance(item, kind) and item.name not in seen:
                seen.add(item.name)
                listed.setdefault(subject.heading, []).append(item)
    return listed


def _by_name(kind: type[Named]) -> dict[str, Named]:
    by_name = {}
    for items in by_heading(kind).values():
        for item in items:
            by_name[item.name] = item
    return by_name


def _claims_by_id() -> dict[str, Claim]:
    by_id = {}
    for subject in _IN_THE_PAPERS_ORDER:
        for claim in subject.claims:
            by_id[claim.id] = claim
    return by_id


CLAIMS = _claims_by_id()
FIGURES = _by_name(Drawing)
SWEEPS = _by_name(Sweep)
EXPERIMENTS = _by_name(Experiment)
# A figure's usual runs, by their command, and what is drawn of tracked runs where there are none of those.
_FOR_TRACKED_RUNS = {
    "fig1": (MnistSettings.command, tracked_figure),
    "activations": (MnistSettings.command, tracked_figure),
    "fig2": (InceptionSettings.command, own_curves),
    "fig3": (InceptionSettings.command, own_table),
}


def draw(name: str, found: Found, options: PlotOptions = PlotOptions()) -> Drawn:  # noqa: B008 (it is frozen)
    """Draw the figure of this name from the runs that were found.

    Where there are tracked models but no MNIST runs, `fig1` and `activations` show the tracked models' layers.
    Where there are no Inception runs, `fig2` and `fig3` compare the tracked models.
    """
    drawing = look_up("figure", name, FIGURES)
    if name in _FOR_TRACKED_RUNS and found.runs_of(TrackSettings.command) and not options.paper:
        usual_command, substitute = _FOR_TRACKED_RUNS[name]
        if not found.runs_of(usual_command):
            drawing = substitute
    return draw_from(drawing, found, options)


def verify(found: Found, ids: Sequence[str] = ()) -> list[Judgement]:
    """Judge these claims, or all of them, from the runs that were found.

    Holm's correction counts every interval that the runs allow, so asking for fewer claims does not ease it.
    """
    for claim_id in ids:
        look_up("claim", claim_id, CLAIMS)  # refuses an unknown one
    asked_for = set(ids) if ids else set(CLAIMS)
    evidence = Evidence(found)
    judgements = []
    for claim in CLAIMS.values():
        try:
            reading = read(claim.test, evidence)
            controls = [read(control, evidence) for control in claim.controls]
        except BadInput:
            if claim.id in asked_for:
                raise
        else:
            judgements.append(Judgement(claim, reading, controls))
    _mark_holm(judgements)
    return [judgement for judgement in judgements if judgement.claim.id in asked_for]


def _mark_holm(judgements: Sequence[Judgement]) -> None:
    """Mark each verdict that would not survive Holm's correction over all these claims and controls."""
    tested: list[Reading] = []
    p_values = []
    for judgement in judgements:
        for reading in judgement.readings:
            if reading.p_value is not None:
                tested.append(reading)
                p_values.append(reading.p_value)
    for reading, survives in zip(tested, survive_holm(p_values), strict=True):
        is_decided = reading.verdict in ("holds", "does-not-hold")
        reading.fails_holm = is_decided and not survives
