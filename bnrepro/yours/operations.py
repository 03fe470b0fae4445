"""Show every torch operation of this thread to some observers. No model is touched, so no copy of one keeps a trace."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

# It gets an operation's name and inputs before that runs, and may return what is to be called with the outputs.
Observer = Callable[[str, list[Tensor]], Callable[[list[Tensor]], None] | None]


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among these values, and in those of them that are lists or tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


class _ThreadObservers(threading.local):
    """A thread's observers, and the compiler's stance and the function mode that they share.

    They share these because stances must end in reverse order, and observers need not.
    """

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.contexts = ExitStack()


_this_thread = _ThreadObservers()
if hasattr(os, "register_at_fork"):  # a DataLoader's workers would otherwise be observed for life
    os.register_at_fork(after_in_child=lambda: _this_thread.contexts.close())


def _set_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """Replace torch's stack of function modes. The first goes to the bottom."""
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


class _ObservingMode(TorchFunctionMode):
    """Shows each torch operation to the thread's observers, before and after it runs."""

    def __enter__(self) -> None:
        """Go beneath the user's modes, such as `with torch.device`, since those may end first and pop the top one."""
        modes = _get_current_function_mode_stack()
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # torch keeps it at the bottom
        modes.insert(1 if default_device in modes else 0, self)
        _set_modes(modes)

    def __exit__(self, *_: object) -> None:
        _set_modes([mode for mode in _get_current_function_mode_stack() if mode is not self])

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        if keywords is None:
            keywords = {}
        name = getattr(function, "__name__", "").strip("_")
        inputs = tensors_among([*arguments, *keywords.values()])
        callbacks = []
        if inputs:
            callbacks = [observer(name, inputs) for observer in _this_thread.observers]
        result = function(*arguments, **keywords)
        for callback in callbacks:
            if callback is not None:
                callback(tensors_among([result]))
        return result


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within this, show each of the thread's torch operations to the observer.

    Meanwhile compiled code runs uncompiled, since its kernels never store what lies between the layers.
    """
    if not _this_thread.observers:
        _this_thread.contexts.enter_context(torch.compiler.set_stance("force_eager"))
        _this_thread.contexts.enter_context(_ObservingMode())
    _this_thread.observers.append(observer)
    try:
        yield
    finally:
        _this_thread.observers.remove(observer)
        if not _this_thread.observers:
            _this_thread.contexts.close()
