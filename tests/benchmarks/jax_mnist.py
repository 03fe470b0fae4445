"""The fastest peer of `train-mnist --bn`: JAX, with the data on the device and each stretch of steps in one scan."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

from bnrepro.data.digits.loading import load_digits

STRETCH, BATCH, RATE, EPS, MOMENTUM = 500, 60, 0.1, 1e-5, 0.1


def forward(parameters, moving, x, training):
    """The logits, the last sigmoids' inputs, and the new moving averages."""
    hidden, (weight, bias) = parameters
    updated = []
    for (w, gamma, beta), (mean, var) in zip(hidden, moving, strict=True):
        z = x @ w
        if training:
            mu, sigma2 = z.mean(0), z.var(0)
            updated.append((mean + MOMENTUM * (mu - mean), var + MOMENTUM * (sigma2 * BATCH / (BATCH - 1) - var)))
            mean, var = mu, sigma2
        u = (z - mean) * (gamma * jax.lax.rsqrt(var + EPS)) + beta
        x = jax.nn.sigmoid(u)
    return x @ weight + bias, u, updated


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(1).mean()


@jax.jit(donate_argnums=0)
def train(state, images, labels, batches):
    def step(state, members):
        def loss(parameters):
            logits, _, moving = forward(parameters, state[1], images[members].astype(jnp.float32), training=True)
            return cross_entropy(logits, labels[members]), moving

        (value, moving), gradients = jax.value_and_grad(loss, has_aux=True)(state[0])
        return (jax.tree.map(lambda p, g: p - RATE * g, state[0], gradients), moving), value

    state, losses = jax.lax.scan(step, state, batches)
    return state, losses.mean()


@jax.jit
def evaluate(state, images, labels):
    logits, inputs, _ = forward(*state, images, training=False)
    return (logits.argmax(1) == labels).mean(), cross_entropy(logits, labels), inputs.T


def main(steps):
    digits, random = load_digits(), np.random.default_rng(0)
    train_set = jax.device_put((digits.train.unpacked(), digits.train.labels.astype(np.int32)))
    test_set = jax.device_put((digits.test.unpacked().astype(np.float32), digits.test.labels.astype(np.int32)))
    weights = [
        random.normal(0, 0.1, shape).astype(np.float32) for shape in itertools.pairwise((784, 100, 100, 100, 10))
    ]
    ones, zeros = np.ones(100, np.float32), np.zeros(100, np.float32)
    parameters = [(w, ones, zeros) for w in weights[:-1]], (weights[-1], zeros[:10])
    state = jax.tree.map(jnp.array, (parameters, [(zeros, ones)] * 3))

    def log(step, train_loss):
        accuracy, loss, inputs = evaluate(state, *test_set)
        percentiles = np.sort(np.asarray(inputs))[:, [1500, 5000, 8500]]  # many times quicker than XLA's sort
        print(step, float(accuracy), float(loss), float(train_loss), percentiles.tolist())

    # The rows at steps 50, 100 and 200 are left out, since each length of scan would be compiled anew.
    log(0, 0)
    for done in range(0, steps, STRETCH):
        if done % 1000 == 0:
            epoch = random.permutation(60_000).astype(np.int32).reshape(-1, STRETCH, BATCH)
        state, train_loss = train(state, *train_set, epoch[done // STRETCH % 2])
        log(done + STRETCH, train_loss)


if __name__ == "__main__":
    main(int(sys.argv[1]))
