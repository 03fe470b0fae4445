"""The fastest peer of `train-mnist`: JAX, with the data on the device and each stretch of steps in one scan.

Its one argument is a JSON object of the settings that differ from DEFAULTS.
"""

import itertools
import json
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from bnrepro.data.digits.loading import load_digits
from bnrepro.grouping import count_groups
from tests.benchmarks.jax_optimizers import RATES, first_moments, update

DEFAULTS = {
    "steps": 50_000,
    "norm": "batch",
    "width": 100,
    "optimizer": "sgd",
    "placement": "before",
    "affine": True,
    "weight_decay": 0.0,
}
STRETCH = 500
BATCH = 60
GHOST_BATCHES = 4
EPS = 1e-5
MOMENTUM = 0.1
RENORM_MOMENTUM = 0.01

settings = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
has_bias = settings.placement == "after" or settings.norm not in ("batch", "centre", "scale", "fixed")


def over_units(z):
    groups = 1 if settings.norm == "layer" else count_groups(settings.width)
    grouped = z.reshape(len(z), groups, -1)
    centred = grouped - grouped.mean(2, keepdims=True)
    return (centred * jax.lax.rsqrt(grouped.var(2, keepdims=True) + EPS)).reshape(z.shape)


def renormalized(z, mean, var, step):
    mu = z.mean(0)
    sigma = jnp.sqrt(z.var(0) + EPS)
    std = jnp.sqrt(var)
    r_max = 1 + 2 * jnp.clip((step - 500) / 3500, 0, 1)
    d_max = 5 * jnp.clip((step - 500) / 2000, 0, 1)
    r = jax.lax.stop_gradient(jnp.clip(sigma / std, 1 / r_max, r_max))
    d = jax.lax.stop_gradient(jnp.clip((mu - mean) / std, -d_max, d_max))
    moving = (mean + RENORM_MOMENTUM * (mu - mean), (std + RENORM_MOMENTUM * (sigma - std)) ** 2)
    return (z - mu) * (r / sigma) + d, moving


def in_ghost_batches(z, mean, var):
    slices = z.reshape(GHOST_BATCHES, -1, settings.width)
    m = slices.shape[1]
    mu = slices.mean(1, keepdims=True)
    sigma2 = slices.var(1, keepdims=True)
    for index in range(GHOST_BATCHES):
        mean += MOMENTUM * (mu[index, 0] - mean)
        var += MOMENTUM * (sigma2[index, 0] * m / (m - 1) - var)
    return ((slices - mu) * jax.lax.rsqrt(sigma2 + EPS)).reshape(z.shape), (mean, var)


def standardized(z, moving, step):
    """x_hat, and the new moving averages. Without a step, this is an evaluation."""
    mean, var = moving
    if settings.norm in ("layer", "group"):
        return over_units(z), moving
    if step is not None and settings.norm == "renorm":
        return renormalized(z, mean, var, step)
    if step is not None and settings.norm == "ghost":
        return in_ghost_batches(z, mean, var)
    if step is not None and settings.norm != "fixed":
        mu = z.mean(0)
        sigma2 = z.var(0)
        moving = (mean + MOMENTUM * (mu - mean), var + MOMENTUM * (sigma2 * BATCH / (BATCH - 1) - var))
        mean, var = mu, sigma2
    if settings.norm != "scale":
        z = z - mean
    if settings.norm != "centre":
        z = z * jax.lax.rsqrt(var + EPS)
    return z, moving


def normalized(z, layer, moving, step):
    if settings.norm == "none":
        return z, moving
    x_hat, moving = standardized(z, moving, step)
    return (x_hat * layer["gamma"] + layer["beta"] if settings.affine else x_hat), moving


def forward(layers, moving_averages, x, step=None):
    """The logits, the last sigmoids' inputs, and the new moving averages."""
    *hidden, output = layers
    updated = []
    for layer, moving in zip(hidden, moving_averages, strict=True):
        u = x @ layer["weight"]
        if has_bias:
            u += layer["bias"]
        if settings.placement == "before":
            u, moving = normalized(u, layer, moving, step)
        x = jax.nn.sigmoid(u)
        if settings.placement == "after":
            x, moving = normalized(x, layer, moving, step)
        updated.append(moving)
    return x @ output["weight"] + output["bias"], u, updated


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(1).mean()


@jax.jit(donate_argnums=0)
def train(state, images, labels, batches):
    def take_step(state, members):
        layers, moving_averages, moments, step = state

        def loss(layers):
            logits, _, updated = forward(layers, moving_averages, images[members].astype(jnp.float32), step)
            return cross_entropy(logits, labels[members]), updated

        (value, updated), gradients = jax.value_and_grad(loss, has_aux=True)(layers)
        if settings.weight_decay:
            for layer, gradient in zip(layers, gradients, strict=True):
                gradient["weight"] += settings.weight_decay * layer["weight"]
        layers, moments = update(settings.optimizer, RATES[settings.optimizer], layers, gradients, moments, step)
        return (layers, updated, moments, step + 1), value

    state, losses = jax.lax.scan(take_step, state, batches)
    return state, losses.mean()


@jax.jit
def evaluate(state, images, labels):
    logits, inputs, _ = forward(*state[:2], images)
    return (logits.argmax(1) == labels).mean(), cross_entropy(logits, labels), inputs.T


def first_state(random):
    ones = np.ones(settings.width, np.float32)
    zeros = np.zeros(settings.width, np.float32)
    sizes = (784, settings.width, settings.width, settings.width, 10)
    layers = [{"weight": random.normal(0, 0.1, shape).astype(np.float32)} for shape in itertools.pairwise(sizes)]
    for layer in layers[:-1]:
        if has_bias:
            layer["bias"] = zeros
        if settings.norm != "none" and settings.affine:
            layer |= {"gamma": ones, "beta": zeros}
    layers[-1]["bias"] = np.zeros(10, np.float32)
    moments = first_moments(settings.optimizer, layers)
    return jax.device_put(jax.tree.map(np.array, (layers, [(zeros, ones)] * 3, moments, np.int32(0))))


def main():
    digits = load_digits()
    random = np.random.default_rng(0)
    train_set = jax.device_put((digits.train.unpacked(), digits.train.labels.astype(np.int32)))
    test_set = jax.device_put((digits.test.unpacked().astype(np.float32), digits.test.labels.astype(np.int32)))
    state = first_state(random)

    def log(step, train_loss):
        accuracy, loss, inputs = evaluate(state, *test_set)
        percentiles = np.sort(np.asarray(inputs))[:, [1500, 5000, 8500]]  # many times quicker than XLA's sort
        print(step, float(accuracy), float(loss), float(train_loss), percentiles.tolist())

    # The rows at steps 50, 100 and 200 are left out, since each length of scan would be compiled anew.
    log(0, 0)
    for done in range(0, settings.steps, STRETCH):
        if done % 1000 == 0:
            epoch = random.permutation(60_000).astype(np.int32).reshape(-1, STRETCH, BATCH)
        state, train_loss = train(state, *train_set, epoch[done // STRETCH % 2])
        log(done + STRETCH, train_loss)


main()
