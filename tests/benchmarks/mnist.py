"""Whole processes, on one core."""

import shutil
import sys

from tests.benchmarks.measuring import at_least, at_most, cost, in_turns
from tests.helpers import COMMAND

TRAIN = [*COMMAND, "train-mnist", "--bn", "--force"]
AS_THE_PEERS = [*TRAIN, "--preset", "plain"]  # they take their percentiles over the test images
JAX, PLAIN = ([sys.executable, "-m", f"tests.benchmarks.{name}_mnist"] for name in ("jax", "plain"))


def seconds(folder, *command, **environment):
    return lambda: cost(command, folder, 1, **environment).seconds


def against_jax(folder):
    fresh = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    again = seconds(folder, *AS_THE_PEERS, **fresh)

    def first():
        shutil.rmtree(folder / "kernels", ignore_errors=True)
        return again()

    took = in_turns({"first": first, "jax": seconds(folder, *JAX, 50_000), "again": again})
    for name, what, bound in (("again", "train-mnist --bn --preset plain", 3.7), ("first", "its first call", 2.2)):
        yield at_least(
            f"{what}, {took[name]:.1f} s, against JAX's {took['jax']:.1f} s", took["jax"] / took[name], bound
        )


def torch_engine(folder):
    took = in_turns(
        {"ours": seconds(folder, *AS_THE_PEERS, "--engine", "torch"), "plain": seconds(folder, *PLAIN, 50_000)}
    )
    what = f"--engine torch, {took['ours']:.1f} s, against a tight PyTorch loop's {took['plain']:.1f} s"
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
    yield at_most("train-mnist --bn, peak MB", short, 500)
    yield at_most("peak memory at ten times the steps, as a ratio", long / short, 1.05)
