"""Speed and memory, each as a ratio measured in one go. Run it on an idle Linux machine: make bench"""

import argparse
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from bnrepro.machine import describe_hardware
from tests.benchmarks import commands, folding, inception, many_runs, mnist, tracking
from tests.benchmarks.measuring import ROOT, as_if_installed

PARTS = {
    "mnist": mnist.against_jax,
    "settings": mnist.other_settings,
    "lstm": mnist.lstm,
    "torch": mnist.torch_engine,
    "depth": mnist.depth,
    "preset": mnist.default_and_plain,
    "memory": mnist.memory,
    "inception": inception.speed,
    "inception-settings": inception.speed_at_other_settings,
    "gpu": inception.speed_on_a_gpu,
    "streaming": inception.memory,
    "sweep": many_runs.sweep,
    "reading": many_runs.reading,
    "track": tracking.overhead,
    "fold": folding.against_fx,
    "commands": commands.seconds,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), type=PARTS.__getitem__)
parser.add_argument("--data", type=Path, help="photographs for Inception; without it, generated JPEGs")
arguments = parser.parse_args()
print("{processor}, {cores} cores, {system}".format(**describe_hardware()), f"torch {version('torch')}", sep=", ")
as_if_installed(ROOT)
missed = 0
for part in arguments.parts or PARTS.values():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BNREPRO_BENCH_DATA"] = str(arguments.data.resolve()) if arguments.data else ""
        for what, value, passes, bound in part(Path(folder)):
            missed += not passes
            mark = "ok" if passes else "MISSED"
            print(f"{mark:6} {what}: {value:.2f} ({bound})" if bound else f"{'':6} {what}: {value:.2f}", flush=True)
sys.exit(bool(missed))
