"""What a seed decides, besides the batches. Both engines take it from here, so they train the same network."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.trainer import State


def initial_state(settings: MnistSettings, pixels: int, outputs: int) -> State:
    """Draw small Gaussian weights, the same for every normalization, under the torch network's names."""
    random = generator(Purpose.WEIGHTS, settings.seed)
    hidden_sizes = [settings.width] * settings.depth
    sizes = [pixels, *hidden_sizes, outputs]
    state = {}
    for layer, (fan_in, fan_out) in enumerate(pairwise(sizes), start=1):
        state[f"linear{layer}.weight"] = random.normal(0, settings.init_std, (fan_out, fan_in))
        is_output_layer = layer > settings.depth
        if settings.has_bias or is_output_layer:
            state[f"linear{layer}.bias"] = np.zeros(fan_out)
    return {name: values.astype(np.float32) for name, values in state.items()}


class Perturbations(NamedTuple):
    """The noise and the dropout of a stretch of steps. Each is None when its setting is off."""

    noise: np.ndarray | None  # [step, layer, (scale, shift), unit], for the nonlinearities' inputs
    keep: np.ndarray | None  # [step, layer, example, unit]: dropout's 0 or 1 / (1 - p), for their outputs


def perturbations(settings: MnistSettings, steps: range) -> Perturbations:
    """Draw the noise and the dropout of these steps."""
    noise = None
    if settings.noise:
        noise = np.stack([noise_at(settings, step) for step in steps])
    keep = None
    if settings.dropout:
        keep = np.stack([_dropout_mask_at(settings, step) for step in steps])
    return Perturbations(noise, keep)


def noise_at(settings: MnistSettings, step: int) -> np.ndarray:
    """Return a step's noise, as [layer, (scale, shift), unit]. It gives every unit a new mean and variance.

    The scale is e^u and the shift is v, with u and v uniform within +-noise. They are drawn every `noise_every`
    steps, and glide from one draw to the next.
    """
    shape = (settings.depth, 2, settings.width)
    latest_draw, steps_since = divmod(step, settings.noise_every)
    noise = _draw_noise(settings.seed, latest_draw, settings.noise, shape).copy()
    if steps_since:
        next_noise = _draw_noise(settings.seed, latest_draw + 1, settings.noise, shape)
        noise += (next_noise - noise) * steps_since / settings.noise_every
    noise[:, 0] = np.exp(noise[:, 0])  # from u to the scale
    return noise.astype(np.float32)


@lru_cache(maxsize=2)  # slow noise glides between the same two for many steps
def _draw_noise(seed: int, number: int, size: float, shape: tuple[int, ...]) -> np.ndarray:
    return generator(Purpose.NOISE, seed, number).uniform(-size, size, shape)


def _dropout_mask_at(settings: MnistSettings, step: int) -> np.ndarray:
    """Return [layer, example, unit]: 0 for a dropped unit, and 1 / (1 - p) for a kept one."""
    random = generator(Purpose.DROPOUT, settings.seed, step)
    shape = (settings.depth, settings.batch_size, settings.width)
    mask = random.random(shape, np.float32) >= settings.dropout
    scale = np.float32(1 / (1 - settings.dropout))
    return mask * scale
