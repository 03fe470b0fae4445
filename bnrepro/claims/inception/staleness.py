"""BN's lead when gradients come late, as the paper's did. docs/inception.md has the protocol of our own study."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from bnrepro import paper
from bnrepro.claims.inception.sweeps import STALE_3, STALE_9, STALE_CONTROL
from bnrepro.figures.steps_table import Target, counted_runs
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, logged_groups
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.runs.choosing import ask_to_choose, group_of_each_variant
from bnrepro.runs.curves import TARGET_MARGIN, best_accuracy, fair_target
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import NotRun, Undecided
from bnrepro.runs.groups import Group
from bnrepro.runs.speed_up import SpeedUp, speed_up

log = logging.getLogger(__name__)

PAPERS_STALENESS = 49  # 10 replicas with 5 concurrent steps each, so that 49 other updates come between

_COLUMNS = [
    Column("model", "Model"),
    Column("staleness", "Staleness"),
    Column("base_rate", "Base\nrate", "{:g}"),
    Column("seeds", "Seeds"),
    Column("target", "Target", "{:.1%}"),
    Column("inception_steps", "Inception's\nsteps", "{:,.0f}"),
    Column("steps_to_target", "Its\nsteps", "{:,.0f}"),
    Column("speed_up", "Speed-up", "{:.1f}x"),
    Column("speed_up_low", "95%\nfrom", "{:.1f}x"),
    Column("speed_up_high", "95%\nto", "{:.1f}x"),
]
_SPACING = 0.012  # between variants at one staleness, as a share of the axis, so that their bars do not overlap
_SWEEPS = [STALE_9, STALE_3, STALE_CONTROL]


@dataclass(frozen=True)
class StalenessSetup:
    """The variants that were trained at one staleness, from one base rate."""

    groups: Mapping[str, Group]  # by variant
    is_control: bool = False  # synchronous, but with the rates and schedules of the stalest runs

    @property
    def inception(self) -> Group:
        return self.groups["inception"]

    @property
    def staleness(self) -> int:
        return self.inception.facts["staleness"]

    def labelled(self) -> "StalenessSetup":
        """Return the setup with labels that say which one it is, and leave out each rate and schedule."""
        name = "the control" if self.is_control else f"staleness {self.staleness}"
        groups = {}
        for variant, group in self.groups.items():
            groups[variant] = replace(group, given_label=f"{group.title} ({name})")
        return replace(self, groups=groups)


def find_setups(groups: Sequence[Group]) -> list[StalenessSetup]:
    """Return a setup for each staleness at which Inception was trained, from the lowest, and then the control."""
    finals = [group for group in groups if not group.facts["holdout"]]
    levels = sorted({group.facts["staleness"] for group in finals if group.variant == "inception"})
    stale = [_setup_at(level, finals) for level in levels if level > 0]
    if not stale:
        return []
    control = _control_of(stale[-1], finals)
    outside_control = [group for group in finals if group not in control.groups.values() and group.is_current]
    synchronous = _setup_at(0, outside_control)
    setups = [setup for setup in (synchronous, *stale, control) if "inception" in setup.groups]
    inceptions = [setup.inception for setup in setups]
    if len({group.facts["fingerprint"] for group in inceptions}) > 1:
        raise ask_to_choose("Inception", inceptions, ["staleness"])
    return [setup.labelled() for setup in setups]


def _setup_at(staleness: int, groups: Sequence[Group]) -> StalenessSetup:
    at_level = [group for group in groups if group.facts["staleness"] == staleness]
    return StalenessSetup(group_of_each_variant(at_level, list(paper.FIGURE_3)))


def _control_of(stale: StalenessSetup, groups: Sequence[Group]) -> StalenessSetup:
    """Return the setup whose groups differ from the stale ones only in being synchronous."""
    control = {}
    for variant, stale_group in stale.groups.items():
        synchronous = stale_group.settings.replace(staleness=0)
        for group in groups:
            if group.has(synchronous, stale_group.facts["fingerprint"]):
                control[variant] = group
    return StalenessSetup(control, is_control=True)


def common_target(groups: Sequence[Group], setups: Sequence[StalenessSetup]) -> Target:
    """Choose one target for every staleness. Where trials on held-out images chose the rates, they set it too."""
    fingerprint = setups[0].inception.facts["fingerprint"]
    best_trial: dict[int, float] = {}  # by staleness
    for group in groups:
        staleness = group.facts["staleness"]
        is_trial = group.variant == "inception" and group.facts["holdout"] and staleness > 0
        if is_trial and group.facts["fingerprint"] == fingerprint:
            best_in_group = max(best_accuracy(run) for run in group.runs)
            best_trial[staleness] = max(best_trial.get(staleness, 0.0), best_in_group)
    if best_trial:
        return Target(min(best_trial.values()) - TARGET_MARGIN, "a point under the weakest of the winning trials")
    lowest = min(fair_target(counted_runs(setup.inception)) for setup in setups)
    return Target(lowest, "a point under the lowest of Inception's median bests")


@figure("staleness", "BN's lead, against how late the gradients come.", takes=("target",), needs=_SWEEPS)
def staleness_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw each variant's speed-up over Inception against the staleness, with the control as a hollow square."""
    groups = logged_groups(found.runs_of(InceptionSettings.command))
    setups = find_setups(groups)
    if not setups:
        raise NothingToDraw("runs of Inception with --staleness")
    target = Target(options.target, "the one that was asked for") if options.target else common_target(groups, setups)
    leads: list[tuple[StalenessSetup, SpeedUp]] = []
    for setup in setups:
        leads += [(setup, lead) for lead in _leads(setup, target.accuracy)]
    if not leads:
        raise NothingToDraw("variant with BN to compare with Inception at the same --staleness")

    chart = style.new_figure(options, 8.5, 4.8)
    axes = chart.subplots()
    lines: dict[tuple[str, bool], list[tuple[StalenessSetup, SpeedUp]]] = {}
    for setup, lead in leads:
        lines.setdefault((lead.contender.variant, setup.is_control), []).append((setup, lead))
    spacing = _SPACING * max(setup.staleness for setup in setups)
    middle = (len(lines) - 1) / 2
    for number, ((variant, _), of_line) in enumerate(lines.items()):
        _draw_leads(axes, variant, of_line, shift=spacing * (number - middle))
    axes.axhline(1, color=style.BLACK, linewidth=0.8)
    axes.set_xticks(sorted({setup.staleness for setup in setups}))
    axes.set(xlabel="Staleness, in updates", ylabel="Inception's steps / the variant's", ylim=(0, None))
    chart.legend(loc="outside right upper")

    caption = _caption(setups, leads, target)
    rows = [_table_row(setup, lead) for setup, lead in leads]
    chart.table = Table("BN's lead, by staleness", _COLUMNS, rows, caption)
    chart.prints_table = True
    return style.add_caption(chart, options, caption)


