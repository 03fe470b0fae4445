"""Hand the kernel a stretch of steps, and keep the optimizer's state and the counters that a checkpoint holds."""

import numpy as np

from bnrepro.data.digits.images import BinaryImages
from bnrepro.models.mnist.draws import Perturbations
from bnrepro.models.mnist.fused import first_layer, passes
from bnrepro.models.mnist.fused.layout import EVALUATED_TOGETHER, Layout
from bnrepro.models.mnist.fused.optimizing import Moment, Optimizer, Rule
from bnrepro.models.mnist.settings import MnistSettings, papers_name
from bnrepro.models.norms import renorm_limits
from bnrepro.models.trainer import State

# torch's defaults.
_RULES = {
    "sgd": Rule(),
    "momentum": Rule(first=Moment(decay=0.9, gain=1.0)),
    "adagrad": Rule(second=Moment(decay=1.0, gain=1.0), eps=1e-10),
    "adam": Rule(first=Moment(decay=0.9, gain=0.1), second=Moment(decay=0.999, gain=0.001), eps=1e-8),
}
_FIRST_MOMENT_NAMES = {"momentum": "momentum_buffer", "adam": "exp_avg"}
_SECOND_MOMENT_NAMES = {"adagrad": "sum", "adam": "exp_avg_sq"}

_OFF = np.zeros((0, 0, 0, 0), np.float32)  # for a perturbation that is not in use
_NO_UPDATES = np.zeros((0, 2))


