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

_NONLINEARITIES = {
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("sigmoid", "hardsigmoid", "log_sigmoid", "tanh", "hardtanh", "hardswish", "softsign", "glu", "threshold"),
    *("hardshrink", "softshrink", "tanhshrink"),
}


class Layer(NamedTuple):
    """One use of a nonlinearity. The rest tells apart those that share a name, even when some are skipped."""

    name: str
    units: int
    follows: str  # the module with weights that ran last before it
    repeat: int  # how often the pass has had all the same before


@dataclass(eq=False)
class _Pass:
    """One call into the model, from outside."""

    number: int
    in_train_mode: bool
    has_gradients: bool = False
    latest_weights: str = ""
    samples: dict[Layer, UnitValues] = field(default_factory=dict)


class _Place(NamedTuple):
    module: nn.Module  # the innermost
    within: _Pass
    # The autograd.Function that is running, if gradients will flow through it. Checkpointing has them off inside one.
    function: Any


def layer_names(model: nn.Module) -> dict[nn.Module, str]:
    """Return each module's name, without the level that torch.compile adds."""
    return {
        module: ".".join(part for part in name.split(".") if part != "_orig_mod")
        for name, module in model.named_modules()
    }


class Watcher:
    """While `watching`, it samples the layers' inputs. Afterwards `seen` has those of training, in forward order.

    A pass is training if it has gradients on in train(). In eval(), it is only if a backward pass goes through it.
    """

    def __init__(self, model: nn.Module, chosen: Collection[str] | None) -> None:
        self.model = model
        self.chosen = chosen
        self.seen: dict[Layer, UnitValues] = {}
        self.remarks: list[str] = []
        self._known: set[Layer] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, sample the inputs of the chosen layers, or else of every nonlinearity."""
        self._names = layer_names(self.model)
        self._axes = UnitAxes()
        self._loop = set(_frames())  # the training loop may itself be a method of the model
        self._entry: FrameType | None = None
        self._pass = _Pass(0, False)
        self._backpropagated: set[_Pass] = set()
        self._pools: dict[bool, dict[Layer, UnitValues]] = {True: {}, False: {}}  # by whether the model was in train()
        self._first_seen: dict[Layer, tuple[int, int]] = {}
        with ExitStack() as held:
            if self.chosen is not None:
                held.enter_context(_ignoring(r"Using `torch\.compile\(module\)` when there are global hooks"))
                held.enter_context(register_module_forward_pre_hook(self._before_module))
            held.enter_context(observing(self._before_operation))
            yield
        self._pool_finished_passes()
        pooled = self._pools[False] | self._pools[True]
        self.seen = {layer: pooled[layer] for layer in sorted(pooled, key=self._first_seen.__getitem__)}
        self._loop = set()
        self._entry = None
        self._pools = {}

    def _before_module(self, module: nn.Module, arguments: Sequence[Any]) -> None:
        name = self._names.get(module)
        if self.chosen is None or name not in self.chosen or hasattr(module, "_orig_mod"):
            return
        if place := self._place():
            # torch does not give a global hook the keywords, but its caller has them.
            keywords = next(frame.f_locals["kwargs"] for frame in _frames() if frame.f_code.co_name == "_call_impl")
            with torch._C.DisableTorchFunction():
                self._record(str(name), tensors_among([*arguments, *keywords.values()]), place)

    def _before_operation(self, operation: str, inputs: list[Tensor]) -> Callable[[list[Tensor]], None] | None:
        """Sample a nonlinearity's input, before one that works in place has overwritten it."""
        if not (place := self._place()):
            return None
        if operation in _NONLINEARITIES and self.chosen is None:
            name = self._names[place.module]
            is_leaf = name and not any(True for _ in place.module.children())
            self._record(name if is_leaf else f"{name}.{operation}()".lstrip("."), inputs, place)
        return partial(self._after_operation, operation, inputs, place)

    def _after_operation(self, operation: str, inputs: list[Tensor], place: _Place, outputs: list[Tensor]) -> None:
        within = place.within
        for output in outputs:
            self._axes.follow(operation, inputs, output)
            if operation in FEATURE_AXES or any(isinstance(tensor, nn.Parameter) for tensor in inputs):
                within.latest_weights = self._names[place.module]
                within.has_gradients |= torch.is_grad_enabled() or place.function is not None
            if not within.in_train_mode and (node := place.function or output.grad_fn):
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
            if frame in self._loop:
                break
            first = frame.f_code.co_varnames[:1]
            owner = frame.f_locals.get(first[0]) if first in (("self",), ("ctx",)) else None
            if isinstance(owner, nn.Module) and owner in self._names:
                modules.append(owner)
                entry = frame
            elif isinstance(owner, BackwardCFunction) and owner.next_functions:
                function = owner
        if not modules:
            return None
        in_train_mode = modules[-1].training
        if entry is not self._entry or in_train_mode != self._pass.in_train_mode:
            self._pool_finished_passes()
            self._entry = entry
            self._pass = _Pass(self._pass.number + 1, in_train_mode)
        if in_train_mode or torch.is_grad_enabled() or function or self._pass.has_gradients:
            return _Place(modules[0], self._pass, function)
        return None

    def _record(self, name: str, inputs: list[Tensor], place: _Place) -> None:
        if not inputs or not inputs[0].numel():
            return
        try:
            sample = UnitValues.of(inputs[0], self._unit_axis(name, inputs[0]))
        except (RuntimeError, TypeError) as error:  # such as a meta or a nested tensor. Training must go on
            self.remarks.append(f"The input of {name} cannot be read, so it is not logged: {error!s:.100}")
            return
        within = place.within
        within.has_gradients |= torch.is_grad_enabled() or place.function is not None
        layer = Layer(name, sample.values.shape[1], within.latest_weights, 0)
        while layer in within.samples:
            layer = layer._replace(repeat=layer.repeat + 1)
        within.samples[layer] = sample

    def _unit_axis(self, name: str, x: Tensor) -> int | None:
        if (axis := self._axes.of(x)) is not None:
            return axis
        if x.dim() != 3:
            return 1 if x.dim() > 1 else None
        axis = 1 if any(isinstance(module, nn.Conv1d) for module in self._names) else 2
        self.remarks.append(f"No layer shows which axis of the input of {name} has its units. Axis {axis} is taken.")
        return axis

    def _pool_finished_passes(self) -> None:
        """Add the samples of the passes that have proved to be training to those of their layers."""
        latest = [self._pass] if self._pass.in_train_mode and self._pass.has_gradients else []
        for finished in sorted([*self._backpropagated, *latest], key=lambda entry: entry.number):
            pool = self._pools[finished.in_train_mode]
            uses = Counter(layer.name for layer in finished.samples)
            for position, (layer, sample) in enumerate(finished.samples.items()):
                if layer not in self._known and uses[layer.name] == 1 and not layer.name.endswith("()"):
                    # A module that is called once is one layer, whatever ran before it.
                    namesakes = [
                        known for known in self._known if (known.name, known.units) == (layer.name, layer.units)
                    ]
                    layer = namesakes[0] if len(namesakes) == 1 else layer
                self._known.add(layer)
                self._first_seen.setdefault(layer, (finished.number, position))
                pool[layer] = pool[layer].joined(sample) if layer in pool else sample
            finished.samples = {}
        self._backpropagated.clear()


@contextmanager
def _ignoring(message: str) -> Iterator[None]:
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
    while frame := frame and frame.f_back:
        yield frame
