"""A training step with its input pipeline, and memory. As a module, it times one preset and prints the result."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from bnrepro.machine import usable_cores
from bnrepro.settings import spell_flags
from tests.benchmarks.measuring import TURNS, at_least, at_most, cost
from tests.helpers import COMMAND

# The cores, the steps in a turn, and the least speed-ups in fp32 and bf16.
PRESETS = {"small": (1, 15, {"fp32": 1.7, "bf16": 2.5}), "paper": (2, 1, {"fp32": 1.4, "bf16": 2})}
STEPS_ON_A_GPU = 100  # in a turn: more than the loaders can have fetched ahead


def generated_photos(folder, count):
    noise = np.random.default_rng(0).integers(0, 256, (20, 26, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((213, 160), Image.Resampling.BICUBIC).save(folder / "photo.jpg")
    for split, images in (("train", count), ("val", 40)):
        for number in range(images):
            path = folder / str(count) / split / str(number % 10) / f"n01440764_{number}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(folder / "photo.jpg")
    return folder / str(count)


def photos(folder):
    return os.environ["BNREPRO_BENCH_DATA"] or generated_photos(folder, 13_000)


def speed(folder):
    data = photos(folder)
    cases = [("small", "bn-x5"), ("small", "inception"), ("paper", "bn-x5")]
    for preset, variant in cases:
        cores, _, least = PRESETS[preset]
        timed = cost([sys.executable, "-m", __name__, preset, variant, data], folder, cores)
        seconds = json.loads(timed.output.splitlines()[-1])
        plain = seconds.pop("plain")
        for name, ours in seconds.items():
            engine, precision = name.split()
            what = (
                f"{preset} {variant}, {name}, {1000 * ours:.0f} ms a step, against plain PyTorch's {1000 * plain:.0f}"
            )
            # The bounds are for the engine that a preset takes by default.
            bound = least[precision] if engine == {"small": "fused", "paper": "torch"}[preset] else 1
            yield at_least(what, plain / ours, bound)


def speed_at_other_settings(folder):
    """These take the torch engine."""
    data = photos(folder)
    for changes in ({"batch_size": 64}, {"norm": "group"}):
        timed = cost([sys.executable, "-m", __name__, "small", "bn-x5", data, "cpu", json.dumps(changes)], folder, 1)
        seconds = json.loads(timed.output.splitlines()[-1])
        ours, plain = seconds["torch fp32"], seconds["plain"]
        what = f"small bn-x5 {spell_flags(changes)[0]}, fp32, {1000 * ours:.0f} ms a step, against plain PyTorch's"
        yield at_least(f"{what} {1000 * plain:.0f}", plain / ours, 1)


def speed_on_a_gpu(folder):
    from bnrepro.models.inception.backend import choose_device

    device = choose_device("auto").type
    if device == "cpu":
        print("       There is no CUDA or MPS device here, so none is timed.")
        return
    data = photos(folder)
    for preset in PRESETS:
        timed = cost([sys.executable, "-m", __name__, preset, "bn-x5", data, device], folder, usable_cores())
        seconds = json.loads(timed.output.splitlines()[-1])
        plain = seconds.pop("plain")
        for name, ours in seconds.items():
            what = f"{preset} bn-x5 on {device}, {name}, {1000 * ours:.0f} ms a step, against plain PyTorch's"
            yield at_least(f"{what} {1000 * plain:.0f}", plain / ours, 1)


def memory(folder):
    train = [*COMMAND, "imagenet-variant", "bn-x5", "--device", "cpu", "--steps", 50, "--force"]
    cache = {"BNREPRO_CACHE": str(folder / "cache")}
    yield at_most(
        "a small run from a cold cache, peak MB",
        cost([*train, "--data", photos(folder)], folder, **cache).megabytes,
        2000,
    )
    # A narrow network, or its own memory would hide the file list's.
    streamed = [*train, "--preset", "paper", "--width", 0.0625, "--steps", 3]
    few, many = (
        cost([*streamed, "--data", generated_photos(folder, count)], folder, **cache).megabytes
        for count in (3000, 30_000)
    )
    yield at_most(
        f"paper, from {few:.0f} MB at 3,000 images to {many:.0f} at 30,000: kB an image", (many - few) / 27, 1
    )


def time_steps(preset, variant, data, device="cpu", changes="{}"):
    """The contenders take turns, so that a machine whose speed wanders treats them alike."""
    import torch

    from bnrepro.models.inception.backend import choose_backend, has_native_bf16
    from bnrepro.models.inception.dataset import open_images
    from bnrepro.models.inception.settings import InceptionSettings
    from bnrepro.models.inception.trainer import InceptionTrainer
    from bnrepro.models.trainer import ProcessGroup
    from bnrepro.runs.execution import Execution
    from tests.benchmarks.plain_inception import plain_steps

    cores, steps, _ = PRESETS[preset]
    workers = cores if preset == "paper" else 0
    if device != "cpu":
        cores = workers = min(usable_cores(), 16)
        steps = STEPS_ON_A_GPU
    settings = InceptionSettings(variant=variant, preset=preset, **json.loads(changes))
    images, _ = open_images(data, settings, cores)

    def trainer(engine, precision):
        execution = Execution(device=device, engine=engine, precision=precision, threads=cores, workers=workers)
        return InceptionTrainer(settings, images, choose_backend(execution, settings), ProcessGroup())

    def our_steps(trainer):
        """As many at a time as the loop takes, since each call waits for the device."""
        stride = 1 if device == "cpu" else trainer.stride
        for step in range(0, 10**6, stride):
            yield from trainer.advance(step, stride)

    model = trainer("torch", "fp32")
    contenders = {"plain": plain_steps(model.network, settings, data, workers, device)}
    for engine in ("fused", "torch") if (preset, device, changes) == ("small", "cpu", "{}") else ("torch",):
        for precision in ("fp32", "bf16") if has_native_bf16(model.feed.device) else ("fp32",):
            contenders[f"{engine} {precision}"] = our_steps(trainer(engine, precision))
    seconds = {name: [] for name in contenders}
    for _ in range(1 + TURNS):
        for name, contender in contenders.items():
            began = time.perf_counter()
            for _ in range(steps):
                next(contender)
            torch.get_device_module(device).synchronize()
            seconds[name].append((time.perf_counter() - began) / steps)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


if __name__ == "__main__":
    print(json.dumps(time_steps(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])))
