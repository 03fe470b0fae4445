"""See what goes into a model's nonlinearities in training, whether they are modules or functions.

Python's call stack says which module an operation belongs to, however that module was called.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_pre_hook

from bnrepro.yours.operations import observing, tensors_among
from bnrepro.yours.units import FEATURE_AXES, UnitAxes, UnitValues

_GLOBAL_HOOK_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"
_NONLINEARITIES = {
    "relu",
    "relu6",
    "leaky_relu",
    "prelu",
    "rrelu",
    "elu",
    "selu",
    "celu",
    "gelu",
    "silu",
    "mish",
    "softplus",
    "sigmoid",
    "hardsigmoid",
    "log_sigmoid",
    "tanh",
    "hardtanh",
    "hardswish",
    "softsign",
    "glu",
    "threshold",
    "hardshrink",
    "softshrink",
    "tanhshrink",
}


class Layer(NamedTuple):
    """One use of a nonlinearity. The other fields tell apart uses that share a name, even if some are skipped."""

    name: str
    units: int
    follows: str  # the module with weights that ran last before it
    repeat: int  # how many earlier uses in the pass agree in the other three fields


@dataclass(eq=False)
class _Pass:
    """One call into the model, from outside."""

    number: int
    in_train_mode: bool
    has_gradients: bool = False
    latest_weights: str = ""  # the name of the module with weights that ran last
    samples: dict[Layer, UnitValues] = field(default_factory=dict)


class _Place(NamedTuple):
    """Where in the model an operation runs."""

    module: nn.Module  # the innermost
    within: _Pass
    # The autograd.Function that is running, if gradients will flow through it. Checkpointing has them off inside one.
    function: Any


def layer_names(model: nn.Module) -> dict[nn.Module, str]:
    """Return each module's name, without the level that torch.compile adds."""
    names = {}
    for name, module in model.named_modules():
        parts = [part for part in name.split(".") if part != "_orig_mod"]
        names[module] = ".".join(parts)
    return names


