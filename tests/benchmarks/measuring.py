import compileall
import os
import statistics
import subprocess
import time
from typing import NamedTuple

from tests.helpers import ROOT

TURNS = 3


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def cost(command, folder, cores=None, **environment):
    """Of a whole process, confined to some of the cores."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    with (folder / "output").open("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    printed = (folder / "output").read_text()
    assert status == 0, printed
    return Cost(seconds, usage.ru_maxrss * 1024 / 1e6, printed)


def at_least(what, value, bound):
    return what, value, value >= bound, f"at least {bound}"


def at_most(what, value, bound):
    return what, value, value <= bound, f"at most {bound}"


def noted(what, value):
    """A figure that has no bound."""
    return what, value, True, ""


def in_turns(contenders, turns=TURNS):
    """The median of what each contender returns. They take turns, in case the machine's speed wanders."""
    results = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            results[name].append(contender())
    return {name: statistics.median(values) for name, values in results.items()}


def as_if_installed(root):
    """pip gave the yardsticks their bytecode. Under PYTHONDONTWRITEBYTECODE, a checkout would never get its own."""
    compileall.compile_dir(root / "bnrepro", quiet=1)
