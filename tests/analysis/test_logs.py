from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnrepro.analysis.logs import read_activations, read_metrics
from bnrepro.errors import BadInput
from bnrepro.runs.tables import to_csv

CLEAN = "step,accuracy,loss,train_loss\n0,0.1,2.3,\n500,0.75,1.25,1.5\n1500,0.875,0.5,0.625\n"


def read(content, complete=True):
    Path("metrics.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_metrics(Path("metrics.csv"), complete)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.rstrip(),
        'Loss,notes,STEP,train_loss,Accuracy\n"0.5","ok, so",1500.0,0.625,8.75E-1\n2.3,,0,,0.1\n1.25,,500,1.5,0.75\n',
    ],
)
def test_a_log_saved_by_a_spreadsheet_reads_the_same(saved):
    pd.testing.assert_frame_equal(read(saved), read(CLEAN), check_like=True)
    assert read(saved)["accuracy"].to_dict() == {0: 0.1, 500: 0.75, 1500: 0.875}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "semicolons"),
        (CLEAN.replace(",", "\t"), "tabs"),
        ("My results\n" + CLEAN, "a title"),
        (CLEAN.replace("0.75", "75%"), "percentage"),
        (CLEAN.replace("0.75", "75"), "percentage"),
        (CLEAN.replace("0.75", '"0,75"'), "comma"),
        (CLEAN.replace("0.75", "0,75"), "5 cells for 4"),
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