def _caption(setups: Sequence[StalenessSetup], leads: Sequence[tuple[StalenessSetup, SpeedUp]], target: Target) -> str:
    sentences = [
        f"{describe_data([setup.inception for setup in setups])}.",
        f"The target is {target.accuracy:.1%}, {target.origin}. Bars are 95% intervals over the seeds.",
        f"The paper's staleness was about {PAPERS_STALENESS}.",
    ]
    if any(setup.is_control for setup, _ in leads):
        sentences.append("The control is synchronous, with the rates and schedules of the stalest runs.")
    for _, lead in leads:
        sentences += lead.notes_on_misses
    return " ".join(dict.fromkeys(sentences))  # each sentence once


def _leads(setup: StalenessSetup, target: float) -> list[SpeedUp]:
    """Return each variant's speed-up over the setup's Inception. Warn of any that cannot be compared."""
    leads = []
    for variant, group in setup.groups.items():
        if variant == "inception":
            continue
        try:
            leads.append(speed_up(setup.inception, group, target))
        except (Undecided, NotRun) as reason:
            log.warning("Left out: %s. %s", group.label, reason)
    return leads


def _draw_leads(axes: style.Panel, variant: str, leads: Sequence[tuple[StalenessSetup, SpeedUp]], shift: float) -> None:
    """Draw one variant's line over the staleness, with the bars of its intervals, `shift` to the right."""
    places = [setup.staleness + shift for setup, _ in leads]
    ratios = [lead.estimate.ratio for _, lead in leads]
    title = paper.VARIANT_TITLES[variant]
    line = style.variant_line(variant)
    first_setup, _ = leads[0]
    if first_setup.is_control:
        axes.plot(places, ratios, "s", color=line["color"], markerfacecolor="white", label=f"{title}, the control")
    else:
        axes.plot(places, ratios, marker="o", label=title, **line)
    for place, (_, lead) in zip(places, leads, strict=True):
        _, low, high = lead.estimate
        if low is not None and high is not None:
            axes.plot([place, place], [low, high], color=line["color"], linewidth=1, alpha=0.6, zorder=1)


def _table_row(setup: StalenessSetup, lead: SpeedUp) -> list[str | float | None]:
    return [
        f"{lead.contender.title}, the control" if setup.is_control else lead.contender.title,
        setup.staleness,
        setup.inception.facts["lr"],
        len(lead.ratios),
        lead.target,
        geometric_mean(lead.baseline_steps),
        geometric_mean(lead.contender_steps),
        *lead.estimate,
    ]
