"""The kernel that Python calls, for a stretch of training steps or an evaluation.

A hidden layer is a linear product, then perhaps a bias, and then perhaps a norm. The nonlinearity follows one of those.

It is one function because a subroutine is optimised again in every kernel that calls it, and users wait for that.
"""

from typing import NamedTuple

from numpy import ndarray

from bnrepro.models.mnist.fused import first_layer, normalizing, optimizing, products, units
from bnrepro.models.mnist.fused.first_layer import Images
from bnrepro.models.simd import transposing
from bnrepro.models.simd.jit import kernel
from bnrepro.models.simd.pipeline import optimised_once


class Parameters(NamedTuple):
    """All that learns, or its gradient or a moment of that. Every axis of units is padded with zeros."""

    matrix: ndarray  # [row, unit], of which the others are parts
    first_weight: ndarray  # [pixel, unit]
    later_weights: ndarray  # [layer, input, output]; the last gives the logits
    bias: ndarray  # [layer, unit]; the last is the logits'
    gamma: ndarray  # [layer, unit]
    beta: ndarray


class Network(NamedTuple):
    """The network's shape and its state."""

    parameters: Parameters
    vectors: ndarray  # [layer, normalizing.RUNNING_MEAN and so on, unit]
    norm: normalizing.Norm
    width: int
    classes: int
    has_bias: bool
    has_norm: bool
    has_affine: bool
    after_bias: int  # the nonlinearity there, by its place in units.NONLINEARITIES
    after_norm: int


class Scratch(NamedTuple):
    """Working memory for one batch, since a kernel allocates nothing. The first three may share it."""

    z: ndarray  # [layer, example, unit]: the products, then biased in place. The logits, then their gradient, come last
    x_hat: ndarray
    h: ndarray
    u: ndarray  # [example, unit]: one layer's inputs to the nonlinearity
    d_z: ndarray  # [2, example, unit]: the gradients to z, of a layer and of the one above
    d_affine: ndarray  # [(scale, shift), unit]
    statistics: ndarray  # [layer, slice, row, column]
    turned: ndarray  # [2, unit, example], for a norm over units
    transposed: ndarray  # [output, input]: one layer's weights, for the backward pass
    last_four: ndarray  # the last four columns of a product, and of an update, as rows
    ones: ndarray  # [unit]
    is_class: ndarray
    by_pixel: first_layer.BatchByPixel  # for the first layer, in training
    sums_before: ndarray  # for the first layer, in an evaluation


class Schedule(NamedTuple):
    """What changes from step to step. An array that is not in use is empty."""

    noise: ndarray  # as in `draws.Perturbations`
    keep: ndarray
    survival: float  # 1 less dropout's share
    renorm_limits: ndarray  # [step, (r_max, d_max)]
    updates: ndarray  # [step, (rate, eps)], for the optimizer


class Results(NamedTuple):
    """The arrays that `run` fills."""

    losses: ndarray  # of each step. To evaluate instead of training, leave it empty
    logits: ndarray  # [class, example], from an evaluation, without the output bias
    inputs: ndarray  # [layer, unit, example]: to the nonlinearity, in as many of the last layers as it has


