"""The fastest peer of `train-lstm`, with the same steps and evaluations. Its one argument is none or batch."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from bnrepro.data.digits.loading import load_digits
from tests.benchmarks.jax_optimizers import first_moments, update

STEPS = 1000
STRETCH = 50
ROWS_AT = (0, 50, 100, 200, 250, 500, 750, 1000)
BATCH = 60
UNITS = 64
SIDE = 28
BLANK_ROWS = 4
EVALUATED_TOGETHER = 500
RATE = 0.002
EPS = 1e-5
MOMENTUM = 0.1
FEATURES = {"input": 4 * UNITS, "hidden": 4 * UNITS, "cell": UNITS} if sys.argv[1] == "batch" else {}


def read(parameters, moving, rows, memory, first_time_step, training):
    """The hidden state and the cell after rows [time step, example, pixel], and the new moving averages."""
    time_steps = np.minimum(first_time_step + np.arange(len(rows)), SIDE - 1)

    def read_row(memory, row_and_moving):
        row, moving = row_and_moving
        hidden, cell = memory
        updated = {}

        def normalized(x, name):
            if not FEATURES:
                return x
            mean, var = moving[name]
            if training:
                unbiased = x.var(0) * BATCH / (BATCH - 1)
                updated[name] = (mean + MOMENTUM * (x.mean(0) - mean), var + MOMENTUM * (unbiased - var))
                mean, var = x.mean(0), x.var(0)
            return (x - mean) * (parameters[f"{name} gamma"] * jax.lax.rsqrt(var + EPS))

        gates = normalized(row @ parameters["input"], "input") + normalized(hidden @ parameters["hidden"], "hidden")
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates + parameters["bias"], 4, axis=1)
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(normalized(cell, "cell") + parameters.get("beta", 0))
        return (hidden, cell), updated

    return jax.lax.scan(read_row, memory, (rows, jax.tree.map(lambda values: values[time_steps], moving)))


def logits_of(parameters, memory):
    return memory[0] @ parameters["classifier"] + parameters["classifier bias"]


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(1).mean()


def as_rows(images):
    return images.astype(jnp.float32).reshape(-1, SIDE, SIDE).transpose(1, 0, 2)


@jax.jit(donate_argnums=0)
def train(state, images, labels, batches, first_hidden_states):
    def take_step(state, members_and_hidden):
        parameters, moving, moments, step = state
        members, hidden = members_and_hidden

        def loss(parameters):
            memory = (hidden, jnp.zeros_like(hidden))
            memory, updated = read(parameters, moving, as_rows(images[members]), memory, 0, training=True)
            return cross_entropy(logits_of(parameters, memory), labels[members]), updated

        (value, updated), gradients = jax.value_and_grad(loss, has_aux=True)(parameters)
        parameters, moments = update("adam", RATE, parameters, gradients, moments, step)
        return (parameters, updated, moments, step + 1), value

    state, losses = jax.lax.scan(take_step, state, (batches, first_hidden_states))
    return state, losses.mean()


@jax.jit
def evaluate(parameters, moving, images, labels):
    def go_on(rows, memory, time_step):
        return read(parameters, moving, rows, memory, time_step, training=False)[0]

    def of_batch(batch):
        empty = (jnp.zeros((len(batch), UNITS)),) * 2
        blank = jnp.zeros((BLANK_ROWS, len(batch), SIDE))
        plain = go_on(as_rows(batch), empty, 0)
        shifted = go_on(as_rows(batch), go_on(blank, empty, 0), BLANK_ROWS)
        longer = go_on(blank, plain, SIDE)
        return [logits_of(parameters, memory) for memory in (plain, shifted, longer)]

    tests = [logits.reshape(-1, 10) for logits in jax.lax.map(of_batch, images.reshape(-1, EVALUATED_TOGETHER, 784))]
    return [(logits.argmax(1) == labels).mean() for logits in tests], cross_entropy(tests[0], labels)


def first_state(random):
    shapes = {"input": (SIDE, 4 * UNITS), "hidden": (UNITS, 4 * UNITS), "classifier": (UNITS, 10)}
    parameters = {name: random.uniform(-1, 1, shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    parameters |= {"bias": np.zeros(4 * UNITS), "classifier bias": np.zeros(10)}
    parameters |= {f"{name} gamma": np.full(features, 0.1) for name, features in FEATURES.items()}
    if FEATURES:
        parameters["beta"] = np.zeros(UNITS)
    moving = {name: (np.zeros((SIDE, features)), np.ones((SIDE, features))) for name, features in FEATURES.items()}
    return jax.device_put((parameters, moving, first_moments("adam", parameters), np.int32(0)))


def main():
    digits = load_digits()
    random = np.random.default_rng(0)
    train_set = jax.device_put((digits.train.unpacked(), digits.train.labels.astype(np.int32)))
    test_set = jax.device_put((digits.test.unpacked(), digits.test.labels.astype(np.int32)))
    epoch = random.permutation(60_000).astype(np.int32).reshape(STEPS, BATCH)
    state = first_state(random)
    for done in range(0, STEPS + 1, STRETCH):
        if done in ROWS_AT:
            print(done, *jax.tree.leaves(evaluate(*state[:2], *test_set)))
        if done < STEPS:
            hidden = 0.1 * random.standard_normal((STRETCH, BATCH, UNITS), np.float32)
            state, _ = train(state, *train_set, epoch[done : done + STRETCH], hidden)


main()
