"""Whole processes, on one core."""

import json
import shutil
import sys

from bnrepro.models.norms import NORMS
from bnrepro.settings import spell_flags
from tests.benchmarks.measuring import at_least, at_most, cost, in_turns, noted
from tests.helpers import COMMAND

TRAIN = [*COMMAND, "train-mnist", "--bn", "--force"]
AS_THE_PEERS = [*TRAIN, "--preset", "plain"]  # they take their percentiles over the test images
WIDE_WITH_ADAM = ["--width", 256, "--optimizer", "adam", "--steps", 2000]
JAX, PLAIN = ([sys.executable, "-m", f"tests.benchmarks.{name}_mnist"] for name in ("jax", "plain"))


def seconds(folder, *command, **environment):
    return lambda: cost(command, folder, 1, **environment).seconds


def against_jax(folder):
    fresh = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    again = seconds(folder, *AS_THE_PEERS, **fresh)

    def first():
        shutil.rmtree(folder / "kernels", ignore_errors=True)
        return again()

    took = in_turns({"first": first, "jax": seconds(folder, *JAX, "{}"), "again": again})
    for name, what, bound in (("again", "train-mnist --bn --preset plain", 3.7), ("first", "its first call", 2.2)):
        yield at_least(
            f"{what}, {took[name]:.1f} s, against JAX's {took['jax']:.1f} s", took["jax"] / took[name], bound
        )


CHANGED_ALONE = [
    *({"width": width} for width in (37, 176, 256)),
    *({"optimizer": name} for name in ("momentum", "adagrad", "adam")),
    *({"norm": name} for name in NORMS if name != "batch"),
    {"placement": "after"},
    {"affine": False},
    {"weight_decay": 0.0001},
]


def with_changes(changes):
    flags = " ".join(spell_flags({"norm": "batch"} | changes)).split()
    return [*COMMAND, "train-mnist", "--force", "--preset", "plain", *flags]


def other_settings(folder):
    """Each takes one turn, since there are many."""
    fresh = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    unusual = with_changes({"width": 256, "optimizer": "adam", "steps": 1})
    first, again = (cost(unusual, folder, 1, **fresh) for _ in range(2))
    yield at_most(
        "seconds of compiling, in a first call at a new width and optimizer", first.seconds - again.seconds, 10
    )
    yield at_most("its peak MB", first.megabytes, 500)
    for changes in CHANGED_ALONE:
        ours = cost(with_changes(changes), folder, 1, **fresh).seconds
        jax = cost([*JAX, json.dumps(changes)], folder, 1).seconds
        yield at_least(f"{spell_flags(changes)[0]}, {ours:.1f} s, against JAX's {jax:.1f} s", jax / ours, 2)

    wide = {"width": 1024, "steps": 2000}
    ours = cost(with_changes(wide), folder, 1, **fresh).seconds
    peers = {"JAX's": [*JAX, json.dumps(wide)], "--engine torch's": with_changes(wide | {"engine": "torch"})}
    for name, command in peers.items():
        theirs = cost(command, folder, 1).seconds
        yield at_least(f"2,000 steps at --width 1024, {ours:.1f} s, against {name} {theirs:.1f} s", theirs / ours, 1)


def lstm(folder):
    for flag, norm in (("--no-bn", "none"), ("--bn", "batch")):
        ours = cost([*COMMAND, "train-lstm", flag, "--force"], folder, 1).seconds
        jax = cost([sys.executable, "-m", "tests.benchmarks.jax_lstm", norm], folder, 1).seconds
        yield noted(f"train-lstm {flag}, {ours:.1f} s, against JAX's {jax:.1f} s", jax / ours)


def torch_engine(folder):
    took = in_turns(
        {
            "ours": seconds(folder, *AS_THE_PEERS, "--engine", "torch", "--steps", 20_000),
            "plain": seconds(folder, *PLAIN, 20_000),
        }
    )
    what = (
        f"20,000 steps with --engine torch, {took['ours']:.1f} s, against a tight PyTorch loop's {took['plain']:.1f} s"
    )
    yield at_least(what, took["plain"] / took["ours"], 0.95)


def depth(folder):
    cost([*TRAIN, "--steps", 1], folder)
    ours, plain = seconds(folder, *AS_THE_PEERS, "--depth", 10, "--steps", 20_000), seconds(folder, *PLAIN, 20_000, 10)
    took = in_turns({"ours": ours, "plain": plain})
    what = f"20,000 steps at depth 10, {took['ours']:.1f} s, against a tight PyTorch loop's {took['plain']:.1f} s"
    yield at_least(what, took["plain"] / took["ours"], 6)


def default_and_plain(folder):
    cost([*TRAIN, "--steps", 1], folder)
    took = in_turns({name: seconds(folder, *TRAIN, "--preset", name) for name in ("paper", "plain")})
    what = f"the default run, {took['paper']:.1f} s, as a multiple of --preset plain, {took['plain']:.1f} s"
    yield at_most(what, took["paper"] / took["plain"], 1.1)


def memory(folder):
    fresh = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    first, short, long = (cost([*TRAIN, "--steps", steps], folder, **fresh).megabytes for steps in (1, 10_000, 100_000))
    yield at_most("peak MB while compiling", first, 500)
    for every in (10, 50_000):
        flags = ["--steps", 2000, "--eval-every", every]
        yield at_most(f"--eval-every {every}, peak MB", cost([*TRAIN, *flags], folder).megabytes, 500)
    yield at_most("--width 256 --optimizer adam, peak MB", cost([*TRAIN, *WIDE_WITH_ADAM], folder).megabytes, 500)
    yield at_most("train-mnist --bn, peak MB", short, 500)
    yield at_most("peak memory at ten times the steps, as a ratio", long / short, 1.05)
