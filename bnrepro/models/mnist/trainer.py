"""The trainer of `train-mnist`. It orders the batches and takes the measurements, and an engine does the arithmetic."""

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
from bnrepro.models.mnist.from_data import with_measurements
from bnrepro.models.mnist.settings import HIDDEN_LAYERS, HIDDEN_UNITS, MnistSettings
from bnrepro.models.norms import NORMS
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

log = logging.getLogger(__name__)

# Past these inputs, a nonlinearity has under a tenth of its largest slope.
_STEEP_BETWEEN = {"sigmoid": (-3.637, 3.637), "tanh": (-1.818, 1.818), "relu": (0, math.inf)}


class InputDistribution(NamedTuple):
    """How the nonlinearities' inputs are distributed over the examples, as Figure 1(b, c) shows it."""

    percentiles: np.ndarray  # [logged layer, unit, percentile]
    quantiles: np.ndarray  # finer, of one unit


class Engine(Protocol):
    """The network's weights, and the arithmetic on them.

    `inputs` is a buffer of [layer, unit, example]. The engine fills it with the inputs to the nonlinearity, in as many
    of the last hidden layers as it has room for. So a buffer of no layers records nothing.
    """

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        """Take a step for each row of example numbers in `batches`, and return the losses."""

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        """Return the norm of the gradient to each hidden layer's weights, on one batch. It may disturb the state."""

    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        """Return the logits [class, image] of the evaluated images, in inference mode."""

    def state(self) -> State:
        """Return the engine's own arrays, not copies."""


def choose_images(settings: MnistSettings, digits: Digits) -> tuple[BinaryImages, BinaryImages]:
    """Return the images to train on, and those to evaluate on."""
    digits = digits.ordered_for(settings.train_size, settings.holdout)
    available = len(digits.train) - settings.holdout
    if available < max(settings.train_size, 1):
        raise BadInput(
            f"{digits.name} has only {len(digits.train):,} training images. Lower --train-size or --holdout."
        )
    train_size = settings.train_size if settings.train_size else available
    evaluated = digits.train[available:] if settings.holdout else digits.test
    return digits.train[:train_size], evaluated


def batch_order(settings: MnistSettings, train: BinaryImages) -> BatchOrder | FewClassesOrder:
    """Return the order that says which examples make up each step's batch."""
    if settings.classes_per_batch:
        return FewClassesOrder(train.labels, settings.batch_size, settings.classes_per_batch, settings.seed)
    return BatchOrder(len(train), settings.batch_size, settings.seed)


def _choose_engine(settings: MnistSettings) -> str:
    """Return "fused" or "torch". If the kernels cannot be compiled here, log why."""
    if settings.needs_torch:
        return "torch"
    fault = why_kernels_fail()
    if fault:
        log.warning("The fused engine's kernels cannot be compiled (%s), so torch trains this run.", fault)
        return "torch"
    return "fused"


