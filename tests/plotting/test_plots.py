import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from bnrepro.claims.catalogue import CLAIMS, FIGURES, draw, verify
from bnrepro.claims.report import write_report
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.discovery import find
from tests.helpers import REFERENCE, plot, write_run

RUNS = Path("results/runs")
HOSTILE = r"=<script>$x_{$[red]|&%\input"


def mnist(name, top=0.9, status="finished", data="MNIST", **values):
    return write_run(RUNS / name, MnistSettings(**values), {0: 0.1, 500: 0.8, 1000: top}, status, data, drift=[4, 1, 2])


def inception(variant, accuracy, status="finished", data="photos", **values):
    write_run(RUNS / variant, InceptionSettings(variant=variant, eval_every=500, **values), accuracy, status, data)


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_figure_1_averages_seeds_but_shows_the_lowest_seeds_typical_unit():
    mnist("a", 0.8, seed=3), mnist("b", 0.9, seed=1), mnist("c", bn=True), mnist("d", 0.2, lr=0.5)
    figure = draw("fig1", find())
    accuracy, plain, _ = figure.axes
    assert accuracy.lines[0].get_ydata() == pytest.approx([0.1, 0.8, 0.85])
    assert [line.get_ydata()[-1] for line in plain.lines] == [1, 2, 3]
    caption = " ".join(figure.get_supxlabel().split())
    assert "(b) seed 1, unit 2" in caption and "lr=0.12 init-std=0.05" in caption


def test_half_a_pair_is_drawn_with_the_command_for_the_rest(caplog):
    with pytest.raises(BadInput, match="train-mnist --no-bn\n  bnrepro train-mnist --bn"):
        plot("fig1")
    (mnist("a", lr=0.5) / "activations.csv").unlink()
    assert legend(draw("fig1", find()).axes[0]) == ["Without BN"]
    assert "bnrepro train-mnist --bn --lr 0.5" in caplog.text


def test_unfinished_and_cut_off_runs_are_marked():
    mnist("a", status="interrupted")
    metrics = mnist("b", bn=True) / "metrics.csv"
    metrics.write_bytes(metrics.read_bytes()[:-20])
    assert legend(draw("fig1", find()).axes[0]) == [
        "Without BN (interrupted at step 1,000)",
        "With BN (cut-off at step 500)",
    ]


def test_a_run_killed_before_its_first_whole_row_is_passed_over():
    mnist("a")
    folder = mnist("b", seed=1, status="running")
    (folder / "metrics.csv").write_text("step,acc"), (folder / "activations.csv").write_text("")
    for name in ("fig1", "curves", "activations"):
        assert plot(name)[0].exists()


def test_size_and_formats():
    mnist("a"), mnist("b", bn=True)
    path, _ = plot("fig1", options=PlotOptions(size="8x4", font_scale=1.2))
    assert Image.open(path).size == (1200, 600)
    assert plot("curves", out=Path("a.PDF"))[0].read_bytes().startswith(b"%PDF")
    assert (
        plot("activations", out=Path("a.svg"))[0].read_bytes() == plot("activations", out=Path("b.svg"))[0].read_bytes()
    )
    for bad in ({"out": Path("a.gif")}, {"options": PlotOptions(size="1000x1000")}, {"where": ["seed=9"]}):
        with pytest.raises(BadInput):
            plot("fig1", **bad)


def steps_up(arrives, level, last=4000):
    """A curve that is at 50% until it jumps to its level."""
    return {0: 0.1} | {step: level if step >= arrives else 0.5 for step in range(500, last + 1, 500)}


def test_figure_3_worked_out_on_paper():
    inception("inception", steps_up(3000, 0.61) | {1000: 0.9}, steps=4000)  # one lucky evaluation counts for nothing
    inception("bn-x5", steps_up(500, 0.7), steps=4000)
    inception("bn-x30", steps_up(500, 0.65), batch_size=64, steps=4000)
    inception("bn-x5-sigmoid", steps_up(2000, 0.55), steps=4000)
    inception("inception-sigmoid", dict.fromkeys(range(0, 4001, 500), 0.1), steps=4000)
    inception("inception-x5", {0: 0.1}, "diverged")
    table = draw("fig3", find())
    rows = {row[0].split()[0]: row[2:4] + row[6:] for row in table.text_rows()}
    assert table.titles[2] == "Steps to\n60.0%"
    assert rows["Inception"] == ["3,000", "1.0x", "61.0%", "3,000", "31,000,000", "1.0x", "72.2%"]
    assert rows["BN-x5"] == ["500", "6.0x", "70.0%", "500", "2,100,000", "14.8x", "73.0%"]
    assert rows["BN-x30"][:2] == ["1,000", "3.0x"]
    assert rows["BN-x5-Sigmoid"][:2] == ["2,000 to 55.0%", "1.5x"]
    assert rows["Inception-Sigmoid"][:2] == ["not within 4,000 steps", ""]
    assert rows["Inception-x5"][:2] == ["diverged", ""]
    assert draw("fig3", find(), PlotOptions(target=0.7)).text_rows()[1][2:4] == ["500", "8.0x"]  # the baseline misses
    diamonds = [line.get_xydata()[0] for line in draw("fig2", find()).axes[0].lines if line.get_marker() == "D"]
    assert np.array(diamonds) == pytest.approx(np.array([[3000, 0.6], [500, 0.6], [1000, 0.6]]))


