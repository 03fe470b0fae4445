"""What both engines share: the order of the batches, and the measurements."""

import logging
import math
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import numpy as np

from bnrepro.data.digits.images import BinaryImages, Digits
from bnrepro.data.order import BatchOrder, FewClassesOrder
from bnrepro.data.splitting import report_copies
from bnrepro.errors import BadInput
from bnrepro.models.mnist.draws import Perturbations, initial_state, noise_at, perturbations
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms import NORM_TITLES
from bnrepro.models.simd import why_kernels_fail
from bnrepro.models.trainer import (
    PERCENTILE_COLUMNS,
    PERCENTILES,
    QUANTILE_PERCENTS,
    DataRecord,
    Measurement,
    State,
    latest_row,
    percentiles_of,
)
from bnrepro.settings import spell_flags

log = logging.getLogger(__name__)

# Past these inputs, a nonlinearity has under a tenth of its largest slope.
_STEEP_BETWEEN = {"sigmoid": (-3.637, 3.637), "tanh": (-1.818, 1.818), "relu": (0, math.inf)}


class Spread(NamedTuple):
    percentiles: np.ndarray  # [logged layer, unit, percentile]
    quantiles: np.ndarray  # finer, of one unit


class Engine(Protocol):
    """`inputs` is [layer, unit, example], to be filled with the nonlinearity's input in as many of the last layers."""

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        """Take a step for each row of example numbers, and return the losses."""

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        """Of each hidden layer's weights, on a training batch. It may disturb the state."""

    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        """In inference mode, the logits [class, image]."""

    def state(self) -> State:
        """The engine's own arrays, not copies."""


def choose_images(settings: MnistSettings, digits: Digits) -> tuple[BinaryImages, BinaryImages]:
    """The images to train on, and those to evaluate on."""
    digits = digits.ordered_for(settings.train_size, settings.holdout)
    available = len(digits.train) - settings.holdout
    if available < max(settings.train_size, 1):
        raise BadInput(
            f"{digits.name} has only {len(digits.train):,} training images. Lower --train-size or --holdout."
        )
    evaluated = digits.train[available:] if settings.holdout else digits.test
    return digits.train[: settings.train_size or available], evaluated


def batch_order(settings: MnistSettings, train: BinaryImages) -> BatchOrder | FewClassesOrder:
    if settings.classes_per_batch:
        return FewClassesOrder(train.labels, settings.batch_size, settings.classes_per_batch, settings.seed)
    return BatchOrder(len(train), settings.batch_size, settings.seed)


