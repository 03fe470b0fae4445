"""The kernel that Python calls, for a stretch of training steps or an evaluation.

It is one function because a subroutine is optimised again in every kernel that calls it, and users wait for that.
Constants are passed through intp(), or Numba would compile a subroutine again for each value.
"""

from typing import NamedTuple

from numba import intp
from numpy import ndarray

from bnrepro.models.mnist.fused import UNITS, first_layer, products, units
from bnrepro.models.mnist.fused.first_layer import Images
from bnrepro.models.simd import transposing
from bnrepro.models.simd.jit import kernel
from bnrepro.models.simd.pipeline import optimised_once


class Network(NamedTuple):
    """The network's state. Every axis of units is padded to `products.WIDTH`."""

    first_weight: ndarray  # [pixel, unit]
    later_weights: ndarray  # [layer, input, output]; the last gives the logits
    vectors: ndarray  # [layer, units.GAMMA and so on, unit]
    output_bias: ndarray  # [class]
    classes: int
    bn: bool
    nonlinearity: int  # its place in units.NONLINEARITIES


class Scratch(NamedTuple):
    """Working memory for one batch, since a kernel allocates nothing."""

    z: ndarray  # [layer, example, unit]: the linear products. The logits, and then their gradient, come last
    h: ndarray  # [layer, example, unit]: the nonlinearities' outputs
    u: ndarray  # [example, unit]: one layer's inputs to them
    d_z: ndarray  # [layer, example, unit]: the gradient to z. Two layers' room is enough, and stays in the cache
    transposed: ndarray  # [output, input]: one layer's weights, for the backward pass
    last_four: ndarray  # the last four columns of a product, and of an update, as rows
    by_pixel: first_layer.BatchByPixel  # for the first layer, in training
    sums_before: ndarray  # for the first layer, in an evaluation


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
    noise: ndarray,
    keep: ndarray,
    survival: float,
    lr: float,
) -> None:
    """Take a step of SGD on each batch of `images`, or evaluate them if `results` has no room for losses.

    `noise` and `keep` are as in `draws.Perturbations`, but empty when off. `survival` is 1 less dropout's share.
    """
    z = scratch.z
    h = scratch.h
    depth = len(net.later_weights)
    hidden = intp(UNITS)
    training = len(results.losses) > 0
    first_recorded_layer = depth - len(results.inputs)
    for first in range(0, len(images.labels), batch_size):
        bits = images.bits[first : first + batch_size]
        labels = images.labels[first : first + batch_size]
        m = len(labels)
        step = first // batch_size if training else 0

        # The forward pass.
        if training:
            first_layer.multiply(z[0], net.first_weight, bits, scratch.by_pixel)
        else:
            first_layer.look_up(z[0], scratch.sums_before, images.starts[first : first + m + 1], images.edges)
        for layer in range(depth):
            vectors = net.vectors[layer]
            recorded_examples = m if layer >= first_recorded_layer else 0
            u = scratch.u[:recorded_examples]
            for unit in range(hidden):
                vectors[units.NOISE_SCALE, unit] = noise[step, layer, 0, unit] if len(noise) else 1
                vectors[units.NOISE_SHIFT, unit] = noise[step, layer, 1, unit] if len(noise) else 0
            if net.bn:
                units.take_statistics(z[layer], vectors, m, training)
            units.activate(h[layer], u, z[layer], vectors, m, net.nonlinearity)
            if len(u):
                units.copy_columns(results.inputs[layer - first_recorded_layer], first, u)
            if len(keep):
                units.drop(h[layer], keep[step, layer])
            outputs = net.classes if layer == depth - 1 else hidden
            products.multiply(z[layer + 1], h[layer], net.later_weights[layer], m, hidden, outputs, scratch.last_four)
        if not training:
            units.copy_columns(results.logits, first, z[depth, :m])
            continue

        # The backward pass, which updates each layer on its way.
        d_above = z[depth]  # the logits, until the loss turns them into their gradient
        outputs = net.classes
        results.losses[step] = units.back_through_loss(d_above, net.output_bias, labels, outputs, lr)
        for layer in range(depth - 1, -1, -1):
            gradient = scratch.d_z[layer % len(scratch.d_z)]  # to h at first, and then to z
            weight = net.later_weights[layer]
            transposing.transpose(scratch.transposed, weight, hidden, outputs)  # as it is before its update
            products.descend(weight, h[layer], d_above, m, outputs, lr, scratch.last_four)
            products.multiply(gradient, d_above, scratch.transposed, m, outputs, hidden, scratch.last_four)
            if len(keep):
                units.drop(gradient, keep[step, layer])
            units.back_through_units(
                gradient, h[layer], z[layer], net.vectors[layer], m, net.bn, net.nonlinearity, survival, lr
            )
            d_above = gradient
            outputs = hidden
        first_layer.descend(net.first_weight, d_above, bits, scratch.by_pixel, lr)
