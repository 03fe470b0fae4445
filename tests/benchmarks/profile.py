"""Where a step's time goes in each fused engine, beside the core's peak. Run it on an idle x86 machine: make profile"""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch.utils.flop_counter import FlopCounterMode

from bnrepro.data.digits.loading import load_digits
from bnrepro.data.photos import augment
from bnrepro.machine import describe_hardware
from bnrepro.models.inception.backend import choose_backend
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.fused import convolution, engine, nonlinearity, packing, pooling, tiled
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.mnist.fused import first_layer, normalizing, passes, products, units
from bnrepro.models.mnist.settings import HIDDEN_UNITS, MnistSettings
from bnrepro.models.mnist.trainer import MnistTrainer
from bnrepro.models.simd import tiles, transposing
from bnrepro.models.simd.pipeline import Pipeline, optimised_once
from bnrepro.models.simd.vector import HAS_BF16, LANES, fma_or_bf16, intrinsic, load, registers, store
from bnrepro.models.trainer import ProcessGroup
from bnrepro.runs.execution import Execution
from tests.benchmarks.inception import generated_photos
from tests.benchmarks.measuring import in_turns

MNIST_PARTS = {
    "later layers' products": (products, "multiply", "descend"),
    "first layer": (first_layer, "multiply", "descend"),
    "BN": (normalizing, "forward", "backward"),
    "sigmoids": (units, "activate", "back_through_activation"),
    "transposing the weights": (transposing, "transpose"),
    "softmax and loss": (units, "back_through_loss"),
}
_SUMS = 12  # enough independent sums to hide a multiply-add's latency


@numba.njit
def _on_vectors(rounds, room, packed):
    sums, factor = registers(_SUMS), load(room, (0, 0))
    for each in range(_SUMS):
        sums[each] = load(room, (each, 0))
    for _ in range(rounds):
        for each in range(_SUMS):
            sums[each] = fma_or_bf16(packed, factor, factor, sums[each])
    for each in range(_SUMS):
        store(room, (each, 0), sums[each])


@numba.njit
def _on_tiles(rounds):
    tiles.configure()
    for _ in range(rounds):
        tiles.multiply_tiles(0, 4, 6)
        tiles.multiply_tiles(1, 4, 7)
        tiles.multiply_tiles(2, 5, 6)
        tiles.multiply_tiles(3, 5, 7)


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def peaks():
    """GFLOP/s of loops that only multiply and add."""
    room, rounds = np.zeros((_SUMS, LANES), np.float32), 10**6
    loops = {"fp32": (2 * _SUMS * LANES, _on_vectors, room, None)}
    if HAS_BF16:
        loops["bf16"] = 4 * _SUMS * LANES, _on_vectors, room, True
    if tiles.enable_tiles():
        loops["bf16 on tiles"] = 16 * tiles.TILE**3, _on_tiles
    return {
        name: operations * rounds / min(seconds(loop, rounds, *rest) for _ in range(20)) / 1e9
        for name, (operations, loop, *rest) in loops.items()
    }