@optimised_once
@kernel
def run(
    results: Results,
    net: Network,
    scratch: Scratch,
    images: Images,
    batch_size: int,
    schedule: Schedule,
    optimizer: optimizing.Optimizer,
    target: Parameters,
    lr: float,
) -> None:
    """Take a step on each batch of `images`, or evaluate them if `results` has no room for losses.

    The backward pass does target -= lr * gradient. For plain SGD the target is the parameters. For any other
    optimizer it is that one's gradients, and lr is -1.
    """
    parameters = net.parameters
    width = net.width
    depth = len(parameters.later_weights)
    training = len(results.losses) > 0
    first_recorded_layer = depth - len(results.inputs)
    for first in range(0, len(images.labels), batch_size):
        bits = images.bits[first : first + batch_size]
        labels = images.labels[first : first + batch_size]
        m = len(labels)
        step = first // batch_size if training else 0
        r_max = schedule.renorm_limits[step, 0]
        d_max = schedule.renorm_limits[step, 1]

        # The forward pass.
        if training:
            first_layer.multiply(scratch.z[0], parameters.first_weight, bits, scratch.by_pixel)
        else:
            first_layer.look_up(scratch.z[0], scratch.sums_before, images.starts[first : first + m + 1], images.edges)
        for layer in range(depth):
            z = scratch.z[layer, :m]
            x_hat = scratch.x_hat[layer, :m]
            h = scratch.h[layer, :m]
            vectors = net.vectors[layer]
            recorded_examples = m if layer >= first_recorded_layer else 0
            u = scratch.u[:recorded_examples]
            if net.has_bias:
                units.activate(z, u, z, units.Activation(scratch.ones, parameters.bias[layer], net.after_bias, width))
            if net.has_norm:
                statistics = scratch.statistics[layer]
                normalizing.forward(x_hat, z, statistics, vectors, scratch.turned, net.norm, training, r_max, d_max)
                for unit in range(schedule.noise.shape[3]):
                    vectors[normalizing.NOISE_SCALE, unit] = schedule.noise[step, layer, 0, unit]
                    vectors[normalizing.NOISE_SHIFT, unit] = schedule.noise[step, layer, 1, unit]
                normalizing.fold_affine(vectors, parameters.gamma[layer], parameters.beta[layer], width)
                affine = units.Activation(vectors[normalizing.SCALE], vectors[normalizing.SHIFT], net.after_norm, width)
                units.activate(h, u, x_hat, affine)
            if len(u):
                units.copy_columns(results.inputs[layer - first_recorded_layer], first, u)
            if len(schedule.keep):
                units.drop(h, schedule.keep[step, layer])
            outputs = net.classes if layer == depth - 1 else width
            weight = parameters.later_weights[layer]
            products.multiply(scratch.z[layer + 1], h, weight, (m, width, outputs), scratch.last_four)
        if not training:
            units.copy_columns(results.logits, first, scratch.z[depth, :m])
            continue

        # The backward pass.
        d_above = scratch.z[depth]  # the logits, until the loss turns them into their gradient
        d_bias = scratch.d_affine[1]
        outputs = net.classes
        output_bias = parameters.bias[depth]
        results.losses[step] = units.back_through_loss(d_above, d_bias, output_bias, scratch.is_class, labels)
        units.descend(target.bias[depth], d_bias, outputs, lr)
        for layer in range(depth - 1, -1, -1):
            z = scratch.z[layer, :m]
            x_hat = scratch.x_hat[layer, :m]
            h = scratch.h[layer, :m]
            vectors = net.vectors[layer]
            gradient = scratch.d_z[layer % 2]  # to h at first, and in the end to z
            weight = parameters.later_weights[layer]
            transposing.transpose(scratch.transposed, weight, width, outputs)  # as it is before its update
            products.descend(target.later_weights[layer], h, d_above, (width, m, outputs), lr, scratch.last_four)
            products.multiply(gradient, d_above, scratch.transposed, (m, outputs, width), scratch.last_four)
            if len(schedule.keep):
                units.drop(gradient, schedule.keep[step, layer])
            survival = schedule.survival
            if net.has_norm:
                affine = units.Activation(vectors[normalizing.SCALE], vectors[normalizing.SHIFT], net.after_norm, width)
                units.back_through_activation(gradient, scratch.d_affine, h, x_hat, affine, survival)
                if net.has_affine:
                    gamma = target.gamma[layer]
                    normalizing.descend_affine(gamma, target.beta[layer], scratch.d_affine, vectors, width, lr)
                normalizing.backward(gradient, x_hat, scratch.statistics[layer], scratch.turned, net.norm)
                survival = 1.0  # dropout scaled only the norm's output
            if net.has_bias:
                biasing = units.Activation(scratch.ones, parameters.bias[layer], net.after_bias, width)
                units.back_through_activation(gradient, scratch.d_affine, z, z, biasing, survival)
                units.descend(target.bias[layer], d_bias, width, lr)
            d_above = gradient
            outputs = width
        is_adaptive = optimizer.rule.second.gain > 0
        first_layer.descend(target.first_weight, d_above, bits, scratch.by_pixel, lr, is_adaptive)
        if len(schedule.updates):
            optimizing.update(parameters.matrix, optimizer, schedule.updates[step, 0], schedule.updates[step, 1])
