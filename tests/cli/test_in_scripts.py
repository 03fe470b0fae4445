"""What scripts rely on: flags that every command has, exit statuses, and exports that say what was measured."""

import csv
import html
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import typer

import bnrepro as package
from bnrepro.cli import app
from bnrepro.errors import BnreproError
from bnrepro.models.mnist.settings import MnistSettings
from tests.helpers import COMMAND, bnrepro, invoke, write_run, write_sweep


def pair(folder="runs", **values):
    for norm, accuracy in (("none", 0.7), ("batch", 0.9), ("layer", 0.8)):
        settings = MnistSettings(norm=norm, steps=1000, **values)
        write_run(Path(folder, settings.folder_name()), settings, {0: 0.1, 500: 0.6, 1000: accuracy})


def test_every_command_takes_quiet_and_json():
    for name, command in typer.main.get_command(app).commands.items():
        assert {"--quiet", "--json"} <= {flag for parameter in command.params for flag in parameter.opts}, name


def test_a_sweep_over_norms_is_exported_by_their_names():
    pair()
    printed = json.loads(invoke("plot", "sweep", "runs", "--x", "norm", "--out", "s.csv", "--json", "--quiet"))
    rows = list(csv.DictReader(Path(printed["file"]).read_text().splitlines()))
    expected = [("Final accuracy", "none", 0.7), ("Final accuracy", "batch", 0.9), ("Final accuracy", "layer", 0.8)]
    assert [(row["series"], row["x"], float(row["y"])) for row in rows] == expected
    assert [(row["series"], row["x"], row["y"]) for row in printed["rows"]] == expected


@pytest.mark.parametrize("figure", ["curves", "activations"])
def test_a_name_may_start_with_an_underscore(figure):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    with package.track(model, "runs/_base") as tracker:
        model(torch.eye(2))
        tracker.step(accuracy=0.5)
    (legend,) = package.plot(figure, "runs", out="numbers.csv").legends
    assert "_base" in legend.get_texts()[0].get_text() and ",_base" in Path("numbers.csv").read_text()


def test_the_reports_commands_draw_its_runs_and_name_no_home_folder():
    pair("my runs"), pair("my runs", lr=0.5)
    damaged = write_run(Path("my runs/damaged"), MnistSettings(lr=0.5, seed=1, steps=1000), {0: 0.1, 1000: 0.5})
    printed = json.loads(invoke("report", damaged.parent.resolve(), "--where", "lr=0.5", "--json"))
    page = html.unescape(Path(printed["file"]).read_text())
    assert "--force" in page and str(Path.cwd()) not in page
    command = re.search(r"Drawn by <code>(.*?)</code>", page)[1]
    assert "lr=0.5" in json.loads(invoke(*shlex.split(command)[1:], "--json"))["caption"]


@pytest.mark.posix
@pytest.mark.parametrize("arguments", ["compare runs runs", "verify runs --require mnist-higher"])
def test_a_closed_pipe_is_no_failed_check(arguments):
    pair()
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments.split()], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141 and "Error" not in done.stderr


@pytest.mark.posix
def test_an_accent_that_the_locale_lacks_gets_no_traceback():
    write_sweep("").write_text('command = "train-mnist"\n[settings]\ndata = "données"\n', encoding="utf-8")
    done = bnrepro("sweep", "grid.toml", "--dry-run", LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_an_unmet_requirement_is_a_sentence():
    with pytest.raises(BnreproError, match="x5-faster has no runs"):
        package.verify(require="x5-faster")
