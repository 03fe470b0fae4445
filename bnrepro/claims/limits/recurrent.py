"""BN in a recurrent network, which the paper poses as future work."""

from functools import partial
from statistics import mean

from bnrepro.claims.measures import extra_drop_with_bn, gain, per_seed
from bnrepro.claims.needs import SEEDS
from bnrepro.claims.verdicts import Claim, Test
from bnrepro.plotting import style
from bnrepro.plotting.choice import NothingToDraw, family_to_draw, logged_groups
from bnrepro.plotting.drawing import Drawn, figure
from bnrepro.plotting.options import PlotOptions
from bnrepro.plotting.table import Series
from bnrepro.runs.curves import last_value
from bnrepro.runs.descriptions import describe_data
from bnrepro.runs.discovery import Found
from bnrepro.runs.evidence import Evidence, Sample
from bnrepro.runs.groups import Group
from bnrepro.runs.run import Run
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
_WITHOUT_BN = {"bn": False, "statistics": "per-step"}
_PER_STEP = {"bn": True, "statistics": "per-step"}
_SHARED = {"bn": True, "statistics": "shared"}
# The kinds of test sequence, by their column in a run's metrics.
_SEQUENCES = {
    "accuracy": "As in training",
    "shifted_accuracy": "Shifted: four\nblank rows first",
    "longer_accuracy": "Longer: four\nblank rows last",
}


def _lstms(evidence: Evidence, *settings: dict[str, object]) -> list[Group]:
    return evidence.groups_at(*settings, command="train-lstm")


def _lost_on_other_sequences(column: str, evidence: Evidence) -> Sample:
    """Return how much further accuracy drops with BN than without, on the test sequences of this column."""

    def usual_and_other(run: Run) -> list[float]:
        return [last_value(run), last_value(run, column)]

    return extra_drop_with_bn(per_seed(_lstms(evidence, _WITHOUT_BN, _PER_STEP), usual_and_other))


@figure("recurrent", "What an LSTM gains from BN, and loses on other sequences.", needs=[RECURRENT, RECURRENT_SHARED])
def recurrent_figure(found: Found, options: PlotOptions) -> Drawn:
    """Draw each LSTM's test accuracy over training, and bars of its final accuracy on each kind of sequence."""
    candidates = logged_groups(found.runs_of("train-lstm"))
    if not candidates:
        raise NothingToDraw("LSTM runs")
    groups = family_to_draw(candidates, "norm", "statistics")

    chart = style.new_figure(options, 11, 4.4)
    curves, bars = chart.subplots(1, 2, sharey=True)
    bar_width = 0.8 / len(groups)
    for number, (group, line) in enumerate(zip(groups, style.lines_for(groups), strict=True)):
        style.draw_group(curves, group, line, _label(group))
        for place, column in enumerate(_SEQUENCES):
            x = place - 0.4 + (number + 0.5) * bar_width
            _draw_final_accuracy(bars, group, column, x, bar_width, line["color"])
    curves.set(title="(a) Test accuracy", ylim=(0, 1))
    curves.legend(loc="lower right")
    style.steps_axis(curves)
    bars.set_title("(b) At the end, on other test sequences")
    bars.set_xticks(range(len(_SEQUENCES)), list(_SEQUENCES.values()))
    bars.grid(False, axis="x")

    about = describe_data(groups)
    changes = {key: value for key, value in groups[0].changes.items() if key not in ("statistics", "data")}
    if changes:
        about += f", {spell_all(changes)}"
    return style.add_caption(chart, options, f"{about}.", style.describe_seeds(groups), "A dot is one seed.")


def _label(group: Group) -> str:
    if group.facts["norm"] == "batch" or "statistics" in group.changes:
        return f"{group.title}, {group.facts['statistics']} statistics"
    return group.title


def _draw_final_accuracy(axes: style.Panel, group: Group, column: str, x: float, width: float, colour: str) -> None:
    """Draw a bar for the group's mean on one kind of sequence, and a dot for each seed."""
    accuracies = [last_value(run, column) for run in group.runs]
    axes.bar(x, mean(accuracies), 0.9 * width, color=colour, alpha=0.45)
    (dots,) = axes.plot([x] * len(accuracies), accuracies, ".", color=colour)
    sequences = _SEQUENCES[column].replace("\n", " ")
    points = [(sequences, accuracy, None, None) for accuracy in accuracies]
    style.attach_series(dots, Series(f"{_label(group)}: {column}", points))


CLAIMS: list[Claim] = [
    Claim(
        id="recurrent",
        section="5; known limit",
        says="BN helps a recurrent network (posed as future work), but fits it badly: "
        "statistics differ from one time step to the next.",
        test=Test(
            "An LSTM's final accuracy with statistics for each time step, minus without BN",
            lambda evidence: gain(_lstms(evidence, _WITHOUT_BN, _PER_STEP), last_value),
            scale="points",
            effect=0,
            needs=[RECURRENT],
        ),
        controls=[
            Test(
                "The drop when four blank rows come first, with BN minus without",
                partial(_lost_on_other_sequences, "shifted_accuracy"),
                id="shifted",
                scale="points",
                effect=0,
                is_alternative=True,
            ),
            Test(
                "The same when they come last",
                partial(_lost_on_other_sequences, "longer_accuracy"),
                id="longer",
                scale="points",
                effect=0,
            ),
            Test(
                "Final accuracy with statistics for each time step, minus with shared ones",
                lambda evidence: gain(_lstms(evidence, _SHARED, _PER_STEP), last_value),
                id="shared-statistics",
                scale="points",
                effect=0,
                needs=[RECURRENT, RECURRENT_SHARED],
            ),
        ],
        figures=[recurrent_figure],
        is_papers_result=False,
    ),
]