@intrinsic
def _cycles(_):
    def generate(context, builder, *_):
        kind = ir.FunctionType(ir.IntType(64), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.readcyclecounter"), [])

    return numba.int64(), generate


@intrinsic
def _pointer(_, address):
    kind = numba.types.CPointer(numba.int64)
    return kind(address), lambda context, builder, _, values: builder.inttoptr(values[0], context.get_value_type(kind))


def _counting_cycles(function, counter):
    """MNIST's step is one kernel, so its clock has to be compiled in."""
    address = counter.ctypes.data

    @numba.njit(_nrt=False)
    def counted(*arguments):
        _pointer(address)[0] -= _cycles()
        result = function(*arguments)
        _pointer(address)[0] += _cycles()
        return result

    return counted


def mnist(depths=(3, 10), steps=500):
    counters = {name: np.zeros(1, np.int64) for name in MNIST_PARTS}
    for name, (module, *functions) in MNIST_PARTS.items():
        for function in functions:
            setattr(module, function, _counting_cycles(getattr(module, function), counters[name]))
    passes.run = optimised_once(
        numba.njit(_nrt=False, error_model="numpy", pipeline_class=Pipeline)(passes.run.py_func)
    )
    now = numba.njit(lambda: _cycles())
    for depth in depths:
        trainer = MnistTrainer(MnistSettings(bn=True, depth=depth), load_digits())
        trainer.advance(0, 1), now()
        for counter in counters.values():
            counter[0] = 0
        began = now()
        stretches = [seconds(trainer.advance, turn * steps, steps) for turn in range(20)]
        whole = now() - began
        shares = {name: counter[0] / whole for name, counter in counters.items()}
        step = statistics.median(stretches) / steps
        operations = 6 * trainer.settings.batch_size * HIDDEN_UNITS * ((depth - 1) * HIDDEN_UNITS + 10)
        evaluation = in_turns({"": lambda trainer=trainer: seconds(trainer.measure, 0)})[""]
        print(
            f"\nMNIST with BN at depth {depth}: {1e6 * step:.0f} µs a step, and {1e3 * evaluation:.0f} ms an evaluation"
        )
        show(shares, operations / step)


def inception(data, steps=200):
    settings = InceptionSettings(variant="bn-x5")
    backend = choose_backend(Execution(device="cpu", threads=1), settings)
    trainer = InceptionTrainer(settings, open_images(data, settings, 1)[0], backend, ProcessGroup())
    with FlopCounterMode(display=False) as counter:
        trainer.network(torch.zeros(settings.batch_size, 3, settings.image_size, settings.image_size)).sum().backward()
    trainer.advance(0, 5)
    parts = {
        "convolutions": [(module, "convolve", "weight_gradient") for module in (convolution, tiled)],
        "BN and ReLU": [(nonlinearity, "take_batch_statistics", "activate", "sum_gradients", "through_statistics")],
        "rounding to bf16": [
            (packing, "pack_channels", "pack_examples", "pack_neighbours", "pack_rows"),
            (tiled, "pack_examples_transposed"),
            (transposing, "transpose"),
        ],
        "cropping and distorting": [
            (augment, "random_shifts", "draw_distortion", "distorted"),
            (engine, "put_examples_last"),
        ],
        "torch's SGD": [(trainer.optimizer, "step")],
        "pooling": [(pooling, "max_pool", "max_pool_backward", "average_pool", "average_pool_backward")],
    }
    spent = dict.fromkeys(parts, 0.0)

    def timed(function, name):
        def call(*arguments):
            spent[name] -= time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter()
            return result

        return call

    patches = ExitStack()
    for name, places in parts.items():
        for owner, *functions in places:
            for function in functions:
                patches.enter_context(patch.object(owner, function, timed(getattr(owner, function), name)))
    with patches:
        whole = seconds(trainer.advance, 5, steps)
    print(f"\nA small BN-x5 step in {backend.precision}: {1e3 * whole / steps:.0f} ms")
    show({name: each / whole for name, each in spent.items()}, counter.get_total_flops() * steps / whole)
    trainer.close()


def show(shares, operations_a_second):
    """The first part does the arithmetic."""
    (name, share), *others = (shares | {"the rest": 1 - sum(shares.values())}).items()
    print(f"{share:6.0%} {name}, at {operations_a_second / share / 1e9:.0f} GFLOP/s")
    print(*(f"{share:6.0%} {name}" for name, share in others if share), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="photographs for Inception; without it, generated JPEGs")
    data = parser.parse_args().data
    rates = ", ".join(f"{rate:,.0f} in {name}" for name, rate in peaks().items())
    print(f"One core of {describe_hardware()['processor']}. Its peak GFLOP/s: {rates}")
    with TemporaryDirectory() as folder:
        inception(data or generated_photos(Path(folder), 1000))
    mnist()
