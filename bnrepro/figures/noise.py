"""BN with the shift put back: its accuracy, and its speed against its drift."""

from matplotlib.figure import Figure

from bnrepro.analysis.curves import fair_target, steps_to_target
from bnrepro.analysis.discovery import Found
from bnrepro.analysis.drift import median_drift
from bnrepro.analysis.groups import choose_family, families
from bnrepro.figures import style
from bnrepro.figures.choice import MNIST_PAIR, logged_mnist, nothing_to_draw
from bnrepro.figures.fig1 import accuracy_floor, describe_mnist
from bnrepro.settings.plot import PlotOptions


def draw(found: Found, options: PlotOptions) -> Figure:
    alike = families([group for group in logged_mnist(found) if group.variant in MNIST_PAIR], "bn", "noise")
    groups = choose_family([each for each in alike if any(group.facts["noise"] for group in each)], "bn", "noise")
    if not groups:
        raise nothing_to_draw(found, "runs with noise", "bnrepro sweep fig1-plain", "bnrepro sweep noise")
    groups.sort(key=lambda group: (group.facts["bn"], group.facts["noise"]))

    figure = style.new_figure(options, 10, 4.2)
    accuracy, drift = figure.subplots(1, 2, width_ratios=(3, 2))
    labels = [f"BN, noise {group.facts['noise']:g}" if group.facts["noise"] else group.title for group in groups]
    target = fair_target(groups[0].runs)
    for place, (group, label) in enumerate(zip(groups, labels, strict=True)):
        line = style.nth_line(place) if group.facts["noise"] else style.variant_line(group.variant)
        style.draw_group(accuracy, group, line, label)
        runs = [run for run in group.runs if len(run.activations)]
        steps = [steps_to_target(run, target).steps for run in runs]
        marker = "o" if group.facts["bn"] else "s"
        drift.plot(list(map(median_drift, runs)), steps, marker, color=line["color"], markersize=4, gid=label)
    accuracy.set(title="Test accuracy, with the noise off", ylim=(accuracy_floor(groups), 1))
    accuracy.legend(loc="lower right")
    style.steps_axis(accuracy)
    drift.set(
        title=f"Steps to {target:.1%}", xlabel="Relative drift, with the noise on", xlim=(0, None), ylim=(0, None)
    )
    drift.yaxis.set_major_formatter(style.short_count)
    return style.add_caption(
        figure,
        options,
        describe_mnist(groups, ["noise"]),
        style.describe_seeds(groups),
        "A mark is one seed. If less drift were the cause of BN's speed, the circles would rise to meet the squares.",
    )
