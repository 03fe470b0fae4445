"""The four optimizers for the JAX peers, with torch's constants."""

import jax
import jax.numpy as jnp
import numpy as np

RATES = {"sgd": 0.1, "momentum": 0.01, "adagrad": 0.01, "adam": 0.001}
_MOMENTS = {"sgd": 0, "momentum": 1, "adagrad": 1, "adam": 2}


def first_moments(optimizer, parameters):
    return [jax.tree.map(np.zeros_like, parameters) for _ in range(_MOMENTS[optimizer])]


def update(optimizer, lr, parameters, gradients, moments, step):
    """The parameters and the moments after a step, which follows `step` earlier ones."""
    directions = gradients
    if optimizer == "momentum":
        directions = jax.tree.map(lambda m, g: 0.9 * m + g, moments[0], gradients)
        moments = [directions]
    if optimizer == "adagrad":
        moments = [jax.tree.map(lambda v, g: v + g * g, moments[0], gradients)]
        directions = jax.tree.map(lambda v, g: g / (jnp.sqrt(v) + 1e-10), moments[0], gradients)
    if optimizer == "adam":
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], gradients)
        moments = [first, second]
        first_scale = 1 / (1 - 0.9 ** (step + 1))
        second_scale = 1 / (1 - 0.999 ** (step + 1))
        directions = jax.tree.map(lambda m, v: m * first_scale / (jnp.sqrt(v * second_scale) + 1e-8), first, second)
    return jax.tree.map(lambda p, d: p - lr * d, parameters, directions), moments
