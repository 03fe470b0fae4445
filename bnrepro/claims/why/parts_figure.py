"""`plot parts`: the steps, the drift and the rates of Figure 1's network with each part of BN."""

import itertools
import logging
from collections.abc import Callable, Sequence
from statistics import geometric_mean, mean
from typing import NamedTuple

from bnrepro.claims.measures import TRAINS, has_activations, read_activations, steps_needed
from bnrepro.claims.method.rates import RATES
from bnrepro.claims.mnist.speed_and_drift import FIG1
from bnrepro.claims.mnist.tuning import (
    NETWORKS,
    PARTS,
    SPEED_TRIALS,
    TUNED_FOR_SPEED,
    WITHOUT_BN,
    Network,
    at_default_preset,
    fastest,
    trial_runs,
)
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.curves import Crossing, fair_target, final_accuracy, steps_to_target
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.drift import median_drift
from bnrepro.runs.evidence import Evidence, NotRun, Undecided, paired
from bnrepro.runs.groups import Group

log = logging.getLogger(__name__)

_COLUMNS = [
    Column("network", "Network"),
    Column("settings", "Settings"),
    Column("lr", "Rate", "{:g}"),
    Column("init_std", "Initial\nscale", "{:g}"),
    Column("seeds", "Seeds"),
    Column("target", "Target", "{:.1%}"),
    Column("steps_to_target", "Steps", "{:,.0f}"),
    Column("relative_drift", "Drift", "{:.2f}"),
]


class _Setup(NamedTuple):
    """The settings at which the networks are compared, and how that is drawn."""

    find: Callable[[Evidence, Sequence[Network]], list[Group]]
    colour: str
    offset: float  # from the middle of a network's row


_SETUPS = {"default": _Setup(at_default_preset, style.BLUE, -0.15), "tuned": _Setup(fastest, style.VERMILION, 0.15)}


class _Row(NamedTuple):
    """One network in one setup."""

    network: Network
    setup: str
    group: Group
    target: float
    crossings: list[Crossing]
    drifts: list[float]  # of the runs that have their activations

    @property
    def steps(self) -> float:
        return geometric_mean(crossing.steps for crossing in self.crossings)


def _rows(evidence: Evidence) -> list[_Row]:
    """Measure each network that has runs, in each setup."""
    rows = []
    for setup, network in itertools.product(_SETUPS, NETWORKS):
        try:
            rows.append(_row(evidence, setup, network))
        except NotRun:
            continue
        except Undecided as reason:
            log.warning("Left out: %s, %s. %s", network.title, setup, reason)
    return rows


def _row(evidence: Evidence, setup: str, network: Network) -> _Row:
    """Measure the network to the target that the one without BN sets in the same setup."""
    groups = _SETUPS[setup].find(evidence, [WITHOUT_BN, network])
    steps_needed(groups)  # refuses a target that is no better than guessing
    seeds, _notes = paired(groups)
    target = fair_target([baseline for baseline, _ in seeds])
    crossings = [steps_to_target(run, target) for _, run in seeds]
    read_activations(groups[1:])
    drifts = [median_drift(run) for _, run in seeds if has_activations(run)]
    return _Row(network, setup, groups[1], target, crossings, drifts)


