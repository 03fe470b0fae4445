"""Random numbers as a function of the seed and the step, so that a checkpoint needs no generator's state."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What random numbers are for. Each purpose has a stream of its own, so that one never disturbs another."""

    WEIGHTS = 1
    SHUFFLE = 2
    AUGMENT = 3
    CROP = 4
    DROPOUT = 5
    NOISE = 6
    SAMPLE = 7
    HOLDOUT = 8
    LAYERS = 9
    MEASURED_IMAGES = 10


def generator(purpose: Purpose, seed: int, *place: int) -> np.random.Generator:
    """Return a new generator for this purpose and seed. `place` tells its uses apart, such as by step and rank."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *place)))


def torch_seed(purpose: Purpose, seed: int, *place: int) -> int:
    """Return a seed for torch's generators, drawn from `generator`."""
    return int(generator(purpose, seed, *place).integers(2**63))
