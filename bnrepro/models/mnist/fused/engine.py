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


class FusedMnistEngine:
    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings, self.train_images, depth = settings, train, settings.depth
        classes = len(state[f"linear{depth + 1}.bias"])
        self.net = passes.Network(
            first=aligned_zeros(train.pixels, WIDTH),
            later=aligned_zeros(depth, WIDTH, WIDTH),
            vectors=aligned_zeros(depth, units.VECTORS, WIDTH),
            output_bias=aligned_zeros(WIDTH),
            classes=classes,
            bn=settings.bn,
            nonlinearity=units.NONLINEARITIES.index(settings.activation),
        )
        self.net.vectors[:, (units.GAMMA, units.RUNNING_VAR, units.INVERSE_STD)] = 1
        self.net.output_bias[classes:] = -np.inf
        own = self.state()
        for name, values in state.items():
            own[name][...] = values

        rows = max(settings.batch_size + ROWS, _EVALUATED_TOGETHER)
        self.scratch = passes.Scratch(
            z=aligned_zeros(depth + 1, rows, WIDTH),
            h=aligned_zeros(depth, rows, WIDTH),
            u=aligned_zeros(rows, WIDTH),
            g=aligned_zeros(2, rows, WIDTH),
            transposed=aligned_zeros(WIDTH, WIDTH),
            turned=aligned_zeros(2, ROWS, WIDTH),
            room=first_layer.Room(
                np.zeros((train.bits.shape[1], first_layer.TOGETHER), np.uint8), np.zeros(train.pixels + 1, np.uint64)
            ),
            before=aligned_zeros(train.pixels + 1, WIDTH),
        )
        self.keeping_gradients = self.scratch._replace(g=aligned_zeros(depth, rows, WIDTH))
        self.test = _with_edges(test)
        self.logits = np.empty((classes, len(test)), np.float32)

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        return self._train(self.scratch, batches, perturbations, inputs, float(self.settings.lr))

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        scratch = self.keeping_gradients
        self._train(scratch, batch[None], perturbations, inputs, lr=0.0)
        h, g = (each[:, : len(batch), :UNITS].astype(float) for each in (scratch.h, scratch.g))
        below = [self.train_images[batch].unpacked().astype(float), *h[:-1]]
        # Not @ or linalg.norm: BLAS would start a thread on every core, and those stall the runs beside this one.
        gradients = (np.einsum("bi,bo->io", x, d_z) for x, d_z in zip(below, g, strict=True))
        return np.sqrt([np.square(gradient).sum() for gradient in gradients])

    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        one_step = _OFF if noise is None else noise[None]
        np.cumsum(self.net.first, axis=0, out=self.scratch.before[1:])
        results = passes.Results(np.empty(0, np.float32), self.logits, inputs)
        passes.run(results, self.net, self.scratch, self.test, _EVALUATED_TOGETHER, one_step, _OFF, 1.0, 0.0)
        return self.logits + self.net.output_bias[: self.net.classes, None]

    def _train(
        self, scratch: passes.Scratch, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray, lr: float
    ) -> np.ndarray:
        noise, keep = (_OFF if each is None else each for each in perturbations)
        # Inputs of another layout would have the kernel compiled anew.
        results = passes.Results(np.empty(len(batches), np.float32), self.logits, np.ascontiguousarray(inputs))
        examples, m, survival = batches.ravel(), batches.shape[1], 1.0 - self.settings.dropout
        # Gathered in one go, the images' trips from memory overlap.
        bits, labels = self.train_images.bits.take(examples, axis=0), self.train_images.labels[examples]
        passes.run(results, self.net, scratch, first_layer.Images(bits, labels), m, noise, keep, survival, lr)
        if results.inputs is not inputs:
            inputs[...] = results.inputs
        return results.losses

    def state(self) -> State:
        net, depth = self.net, self.settings.depth
        state = {f"linear{depth + 1}.bias": net.output_bias[: net.classes]}
        for layer, weight in enumerate([net.first, *net.later[:, :UNITS]], start=1):
            state[f"linear{layer}.weight"] = weight[:, : UNITS if layer <= depth else net.classes].T
        rows = {".bias": units.SHIFT}
        if net.bn:
            rows = {
                "_bn.gamma": units.GAMMA,
                "_bn.beta": units.SHIFT,
                "_bn.running_mean": units.RUNNING_MEAN,
                "_bn.running_var": units.RUNNING_VAR,
            }
        for layer, vectors in enumerate(net.vectors, start=1):
            state |= {f"linear{layer}{name}": vectors[row, :UNITS] for name, row in rows.items()}
        return state


def _with_edges(images: BinaryImages) -> first_layer.Images:
    bits = np.pad(images.bits, ((0, 0), (0, 1)))  # a run may stop one pixel past the end
    changes = bits ^ (bits >> 1)
    changes[:, 1:] ^= bits[:, :-1] << 7
    starts = np.concatenate([[0], np.bitwise_count(changes).sum(axis=1, dtype=np.int64).cumsum()])
    edges = np.empty(starts[-1] + 1, np.uint16)
    first_layer.list_set_bits(edges, changes)
    return first_layer.Images(images.bits.copy(), images.labels.copy(), starts, edges)
