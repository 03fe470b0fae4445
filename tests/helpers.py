"""Small generated data sets and run folders, and the command as users call it."""

import csv
import os
import shlex
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from bnrepro.api.reading import find_and_draw
from bnrepro.cli import app
from bnrepro.data.digits import MNIST_FINGERPRINT
from bnrepro.errors import BnreproError
from bnrepro.models.trainer import DataRecord
from bnrepro.plotting.options import PlotOptions
from bnrepro.runs.record import RunRecord

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "results" / "reference"
COMMAND = [sys.executable, "-m", "bnrepro"]
TINY_INCEPTION = {"width": 0.0625, "image_size": 32, "batch_size": 4}
TINY_FLAGS = ["--width", "0.0625", "--image-size", "32", "--batch-size", "4", "--device", "cpu", "--threads", "1"]


def bnrepro(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)


def invoke(*arguments):
    """In this process, which is quicker. Errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def plot(name, folders=(), out=None, where=(), options=PlotOptions()):  # noqa: B008
    """As the command does. Returns the file, and what was drawn."""
    out = out or Path(f"results/figures/{name}.png")
    return out, find_and_draw(name, folders, where, False, out, options)


def paste(command):
    program, *arguments = shlex.split(command)
    assert program == "bnrepro"
    return invoke(*arguments)


def run_here(tally, *_):
    for task in tally.pending:
        try:
            task.train()
            tally.end(task, None)
        except BnreproError as error:
            tally.end(task, str(error))


def write_sweep(text, command="train-mnist"):
    Path("grid.toml").write_text(f'command = "{command}"\n{text}')
    return Path("grid.toml")


def start(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def rows(folder, name="metrics.csv"):
    path = Path(folder) / name
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def logs(folder):
    """The bytes of every CSV under a folder, but for clock times."""
    paths = [path for path in Path(folder).rglob("*.csv") if path.name != "timing.csv"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(folder, side=6, classes=4, seed=0, train=240):
    """Noisy copies of one pattern a class."""
    random = np.random.default_rng(seed)
    patterns = random.random((classes, side, side)) < 0.4
    folder.mkdir(parents=True)
    for split, count in (("train", train), ("t10k", 77)):
        labels = np.arange(count) % classes
        images = 255 * (patterns[labels] ^ (random.random((count, side, side)) < 0.1))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def write_photos(folder, train=12, val=5, classes=("blue", "green", "red"), suffix="png"):
    """Each class is noise around one colour, so that a few steps learn it."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for label, name in enumerate(classes):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 100, (40, 48, 3), dtype=np.uint8)
                pixels[..., (2 - label) % 3] += 150
                Image.fromarray(pixels).save(folder / split / name / f"{name}{number:03}.{suffix}")
    return folder


def write_run(folder, settings, accuracy, status="finished", data="MNIST", drift=None):
    """A run folder with a given accuracy at each step. `drift` is how far every percentile of a unit travels."""
    folder.mkdir(parents=True)
    fingerprint = MNIST_FINGERPRINT if data == "MNIST" else data.encode().hex()
    RunRecord(
        command=settings.command,
        numerics_version=settings.numerics_version,
        status=status,
        steps_done=max(accuracy),
        settings=settings,
        data=DataRecord(
            name=data,
            fingerprint=fingerprint,
            classes=10,
            training_images=100,
            evaluated_images=50,
            is_imagenette="imagenette" in data,
        ),
    ).write(folder / "run.json")
    loss = 1.5 + settings.seed / 1000  # no two seeds log the very same
    lines = [f"{step},{value},{loss},1.25,-1,0,1\n" for step, value in accuracy.items()]
    (folder / "metrics.csv").write_text("step,accuracy,loss,train_loss,p15,p50,p85\n" + "".join(lines))
    if drift is not None:
        lines = [
            f"{step},3,{unit},{centre - 1},{centre},{centre + 1}\n"
            for step in accuracy
            for unit, distance in enumerate(drift)
            for centre in [distance * (step == max(accuracy))]
        ]
        (folder / "activations.csv").write_text("step,layer,unit,p15,p50,p85\n" + "".join(lines))
    return folder
