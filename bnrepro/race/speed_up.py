"""How much a race's speed-up depends on its target."""

import numpy as np
import pandas as pd

from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Column, Table
from bnrepro.race.figures import LINES, Race, describe
from bnrepro.race.record import FINALISTS
from bnrepro.race.results import TunedRace, tuned_races
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Undecided
from bnrepro.runs.intervals import ratio_with_interval

_COLUMNS = [
    Column("data", "Data"),
    Column("entrant", "Entrant"),
    Column("target", "Target", "{:.1%}"),
    Column("speed_up", "Speed-up", "{:.2f}x"),
    Column("low", "95% from", "{:.2f}x"),
    Column("high", "95% to", "{:.2f}x"),
]
_SPACING = 0.005


def speed_ups(race: TunedRace, entrant: str) -> pd.DataFrame:
    """Indexed by target, from halfway to the race's own. A target that one of the entrant's runs misses is left out."""
    assert race.target
    lowest = (race.target + 1 / race.record.data.classes) / 2
    highest = min(map(best_accuracy, race.finals["no-bn"].runs))
    grid = np.arange(np.ceil(lowest / _SPACING), max(highest, race.target) / _SPACING) * _SPACING
    rows = {}
    for target in sorted({*grid.round(6).tolist(), race.target}):
        try:
            sample = race.speed_up(entrant, target)
        except Undecided:
            continue
        if not sample.counts_a_miss:
            rows[target] = ratio_with_interval(sample.values)
    return pd.DataFrame(rows.values(), list(rows), ["speed_up", "low", "high"], dtype=float)


@figure("speed-up", "The tuned race's speed-up, against the target.", needs=[Race()])
def speed_up_figure(found: Found, options: PlotOptions) -> Drawn:
    races = [race for race in tuned_races(found) if race.finals and not race.unfinished]
    if not races:
        raise NothingToDraw("finished race")
    chart = style.new_figure(options, max(8, 5.5 * len(races)), 4.6)
    rows: list[list[str | float | None]] = []
    for race, axes in zip(races, chart.subplots(1, len(races), sharey=True, squeeze=False)[0], strict=True):
        for entrant in (name for name in race.finals if name != "no-bn"):
            curve, line = speed_ups(race, entrant), LINES[entrant]
            axes.plot(curve["speed_up"], label=FINALISTS[entrant], **line)
            axes.fill_between(curve.index, curve["low"], curve["high"], color=line["color"], alpha=0.18, linewidth=0)
            for values in curve.itertuples():
                cells = [None if np.isnan(value) else value for value in values]
                rows.append([race.record.data.name, FINALISTS[entrant], *cells])
        axes.axhline(1, color=style.BLACK, linewidth=0.8)
        axes.axvline(race.target, color=style.GREY, linewidth=0.8, linestyle=":")
        axes.set(title=race.record.data.name, xlabel="Target accuracy")
        axes.xaxis.set_major_formatter(style.percent)
    chart.legend(*chart.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(FINALISTS))
    chart.axes[0].set(ylabel="Steps without BN / steps with BN", ylim=(0, None))
    caption = (
        f"{' '.join(describe(race) for race in races)} Lines are geometric means over the final runs, and bands their "
        "95% intervals. The winners were chosen for the dotted target alone. A run without BN that misses a target "
        "counts at the budget."
    )
    chart.table = Table("The speed-up, by target", _COLUMNS, rows, caption)
    return style.add_caption(chart, options, caption)
