import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnrepro.errors import BadInput
from bnrepro.runs import tables
from bnrepro.runs.columns import by_step, read_activations, read_gradients, read_metric_columns, read_timing
from bnrepro.runs.tables import read_cells, to_csv
from tests.helpers import ROOT

CLEAN = "step,accuracy,loss,train_loss\n0,0.1,2.3,\n500,0.75,1.25,1.5\n1500,0.875,0.5,0.625\n"


def read(content, complete=True, scored=True):
    Path("metrics.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return by_step(read_metric_columns(Path("metrics.csv"), complete, scored))


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", ",\n", 2),
        CLEAN.replace("1.5\n", "1.5,,,\n"),
        CLEAN.replace("0.625\n", "0.625,"),
        CLEAN.replace("train_loss\n", "train_loss,notes\n").replace("1.5\n", "1.5,good\n").rstrip(),
        CLEAN.rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("0.875", "87.5%"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My run, on Monday,,\n\nExported by:,me\n" + CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
        CLEAN.replace("1500", '"1,500"'),
        'step,accuracy,loss,train_loss\n0,"0,1","2,3",\n500,"0,75","1,25","1,5"\n1500,"0,875","0,5","0,625"\n',
        CLEAN.replace("train_loss", "Train Loss"),
        'Loss,notes,STEP,train_loss,Accuracy\n"0.5","ok, so",1500.0,0.625,8.75E-1\n2.3,,0,,0.1\n1.25,,500,1.5,0.75\n',
    ],
)
def test_a_log_saved_by_a_spreadsheet_reads_the_same(saved):
    pd.testing.assert_frame_equal(read(saved), read(CLEAN), check_like=True)
    assert read(saved)["accuracy"].to_dict() == {0: 0.1, 500: 0.75, 1500: 0.875}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("step;accuracy;loss\n1,000;1;2\n", "comma"),
        (CLEAN.replace("0.75", '"0.75'), "quotation marks"),
        (CLEAN.replace("0.75", "75"), "percentage"),
        (CLEAN.replace("0.75", '"0,75"'), "comma"),
        (CLEAN.replace("0.75", "0,75"), "5 cells for 4"),
        (CLEAN.replace("0.75,", ""), "3 cells for 4"),
        (CLEAN.replace("0.75", ""), "no accuracy"),
        (CLEAN.replace("1500", "1.500"), "not a whole number"),
        (CLEAN.replace("1500", "500"), "step 500 twice"),
        (CLEAN + "Total,1.7,4,2\n", "'Total' is not a plain number"),
        (CLEAN.replace("accuracy", "acc"), "no column 'accuracy'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_uncertain_log_is_refused_with_its_cause(saved, cause):
    with pytest.raises(BadInput, match=f"metrics.csv.*{cause}"):
        read(saved)


def test_a_log_cut_off_at_any_byte_gives_its_whole_rows():
    for size in range(len(CLEAN)):
        whole_rows = max(0, CLEAN[:size].count("\n") - 1)
        assert read(CLEAN[:size], complete=False)["accuracy"].tolist() == [0.1, 0.75, 0.875][:whole_rows]


def test_a_half_written_step_of_activations_is_left_out():
    Path("a.csv").write_text("step,layer,unit,p15,p50,p85\n0,3,0,1,2,3\n0,3,1,1,2,3\n50,3,0,1,2,3\n50,3,1,1,")
    assert read_activations(Path("a.csv"), complete=False)["step"].tolist() == [0, 0]


@given(st.sampled_from("=+-@"), st.text("a1(!"))
def test_text_never_becomes_a_formula_but_numbers_stay_numbers(first, rest):
    assert to_csv(["name", "value"], [[first + rest, -1.5]]).splitlines()[1] == f"'{first}{rest},-1.5"


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1e30), st.none() | st.floats(0, 9)), min_size=1))
def test_a_log_reads_as_pandas_reads_it(rows):
    text = to_csv(["step", "accuracy", "train_loss", "loss"], [(n, a, t, loss) for n, (a, loss, t) in enumerate(rows)])
    for saved in (text, text.replace("\n", "\r\n")):
        metrics = read(saved)
        expected = pd.read_csv("metrics.csv", index_col="step")
        pd.testing.assert_frame_equal(metrics, expected, rtol=1e-12, atol=1e-15)