def test_a_diamond_does_not_hide_another_at_the_same_step():
    for variant, arrives in (("inception", 3000), ("bn-x5", 500), ("bn-x30", 500)):
        inception(variant, steps_up(arrives, 0.7), steps=4000)
    lines = draw("fig2", find()).axes[0].lines
    alone, under, on_top = [line.get_markersize() for line in lines if line.get_marker() == "D"]
    assert alone == under > on_top


def test_on_imagenette_figure_3_and_its_verdicts_share_the_papers_target_and_one_interval():
    for seed, arrives in enumerate((1000, 2000, 4000)):
        baseline_level = 0.70 if seed == 2 else 0.74
        curves = {
            "inception": steps_up(arrives, 0.76, 5000),
            "bn-x5": steps_up(500, 0.73, 5000),
            "bn-baseline": steps_up(500, baseline_level, 5000),
        }
        for variant, curve in curves.items():
            settings = InceptionSettings(variant=variant, eval_every=500, seed=seed, steps=5000)
            write_run(RUNS / f"{variant}{seed}", settings, curve, data="imagenette2")
    table = draw("fig3", find())
    # The ratios are 2, 4 and 8. Their logarithms deviate by log 2, and t is 4.3027 for two degrees of freedom.
    margin = 2 ** (4.3027 / 3**0.5)
    expected = pytest.approx([4, 4 / margin, 4 * margin], rel=1e-4)
    assert table.titles[2] == "Steps to\n72.2%" and table.rows[0][2] == pytest.approx(2000)
    assert table.rows[2][3:6] == expected
    assert table.rows[1][2] == "500 to 70.0%" and table.rows[1][3:6] == expected
    for judgement in verify(find(), ["baseline-faster", "x5-faster"]):
        assert [judgement.reading.estimate, *judgement.reading.interval] == expected
        assert judgement.reading.sample.counts_a_miss == (judgement.claim.id == "baseline-faster")


def test_seeds_that_cannot_be_paired_still_get_a_speed_up():
    inception("inception", steps_up(3000, 0.61), steps=4000)
    inception("bn-x5", steps_up(1000, 0.7), steps=4000, seed=7)
    assert draw("fig3", find()).text_rows()[1][2:6] == ["1,000", "3.0x", "", ""]


def test_the_lead_by_staleness_has_one_target_and_finds_its_control():
    slow = {"lr": 0.0015, "decay_steps": 60_000}
    quick = {"lr": 0.0075, "decay_steps": 10_000}
    runs = [
        ("inception", {}, 2000, 0.8),
        ("bn-x5", {}, 1000, 0.8),
        ("inception", slow | {"staleness": 9}, 3500, 0.7),
        ("bn-x5", quick | {"staleness": 9}, 500, 0.8),
        ("inception", slow, 1500, 0.8),
        ("bn-x5", quick, 500, 0.8),
    ]
    for number, (variant, values, arrives, level) in enumerate(runs):
        settings = InceptionSettings(variant=variant, eval_every=500, steps=4000, **values)
        write_run(RUNS / str(number), settings, steps_up(arrives, level), data="photos")
    rows = [[row[0], row[1], row[4], row[7]] for row in draw("staleness", find()).table.text_rows()]
    assert rows == [
        ["BN-x5", "0", "69.0%", "2.0x"],
        ["BN-x5", "9", "69.0%", "7.0x"],
        ["BN-x5, the control", "0", "69.0%", "3.0x"],
    ]
    caption = draw("staleness", find(), PlotOptions(target=0.75)).table.caption
    assert "Inception (staleness 9) misses 75.0% in 1 run." in caption
    trial = InceptionSettings(variant="inception", eval_every=500, steps=4000, staleness=9, holdout=10)
    write_run(RUNS / "trial", trial, steps_up(1000, 0.66), data="photos")
    assert {row[4] for row in draw("staleness", find()).table.text_rows()} == {"65.0%"}


def test_each_change_is_set_against_bn_x5_without_it(caplog):
    default = InceptionSettings(variant="bn-x5")
    for name, changed, arrives, level in [
        ("as it is", {}, 1000, 0.75),
        ("rate", {"lr": 0.015}, 3000, 0.73),
        ("dropout", {"dropout": 0.4}, 1000, 0.78),
        ("two changes", {"lrn": True, "distortion": 1.0}, 500, 0.9),
    ]:
        curve = {step: level if step >= arrives else 0.1 for step in (50, 100, 200, *range(0, 10_001, 125))}
        write_run(RUNS / name, default.replace(**changed), dict(sorted(curve.items())), data="imagenette2")
    rows = [[row[0], row[5], row[8]] for row in draw("changes", find()).table.text_rows()]
    assert rows == [["Five times the rate", "3.00x", "+2.0"], ["No dropout", "1.00x", "-3.0"]]
    assert "bnrepro sweep undo-lrn" in caplog.text


