"""Lay the network and the images out for the kernels."""

import numpy as np

from bnrepro.data.mnist import BinaryImages
from bnrepro.mnist.draws import Perturbations
from bnrepro.mnist.fused import passes, units
from bnrepro.mnist.fused.products import ROWS, WIDTH
from bnrepro.runs.checkpoint import State
from bnrepro.settings.mnist import HIDDEN_LAYERS, HIDDEN_UNITS, MnistSettings
from bnrepro.simd.jit import aligned_zeros

_OFF = np.zeros((0, 0, 0, 0), np.float32)  # for a perturbation that is not in use
_SUMMED_TOGETHER = 64  # examples in the first layer's update; their gradients fit the first-level cache


class FusedEngine:
    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings = settings
        classes = len(state[f"linear{HIDDEN_LAYERS + 1}.bias"])
        self.net = passes.Network(
            first=aligned_zeros(train.pixels, WIDTH),
            later=aligned_zeros(HIDDEN_LAYERS, HIDDEN_UNITS, WIDTH),
            vectors=aligned_zeros(HIDDEN_LAYERS, units.VECTORS, WIDTH),
            output_bias=aligned_zeros(WIDTH),
            classes=classes,
            bn=settings.bn,
        )
        self.net.vectors[:, units.GAMMA] = 1
        self.net.output_bias[classes:] = -np.inf
        for name, values in self.state().items():
            values[...] = state[name]

        rows = max(settings.batch_size + ROWS, passes.EVALUATED_TOGETHER)
        self.scratch = passes.Scratch(
            z=aligned_zeros(HIDDEN_LAYERS + 1, rows, WIDTH),
            h=aligned_zeros(HIDDEN_LAYERS, rows, WIDTH),
            u=aligned_zeros(HIDDEN_LAYERS, passes.EVALUATED_TOGETHER, WIDTH),
            g=aligned_zeros(2, rows, WIDTH),
            transposed=aligned_zeros(HIDDEN_UNITS, WIDTH),
            counts=np.zeros(train.pixels, np.uint8),
            lit_in=np.zeros((train.pixels, _SUMMED_TOGETHER), np.uint16),
        )
        self.train, self.test = _sparse(train), _sparse(test)
        self.logits = np.empty((classes, len(test)), np.float32)
        self.inputs = np.empty((HIDDEN_LAYERS, HIDDEN_UNITS, len(test)), np.float32)

    def train_on(self, batches: np.ndarray, perturbations: Perturbations) -> np.ndarray:
        noise, keep = (_OFF if each is None else each for each in perturbations)
        losses = np.empty(len(batches), np.float32)
        survival, lr = 1.0 - self.settings.dropout, float(self.settings.lr)
        passes.train(losses, self.net, self.scratch, self.train, batches, noise, keep, survival, lr)
        return losses

    def evaluate(self, layers: range, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        inputs, everyone = self.inputs[layers.start :], np.arange(len(self.test.labels))
        one_step = _OFF if noise is None else noise[None]
        passes.evaluate(self.logits, inputs, self.net, self.scratch, self.test, everyone, one_step, _OFF)
        return self.logits, inputs

    def state(self) -> State:
        net = self.net
        state = {f"linear{HIDDEN_LAYERS + 1}.bias": net.output_bias[: net.classes]}
        for layer, weight in enumerate([net.first, *net.later], start=1):
            state[f"linear{layer}.weight"] = weight[:, : HIDDEN_UNITS if layer <= HIDDEN_LAYERS else net.classes].T
        rows = {".bias": units.SHIFT}
        if net.bn:
            rows = {
                "_bn.gamma": units.GAMMA,
                "_bn.beta": units.SHIFT,
                "_bn.running_mean": units.RUNNING_MEAN,
                "_bn.running_var": units.RUNNING_VAR,
            }
        for layer, vectors in enumerate(net.vectors, start=1):
            state |= {f"linear{layer}{name}": vectors[row, :HIDDEN_UNITS] for name, row in rows.items()}
        return state


def _sparse(images: BinaryImages) -> passes.Images:
    starts = np.concatenate([[0], np.bitwise_count(images.bits).sum(axis=1, dtype=np.int64).cumsum()])
    lit = np.empty(starts[-1] + 1, np.uint16)
    passes.list_lit_pixels(lit, images.bits)
    return passes.Images(starts, lit, images.labels.copy())
