import inspect
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
import typer
from matplotlib.figure import Figure

import bnrepro
from bnrepro.cli import app
from bnrepro.models.mnist.trainer import MnistTrainer
from tests.helpers import ROOT, TINY_INCEPTION, invoke, logs


def test_importing_it_loads_nothing_heavy():
    code = "import sys, bnrepro; print(*{'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
    assert all(getattr(bnrepro, name) and name in dir(bnrepro) for name in bnrepro.__all__)


def test_the_api_and_the_command_make_the_same_run(idx, capsys, monkeypatch):
    monkeypatch.setattr("bnrepro.terminal._SECONDS_BETWEEN_LINES", 0)
    run = bnrepro.train_mnist(bn=True, steps=np.int64(60), lr=np.float64(0.5), data=str(idx), out="a")
    assert "60/60" in capsys.readouterr().err
    invoke("train-mnist", "--bn", "--steps", 60, "--lr", 0.5, "--data", idx, "--out", "b")
    assert logs("a") == logs("b") and (len(run.metrics), len(run.activations)) == (3, 300)


def test_it_all_works_outside_the_main_thread(idx, photos):
    def work():
        for bn in (False, True):
            bnrepro.train_mnist(bn=bn, steps=50, data=idx, progress=False)
        bnrepro.train_lstm(steps=1, width=4, data=idx)
        bnrepro.train_inception("bn-x5", steps=1, data=photos, device="cpu", threads=1, **TINY_INCEPTION)
        return bnrepro.load_runs(), bnrepro.plot("fig1", ylim=(0.2, 0.9)), bnrepro.verify(claims="mnist-higher")

    with ThreadPoolExecutor() as pool:
        table, figure, verdicts = pool.submit(work).result()
    assert len(table) == 8 and table.groupby("name")["step"].max().tolist() == [1, 1, 50, 50]
    assert {"accuracy", "bn", "lr", "lr_setting"} <= set(table) and len(bnrepro.load_runs(where={"steps": [50]})) == 4
    assert isinstance(figure, Figure) and figure.axes[0].get_ylim() == (0.2, 0.9) and figure._repr_png_()[1:4] == b"PNG"
    assert verdicts[["id", "verdict"]].to_numpy().tolist() == [["mnist-higher", "inconclusive"]]
    assert isinstance(bnrepro.plot("fig3", paper=True), Figure) and not Path("results/figures").exists()


def test_training_leaves_the_callers_torch_as_it_was(idx, photos):
    torch.manual_seed(0)
    before = torch.get_rng_state(), torch.get_num_threads()
    bnrepro.train_mnist(steps=1, norm="layer", data=idx)
    bnrepro.train_inception("inception", steps=1, data=photos, device="cpu", threads=2, **TINY_INCEPTION)
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


def test_errors_are_exceptions_and_ctrl_c_is_a_keyboard_interrupt(idx, monkeypatch):
    with pytest.raises(bnrepro.BadInput, match="Did you mean 'steps'"):
        bnrepro.train_mnist(step=5)
    advance = MnistTrainer.advance
    monkeypatch.setattr(MnistTrainer, "advance", lambda *given: signal.raise_signal(signal.SIGINT) or advance(*given))
    with pytest.raises(KeyboardInterrupt):
        bnrepro.train_mnist(data=idx, out="run")
    assert Path("run/checkpoint.safetensors").exists()


FUNCTIONS = {
    "imagenet-variant": "train_inception",
    "runs": "load_runs",
    "report": "write_report",
    **{name: f"run_{name}" for name in ("sweep", "race", "experiment")},
}
ONLY_READ = ("plot", "verify", "report", "runs", "compare")
ONLY_FOR_PRINTING = {"as_json", "show_all"}
SPELLED_OTHERWISE = {"quiet": "progress", "claim": "claims"}


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_is_a_function_that_takes_its_flags(name):
    command = typer.main.get_command(app).commands[name]
    flags = {SPELLED_OTHERWISE.get(each.name, each.name) for each in command.params if each.param_type_name == "option"}
    function = getattr(bnrepro, FUNCTIONS.get(name, name.replace("-", "_")))
    if name in ONLY_READ:  # and so have no progress to show
        flags.remove("progress")
    assert flags - ONLY_FOR_PRINTING <= inspect.signature(function).parameters.keys()


class Called(Exception):
    pass


ARGUMENTS = {"imagenet-variant": ["bn-x5"], "compare": ["old", "new"]}
ARGUMENTS |= {name: ["name"] for name in ("plot", "evaluate", "check-layer", "sweep", "experiment")}
# What these functions return or print cannot serve the command, so both call one function.
SHARED = {
    "plot": "bnrepro.api.reading.find_and_draw",
    "runs": "bnrepro.api.runs.find_runs",
    "check-layer": "bnrepro.api.checking.run_checks_and_contest",
}


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_leaves_its_work_to_its_function(name, monkeypatch):
    def stand_in(*_, **__):
        raise Called

    function = FUNCTIONS.get(name, name.replace("-", "_"))
    arguments = ARGUMENTS.get(name, [])
    monkeypatch.setattr(SHARED.get(name, f"bnrepro.{function}"), stand_in)
    with pytest.raises(Called):
        invoke(name, *arguments)
    with pytest.raises(Called):
        getattr(bnrepro, function)(*arguments)


def test_verdicts_and_an_unmet_requirement_can_be_pickled():
    verdicts = bnrepro.verify(claims="mnist-higher")
    assert pickle.loads(pickle.dumps(verdicts))["id"].tolist() == ["mnist-higher"]
    with pytest.raises(bnrepro.BnreproError) as unmet:
        bnrepro.verify(require="mnist-higher")
    assert str(pickle.loads(pickle.dumps(unmet.value))) == str(unmet.value)


def test_the_example_notebook_runs(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    settings = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    settings.source = "FIGURE_1_STEPS, DEEP_STEPS, RESNET_STEPS = 100, 50, 2"
    nbclient.execute(notebook, timeout=600, kernel_name="python3")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
