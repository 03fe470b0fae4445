"""Call a model on a batch, as a DataLoader gives it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from bnrepro.batchnorm.exceptions import BadArgument

Forward = Callable[[Any, Any], Any]  # (model, batch) -> output


def call_on_batch(model: nn.Module, batch: Any) -> Any:
    """Give the model what its forward asks for, on its device, and leave out the rest, such as labels."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) == 1:
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(*devices), batch)
    named = [each for each in _parameters(model) if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    if isinstance(batch, tuple | list):
        if len(required) > 1 and not isinstance(batch[0], tuple | list | Mapping):
            return model(*batch[: len(required)])
        batch = batch[0]
        if len(required) > 1 and isinstance(batch, tuple | list):
            return model(*batch)
    if not isinstance(batch, Mapping):
        return model(batch)
    given = {each.name: batch[each.name] for each in named if each.name in batch}
    if given and all(name in given for name in required):
        return model(**given)
    try:
        return model(batch)
    except (TypeError, AttributeError):  # the model wants a tensor, and {"image": ..., "label": ...} has only one
        inputs = [value for value in batch.values() if isinstance(value, Tensor) and value.is_floating_point()]
        if len(inputs) != 1:
            raise
        return model(inputs[0])


def call_on_example(model: nn.Module, example: Any) -> Any:
    """As `call_on_batch`, but a tuple that the forward has room for is its arguments, optional ones included."""
    example = tree_map_only(Tensor, torch.clone, example)  # a model may overwrite its input
    parameters = _parameters(model)
    unlimited = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    if isinstance(example, tuple) and (unlimited or 1 < len(example) <= len(parameters)):
        return model(*example)
    return call_on_batch(model, example)


def uncompiled(model: nn.Module) -> AbstractContextManager[Any]:
    """Within this, the parts of the model that torch.compile has wrapped run as plain Python, where hooks see them."""
    compiled = any(hasattr(module, "_orig_mod") for module in model.modules())
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


def cannot_run(batch: Any, error: Exception, remedy: str) -> BadArgument:
    return BadArgument(f"The model cannot run on {_describe(batch)}. {type(error).__name__}: {error}\n{remedy}")


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _parameters(model.module)
    if isinstance(model, torch.jit.ScriptModule):  # has no Python signature
        return []
    return list(inspect.signature(getattr(model, "_orig_mod", model).forward).parameters.values())


def _describe(batch: Any) -> str:
    if isinstance(batch, Tensor):
        return f"a batch of shape {tuple(batch.shape)}"
    if isinstance(batch, Mapping):
        return f"a batch with the keys {list(batch)}"
    return f"a batch of type {type(batch).__name__}"
