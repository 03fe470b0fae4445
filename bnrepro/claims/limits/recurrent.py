"""BN in a recurrent network, which the paper poses as future work."""

from functools import partial
from statistics import mean

from bnrepro.claims.measures import difference_in_drops, gain, per_seed
from bnrepro.claims.needs import SEEDS
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, family_to_draw, logged
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Series
from bnrepro.runs.curves import last_value
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.settings import spell_all
from bnrepro.sweeps.grid import Sweep

RECURRENT = Sweep(
    "recurrent",
    "An LSTM without normalization, with BN for each time step, and with LayerNorm.",
    {},
    {"norm": ["none", "batch", "layer"], "seed": SEEDS},
    "train-lstm",
)
RECURRENT_SHARED = Sweep(
    "recurrent-shared",
    "An LSTM whose BN shares its statistics among the time steps.",
    {"bn": True, "statistics": "shared"},
    {"seed": SEEDS},
    "train-lstm",
)
_PLAIN, _PER_STEP, _SHARED = (
    {"bn": bn, "statistics": kind} for bn, kind in ((False, "per-step"), (True, "per-step"), (True, "shared"))
)
_SEQUENCES = {
    "accuracy": "As in training",
    "shifted_accuracy": "Shifted: four\nblank rows first",
    "longer_accuracy": "Longer: four\nblank rows last",
}


def _lstms(evidence: Evidence, *settings: dict[str, object]) -> list[Group]:
    return evidence.groups_at(*settings, command="train-lstm")


def _lost_on_other_sequences(column: str, evidence: Evidence) -> Sample:
    sample = per_seed(_lstms(evidence, _PLAIN, _PER_STEP), lambda run: [last_value(run), last_value(run, column)])
    return difference_in_drops(sample, ("without", "with BN"))


@figure("recurrent", "What an LSTM gains from BN, and loses on other sequences.", needs=[RECURRENT, RECURRENT_SHARED])
def recurrent_figure(found: Found, options: PlotOptions) -> Drawn:
    if not (candidates := logged(found.of("train-lstm"))):
        raise NothingToDraw("LSTM runs")
    groups = family_to_draw(candidates, "norm", "statistics")
    chart = style.new_figure(options, 11, 4.4)
    curves, ends = chart.subplots(1, 2, sharey=True)
    width = 0.8 / len(groups)
    for number, (group, line) in enumerate(zip(groups, style.lines_for(groups), strict=True)):
        statistics = (
            f", {group.facts['statistics']} statistics"
            if group.facts["norm"] == "batch" or "statistics" in group.changes
            else ""
        )
        style.draw_group(curves, group, line, label := group.title + statistics)
        for place, column in enumerate(_SEQUENCES):
            x, values = place - 0.4 + (number + 0.5) * width, [last_value(run, column) for run in group.runs]
            ends.bar(x, mean(values), 0.9 * width, color=line["color"], alpha=0.45)
            (dots,) = ends.plot([x] * len(values), values, ".", color=line["color"])
            sequences = " ".join(_SEQUENCES[column].split())
            style.record(dots, Series(f"{label}: {column}", [(sequences, value, None, None) for value in values]))
    curves.set(title="(a) Test accuracy", ylim=(0, 1))
    curves.legend(loc="lower right")
    style.steps_axis(curves)
    ends.set_title("(b) At the end, on other test sequences")
    ends.set_xticks(range(len(_SEQUENCES)), list(_SEQUENCES.values()))
    ends.grid(False, axis="x")
    changes = spell_all({key: value for key, value in groups[0].changes.items() if key not in ("statistics", "data")})
    about = ", ".join(filter(None, [describe_data(groups), changes]))
    return style.add_caption(chart, options, f"{about}.", style.describe_seeds(groups), "A dot is one seed.")


CLAIMS: list[Claim] = [
    Claim(
        "recurrent",
        "5; known limit",
        "BN helps a recurrent network (posed as future work), but fits it badly: "
        "statistics differ from one time step to the next.",
        Test(
            "An LSTM's final accuracy with statistics for each time step, minus without BN",
            lambda evidence: gain(_lstms(evidence, _PLAIN, _PER_STEP), last_value),
            "points",
            0,
            [RECURRENT],
        ),
        controls=[
            Test(
                "The drop when four blank rows come first, with BN minus without",
                partial(_lost_on_other_sequences, "shifted_accuracy"),
                "points",
                0,
                short_name="loses if shifted",
            ),
            Test("The same when they come last", partial(_lost_on_other_sequences, "longer_accuracy"), "points", 0),
            Test(
                "Final accuracy with statistics for each time step, minus with shared ones",
                lambda evidence: gain(_lstms(evidence, _SHARED, _PER_STEP), last_value),
                "points",
                0,
                [RECURRENT, RECURRENT_SHARED],
            ),
        ],
        figures=[recurrent_figure],
        is_papers_result=False,
    ),
]