class FusedMnistEngine:
    """An `Engine`, as trainer.py describes it, around the kernel `passes.run`."""

    def __init__(self, settings: MnistSettings, state: State, train: BinaryImages, test: BinaryImages) -> None:
        self.settings = settings
        self.train_images = train
        self.test_images = _with_edges(test)
        classes = len(state[f"linear{settings.depth + 1}.bias"])
        self.logits = np.empty((classes, len(test)), np.float32)

        self.layout = Layout(settings, train.pixels, classes)
        self.net = self.layout.new_network()
        self.scratch = self.layout.new_scratch(self.net, train)
        self.gradients = self.layout.new_parameters()
        self.first_moments = self.layout.new_parameters()
        self.second_moments = self.layout.new_parameters()
        self.optimizer = self._new_optimizer()
        # What torch's optimizers and norms count, each in its own type.
        self.optimizer_steps = np.zeros((), np.float32)
        self.batches_seen = np.zeros((), np.int64)

        own_state = self.state()
        for name, values in state.items():
            own_state[name][...] = values

    def _new_optimizer(self) -> Optimizer:
        columns = self.layout.parameters_by_row()
        parameters = self.net.parameters
        rows_of_vectors = len(parameters.bias) + len(parameters.gamma) + len(parameters.beta)
        weight_decays = np.zeros(len(columns), np.float32)
        weight_decays[:-rows_of_vectors] = self.settings.weight_decay
        return Optimizer(
            _RULES[self.settings.optimizer],
            self.gradients.matrix,
            self.first_moments.matrix,
            self.second_moments.matrix,
            columns,
            weight_decays,
        )

    def train_on(self, step: int, batches: np.ndarray, perturbations: Perturbations, inputs: np.ndarray) -> np.ndarray:
        settings = self.settings
        steps = range(step, step + len(batches))
        schedule = self._schedule(steps, perturbations)
        self.optimizer_steps[...] = steps.stop
        self.batches_seen[...] = steps.stop * self.layout.slices
        if settings.optimizer == "sgd" and not settings.weight_decay:
            return self._train(batches, inputs, schedule, target=self.net.parameters, lr=float(settings.lr))
        schedule = schedule._replace(updates=self._rates_and_eps(steps))
        return self._train(batches, inputs, schedule, target=self.gradients, lr=-1.0)

    def gradient_norms(
        self, step: int, batch: np.ndarray, perturbations: Perturbations, inputs: np.ndarray
    ) -> np.ndarray:
        schedule = self._schedule(range(step, step + 1), perturbations)
        self._train(batch[None], inputs, schedule, target=self.gradients, lr=-1.0)
        of_hidden_layers = [self.gradients.first_weight, *self.gradients.later_weights[:-1]]
        # Not linalg.norm: BLAS would start a thread on every core, and those stall the runs beside this one.
        squared_norms = [np.square(gradient, dtype=float).sum() for gradient in of_hidden_layers]
        self.gradients.matrix[...] = 0
        return np.sqrt(squared_norms)

    def evaluate(self, noise: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        parameters = self.net.parameters
        if noise is None and self.settings.noise:  # the kernel keeps the last noise that it was given
            noise = np.zeros((self.settings.depth, 2, self.settings.width), np.float32)
            noise[:, 0] = 1
        noise_of_one_step = None if noise is None else noise[None]
        schedule = self._schedule(range(1), Perturbations(noise_of_one_step, keep=None))
        np.cumsum(parameters.first_weight, axis=0, out=self.scratch.sums_before[1:])
        results = passes.Results(losses=np.empty(0, np.float32), logits=self.logits, inputs=inputs)
        images = self.test_images
        passes.run(
            results, self.net, self.scratch, images, EVALUATED_TOGETHER, schedule, self.optimizer, parameters, 0.0
        )
        return self.logits + parameters.bias[-1, : self.net.classes, None]

    def _schedule(self, steps: range, perturbations: Perturbations) -> passes.Schedule:
        """Return the schedule of these steps, without the optimizer's updates."""
        return passes.Schedule(
            noise=_OFF if perturbations.noise is None else perturbations.noise,
            keep=_OFF if perturbations.keep is None else perturbations.keep,
            survival=1.0 - self.settings.dropout,
            renorm_limits=np.stack(renorm_limits(np.arange(steps.start, steps.stop)), axis=1),
            updates=_NO_UPDATES,
        )

    def _rates_and_eps(self, steps: range) -> np.ndarray:
        """Return [step, (rate, eps)]. Adam's corrections, for moments that started at zero, are folded into both."""
        rule = self.optimizer.rule
        rates = np.full(len(steps), float(self.settings.lr))
        eps = np.full(len(steps), rule.eps)
        if self.settings.optimizer == "adam":
            updates = np.arange(steps.start, steps.stop) + 1
            first_correction = 1 - rule.first.decay**updates
            root_of_second_correction = np.sqrt(1 - rule.second.decay**updates)
            rates *= root_of_second_correction / first_correction
            eps *= root_of_second_correction
        return np.stack([rates, eps], axis=1)

    def _train(
        self, batches: np.ndarray, inputs: np.ndarray, schedule: passes.Schedule, target: passes.Parameters, lr: float
    ) -> np.ndarray:
        """Take a step for each row of `batches`, as `passes.run` describes, and return the losses."""
        steps, batch_size = batches.shape
        # Inputs of another layout would have the kernel compiled anew.
        contiguous_inputs = np.ascontiguousarray(inputs)
        results = passes.Results(losses=np.empty(steps, np.float32), logits=self.logits, inputs=contiguous_inputs)
        # Gathered in one go, the images' trips from memory overlap.
        examples = batches.ravel()
        images = first_layer.Images(self.train_images.bits.take(examples, axis=0), self.train_images.labels[examples])
        passes.run(results, self.net, self.scratch, images, batch_size, schedule, self.optimizer, target, lr)
        if contiguous_inputs is not inputs:
            inputs[...] = contiguous_inputs
        return results.losses

    def state(self) -> State:
        parts = self.layout.learning_parts(self.net.parameters) | self.layout.stored_parts(self.net)
        state = {papers_name(name): values for name, values in parts.items()}
        counter = {"ghost": "num_batches_tracked", "renorm": "batches_seen"}.get(self.settings.norm)
        if counter:
            state |= {f"{name}.{counter}": self.batches_seen for name in self.layout.norm_names()}
        return state | self._optimizer_state()

    def _optimizer_state(self) -> State:
        optimizer = self.settings.optimizer
        state = {}
        if optimizer in _FIRST_MOMENT_NAMES:
            for name, values in self.layout.learning_parts(self.first_moments).items():
                state[f"optimizer.{name}.{_FIRST_MOMENT_NAMES[optimizer]}"] = values
        if optimizer in _SECOND_MOMENT_NAMES:
            for name, values in self.layout.learning_parts(self.second_moments).items():
                state[f"optimizer.{name}.{_SECOND_MOMENT_NAMES[optimizer]}"] = values
                state[f"optimizer.{name}.step"] = self.optimizer_steps
        return state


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
