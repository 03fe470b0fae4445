"""See what goes into a model's nonlinearities, whether they are modules or functions, without changing anything."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnrepro.runs.logs import PERCENTILES, percentiles_of

# A unit's percentiles come from at most this many of its values, evenly spread over the batch and the positions.
MOST_VALUES = 4096
_NONLINEARITIES = {
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("sigmoid", "hardsigmoid", "log_sigmoid", "tanh", "hardtanh", "hardswish", "softsign", "glu", "threshold"),
}


def unit_percentiles(x: Tensor, units_last: bool) -> np.ndarray:
    """[unit, percentile], where a unit is a feature or a feature map."""
    x = x.detach()
    x = x.reshape(-1, 1) if x.dim() < 2 else x.flatten(0, -2) if units_last else x
    by_position = x.reshape(len(x), x.shape[1], -1)
    values = len(x) * by_position.shape[2]
    # Multiples of the golden ratio fall evenly and in no pattern, so they favour no row or column of a map.
    places = np.arange(values) if values <= MOST_VALUES else np.sort(np.arange(MOST_VALUES) * 0.6180339887 % 1 * values)
    examples, positions = torch.from_numpy(np.stack(np.divmod(places.astype(int), by_position.shape[2])))
    sample = by_position[examples, :, positions].T.float().cpu().contiguous()
    with np.errstate(invalid="ignore"):
        return percentiles_of(sample.numpy(), PERCENTILES)


class Watcher(TorchFunctionMode):
    """While `watching`, it fills `seen` from each layer's first call in training. A second call gets `name#2`."""

    def __init__(self, model: nn.Module, layers: Collection[str] | None) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        self.seen: dict[str, np.ndarray] = {}
        self.inside: list[str] = []  # the modules whose forward is running
        self.calls: Counter[str] = Counter()
        self.units_last = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.seen = {}
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            try:
                yield
            finally:
                while self.inside:  # Ctrl-C skips even the hooks that are always called
                    self._leave(self.model)

    def _enter(self, name: str, module: nn.Module, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        if not self.inside:
            self.calls.clear()
            self.__enter__()
        self.inside.append(name)
        if self.layers and name in self.layers:
            self._record(name, [*arguments, *keywords.values()])

    def _leave(self, *_: object) -> None:
        if self.inside:
            self.inside.pop()
            if not self.inside:
                self.__exit__(None, None, None)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        """Before the function runs, so one that works in place has not yet overwritten its input."""
        called = getattr(function, "__name__", "").strip("_")
        if called == "linear" or called.startswith("conv"):  # a sequence has its features last, and a map second
            self.units_last = called == "linear"
        elif called in _NONLINEARITIES and self.layers is None:
            module = self.inside[-1]
            is_leaf = module and not any(self.model.get_submodule(module).children())
            self._record(
                module if is_leaf else f"{module}.{called}()".lstrip("."), [*arguments, *(keywords or {}).values()]
            )
        return function(*arguments, **(keywords or {}))

    def _record(self, name: str, arguments: Sequence[Any]) -> None:
        x = next((each for each in arguments if isinstance(each, Tensor)), None)
        if x is None or not x.numel() or not torch.is_grad_enabled():  # without gradients it is an evaluation
            return
        self.calls[name] += 1
        if (name := name if self.calls[name] == 1 else f"{name}#{self.calls[name]}") not in self.seen:
            self.seen[name] = unit_percentiles(x, self.units_last)
