"""What a seed decides, besides the batches. Both engines take it from here, so they train the same network."""

from typing import NamedTuple

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.trainer import State


def initial_state(settings: MnistSettings, pixels: int, outputs: int) -> State:
    """Small Gaussian weights, the same for every normalization, under the torch network's names."""
    random = generator(Purpose.WEIGHTS, settings.seed)
    sizes = [pixels, *[settings.width] * settings.depth, outputs]
    state = {}
    for layer in range(1, len(sizes)):
        state[f"linear{layer}.weight"] = random.normal(0, settings.init_std, (sizes[layer], sizes[layer - 1]))
        if settings.has_bias or layer > settings.depth:
            state[f"linear{layer}.bias"] = np.zeros(sizes[layer])
    return {name: values.astype(np.float32) for name, values in state.items()}


class Perturbations(NamedTuple):
    """For a stretch of steps. Each is None when its setting is off."""

    noise: np.ndarray | None  # [step, layer, (scale, shift), unit], for the nonlinearities' inputs
    keep: np.ndarray | None  # [step, layer, example, unit]: dropout's 0 or 1 / (1 - p), for their outputs


def noise_at(settings: MnistSettings, step: int) -> np.ndarray:
    """A new mean and variance for every unit: a scale of e^u and a shift of v, each uniform within +-noise."""

    def draw(number: int) -> np.ndarray:
        random = generator(Purpose.NOISE, settings.seed, number)
        return random.uniform(-settings.noise, settings.noise, (settings.depth, 2, settings.width))

    number, since = divmod(step, settings.noise_every)
    noise = draw(number)
    if since:
        noise += (draw(number + 1) - noise) * since / settings.noise_every
    noise[:, 0] = np.exp(noise[:, 0])
    return noise.astype(np.float32)


def _keep_at(settings: MnistSettings, step: int) -> np.ndarray:
    shape = settings.depth, settings.batch_size, settings.width
    kept = generator(Purpose.DROPOUT, settings.seed, step).random(shape, np.float32) >= settings.dropout
    return kept * np.float32(1 / (1 - settings.dropout))


def perturbations(settings: MnistSettings, steps: range) -> Perturbations:
    return Perturbations(
        np.stack([noise_at(settings, step) for step in steps]) if settings.noise else None,
        np.stack([_keep_at(settings, step) for step in steps]) if settings.dropout else None,
    )