class MnistTrainer:
    @staticmethod
    def check(settings: MnistSettings, digits: Digits) -> DataRecord:
        """Refuse what training would refuse, without training."""
        train, evaluated = choose_images(settings, digits)
        batch_order(settings, train)
        if (unseen := np.setdiff1d(evaluated.labels, train.labels)).size:
            log.warning("So few images of %s are trained on that the class %s has none.", digits.name, unseen[0])
        if settings.holdout and digits.folder:
            report_copies(train.contents(), evaluated.contents(), digits.folder)
        if settings.norm not in NORM_TITLES:
            from bnrepro.models.torch_training import check_norm

            check_norm(settings, (settings.batch_size, settings.width))
        return DataRecord.of_digits(
            digits.ordered_for(settings.train_size, settings.holdout), len(train), len(evaluated)
        )

    def __init__(self, settings: MnistSettings, digits: Digits) -> None:
        self.settings, self.held = settings, ExitStack()
        self.step = 0  # as of the latest advance
        self.spread: Spread | None = None  # of the pool, once its row's step is reached
        train, test = choose_images(settings, digits)
        self.labels, self.order = test.labels, batch_order(settings, train)
        beyond = spell_flags(settings.beyond_the_fused_engine)
        fused = settings.engine == "fused" and not beyond
        if settings.engine == "fused" and beyond:
            log.info("The fused engine does not cover %s, so torch trains this run.", " or ".join(beyond))
        if fused and (fault := why_kernels_fail()):
            log.warning("The fused engine's kernels cannot be compiled (%s), so torch trains this run.", fault)
            fused = False
        engine = "fused" if fused else "torch"
        self.execution: dict[str, str | int] = {"device": "cpu", "engine": engine, "precision": "fp32", "threads": 1}
        examples = (
            (30_000 if fused and not settings.dropout else 3_000) * 300 // max(300, settings.depth * settings.width)
        )
        self.stride = max(1, examples // settings.batch_size)

        # The logged layers' inputs: over the evaluated images, or a ring of the latest training batches.
        examples = settings.pooled_batches * settings.batch_size or len(test)
        shape = len(settings.logged_layers), settings.width, examples
        state = initial_state(settings, train.pixels, digits.outputs)
        if fused:
            from bnrepro.models.mnist.fused.engine import FusedMnistEngine
            from bnrepro.models.mnist.fused.percentiles import by_counting
            from bnrepro.models.simd.jit import aligned_zeros

            self.engine: Engine = FusedMnistEngine(settings, state, train, test)
            self.inputs, self.percentiles_of = aligned_zeros(*shape), by_counting
        else:
            from bnrepro.models.mnist.torch_engine import TorchMnistEngine
            from bnrepro.models.torch_training import on_one_thread

            self.held.enter_context(on_one_thread())
            self.engine = TorchMnistEngine(settings, state, train, test)
            self.inputs, self.percentiles_of = np.zeros(shape, np.float32), percentiles_of

    def advance(self, step: int, count: int) -> np.ndarray:
        settings, inputs = self.settings, self.inputs[:0]
        if settings.pooled_batches:
            slot = (step - latest_row(step, settings)) % settings.pooled_batches
            if (room := settings.pooled_batches - slot) < count:
                return np.concatenate([self.advance(step, room), self.advance(step + room, count - room)])
            inputs = self.inputs[..., slot * settings.batch_size : (slot + count) * settings.batch_size]
        self.step, self.spread = step + count, None
        drawn = perturbations(settings, range(step, step + count))
        return self.engine.train_on(step, self.order.batches(step, count), drawn, inputs)

    @np.errstate(all="ignore")  # a diverged network is reported by its loss
    def measure(self, step: int) -> Measurement:
        settings = self.settings
        evaluated_inputs = self.inputs[:0] if settings.pooled_batches else self.inputs
        accuracy, loss = _score(self.engine.evaluate(None, evaluated_inputs), self.labels)
        noisy = {}
        if settings.noise:  # the drift that the noise adds shows only while it is on
            logits = self.engine.evaluate(noise_at(settings, step), evaluated_inputs)
            noisy["noisy_accuracy"], noisy_loss = _score(logits, self.labels)
            if settings.noise_every > 1:  # the network adapts to slow noise, which so is a part of it
                accuracy, loss = noisy["noisy_accuracy"], noisy_loss
        by_layer, quantiles = self._pooled_spread(step) if settings.pooled_batches else self._spread_of(self.inputs)
        percentiles = dict(zip(settings.logged_layers, by_layer, strict=True))
        unit = dict(zip(PERCENTILE_COLUMNS, percentiles[settings.depth][settings.unit].tolist(), strict=True))
        gradients = self._gradients(step) if settings.gradients else None
        finite = all(np.isfinite(values).all() for values in (*percentiles.values(), *self.engine.state().values()))
        return Measurement(accuracy, loss if finite else math.nan, unit | noisy, percentiles, quantiles, gradients)

    @np.errstate(all="ignore")
    def _spread_of(self, inputs: np.ndarray) -> Spread:
        percentiles = np.stack([self.percentiles_of(units, PERCENTILES) for units in inputs])
        return Spread(percentiles, percentiles_of(inputs[-1, self.settings.unit], QUANTILE_PERCENTS))

    def _pooled_spread(self, step: int) -> Spread:
        self.spread = self.spread or self._spread_of(self._pooled_inputs(step))
        return self.spread

    def _pooled_inputs(self, step: int) -> np.ndarray:
        """Since the last row. The first row has no batches behind it, and takes the one ahead."""
        if step == 0:
            return self._look_ahead(0)[0][-len(self.inputs) :]
        return self.inputs[..., : (step - latest_row(step - 1, self.settings)) * self.settings.batch_size]

    def _gradients(self, step: int) -> np.ndarray:
        inputs, norms = self._look_ahead(step)
        low, high = _STEEP_BETWEEN[self.settings.activation]
        return np.stack([norms, ((inputs <= low) | (inputs >= high)).mean(axis=(1, 2))], axis=1)

    def _look_ahead(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Every layer's inputs and gradient norm on the next training batch. The step is not taken."""
        settings = self.settings
        before = {name: values.copy() for name, values in self.engine.state().items()}
        inputs = np.empty((settings.depth, settings.width, settings.batch_size), np.float32)
        drawn = perturbations(settings, range(step, step + 1))
        norms = self.engine.gradient_norms(step, self.order.batches(step, 1)[0], drawn, inputs)
        for name, values in self.engine.state().items():
            values[...] = before[name]
        return inputs, norms

    def state(self) -> State:
        """The pool is large. At a row, after which it starts anew, its percentiles are all that is still needed."""
        if not (self.settings.pooled_batches and self.step):
            return self.engine.state()
        if self.step != latest_row(self.step, self.settings):
            return self.engine.state() | {"pooled_inputs": self._pooled_inputs(self.step)}
        percentiles, quantiles = self._pooled_spread(self.step)
        return self.engine.state() | {"pooled_percentiles": percentiles, "pooled_quantiles": quantiles}

    def restore(self, state: State) -> None:
        for name, values in self.engine.state().items():
            values[...] = state[name]
        if "pooled_inputs" in state:
            self.inputs[..., : state["pooled_inputs"].shape[-1]] = state["pooled_inputs"]
        if "pooled_percentiles" in state:
            self.spread = Spread(state["pooled_percentiles"], state["pooled_quantiles"])

    def close(self) -> None:
        self.held.close()


def _score(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Accuracy and mean cross-entropy."""
    relative = logits - logits.max(axis=0)
    losses = np.log(np.exp(relative).sum(axis=0)) - relative[labels, np.arange(len(labels))]
    return float(np.mean(logits.argmax(axis=0) == labels)), float(losses.mean(dtype=np.float64))
