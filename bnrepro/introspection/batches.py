"""Call a model on a batch, as a DataLoader gives it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.introspection.devices import map_tensors, placements
from bnrepro.introspection.exceptions import BadArgument

Forward = Callable[[Any, Any], Any]  # (model, batch) -> output

LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_GIVE_FORWARD = "give forward=lambda model, batch: model(...)."
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def run(model: nn.Module, batch: Any, forward: Forward | None, before_retry: Callable[[], None] | None = None) -> Any:
    """Return the model's output, through the user's `forward` if there is one."""
    if forward:
        return _call_on_device(forward, model, batch, before_retry)
    try:
        return _call_on_device(call_on_batch, model, batch, before_retry)
    except (BadArgument, torch.OutOfMemoryError):
        raise
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError) as error:
        usual = "Batches come from a DataLoader or a list, and each is the input, (inputs..., label) or a dict."
        raise cannot_run(batch, error, f"{usual} For any other, {_GIVE_FORWARD}") from error


def require_iterable(batches: Any) -> None:
    """Raise BadArgument unless a loop over `batches` gives batches."""
    if isinstance(batches, Mapping) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise BadArgument(f"The batches must be a DataLoader or a list, and this is a {type(batches).__name__}.")


def _call_on_device(call: Forward, model: nn.Module, batch: Any, before_retry: Callable[[], None] | None = None) -> Any:
    """Try each way of placing the batch on the model's device. If all fail, raise the first one's error."""
    errors: list[Exception] = []
    for placed in placements(model, batch):
        if errors and before_retry:
            before_retry()
        try:
            return call(model, map_tensors(torch.clone, placed))  # a model may overwrite its input
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            errors.append(error)
    raise errors[0]


def call_on_batch(model: nn.Module, batch: Any) -> Any:
    """Give the model the inputs in the batch, and leave out the rest, such as labels."""
    parameters = _parameters(model)
    required = _required(parameters)
    if hasattr(batch, "_asdict") and required and set(required) <= set(batch._fields):
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        return _call_on_dict(model, batch, parameters)
    if not isinstance(batch, tuple | list):
        return model(batch)
    first = batch[0]
    if isinstance(first, Mapping):
        return _call_on_dict(model, first, parameters)
    if isinstance(first, tuple | list) and 1 < len(first) <= len(parameters):  # ((inputs...), label)
        try:
            return model(*first) if len(required) > 1 else model(first)
        except (TypeError, AttributeError):
            return model(*first)
    count = max(1, len(required))
    return model(*batch[:count], **_optional_inputs(batch[count:], parameters[count:]))


def _call_on_dict(model: nn.Module, batch: Mapping[str, Any], parameters: list[inspect.Parameter]) -> Any:
    """Give the model the dict's items by name, or else the whole dict, or else its only float tensor."""
    given = {parameter.name: batch[parameter.name] for parameter in parameters if parameter.name in batch}
    rest = {key: value for key, value in _inputs_in(batch).items() if key not in given}
    missing = [name for name in _required(parameters) if name not in given]
    if missing or not given:
        try:
            return model(batch)
        except (TypeError, AttributeError):  # the model wants a tensor, and {"image": ..., "label": ...} has only one
            floats = [key for key, value in rest.items() if value.is_floating_point()]
            if len(floats) != 1 or len(missing) > 1:
                raise
    inputs = [rest.pop(floats[0])] if missing or not given else []
    if _takes_any_keyword(parameters):
        return model(*inputs, **given, **rest)
    unfilled = [
        parameter.name
        for parameter in parameters
        if parameter.default is None and parameter.name not in (*given, *LABEL_NAMES)
    ]
    unused = [key for key, value in rest.items() if value.dim() > 1 or _is_length(key)]
    if unfilled and unused:
        raise _ambiguous(f"the batch's {unused}", unfilled)
    return model(*inputs, **given)