def test_a_figure_never_takes_the_place_of_a_runs_file():
    folder = mnist("a")
    for write in (
        lambda: plot("curves", out=folder / "metrics.csv"),
        lambda: write_report(find(), out=folder / "run.json"),
    ):
        with pytest.raises(BadInput, match="another --out"):
            write()
    assert find().runs[0].status == "finished"


def test_the_published_table_needs_no_runs():
    _, table = plot("fig3", options=PlotOptions(paper=True))
    assert table.text_rows()[-1] == ["BN-x5-Sigmoid", "never", "", "69.8%"]
    _, table = plot("fig4", options=PlotOptions(paper=True))
    assert [row[-2] for row in table.text_rows()] == ["25.2%", "21.99%", "20.1%"]


def test_a_sweep_plot_finds_its_axes_and_never_averages_a_third_setting():
    for number, (bn, lr, seed) in enumerate(
        (bn, lr, seed) for bn in (False, True) for lr in (0.1, 1) for seed in (0, 1)
    ):
        mnist(str(number), number / 10, bn=bn, lr=lr, seed=seed)
    lines = draw("sweep", find()).axes[0].lines
    assert [line.get_xydata().round(6).tolist() for line in lines] == [
        [[0.1, 0.05], [1, 0.25]],
        [[0.1, 0.45], [1, 0.65]],
    ]
    mnist("x", lr=0.1, init_std=1), mnist("y", lr=1, init_std=1)
    with pytest.raises(BadInput, match="--where init-std=1"):
        draw("sweep", find(), PlotOptions(x="lr", by="bn"))


@pytest.mark.posix
def test_users_text_stays_text_everywhere():
    write_run(
        RUNS / "<script>", InceptionSettings(variant="inception", eval_every=500), {0: 0.1, 500: 0.5}, data=HOSTILE
    )
    saved = {suffix: plot("fig3", out=Path(f"table.{suffix}"))[0].read_text() for suffix in ("csv", "md", "tex")}
    assert next(csv.DictReader(saved["csv"].splitlines()))["data"].startswith("'=<script>")
    assert r"=\<script\>\$x\_{\$\[red\]\|\&%\\input" in saved["md"]
    assert r"=\textless{}script\textgreater{}\$x\_\{\${[}red{]}\textbar{}\&\%\textbackslash{}input" in saved["tex"]
    assert "$x_{$" in plot("fig2", out=Path("figure.svg"))[0].read_text()
    page = write_report(find()).page.read_text()
    assert "<script" not in page and "<pre>&lt;script&gt;</pre>" in page


def test_a_logarithmic_axis_is_labelled_in_plain_numbers():
    figure = draw("jacobian", find([REFERENCE / "runs" / "fig1-plain"]))
    assert {"0.01", "1"} <= {label.get_text() for label in figure.axes[0].get_yticklabels()}


def test_the_reference_report_has_every_figure_and_needs_no_network():
    report = write_report(find([REFERENCE]), figures=Path("figures"))
    assert {path.stem for path in report.figures} == FIGURES.keys() - {"curves", "sweep"}
    page = report.page.read_text()
    assert (
        page.count("<section") == len(CLAIMS)
        and page.count('src="') == page.count('src="data:') == len(report.figures) - 2
    )
    assert "last feature maps are 2x2" in page
    assert page.count('href="') == page.count('href="#')


@pytest.mark.parametrize("panel", "abc")
def test_a_panel_is_that_part_of_figure_1_with_no_legend_over_it(panel):
    mnist("a"), mnist("b", 0.95, bn=True)
    whole, (alone,) = draw("fig1", find()).axes["abc".index(panel)], draw("fig1", find(), PlotOptions(panel=panel)).axes
    assert [line.get_xydata().tolist() for line in alone.lines] == [line.get_xydata().tolist() for line in whole.lines]
    assert alone.get_ylim() == whole.get_ylim() and not alone.get_legend()


def test_a_variant_keeps_its_colour_among_several_of_its_kind():
    mnist("a"), mnist("b", lr=1), mnist("c", lr=3), mnist("d", bn=True)
    colours = [to_rgb(line.get_color()) for line in draw("curves", find()).axes[0].lines]
    assert [red > blue for red, _, blue in colours] == [True, True, True, False] and len(set(colours)) == 4


def test_what_a_figure_leaves_out_is_named(caplog):
    mnist("a"), mnist("b", bn=True), mnist("c", depth=1), mnist("d", norm="mine:Own")
    draw("fig1", find())
    assert "mine:Own" in caplog.messages[-1]
    assert len(draw("depth", find()).axes[0].lines) == 1 and "With BN" in caplog.messages[-1]


@pytest.mark.posix
def test_an_escape_code_in_a_name_is_spelled_out_in_every_format():
    mnist("a\x1bb", status="interrupted", data="c\x1bd")
    for suffix in ("svg", "csv", "md", "tex"):
        assert "\x1b" not in plot("curves", out=Path(f"figure.{suffix}"))[0].read_text()
    ElementTree.parse("figure.svg")
