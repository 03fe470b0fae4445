"""Lay the network and the images out for the kernels."""

import numpy as np

from bnrepro.data.digits.images import BinaryImages
from bnrepro.models.mnist.draws import Perturbations
from bnrepro.models.mnist.fused import UNITS, first_layer, passes, units
from bnrepro.models.mnist.fused.products import ROWS, WIDTH
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.simd.jit import aligned_zeros
from bnrepro.models.trainer import State

_EVALUATED_TOGETHER = 120
_OFF = np.zeros((0, 0, 0, 0), np.float32)  # for a perturbation that is not in use

# The rows of a hidden layer's vectors that a checkpoint holds, by the end of their names there.
_ROWS_WITHOUT_BN = {".bias": units.SHIFT}
_ROWS_WITH_BN = {
    "_bn.gamma": units.GAMMA,
    "_bn.beta": units.SHIFT,
    "_bn.running_mean": units.RUNNING_MEAN,
    "_bn.running_var": units.RUNNING_VAR,
}


class FusedMnistEngine:
    """An `Engine`, as trainer.py describes it, around the kernel `passes.run`."""

    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings = settings
        self.train_images = train
        classes = len(state[f"linear{settings.depth + 1}.bias"])
        self.net = _allocate_network(settings, train.pixels, classes)
        own_state = self.state()
        for name, values in state.items():
            own_state[name][...] = values

        rows = max(settings.batch_size + ROWS, _EVALUATED_TOGETHER)  # products round a batch up to a whole tile
        self.scratch = _allocate_scratch(settings.depth, rows, train)
        self.scratch_keeping_gradients = self.scratch._replace(d_z=aligned_zeros(settings.depth, rows, WIDTH))
        self.test_images = _with_edges(test)
        self.logits = np.empty((classes, len(test)), np.float32)

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        return self._train(self.scratch, batches, perturbations, inputs, float(self.settings.lr))

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        scratch = self.scratch_keeping_gradients
        self._train(scratch, batch[None], perturbations, inputs, lr=0.0)
        pixels = self.train_images[batch].unpacked().astype(float)
        h = scratch.h[:, : len(batch), :UNITS].astype(float)
        d_z = scratch.d_z[:, : len(batch), :UNITS].astype(float)
        squared_norms = []
        for layer, x in enumerate([pixels, *h[:-1]]):
            # Not @ or linalg.norm: BLAS would start a thread on every core, and those stall the runs beside this one.
            gradient = np.einsum("bi,bo->io", x, d_z[layer])
            squared_norms.append(np.square(gradient).sum())
        return np.sqrt(squared_norms)

    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        noise_of_one_step = _OFF if noise is None else noise[None]
        np.cumsum(self.net.first_weight, axis=0, out=self.scratch.sums_before[1:])
        results = passes.Results(losses=np.empty(0, np.float32), logits=self.logits, inputs=inputs)
        passes.run(
            results,
            self.net,
            self.scratch,
            self.test_images,
            batch_size=_EVALUATED_TOGETHER,
            noise=noise_of_one_step,
            keep=_OFF,
            survival=1.0,
            lr=0.0,
        )
        return self.logits + self.net.output_bias[: self.net.classes, None]

    def _train(
        self, scratch: passes.Scratch, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray, lr: float
    ) -> np.ndarray:
        """Take a step at this rate for each row of `batches`, and return the losses."""
        steps, batch_size = batches.shape
        noise = _OFF if perturbations.noise is None else perturbations.noise
        keep = _OFF if perturbations.keep is None else perturbations.keep
        survival = 1.0 - self.settings.dropout
        # Inputs of another layout would have the kernel compiled anew.
        contiguous_inputs = np.ascontiguousarray(inputs)
        results = passes.Results(losses=np.empty(steps, np.float32), logits=self.logits, inputs=contiguous_inputs)
        # Gathered in one go, the images' trips from memory overlap.
        examples = batches.ravel()
        images = first_layer.Images(self.train_images.bits.take(examples, axis=0), self.train_images.labels[examples])
        passes.run(results, self.net, scratch, images, batch_size, noise, keep, survival, lr)
        if contiguous_inputs is not inputs:
            inputs[...] = contiguous_inputs
        return results.losses

    def state(self) -> State:
        net = self.net
        depth = self.settings.depth
        state = {f"linear{depth + 1}.bias": net.output_bias[: net.classes]}
        weights = [net.first_weight, *net.later_weights[:, :UNITS]]
        for layer, weight in enumerate(weights, start=1):
            outputs = UNITS if layer <= depth else net.classes
            state[f"linear{layer}.weight"] = weight[:, :outputs].T  # torch has [output, input]
        rows = _ROWS_WITH_BN if net.bn else _ROWS_WITHOUT_BN
        for layer, vectors in enumerate(net.vectors, start=1):
            for ending, row in rows.items():
                state[f"linear{layer}{ending}"] = vectors[row, :UNITS]
        return state


def _allocate_network(settings: MnistSettings, pixels: int, classes: int) -> passes.Network:
    """Return a network whose weights are zero, and whose BN changes nothing yet."""
    net = passes.Network(
        first_weight=aligned_zeros(pixels, WIDTH),
        later_weights=aligned_zeros(settings.depth, WIDTH, WIDTH),
        vectors=aligned_zeros(settings.depth, units.VECTORS, WIDTH),
        output_bias=aligned_zeros(WIDTH),
        classes=classes,
        bn=settings.bn,
        nonlinearity=units.NONLINEARITIES.index(settings.activation),
    )
    net.vectors[:, (units.GAMMA, units.RUNNING_VAR, units.INVERSE_STD)] = 1
    net.output_bias[classes:] = -np.inf  # so that the softmax gives the padding no probability
    return net


def _allocate_scratch(depth: int, rows: int, images: BinaryImages) -> passes.Scratch:
    """Return working memory for batches of up to `rows` such images."""
    bytes_an_image = images.bits.shape[1]
    by_pixel = first_layer.BatchByPixel(
        columns=np.zeros((bytes_an_image, first_layer.EXAMPLES_A_WORD), np.uint8),
        lit=np.zeros(images.pixels + 1, np.uint64),
    )
    return passes.Scratch(
        z=aligned_zeros(depth + 1, rows, WIDTH),
        h=aligned_zeros(depth, rows, WIDTH),
        u=aligned_zeros(rows, WIDTH),
        d_z=aligned_zeros(2, rows, WIDTH),
        transposed=aligned_zeros(WIDTH, WIDTH),
        last_four=aligned_zeros(2, ROWS, WIDTH),
        by_pixel=by_pixel,
        sums_before=aligned_zeros(images.pixels + 1, WIDTH),
    )


def _with_edges(images: BinaryImages) -> first_layer.Images:
    """Return the images with their edges: the pixels at which a run of lit pixels starts or stops."""
    bits = np.pad(images.bits, ((0, 0), (0, 1)))  # a run may stop one pixel past the end
    is_edge = bits ^ (bits >> 1)  # each pixel against the one before it in its byte
    is_edge[:, 1:] ^= bits[:, :-1] << 7  # a byte's first pixel against the last of the byte before
    edges_an_image = np.bitwise_count(is_edge).sum(axis=1, dtype=np.int64)
    starts = np.concatenate([[0], edges_an_image.cumsum()])
    edges = np.empty(starts[-1] + 1, np.uint16)
    first_layer.list_set_bits(edges, is_edge)
    return first_layer.Images(images.bits.copy(), images.labels.copy(), starts, edges)
