"""`--norm fixed` and `--init data`: look at some training images once, before the first step."""

import numpy as np

from bnrepro.data.digits.images import BinaryImages
from bnrepro.data.randomness import Purpose, generator
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import EPS
from bnrepro.models.trainer import State

MEASURED_IMAGES = 1000


def with_measurements(settings: MnistSettings, state: State, train: BinaryImages) -> State:
    """Return the initial state, with whatever these settings take from the data. Each layer is measured in turn."""
    if settings.norm != "fixed" and settings.init != "data":
        return state
    chosen = generator(Purpose.MEASURED_IMAGES, settings.seed).permutation(len(train))[:MEASURED_IMAGES]
    h = train[chosen].unpacked().astype(float)
    measured = {}
    for layer in range(1, settings.depth + 1):
        weight = state[f"linear{layer}.weight"].astype(float)
        z = h @ weight.T  # every bias is still zero
        if settings.init == "data":
            std = z.std(axis=0)
            std[std == 0] = 1  # no scale can give a constant a variance
            measured[f"linear{layer}.weight"] = weight / std[:, None]
            measured[f"linear{layer}.bias"] = -z.mean(axis=0) / std
            h = _activate(settings, (z - z.mean(axis=0)) / std)
        else:
            x = z if settings.placement == "before" else _activate(settings, z)
            measured[f"{settings.norm_name(layer)}.running_mean"] = x.mean(axis=0)
            measured[f"{settings.norm_name(layer)}.running_var"] = x.var(axis=0)
            x_hat = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + EPS)
            h = _activate(settings, x_hat) if settings.placement == "before" else x_hat
    return state | {name: values.astype(np.float32) for name, values in measured.items()}


def _activate(settings: MnistSettings, u: np.ndarray) -> np.ndarray:
    if settings.activation == "relu":
        return u.clip(min=0)
    if settings.activation == "tanh":
        return np.tanh(u)
    return (1 + np.tanh(u / 2)) / 2  # the sigmoid, without overflow
