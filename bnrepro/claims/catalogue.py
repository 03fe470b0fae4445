"""Every claim, figure, sweep and experiment, by name. A claim's definition is committed before its runs."""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

from bnrepro.claims.inception import changes, ensemble, staleness, variants
from bnrepro.claims.inception import figures as inception_figures
from bnrepro.claims.inception import sweeps as inception_sweeps
from bnrepro.claims.limits import batches, gradient_growth, recurrent, statistics
from bnrepro.claims.method import algebra, construction, depth, jacobian, rates, regularisation
from bnrepro.claims.mnist import activations, figure1, fit, speed_and_drift
from bnrepro.claims.needs import Experiment
from bnrepro.claims.verdicts import Claim, Judgement, Reading, read
from bnrepro.claims.why import rank, self_tuning, shift, smoothness
from bnrepro.errors import BadInput
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting import curves, sweep
from bnrepro.plotting.drawing import Drawing, Drawn, draw_from
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.tracked import tracked_figure
from bnrepro.race import figures as race_figures
from bnrepro.race import tuning
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence
from bnrepro.runs.intervals import survive_holm
from bnrepro.runs.record import TrackSettings
from bnrepro.settings import named
from bnrepro.sweeps.grid import Sweep

Named = TypeVar("Named", Drawing, Sweep, Experiment)

# A topic is a module. Whatever figures, sweeps and experiments it holds are found, and so is its list CLAIMS.
_METHOD = (algebra, depth, construction, jacobian, rates, regularisation)
_MNIST = (figure1, speed_and_drift, activations, fit)
_WHY = (shift, self_tuning, rank, smoothness)
_INCEPTION = (variants, ensemble)
_LIMITS = (statistics, recurrent, batches, gradient_growth)
# In the order in which a newcomer needs them.
_HEADINGS: dict[str, Sequence[ModuleType]] = {
    "Figure 1, on MNIST": _MNIST,
    "Figures 2 to 4, with Inception": (
        inception_figures,
        ensemble,
        staleness,
        changes,
        inception_sweeps,
        variants,
        race_figures,
        tuning,
    ),
    "For any runs": (curves, sweep),
    "The method": _METHOD,
    "Why BN works": _WHY,
    "BN's limits": _LIMITS,
}


def by_heading(kind: type[Named]) -> dict[str, list[Named]]:
    """What one topic takes from another stands under the first heading that has it."""
    listed: dict[str, list[Named]] = {}
    seen = set()
    for heading, topics in _HEADINGS.items():
        values = [value for topic in topics for value in vars(topic).values()]
        values += [each for table in values if isinstance(table, dict) for each in table.values()]
        for value in values:
            if isinstance(value, kind) and value.name not in seen:
                seen.add(value.name)
                listed.setdefault(heading, []).append(value)
    return listed


def _by_name(kind: type[Named]) -> dict[str, Named]:
    return {value.name: value for values in by_heading(kind).values() for value in values}


CLAIMS: dict[str, Claim] = {  # in the paper's order
    claim.id: claim
    for topic in (*_METHOD, *_MNIST, *_WHY, *_INCEPTION, *_LIMITS)
    for claim in getattr(topic, "CLAIMS", ())
}
FIGURES, SWEEPS, EXPERIMENTS = _by_name(Drawing), _by_name(Sweep), _by_name(Experiment)


def draw(name: str, found: Found, options: PlotOptions = PlotOptions()) -> Drawn:  # noqa: B008 (it is frozen)
    drawing = named("figure", name, FIGURES)
    only_tracked = found.of(TrackSettings.command) and not (found.of(MnistSettings.command) or options.paper)
    if name in ("fig1", "activations") and only_tracked:
        drawing = tracked_figure
    return draw_from(drawing, found, options)


def verify(found: Found, ids: Sequence[str] = ()) -> list[Judgement]:
    """Judge these claims, or all of them, from the runs that were found.

    Holm's correction counts every interval that the runs allow, so asking for fewer claims does not ease it.
    """
    for name in ids:
        named("claim", name, CLAIMS)
    evidence, judgements = Evidence(found), []
    for claim in CLAIMS.values():
        try:
            judgements.append(Judgement(claim, read(claim.test, evidence), [read(c, evidence) for c in claim.controls]))
        except BadInput:
            if not ids or claim.id in ids:
                raise
    _mark_holm([reading for each in judgements for reading in (each.reading, *each.controls)])
    return [each for each in judgements if not ids or each.claim.id in ids]


def _mark_holm(readings: Sequence[Reading]) -> None:
    tested = {place: reading.p_value for place, reading in enumerate(readings) if reading.p_value is not None}
    for place, survives in zip(tested, survive_holm(list(tested.values())), strict=True):
        readings[place].fails_holm = not survives and readings[place].verdict in ("holds", "does-not-hold")
