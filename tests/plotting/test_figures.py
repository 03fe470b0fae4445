"""The paper's curves, the course's figures, and any figure's numbers."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bnrepro.claims.catalogue import draw
from bnrepro.claims.mnist.fit import COMPARED_STEPS, gaps_to_paper, rms
from bnrepro.claims.report import write_report
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.paper import papers_curve
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import find
from bnrepro.runs.loop import train
from scripts.write_tables import papers_relative_drift
from tests.helpers import invoke, plot, write_run
from tests.plotting.test_plots import RUNS, inception, legend, mnist


def numbers(name, **options):
    return pd.read_csv(plot(name, out=Path("numbers.csv"), options=PlotOptions(**options))[0])


def test_the_papers_curves_need_no_runs_and_are_credited():
    assert numbers("fig2", paper=True).groupby("series")["y"].max().round(3).tolist() == [
        0.727,
        0.747,
        0.728,
        0.696,
        0.722,
    ]
    figure = draw("fig1", find(), PlotOptions(paper=True))
    assert (
        legend(figure.axes[0]) == ["The paper, without BN", "The paper, with BN"] and "Ioffe" in figure.get_supxlabel()
    )


def test_an_overlay_is_grey_and_leaves_ours_as_they_are():
    mnist("a"), mnist("b", bn=True), inception("inception", {0: 0.1, 500: 0.5})
    for name, count in (("fig1", 8), ("fig2", 5)):
        ours, both = numbers(name), numbers(name, overlay=True)
        papers = both["series"].str.startswith("The paper")
        assert (
            both["y"][~papers].tolist() == ours["y"].tolist()
            and len(both[papers].groupby(["panel", "series"])) == count
        )


def test_the_distance_to_the_paper_worked_out_on_paper():
    curve = papers_curve("fig1a", "bn")["accuracy"]
    steps = np.arange(0, 50_001, 100)
    write_run(
        RUNS / "a",
        MnistSettings(bn=True),
        dict(zip(steps.tolist(), np.interp(steps, curve.index, curve) - 0.02, strict=True)),
    )
    gaps = gaps_to_paper(find().runs)
    assert (len(gaps), COMPARED_STEPS[-1], rms(gaps)) == (11, 44_100, pytest.approx(2))
    assert [papers_relative_drift(variant) for variant in ("no-bn", "bn")] == pytest.approx([0.66, 0.17], abs=0.01)


def test_with_two_presets_figure_1_draws_the_fuller_pair_and_names_the_other(caplog):
    def drawn(*where):
        return draw("fig1", find(where=where)).axes[0].lines[0].get_ydata()[-1]

    caplog.set_level("INFO")
    mnist("a", 0.81), mnist("c", 0.83, preset="plain"), mnist("d", 0.84, preset="plain", bn=True)
    assert drawn() == 0.83 and "--where preset=paper" in caplog.messages[-1]
    mnist("b", 0.82, bn=True)
    assert drawn() == 0.81 and "--where preset=plain" in caplog.messages[-1]
    assert drawn("preset=plain") == 0.83


def test_a_bands_numbers_are_its_mean_and_range():
    mnist("a", 0.8), mnist("b", 0.9, seed=1)
    assert numbers("curves").iloc[-1].tolist()[1:] == ["Without BN", 1000, 0.85, 0.8, 0.9]


def test_curves_against_seconds_name_the_runs_that_were_not_timed(caplog):
    (mnist("a") / "timing.csv").write_text("step,seconds\n0,0\n500,2\n1000,5\n")
    mnist("b", bn=True)
    assert numbers("curves", x="seconds")["x"].tolist() == [0, 2, 5] and "timing.csv: b" in caplog.text


@pytest.mark.parametrize("text", ["1", "1,0", "a,b", "0,inf"])
def test_ylim_takes_two_rising_numbers(text):
    with pytest.raises(BadInput, match="two numbers"):
        PlotOptions.parse({"ylim": text})


def test_the_courses_figures_show_the_logs(idx):
    for bn in (False, True):
        for depth in (2, 10):
            folder = train(MnistSettings(bn=bn, depth=depth, steps=60, gradients=True), idx)
    drawn = numbers("gradients").query("series == 'With BN, at the end' and panel.str.startswith('2')")
    assert drawn["y"].tolist() == pytest.approx(
        pd.read_csv(folder / "gradients.csv")["gradient_norm"].tail(10).tolist(), abs=1e-6
    )
    assert numbers("depth").groupby("series")["x"].agg(list).tolist() == [[2, 10]] * 2
    bins = pd.read_csv(plot("histogram", [folder], Path("bins.csv"))[0]).query("step == 60")
    median = pd.read_csv(folder / "metrics.csv")["p50"].iloc[-1]
    assert bins["share"].sum() == pytest.approx(0.98) and bins["to"].iloc[9] == pytest.approx(median, abs=1e-3)
    with pytest.raises(BadInput, match="hidden layers 1 to 10"):
        plot("fig1", [folder], options=PlotOptions(layer=11))


def test_norms_takes_the_runs_with_the_most_batch_sizes():
    mnist("a", norm="layer"), mnist("b", norm="group", lr=1), mnist("c", norm="group", lr=1, batch_size=2)
    assert numbers("norms")[["series", "x"]].to_numpy().tolist() == [["GroupNorm", 2], ["GroupNorm", 60]]


def test_drift_against_where_the_window_starts():
    for bn in (False, True):
        write_run(
            RUNS / str(bn), MnistSettings(bn=bn, steps=1000), {0: 0.1, 500: 0.8, 1000: 0.9}, drift=[1 if bn else 3]
        )
    assert set(numbers("drift").query("series == 'Without BN / with BN'")["y"]) == {3}


@pytest.mark.parametrize(
    ("data", "options", "line"), [("\u7167\u7247", {}, "font lacks"), ("photos", {"size": "1x1"}, "too small")]
)
def test_matplotlibs_warnings_become_one_line(data, options, line, caplog):
    write_run(RUNS / "a", InceptionSettings(variant="inception", eval_every=500), {0: 0.1, 500: 0.5}, data=data)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        plot("curves", options=PlotOptions(**options))
    assert caplog.text.count(line) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_names_in_latin_1_are_drawn_and_reported(caplog):
    caplog.set_level("CRITICAL", "bnrepro")  # pytest-xdist cannot pass on a log that holds such a name
    folder = write_run(
        RUNS / os.fsdecode(b"caf\xe9"),
        InceptionSettings(variant="inception", eval_every=500),
        {0: 0.1, 500: 0.5},
        data="NAME",
    )
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"NAME"', '"caf\\udce9"'))
    assert (
        plot("fig2")[0].exists() and "caf\\udce9" in write_report(find()).page.read_text() and "caf" in invoke("runs")
    )


def test_a_folder_is_no_file_to_write():
    mnist("a")
    for command in ("report", "plot curves"):
        with pytest.raises(BadInput, match=r"is a folder|cannot be saved"):
            invoke(*command.split(), "--out", ".")
