"""Copy a model, with some of its layers replaced."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bnrepro.batchnorm.notices import BadArgument

Model = TypeVar("Model", bound=nn.Module)
_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


def copy_of(model: Model, replacements: Mapping[nn.Module, nn.Module] | None = None) -> Model:
    """A deep copy. Wherever the model refers to a key of `replacements`, the copy refers to its value."""
    if not isinstance(model, nn.Module):
        raise BadArgument(f"The model must be a torch.nn.Module, and this is a {type(model).__name__}.")
    copied: dict[int, Any] = {id(old): new for old, new in (replacements or {}).items()}
    for value in attribute_values(model):
        # deepcopy refuses computed tensors, such as the weight that pruning or weight_norm leaves on a layer.
        if isinstance(value, Tensor) and not value.is_leaf:
            copied[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, copied)
    except (TypeError, RuntimeError) as error:
        raise BadArgument(f"The model cannot be copied: {error}. Remove the attribute that holds this.") from error


def attribute_values(model: nn.Module) -> list[Any]:
    """All that the model and its layers hold, with lists and dicts unpacked."""
    values = [value for layer in model.modules() for name, value in vars(layer).items() if name not in _BOOKKEEPING]
    return tree_leaves(values)
