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


def run_on_batch(
    model: nn.Module, batch: Any, forward: Forward | None, before_retry: Callable[[], None] | None = None
) -> Any:
    """Return the model's output, through the user's `forward` if there is one.

    `before_retry` is called before each further try, with the batch placed on the devices in another way.
    """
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
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, Mapping) or not is_iterable:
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
    parameters = _forward_parameters(model)
    required = _required_names(parameters)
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
    missing = [name for name in _required_names(parameters) if name not in given]
    inputs = []
    if missing or not given:
        try:
            return model(batch)
        except (TypeError, AttributeError):  # the model wants a tensor, and {"image": ..., "label": ...} has only one
            float_keys = [key for key, value in rest.items() if value.is_floating_point()]
            if len(float_keys) != 1 or len(missing) > 1:
                raise
        inputs.append(rest.pop(float_keys[0]))
    if _takes_any_keyword(parameters):
        return model(*inputs, **given, **rest)
    optional = [parameter.name for parameter in parameters if parameter.default is None]
    unfilled = [name for name in optional if name not in given and name not in LABEL_NAMES]
    unused = [key for key, value in rest.items() if value.dim() > 1 or _is_length_name(key)]
    if unfilled and unused:
        raise _ambiguity_error(f"the batch's {unused}", unfilled)
    return model(*inputs, **given)


def _optional_inputs(items: Sequence[Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Return what a tuple holds after the required inputs, such as a mask, by the name that forward has for it."""
    if not items:
        return {}
    if isinstance(items[0], Mapping):
        keywords = _keywords_in(items[0], parameters)
        if keywords:
            return keywords
    candidates = [parameter for parameter in parameters if _may_take_an_input(parameter)]
    if not candidates:
        return {}
    names = [parameter.name for parameter in candidates if parameter.kind not in _VARIADIC]

    *inputs, last = items
    unfilled = names[len(inputs) :]
    wants_lengths = any(_is_length_name(name) for name in unfilled)
    if _dims(last) > 1 and last.dtype is torch.bool:
        inputs.append(last)  # a mask, and no label
    elif unfilled and (_dims(last) > 1 or wants_lengths):
        raise _ambiguity_error("the batch's last item", names)
    if not inputs:
        return {}
    if not _inputs_fit(inputs, names):
        raise _ambiguity_error("the batch's further items", [parameter.name for parameter in candidates])
    return dict(zip(names, inputs, strict=True))


def _may_take_an_input(parameter: inspect.Parameter) -> bool:
    """Return whether the parameter is neither a switch nor for labels."""
    return not isinstance(parameter.default, bool) and parameter.name not in LABEL_NAMES


def _inputs_fit(inputs: list[Any], names: list[str]) -> bool:
    """Return whether there is one input for each name, and none can be taken for something else."""
    if len(inputs) != len(names):
        return False
    # A number for each example is as likely a second label, or an index, unless forward asks for lengths.
    return all(_dims(item) > 1 or _is_length_name(name) for name, item in zip(names, inputs, strict=True))


def _keywords_in(batch: Mapping[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Return the dict's items that forward names, and its other inputs too if forward takes any keyword."""
    named = {parameter.name: batch[parameter.name] for parameter in parameters if parameter.name in batch}
    if _takes_any_keyword(parameters):
        return named | _inputs_in(batch)
    return named


def _inputs_in(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the dict's tensors, apart from its labels."""
    return {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in LABEL_NAMES}


def _takes_any_keyword(parameters: list[inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _dims(item: Any) -> int:
    """Return a tensor's number of dimensions, where a column counts as one. Anything else has 0."""
    return item.squeeze(-1).dim() if isinstance(item, Tensor) else 0


def _is_length_name(name: Any) -> bool:
    """Return whether the name suggests the lengths of sequences."""
    return "len" in str(name)


def _ambiguity_error(items: str, names: list[str]) -> BadArgument:
    """Make the error for items that may or may not be meant for the parameters with these names."""
    return BadArgument(
        f"It is ambiguous whether forward should get {items} as {' or '.join(names)}. So {_GIVE_FORWARD}"
    )


def run_example(model: nn.Module, example: Any) -> Any:
    """Return the model's output on an example.

    Unlike in `run_on_batch`, a tuple that the forward has room for is its arguments, optional ones included.
    """
    return _call_on_device(_call_on_example, model, example)


def _call_on_example(model: nn.Module, example: Any) -> Any:
    parameters = _forward_parameters(model)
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
    return BadArgument(f"The model cannot run on {_describe_batch(batch)}. {type(error).__name__}: {error}\n{remedy}")


def _forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Return the parameters of the model's forward.

    A wrapper that hands on all its arguments, as AveragedModel does, has those of its child.
    """
    if isinstance(model, torch.jit.ScriptModule):  # has no Python signature
        return []
    if hasattr(model, "_orig_mod"):
        return _forward_parameters(model.get_submodule("_orig_mod"))
    class_forward = type(model).forward.__get__(model)  # the instance's own may be a wrapper around it
    for forward in (model.forward, class_forward):
        parameters = list(inspect.signature(forward).parameters.values())
        if any(parameter.kind not in _VARIADIC for parameter in parameters):
            return parameters
    children = list(model.children())
    return _forward_parameters(children[0]) if len(children) == 1 else parameters


def _required_names(parameters: list[inspect.Parameter]) -> list[str]:
    return [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind not in _VARIADIC
    ]


def _describe_batch(batch: Any) -> str:
    if isinstance(batch, Tensor):
        return f"a batch of shape {tuple(batch.shape)}"
    if isinstance(batch, Mapping):
        return f"a batch with the keys {list(batch)}"
    return f"a batch of type {type(batch).__name__}"