def test_accuracies_are_read_without_pandas():
    Path("metrics.csv").write_text(CLEAN)
    columns = read_metric_columns(Path("metrics.csv"), True)
    assert (columns["step"].tolist(), columns["accuracy"].tolist()) == ([0, 500, 1500], [0.1, 0.75, 0.875])
    program = (
        "import sys, pathlib; from bnrepro.runs import columns; from bnrepro.runs import tables;"
        "path = pathlib.Path(sys.argv[1]); columns.read_metric_columns(path, True); tables.read_cells(path, ['step']);"
        "sys.exit('pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, Path("metrics.csv").resolve()], cwd=ROOT).returncode == 0


def test_a_users_own_log_needs_only_steps():
    metrics = read("step,accuracy,valLoss,phase\n10,93.5,,warm\n20,,-4,cool\n", scored=False)
    expected = pd.DataFrame({"step": [10, 20], "accuracy": [93.5, np.nan], "valLoss": [np.nan, -4]})
    pd.testing.assert_frame_equal(metrics, expected.set_index("step"))
    assert read("step\n10\n20\n", scored=False).index.tolist() == [10, 20]
    with pytest.raises(BadInput, match="step 10 twice"):
        read("step,x\n10,1\n10,2\n", scored=False)


def test_layers_may_differ_in_width_but_steps_may_not():
    units = [(1, 0), (1, 1), (1, 2), (2, 0)]
    lines = ["step,layer,unit,p15,p50,p85\n", *(f"{s},{n},{u},1,2,3\n" for s in (0, 50) for n, u in units)]
    Path("a.csv").write_text("".join(lines))
    assert read_activations(Path("a.csv"), True).groupby("layer")["unit"].nunique().to_dict() == {1: 3, 2: 1}
    Path("a.csv").write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(BadInput, match="step 0 lacks some of the units"):
        read_activations(Path("a.csv"), True)


def test_timing_and_gradients():
    Path("t.csv").write_text("step,seconds\n0,0.0\n50,1.25\n100,2.")
    assert read_timing(Path("t.csv"), complete=False)["seconds"].to_dict() == {0: 0, 50: 1.25}
    Path("g.csv").write_text("step,layer,gradient_norm,saturated\n50,1,1e-9,0.5\n50,2,3,0\n100,1,2,0\n")
    assert read_gradients(Path("g.csv"), complete=False).to_numpy().tolist() == [[50, 1, 1e-9, 0.5], [50, 2, 3, 0]]
    assert list(read_gradients(Path("absent.csv"), True)) == ["step", "layer", "gradient_norm", "saturated"]


@pytest.mark.parametrize("line_end", ["\n", ",\r\n"])
def test_a_long_log_takes_a_few_times_its_size(line_end, monkeypatch):
    monkeypatch.setattr("bnrepro.runs.columns._CELLS_AT_A_TIME", 1000)
    monkeypatch.setattr("bnrepro.delimited._ROWS_AT_A_TIME", 100)
    lines = (f"{step},3,{unit},-1.2345,0.12345,1.2345" for step in range(0, 5000, 50) for unit in range(100))
    size = Path("a.csv").write_bytes(line_end.join(["step,layer,unit,p15,p50,p85", *lines, ""]).encode())
    tracemalloc.start()
    activations = read_activations(Path("a.csv"), True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(activations) == 10_000 and peak < 5 * size


def test_a_log_past_the_limit_is_refused_even_if_gzipped(monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 1000)
    content = (CLEAN + "\n" * 1000).encode()
    for name, saved in (("m.csv", content), ("m.csv.gz", gzip.compress(content))):
        Path(name).write_bytes(saved)
        with pytest.raises(BadInput, match="over the limit of 1,000 bytes"):
            read_metric_columns(Path(name), True)


def test_cells_say_whether_the_last_may_be_cut():
    for end, rows, may_be_cut in (("3,4\n", 2, False), ("3,4", 2, True), ("3", 1, False)):
        Path("c.csv").write_text("A,b,\n1,2,\n" + end)
        assert read_cells(Path("c.csv"), ["a", "b"]) == (["a", "b"], [["1", "2"], ["3", "4"]][:rows], may_be_cut)