def _optional_inputs(items: Sequence[Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """What a tuple holds after the required inputs, such as a mask, by the name that forward has for it."""
    if items and isinstance(items[0], Mapping) and (keywords := _keywords_in(items[0], parameters)):
        return keywords
    open_to = [
        parameter
        for parameter in parameters
        if not isinstance(parameter.default, bool) and parameter.name not in LABEL_NAMES
    ]
    if not items or not open_to:
        return {}
    names = [parameter.name for parameter in open_to if parameter.kind not in _VARIADIC]
    *inputs, last = items
    if _dims(last) > 1 and last.dtype is torch.bool:
        inputs.append(last)  # a mask, and no label
    elif len(inputs) < len(names) and (_dims(last) > 1 or any(map(_is_length, names[len(inputs) :]))):
        raise _ambiguous("the batch's last item", names)
    if not inputs:
        return {}
    # A number for each example is as likely a second label, or an index, unless forward asks for lengths.
    fit = (_dims(item) > 1 or _is_length(name) for name, item in zip(names, inputs, strict=True))
    if len(inputs) != len(names) or not all(fit):
        raise _ambiguous("the batch's further items", [parameter.name for parameter in open_to])
    return dict(zip(names, inputs, strict=True))


def _keywords_in(batch: Mapping[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    named = {parameter.name: batch[parameter.name] for parameter in parameters if parameter.name in batch}
    return named | (_inputs_in(batch) if _takes_any_keyword(parameters) else {})


def _inputs_in(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in LABEL_NAMES}


def _takes_any_keyword(parameters: list[inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _dims(item: Any) -> int:
    """The dimensions of a tensor, where a column of labels counts as one."""
    return item.squeeze(-1).dim() if isinstance(item, Tensor) else 0


def _is_length(name: Any) -> bool:
    return "len" in str(name)


def _ambiguous(items: str, names: list[str]) -> BadArgument:
    return BadArgument(
        f"It is ambiguous whether forward should get {items} as {' or '.join(names)}. So {_GIVE_FORWARD}"
    )


def run_example(model: nn.Module, example: Any) -> Any:
    """As `run`, but a tuple that the forward has room for is its arguments, optional ones included."""
    return _call_on_device(_call_on_example, model, example)


def _call_on_example(model: nn.Module, example: Any) -> Any:
    parameters = _parameters(model)
    unlimited = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    if isinstance(example, tuple) and (unlimited or 1 < len(example) <= len(parameters)):
        return model(*example)
    return call_on_batch(model, example)


def uncompiled(model: nn.Module) -> AbstractContextManager[Any]:
    """Within this, the parts of the model that torch.compile has wrapped run as plain Python, where hooks see them."""
    compiled = "torch._dynamo" in sys.modules  # which takes seconds to import, and nothing is compiled without it
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


def cannot_run(batch: Any, error: Exception, remedy: str) -> BadArgument:
    """Make the error for a model that has failed on this batch."""
    return BadArgument(f"The model cannot run on {_describe(batch)}. {type(error).__name__}: {error}\n{remedy}")


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of forward. A wrapper that hands on all its arguments, as AveragedModel does, has those of its child."""
    if isinstance(model, torch.jit.ScriptModule):  # has no Python signature
        return []
    if hasattr(model, "_orig_mod"):
        return _parameters(model.get_submodule("_orig_mod"))
    for forward in (model.forward, type(model).forward.__get__(model)):
        parameters = list(inspect.signature(forward).parameters.values())
        if any(parameter.kind not in _VARIADIC for parameter in parameters):
            return parameters
    children = list(model.children())
    return _parameters(children[0]) if len(children) == 1 else parameters


def _required(parameters: list[inspect.Parameter]) -> list[str]:
    return [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind not in _VARIADIC
    ]


def _describe(batch: Any) -> str:
    if isinstance(batch, Tensor):
        return f"a batch of shape {tuple(batch.shape)}"
    if isinstance(batch, Mapping):
        return f"a batch with the keys {list(batch)}"
    return f"a batch of type {type(batch).__name__}"