def _choose_stride(settings: MnistSettings, engine: str) -> int:
    """Return a number of steps that take well under a second."""
    is_quick = engine == "fused" and not settings.dropout
    examples = 30_000 if is_quick else 3_000
    units = settings.depth * settings.width
    papers_units = HIDDEN_LAYERS * HIDDEN_UNITS
    if units > papers_units:
        examples = examples * papers_units // units
    return max(1, examples // settings.batch_size)


class MnistTrainer:
    """The `Trainer` of the MNIST network.

    Each row logs percentiles of the nonlinearities' inputs, which `self.inputs` holds. They are either those of the
    evaluated images, or "the pool": those of the training batches since the last row. The pool is a ring of
    `settings.pooled_batches` batches, in which the latest overwrites the oldest.
    """

    @staticmethod
    def check(settings: MnistSettings, digits: Digits) -> DataRecord:
        """Refuse what training would refuse, without training. Return the record of the data."""
        train, evaluated = choose_images(settings, digits)
        batch_order(settings, train)  # refuses batches that these images cannot fill
        unseen_classes = np.setdiff1d(evaluated.labels, train.labels)
        if unseen_classes.size:
            log.warning(
                "So few images of %s are trained on that the class %s has none.", digits.name, unseen_classes[0]
            )
        if settings.holdout and digits.folder:
            report_copies(train.contents(), evaluated.contents(), digits.folder)
        if settings.norm not in NORMS:
            from bnrepro.models.torch_training import check_norm

            check_norm(settings, (settings.batch_size, settings.width))
        ordered = digits.ordered_for(settings.train_size, settings.holdout)
        return DataRecord.of_digits(ordered, len(train), len(evaluated))

    def __init__(self, settings: MnistSettings, digits: Digits) -> None:
        self.settings = settings
        self.cleanup = ExitStack()
        self.step = 0  # as of the latest advance
        self.pool_distribution: InputDistribution | None = None  # kept once the step of its row is reached

        train, evaluated = choose_images(settings, digits)
        self.evaluated_labels = evaluated.labels
        self.order = batch_order(settings, train)

        engine = _choose_engine(settings)
        self.execution: dict[str, str | int] = {"device": "cpu", "engine": engine, "precision": "fp32", "threads": 1}
        self.stride = _choose_stride(settings, engine)

        pooled_examples = settings.pooled_batches * settings.batch_size
        recorded_examples = pooled_examples if settings.pooled_batches else len(evaluated)
        inputs_shape = (len(settings.logged_layers), settings.width, recorded_examples)
        drawn_state = initial_state(settings, train.pixels, digits.outputs)
        state = with_measurements(settings, drawn_state, train)
        if engine == "fused":
            from bnrepro.models.mnist.fused.engine import FusedMnistEngine
            from bnrepro.models.mnist.fused.percentiles import percentiles_by_counting
            from bnrepro.models.simd.jit import aligned_zeros

            self.engine: Engine = FusedMnistEngine(settings, state, train, evaluated)
            self.inputs = aligned_zeros(*inputs_shape)
            self.find_percentiles = percentiles_by_counting
        else:
            from bnrepro.models.mnist.torch_engine import TorchMnistEngine
            from bnrepro.models.torch_training import on_one_thread

            self.cleanup.enter_context(on_one_thread())
            self.engine = TorchMnistEngine(settings, state, train, evaluated)
            self.inputs = np.zeros(inputs_shape, np.float32)
            self.find_percentiles = percentiles_of
        self.no_inputs = self.inputs[:0]  # a buffer of no layers, for when nothing is to be recorded

    def advance(self, step: int, count: int) -> np.ndarray:
        settings = self.settings
        inputs = self.no_inputs
        if settings.pooled_batches:
            slot = (step - latest_row(step, settings)) % settings.pooled_batches
            slots_left = settings.pooled_batches - slot
            if count > slots_left:  # stop at the ring's end, and go on from its start
                first_losses = self.advance(step, slots_left)
                later_losses = self.advance(step + slots_left, count - slots_left)
                return np.concatenate([first_losses, later_losses])
            start = slot * settings.batch_size
            stop = (slot + count) * settings.batch_size
            inputs = self.inputs[..., start:stop]
        self.step = step + count
        self.pool_distribution = None
        drawn = perturbations(settings, range(step, step + count))
        batches = self.order.batches(step, count)
        return self.engine.train_on(step, batches, drawn, inputs)

    @np.errstate(all="ignore")  # a diverged network is reported by its loss
    def measure(self, step: int) -> Measurement:
        settings = self.settings
        accuracy, loss = self._evaluate(noise=None)
        noise_columns = {}
        if settings.noise:  # the drift that the noise adds shows only while it is on
            noisy_accuracy, noisy_loss = self._evaluate(noise_at(settings, step))
            noise_columns["noisy_accuracy"] = noisy_accuracy
            if settings.noise_every > 1:  # the network adapts to slow noise, which so is a part of it
                accuracy = noisy_accuracy
                loss = noisy_loss

        if settings.pooled_batches:
            distribution = self._distribution_of_pool(step)
        else:
            distribution = self._distribution_of(self.inputs)
        percentiles = dict(zip(settings.logged_layers, distribution.percentiles, strict=True))
        of_shown_unit = percentiles[settings.depth][settings.unit]
        unit_columns = dict(zip(PERCENTILE_COLUMNS, of_shown_unit.tolist(), strict=True))

        gradients = self._gradient_norms_and_saturation(step) if settings.gradients else None
        must_be_finite = [*percentiles.values(), *self.engine.state().values()]
        if not all(np.isfinite(values).all() for values in must_be_finite):
            loss = math.nan
        columns = unit_columns | noise_columns
        return Measurement(accuracy, loss, columns, percentiles, distribution.quantiles, gradients)

    def _evaluate(self, noise: np.ndarray | None) -> tuple[float, float]:
        """Return the accuracy and the loss on the evaluated images. Record their inputs, unless the pool lies there."""
        inputs = self.no_inputs if self.settings.pooled_batches else self.inputs
        logits = self.engine.evaluate(noise, inputs)
        return _accuracy_and_loss(logits, self.evaluated_labels)

    @np.errstate(all="ignore")
    def _distribution_of(self, inputs: np.ndarray) -> InputDistribution:
        percentiles = np.stack([self.find_percentiles(layer_inputs, PERCENTILES) for layer_inputs in inputs])
        quantiles = percentiles_of(inputs[-1, self.settings.unit], QUANTILE_PERCENTS)
        return InputDistribution(percentiles, quantiles)

    def _distribution_of_pool(self, step: int) -> InputDistribution:
        if self.pool_distribution is None:
            self.pool_distribution = self._distribution_of(self._pooled_inputs(step))
        return self.pool_distribution

    def _pooled_inputs(self, step: int) -> np.ndarray:
        """Return the part of the pool that has been filled since the last row."""
        if step == 0:  # the first row has no batches behind it, and takes the one ahead
            inputs, _ = self._look_ahead(0)
            logged_layers = len(self.inputs)
            return inputs[-logged_layers:]
        batches_since_row = step - latest_row(step - 1, self.settings)
        return self.inputs[..., : batches_since_row * self.settings.batch_size]

    def _gradient_norms_and_saturation(self, step: int) -> np.ndarray:
        """Return [hidden layer, (gradient norm, saturated share)], on the next training batch."""
        inputs, gradient_norms = self._look_ahead(step)
        low, high = _STEEP_BETWEEN[self.settings.activation]
        is_saturated = (inputs <= low) | (inputs >= high)
        saturated_shares = is_saturated.mean(axis=(1, 2))
        return np.stack([gradient_norms, saturated_shares], axis=1)

    def _look_ahead(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return every hidden layer's inputs and gradient norm on the next training batch, without taking the step."""
        settings = self.settings
        state_before = {name: values.copy() for name, values in self.engine.state().items()}
        inputs = np.empty((settings.depth, settings.width, settings.batch_size), np.float32)
        drawn = perturbations(settings, range(step, step + 1))
        (batch,) = self.order.batches(step, 1)
        gradient_norms = self.engine.gradient_norms(step, batch, drawn, inputs)
        self._restore_engine(state_before)
        return inputs, gradient_norms

    def state(self) -> State:
        state = self.engine.state()
        if not self.settings.pooled_batches or self.step == 0:
            return state
        is_between_rows = self.step != latest_row(self.step, self.settings)
        if is_between_rows:
            return state | {"pooled_inputs": self._pooled_inputs(self.step)}
        # The pool is large. At a row, after which it starts anew, its percentiles are all that is still needed.
        distribution = self._distribution_of_pool(self.step)
        return state | {"pooled_percentiles": distribution.percentiles, "pooled_quantiles": distribution.quantiles}

    def restore(self, state: State) -> None:
        self._restore_engine(state)
        if "pooled_inputs" in state:
            pooled = state["pooled_inputs"]
            self.inputs[..., : pooled.shape[-1]] = pooled
        if "pooled_percentiles" in state:
            self.pool_distribution = InputDistribution(state["pooled_percentiles"], state["pooled_quantiles"])

    def _restore_engine(self, state: State) -> None:
        for name, values in self.engine.state().items():
            values[...] = state[name]

    def close(self) -> None:
        self.cleanup.close()


def _accuracy_and_loss(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the accuracy and the mean cross-entropy of logits [class, image]."""
    shifted = logits - logits.max(axis=0)  # so that exp() cannot overflow
    log_partition = np.log(np.exp(shifted).sum(axis=0))
    losses = log_partition - shifted[labels, np.arange(len(labels))]
    accuracy = np.mean(logits.argmax(axis=0) == labels)
    return float(accuracy), float(losses.mean(dtype=np.float64))
