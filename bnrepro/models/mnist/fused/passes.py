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
    first: ndarray  # [pixel, unit]
    later: ndarray  # [layer, input, output]; the last gives the logits
    vectors: ndarray  # [layer, units.GAMMA and so on, unit]
    output_bias: ndarray
    classes: int
    bn: bool
    nonlinearity: int  # its place in units.NONLINEARITIES


class Scratch(NamedTuple):
    z: ndarray  # [layer, example, unit]: W u; the logits and their gradient come last
    h: ndarray  # the nonlinearities' outputs
    u: ndarray  # [example, unit]: one layer's inputs to them
    g: ndarray  # the gradient to z. Two layers' room is enough, and stays in the cache
    transposed: ndarray
    turned: ndarray  # the last four columns of a product, and of an update, as rows
    room: first_layer.Room  # for the first layer, in training
    before: ndarray  # for the first layer, in an evaluation


class Results(NamedTuple):
    losses: ndarray  # of each step. To evaluate instead of training, leave it empty
    logits: ndarray  # [class, example], from an evaluation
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
    z, h, depth, hidden = scratch.z, scratch.h, len(net.later), intp(UNITS)
    training, unwatched = len(results.losses) > 0, depth - len(results.inputs)
    for first in range(0, len(images.labels), batch_size):
        bits, labels = images.bits[first : first + batch_size], images.labels[first : first + batch_size]
        m, step = len(labels), first // batch_size if training else 0

        if training:
            first_layer.multiply(z[0], net.first, bits, scratch.room)
        else:
            first_layer.look_up(z[0], scratch.before, images.starts[first : first + m + 1], images.edges)
        for layer in range(depth):
            vectors, u = net.vectors[layer], scratch.u[: m if layer >= unwatched else 0]
            for unit in range(hidden):
                vectors[units.NOISE_SCALE, unit] = noise[step, layer, 0, unit] if len(noise) else 1
                vectors[units.NOISE_SHIFT, unit] = noise[step, layer, 1, unit] if len(noise) else 0
            if net.bn:
                units.take_statistics(z[layer], vectors, m, training)
            units.activate(h[layer], u, z[layer], vectors, m, net.nonlinearity)
            if len(u):
                units.copy_columns(results.inputs[layer - unwatched], first, u)
            if len(keep):
                units.drop(h[layer], keep[step, layer])
            outputs = net.classes if layer == depth - 1 else hidden
            products.multiply(z[layer + 1], h[layer], net.later[layer], m, hidden, outputs, scratch.turned)
        if not training:
            units.copy_columns(results.logits, first, z[depth, :m])
            continue

        above, outputs = z[depth], net.classes
        results.losses[step] = units.back_through_loss(above, net.output_bias, labels, outputs, lr)
        for layer in range(depth - 1, -1, -1):
            g, weight = scratch.g[layer % len(scratch.g)], net.later[layer]
            transposing.transpose(scratch.transposed, weight, hidden, outputs)
            products.descend(weight, h[layer], above, m, outputs, lr, scratch.turned)
            products.multiply(g, above, scratch.transposed, m, outputs, hidden, scratch.turned)
            if len(keep):
                units.drop(g, keep[step, layer])
            units.back_through_units(
                g, h[layer], z[layer], net.vectors[layer], m, net.bn, net.nonlinearity, survival, lr
            )
            above, outputs = g, hidden
        first_layer.descend(net.first, above, bits, scratch.room, lr)
