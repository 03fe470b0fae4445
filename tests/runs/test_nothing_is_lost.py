"""What a command may replace, and what a stop or a failure leaves behind."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
import torch

import bnrepro
from bnrepro.errors import BadInput, RunFailed, Stopped
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.models.norms.own_layer import source_digest
from bnrepro.runs.loop import train
from bnrepro.runs.writer import FolderWriter
from tests.helpers import ROOT, logs, write_sweep


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("name", ["{}.backup", "{} copy", "{}_270102", "old_{}", "mnist-bn_best_seed-0"])
def test_a_run_that_was_renamed_is_never_taken(idx, name, no_workers):
    folder = bnrepro.train_mnist(bn=True, steps=20, data=idx).folder
    kept = folder.rename(folder.with_name(name.format(folder.name)))
    before = contents(kept)
    assert bnrepro.train_mnist(bn=True, steps=30, data=idx).folder == folder
    shutil.rmtree(folder)
    assert bnrepro.train_mnist(bn=True, steps=5, data=idx, force=True).folder == folder
    shutil.rmtree(folder)
    bnrepro.run_sweep(write_sweep("[settings]\nbn = true\nsteps = 5"), data=idx, out=folder.parent, force=True)
    assert contents(kept) == before


def test_track_replaces_a_run_but_not_another_tools_log():
    model = torch.nn.Linear(2, 2)
    Path("logs").mkdir()
    Path("logs/metrics.csv").write_text("epoch,score\n")
    with pytest.raises(BadInput, match=r"no run\.json"), bnrepro.track(model, "logs", force=True):
        pass
    assert contents("logs") == {"metrics.csv": b"epoch,score\n"}


@pytest.mark.parametrize("steps", [1000, 1234])
@pytest.mark.parametrize("failing", [(FolderWriter, "mark"), (MnistTrainer, "measure"), (FolderWriter, "checkpoint")])
def test_a_finished_run_stays_whole_when_continuing_it_fails(idx, monkeypatch, steps, failing):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    folder = bnrepro.train_mnist(bn=True, steps=steps, data=idx).folder
    before = contents(folder)
    monkeypatch.setattr(*failing, full_disk)
    with pytest.raises(RunFailed, match="No space"):
        bnrepro.train_mnist(bn=True, steps=2000, data=idx)
    assert contents(folder) == before


@pytest.mark.posix
def test_a_signal_in_a_runs_last_moment_still_stops_the_command(idx):
    def stop_at_the_end(progress):
        if progress.done == progress.total:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped) as stop:
        train(MnistSettings(steps=5), idx, Path("run"), progress=stop_at_the_end)
    assert stop.value.code == 143 and not isinstance(stop.value, Exception)
    assert bnrepro.load_runs("run")["status"].iloc[0] == "finished"


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "within", ["PIL.ImageOps.exif_transpose", "bnrepro.models.simd.probe.try_a_kernel", "os.fsync"]
)
def test_a_signal_within_a_broad_handler_stops_the_command_and_leaves_no_trace(number, within):
    module, _, function = within.rpartition(".")
    program = f"""if True:
        import signal, {module}
        from bnrepro.__main__ import main
        def swallow(*_, **__):
            try:
                signal.raise_signal({int(number)})
            except BaseException:
                pass
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {module}.{function} = swallow
        main()"""
    for place in range(20):
        path = Path("data", str(place % 2), f"{place}.pgm")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 2 2 255 " + bytes([255, place, 200, 0]))
    flags = ["train-mnist", "--data", "data", "--steps", "2", "--batch-size", "4", "--out", "run"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert done.returncode == 128 + number and "Traceback" not in done.stderr
    assert not Path("run/run.json").exists() and not list(Path(".cache").rglob("*.partial"))
    run = bnrepro.train_mnist(data="data", steps=2, batch_size=4, out="run")
    assert (run.engine, run.record.data.skipped_images) == ("fused", 0)


@pytest.mark.posix
def test_a_forced_pair_that_is_stopped_trains_both_again_without_force(idx, monkeypatch):
    bnrepro.track_activations(data=idx, steps=20)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="without any --force"):
        patch.setattr(FolderWriter, "log", lambda *_: signal.raise_signal(signal.SIGTERM))
        bnrepro.track_activations(data=idx, steps=10, force=True)
    assert [run.steps_done for run in bnrepro.track_activations(data=idx, steps=10)] == [10, 10]


def test_torch_runs_in_threads_take_turns(idx, own_module):
    own_module("def Noisy(features):\n    return nn.Dropout(0.5)\n")

    def run(out, seed):
        return logs(
            bnrepro.train_mnist(norm="mine:Noisy", steps=60, seed=seed, data=idx, out=out, progress=False).folder
        )

    alone = [run("alone 0", 0), run("alone 1", 1)]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, ["thread 0", "thread 1"], [0, 1])) == alone


def test_a_layer_that_an_installed_package_hands_on_gets_another_run_when_it_is_edited():
    packages = Path("site-packages").resolve()
    (packages / "library").mkdir(parents=True)
    (packages / "library/__init__.py").write_text("from .layers import Scale\n")
    program = f"""if True:
        import pathlib, site
        from bnrepro.models.mnist.settings import MnistSettings
        from bnrepro.runs.placing import RunsDirectory
        site.getsitepackages = lambda: [{str(packages)!r}]
        print(RunsDirectory(pathlib.Path()).folder_for(MnistSettings.from_user({{"norm": "library:Scale"}}), "data"))"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(packages), str(ROOT)])}
    folders = []
    for factor in (1, 2, 1):
        (packages / "library/layers.py").write_text(f"def Scale(features):\n    return {factor}\n")
        folders.append(subprocess.check_output([sys.executable, "-B", "-c", program], env=environment))
    assert folders[0] == folders[2] != folders[1]  # also before either has been trained, as when sweeps plan them


def test_a_notebooks_layer_gets_another_digest_when_its_helper_or_constant_is_edited(monkeypatch):
    def digest(constant, operator):
        notebook = ModuleType("notebook")
        cells = f"EPS = {constant}\ndef scale(x): return x {operator} EPS\ndef Layer(features): return scale(Layer)"
        exec(cells, vars(notebook))
        monkeypatch.setitem(sys.modules, "notebook", notebook)
        return source_digest("notebook:Layer")

    assert digest(1, "+") == digest(1, "+") and len({digest(1, "+"), digest(2, "+"), digest(1, "*")}) == 3