class Watcher:
    """Samples the layers' inputs while `watching`. Afterwards `seen` has those of training, in forward order.

    A pass is training if it has gradients on in train(). In eval(), it is only if a backward pass goes through it.
    """

    def __init__(self, model: nn.Module, chosen: Collection[str] | None) -> None:
        self.model = model
        self.chosen = chosen
        self.seen: dict[Layer, UnitValues] = {}
        self.remarks: list[str] = []  # for the tracker to give as warnings
        self._known: set[Layer] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, sample the inputs of the chosen layers, or else of every nonlinearity."""
        self._names = layer_names(self.model)
        self._axes = UnitAxes()
        self._loop_frames = set(_frames())  # the training loop may itself be a method of the model
        self._entry_frame: FrameType | None = None  # the outermost frame of the current pass
        self._pass = _Pass(number=0, in_train_mode=False)
        self._backpropagated: set[_Pass] = set()
        self._pools: dict[bool, dict[Layer, UnitValues]] = {True: {}, False: {}}  # by whether the model was in train()
        self._first_seen: dict[Layer, tuple[int, int]] = {}  # the pass's number, and the position in that pass
        with ExitStack() as contexts:
            if self.chosen is not None:
                contexts.enter_context(_ignoring_warning(_GLOBAL_HOOK_WARNING))
                contexts.enter_context(register_module_forward_pre_hook(self._before_module))
            contexts.enter_context(observing(self._before_operation))
            yield
        self._pool_finished_passes()
        pooled = self._pools[False] | self._pools[True]
        in_forward_order = sorted(pooled, key=lambda layer: self._first_seen[layer])
        self.seen = {layer: pooled[layer] for layer in in_forward_order}
        self._loop_frames = set()
        self._entry_frame = None
        self._pools = {}

    def _before_module(self, module: nn.Module, arguments: Sequence[Any]) -> None:
        """Sample a module's input, if the user has chosen that module."""
        name = self._names.get(module)
        if self.chosen is None or name not in self.chosen or hasattr(module, "_orig_mod"):
            return
        place = self._place()
        if place is None:
            return
        # torch does not give a global hook the keywords, but its caller has them.
        caller = next(frame for frame in _frames() if frame.f_code.co_name == "_call_impl")
        keywords = caller.f_locals["kwargs"]
        with torch._C.DisableTorchFunction():
            self._record(str(name), tensors_among([*arguments, *keywords.values()]), place)

    def _before_operation(self, operation: str, inputs: list[Tensor]) -> Callable[[list[Tensor]], None] | None:
        """Sample a nonlinearity's input, before one that works in place has overwritten it."""
        place = self._place()
        if place is None:
            return None
        if operation in _NONLINEARITIES and self.chosen is None:
            self._record(self._nonlinearity_name(operation, place.module), inputs, place)
        return partial(self._after_operation, operation, inputs, place)

    def _nonlinearity_name(self, operation: str, module: nn.Module) -> str:
        """Return the module's name if it is a leaf, and else a name such as `block.relu()`."""
        name = self._names[module]
        is_leaf = next(module.children(), None) is None
        if name and is_leaf:
            return name
        return f"{name}.{operation}()".lstrip(".")

    def _after_operation(self, operation: str, inputs: list[Tensor], place: _Place, outputs: list[Tensor]) -> None:
        """Follow the units' axis and the latest weights. In eval(), also listen for a backward pass."""
        within = place.within
        for output in outputs:
            self._axes.follow(operation, inputs, output)
            if operation in FEATURE_AXES or any(isinstance(tensor, nn.Parameter) for tensor in inputs):
                within.latest_weights = self._names[place.module]
                within.has_gradients |= torch.is_grad_enabled() or place.function is not None
            if within.in_train_mode:
                continue
            node = output.grad_fn if place.function is None else place.function
            if node is not None:
                node.register_prehook(lambda _, reached=self._backpropagated: reached.add(within))

    def _place(self) -> _Place | None:
        """Return where in the model this runs. None outside it, and in evaluation, tracing or recomputation."""
        in_backward_pass = torch._C._current_graph_task_id() != -1
        if in_backward_pass or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return None
        modules = []  # from the innermost outwards
        entry = None
        function = None
        for frame in _frames():
            if frame in self._loop_frames:
                break
            variables = frame.f_code.co_varnames
            if not variables or variables[0] not in ("self", "ctx"):  # no method of a module or an autograd.Function
                continue
            owner = frame.f_locals.get(variables[0])
            if isinstance(owner, nn.Module) and owner in self._names:
                modules.append(owner)
                entry = frame
            elif isinstance(owner, BackwardCFunction) and owner.next_functions:
                function = owner
        if not modules:
            return None
        in_train_mode = modules[-1].training
        if entry is not self._entry_frame or in_train_mode != self._pass.in_train_mode:
            self._pool_finished_passes()
            self._entry_frame = entry
            self._pass = _Pass(self._pass.number + 1, in_train_mode)
        if in_train_mode or torch.is_grad_enabled() or function or self._pass.has_gradients:
            return _Place(modules[0], self._pass, function)
        return None

    def _record(self, name: str, inputs: list[Tensor], place: _Place) -> None:
        """Add a sample of the first input to the pass, as a new use of the layer with this name."""
        if not inputs or not inputs[0].numel():
            return
        try:
            sample = UnitValues.of(inputs[0], self._unit_axis(name, inputs[0]))
        except (RuntimeError, TypeError) as error:  # such as a meta or a nested tensor. Training must go on
            self.remarks.append(f"The input of {name} cannot be read, so it is not logged: {error!s:.100}")
            return
        within = place.within
        within.has_gradients |= torch.is_grad_enabled() or place.function is not None
        layer = Layer(name, units=sample.values.shape[1], follows=within.latest_weights, repeat=0)
        while layer in within.samples:
            layer = layer._replace(repeat=layer.repeat + 1)
        within.samples[layer] = sample

    def _unit_axis(self, name: str, x: Tensor) -> int | None:
        """Return the axis of x that has its units, or None if it has none. Where no layer shows it, guess."""
        axis = self._axes.of(x)
        if axis is not None:
            return axis
        if x.dim() < 2:
            return None
        if x.dim() != 3:
            return 1
        # It is [batch, channel, time] in a convolutional network, and [batch, time, unit] in any other.
        is_convolutional = any(isinstance(module, nn.Conv1d) for module in self._names)
        axis = 1 if is_convolutional else 2
        self.remarks.append(f"No layer shows which axis of the input of {name} has its units. Axis {axis} is taken.")
        return axis

    def _pool_finished_passes(self) -> None:
        """Add the samples of the passes that have proved to be training to those of their layers."""
        training_passes = list(self._backpropagated)
        if self._pass.in_train_mode and self._pass.has_gradients:
            training_passes.append(self._pass)
        training_passes.sort(key=lambda training_pass: training_pass.number)
        for finished in training_passes:
            pool = self._pools[finished.in_train_mode]
            uses = Counter(layer.name for layer in finished.samples)
            for position, (layer, sample) in enumerate(finished.samples.items()):
                if layer not in self._known and uses[layer.name] == 1 and not layer.name.endswith("()"):
                    # A module that is called once is one layer, whatever ran before it.
                    layer = self._known_namesake(layer)
                self._known.add(layer)
                self._first_seen.setdefault(layer, (finished.number, position))
                pool[layer] = pool[layer].joined(sample) if layer in pool else sample
            finished.samples = {}
        self._backpropagated.clear()

    def _known_namesake(self, layer: Layer) -> Layer:
        """Return the known layer with this one's name and units, if there is just one. Else return this one."""
        namesakes = [known for known in self._known if known.name == layer.name and known.units == layer.units]
        return namesakes[0] if len(namesakes) == 1 else layer


@contextmanager
def _ignoring_warning(message: str) -> Iterator[None]:
    """Ignore one warning. Unlike `catch_warnings`, this keeps any filter that the user's loop adds meanwhile."""
    warnings.filterwarnings("ignore", message)
    filters: Any = warnings.filters
    ours = filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ours)


def _frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
        yield frame