@figure(
    "parts", "BN taken apart: each part's steps, drift and rates.", needs=[FIG1, PARTS, TUNED_FOR_SPEED, SPEED_TRIALS]
)
def parts_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw a row for each network, with its steps, its drift, and its best accuracy at each rate."""
    evidence = Evidence(found)
    rows = _rows(evidence)
    if all(row.network.norm in ("none", "batch") and row.network.init != "data" for row in rows):
        raise NothingToDraw("runs with a part of BN")

    chart = style.new_figure(options, 12, 4.6)
    steps, drift, rates = chart.subplots(1, 3, sharey=True, width_ratios=(4, 3, 4))
    for row in rows:
        _draw_row(steps, drift, row)
    steps.set(title="(a) Steps to the target", xscale="log", ylim=(len(NETWORKS) - 0.5, -0.5))
    steps.set_yticks(range(len(NETWORKS)), [network.title for network in NETWORKS])
    steps.set_xticks([1000, 2000, 5000, 10_000, 20_000])
    steps.xaxis.set_major_formatter(style.short_count)
    steps.minorticks_off()
    chart.legend(loc="outside upper left", ncols=2)
    drift.set(title="(b) Relative drift", xlim=(0, None))
    _draw_rates(rates, evidence)

    caption = _caption(rows)
    chart.table = Table("BN taken apart", _COLUMNS, [_table_row(row) for row in rows], caption)
    chart.prints_table = True
    about_rates = (
        f"(c) is the held-out accuracy at the end of a trial, from the best initial scale. Under {TRAINS:.0%} is grey."
    )
    return style.add_caption(chart, options, caption, "A small mark is one seed.", about_rates)


def _draw_row(steps: style.Panel, drift: style.Panel, row: _Row) -> None:
    setup = _SETUPS[row.setup]
    place = NETWORKS.index(row.network) + setup.offset
    label = f"{row.setup.capitalize()} settings, to {row.target:.1%}" if row.network is WITHOUT_BN else None
    of_seeds = [crossing.steps for crossing in row.crossings]
    steps.plot(of_seeds, [place] * len(of_seeds), "|", color=setup.colour, alpha=0.5, markersize=5)
    steps.plot(row.steps, place, "o", color=setup.colour, label=label)
    if row.drifts:
        drift.plot(row.drifts, [place] * len(row.drifts), "|", color=setup.colour, alpha=0.5, markersize=5)
        drift.plot(mean(row.drifts), place, "o", color=setup.colour)


def _draw_rates(axes: style.Panel, evidence: Evidence) -> None:
    """Write each network's best held-out accuracy at each rate."""
    axes.set(title="(c) Accuracy in percent, by learning rate", xlim=(-0.5, len(RATES) - 0.5))
    axes.set_xticks(range(len(RATES)), [f"{rate:g}" for rate in RATES])
    axes.grid(False)
    try:
        trials = trial_runs(SPEED_TRIALS, evidence)
    except (NotRun, Undecided):
        log.warning("Drawn without the rates. To add them:\n  %s", SPEED_TRIALS.remedy(evidence.found))
        return
    for place, network in enumerate(NETWORKS):
        for column, rate in enumerate(RATES):
            at_rate = [runs for tuning, runs in trials[network].items() if tuning.lr == rate]
            best = max(mean(map(final_accuracy, runs)) for runs in at_rate)
            trains = best >= TRAINS
            box = {"facecolor": style.SKY if trains else "white", "alpha": 0.35, "linewidth": 0}
            colour = style.BLACK if trains else style.PAPERS_GREY
            axes.text(column, place, f"{100 * best:.1f}", ha="center", va="center", color=colour, bbox=box)


def _caption(rows: Sequence[_Row]) -> str:
    sentences = [
        f"{describe_data([row.group for row in rows])}.",
        "A tuned network has the rate and the initial scale that were fastest on held-out images.",
        "Each target is a point under the best without normalization, and steps are geometric means.",
    ]
    with_drift = [len(row.drifts) for row in rows if 0 < len(row.drifts) < len(row.crossings)]
    if with_drift:
        sentences.append(f"Some drifts are of {min(with_drift)} seeds only.")
    for row in rows:
        misses = sum(crossing.missed for crossing in row.crossings)
        if misses:
            sentences.append(f"{row.network.title}, {row.setup}: {misses} missed, and count at their last step.")
    return " ".join(sentences)


def _table_row(row: _Row) -> list[str | float | None]:
    facts = row.group.facts
    drift = mean(row.drifts) if row.drifts else None
    return [
        row.network.title,
        row.setup,
        facts["lr"],
        facts["init_std"],
        len(row.crossings),
        row.target,
        row.steps,
        drift,
    ]
