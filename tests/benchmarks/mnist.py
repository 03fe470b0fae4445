import sys

from tests.benchmarks.measuring import at_least, at_most, cost
from tests.helpers import COMMAND

TRAIN = [*COMMAND, "train-mnist", "--bn", "--force"]


def speed(folder):
    fresh = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    first, second = (cost([*TRAIN, "--steps", 1], folder, 1, **fresh) for _ in range(2))
    print(f"       compiling, on the first call: {first.seconds - second.seconds:.1f} s")
    # Ours on both sides of the long one, in case the machine's speed wanders.
    before = cost(TRAIN, folder, 1, **fresh)
    plain = cost([sys.executable, "-m", "tests.benchmarks.plain_mnist", 50_000], folder, 1)
    ours = (before.seconds + cost(TRAIN, folder, 1, **fresh).seconds) / 2
    yield at_least(f"train-mnist --bn, {ours:.1f} s, against PyTorch's {plain.seconds:.1f} s", plain.seconds / ours, 6)
    yield at_most("peak MB while compiling", first.megabytes, 500)


def memory(folder):
    _, short, long = (cost([*TRAIN, "--steps", steps], folder).megabytes for steps in (1, 50_000, 500_000))
    yield at_most("train-mnist --bn, peak MB", short, 500)
    yield at_most("peak memory at ten times the steps, as a ratio", long / short, 1.05)
