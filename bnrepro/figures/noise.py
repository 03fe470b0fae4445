"""BN with the shift put back: its accuracy beside its drift."""

from matplotlib.figure import Figure

from bnrepro.analysis.discovery import Found
from bnrepro.analysis.drift import median_drift
from bnrepro.analysis.groups import choose_family, families
from bnrepro.figures import style
from bnrepro.figures.choice import NothingToDraw, logged_mnist
from bnrepro.figures.fig1 import accuracy_floor, describe_mnist
from bnrepro.settings.plot import PlotOptions


def draw(found: Found, options: PlotOptions) -> Figure:
    alike = families(logged_mnist(found.runs), "bn", "noise")
    groups = choose_family([each for each in alike if any(group.facts["noise"] for group in each)], "bn", "noise")
    if not groups:
        raise NothingToDraw("runs with noise", "bnrepro sweep fig1", "bnrepro sweep noise")
    groups.sort(key=lambda group: (group.facts["bn"], group.facts["noise"]))

    figure = style.new_figure(options, 10, 4.2)
    accuracy, drift = figure.subplots(1, 2, width_ratios=(3, 2))
    labels = [f"BN, noise {group.facts['noise']:g}" if group.facts["noise"] else group.title for group in groups]
    for place, (group, label) in enumerate(zip(groups, labels, strict=True)):
        line = style.nth_line(place) if group.facts["noise"] else style.variant_line(group.variant)
        style.draw_group(accuracy, group, line, label)
        drifts = [median_drift(run) for run in group.runs if len(run.activations)]
        if drifts:
            drift.bar(place, sum(drifts) / len(drifts), color=line["color"], alpha=0.35)
            drift.plot([place] * len(drifts), drifts, "o", color=line["color"], markersize=3)
    accuracy.set(title="Test accuracy, with the noise off", ylim=(accuracy_floor(groups), 1))
    accuracy.legend(loc="lower right")
    style.steps_axis(accuracy)
    drift.set_title("Relative drift, with the noise on")
    drift.set_xticks(range(len(labels)), [label.replace(" ", "\n", 1) for label in labels])
    drift.grid(False, axis="x")
    return style.add_caption(
        figure,
        options,
        describe_mnist(groups, ["noise"]),
        style.describe_seeds(groups),
        "A dot is one seed's median over the units of the last hidden layer.",
    )
