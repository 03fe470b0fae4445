"""Copy a model, so that running or editing the copy cannot touch the original."""

import copy
import gc
import inspect
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, is_lazy

from bnrepro.introspection.exceptions import BadArgument
from bnrepro.introspection.variables import outer_variables

Model = TypeVar("Model", bound=nn.Module)


class Undistributed(nn.Module):
    """Takes the place of DistributedDataParallel in a copy, with the same names. It waits for no other process."""

    def __init__(self, module: nn.Module | None = None) -> None:
        super().__init__()
        self.add_module("module", module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_submodule("module")(*args, **kwargs)


def copy_of(model: Model, replacements: Mapping[nn.Module, nn.Module] | None = None) -> Model:
    """Return a deep copy. Wherever the model refers to a key of `replacements`, the copy refers to its value.

    copy.deepcopy shares functions, so a wrapped forward or a hook would still run the original. Those are copied too.
    """
    if not isinstance(model, nn.Module):
        raise BadArgument(f"The model must be a torch.nn.Module, and this is a {type(model).__name__}.")
    if replacements is None:
        replacements = {}
    handed_over: set[int] = set()  # the tensors that a replacement shares with the original on purpose
    for replacement in replacements.values():
        handed_over.update(id(tensor) for tensor in _state_of(replacement))
    state = [tensor for tensor in _state_of(model) if id(tensor) not in handed_over]

    copied = _deep_copy(model, replacements, leading_back={})
    leading_back = _holders(state, within=copied)
    if leading_back:
        copied = _deep_copy(model, replacements, leading_back)
        if _holders(state, within=copied):
            raise BadArgument(
                "The model cannot be copied: a forward, a hook or an attribute would still refer to the original, "
                "through a weak reference or a variable outside its class. Make it reach its layers through self."
            )
    return copied


def _state_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def finish_lazy_layers(model: nn.Module) -> None:
    """Make each lazy layer whose weights have been loaded the plain layer that its first call would make it."""
    for layer in model.modules():
        if isinstance(layer, LazyModuleMixin) and layer.cls_to_become and not layer.has_uninitialized_params():
            for hook in ("_initialize_hook", "_load_hook"):
                vars(layer).pop(hook).remove()
            layer.__class__ = layer.cls_to_become


def require_values(model: nn.Module) -> None:
    """Raise BadArgument if a parameter or a buffer is lazy, or on the meta device."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor):
            raise BadArgument(f"{name} has no values, since its layer is lazy. Train the model or load its weights.")
        if tensor.is_meta:
            raise BadArgument(f"{name} has no values, since it is on the meta device. Load the model's weights.")


def _deep_copy(model: Model, replacements: Mapping[nn.Module, nn.Module], leading_back: dict[int, Any]) -> Model:
    """Deep-copy the model, and also the functions among `leading_back`, which hold on to the original.

    The copy of a function is called its twin.
    """
    # deepcopy's memo maps the id of each original to its copy. What is put there first is used as it is.
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    memo |= _stand_ins(model)
    wrappers = [layer for layer in model.modules() if isinstance(layer, nn.parallel.DistributedDataParallel)]
    for wrapper in wrappers:
        memo[id(wrapper)] = Undistributed().train(wrapper.training)
    given = set(memo)
    functions = [holder for holder in leading_back.values() if isinstance(holder, FunctionType)]
    for function in functions:
        memo[id(function)] = _empty_twin(function)

    try:
        copied = copy.deepcopy(model, memo)
        for wrapper in wrappers:
            memo[id(wrapper)].module = copy.deepcopy(wrapper.module, memo)
        for function in functions:
            _fill_twin(function, memo, leading_back)
    except (TypeError, RuntimeError) as error:
        raise BadArgument(f"The model cannot be copied: {error}. Remove the attribute that holds this.") from error
    if functions:
        for key in memo.keys() - given - {id(memo)}:  # under its own id, the memo keeps the originals alive
            _replace_contents(memo[key], partial(_with_twins, memo=memo))
    return copied


def _stand_ins(model: nn.Module) -> dict[int, Any]:
    """Return what takes the place of each object in the model that deepcopy refuses, by that object's id."""
    stand_ins: dict[int, Any] = {}
    contents, _ = _reachable_from(model)
    for key, value in contents.items():
        if isinstance(value, UninitializedBuffer):
            stand_ins[key] = UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
        elif isinstance(value, Tensor) and not value.is_leaf:  # such as the weight that pruning leaves on a layer
            stand_ins[key] = value.detach().clone()
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is not None:
            stand_ins[id(layer.process_group)] = layer.process_group
    return stand_ins


def _empty_twin(function: FunctionType) -> FunctionType:
    """Return a function with the same code, its own globals, and a closure that is yet to be filled."""
    cells = tuple(CellType() for _ in function.__code__.co_freevars)
    return FunctionType(function.__code__, dict(function.__globals__), closure=cells)


def _fill_twin(function: FunctionType, memo: dict[int, Any], leading_back: dict[int, Any]) -> None:
    """Give the function's twin its variables, defaults and attributes, with copies of those in `leading_back`."""

    def for_twin(value: Any) -> Any:
        if id(value) not in leading_back:
            return value
        if isinstance(value, MethodType):
            return MethodType(for_twin(value.__func__), for_twin(value.__self__))
        return _with_twins(copy.deepcopy(value, memo), memo)

    twin = memo[id(function)]
    cells_by_name = dict(zip(twin.__code__.co_freevars, twin.__closure__ or (), strict=True))
    for name, value in outer_variables(function).items():
        if name in cells_by_name:
            cells_by_name[name].cell_contents = for_twin(value)
        elif name in twin.__globals__:
            twin.__globals__[name] = for_twin(value)
    defaults = function.__defaults__ or ()
    keyword_defaults = function.__kwdefaults__ or {}
    twin.__defaults__ = tuple(for_twin(value) for value in defaults)
    twin.__kwdefaults__ = {name: for_twin(value) for name, value in keyword_defaults.items()}
    vars(twin).update({name: for_twin(value) for name, value in vars(function).items()})


def _with_twins(value: Any, memo: dict[int, Any]) -> Any:
    """Return the function, method or tuple with each function's twin in its place. Anything else stays as it is.

    deepcopy keeps a method's function and, from Python 3.14, every function, whatever its memo holds.
    """
    if isinstance(value, FunctionType):
        return memo.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__func__) in memo:
        return MethodType(memo[id(value.__func__)], value.__self__)
    if type(value) is tuple:
        items = tuple(_with_twins(item, memo) for item in value)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items
    return value


def _replace_contents(holder: Any, replace: Callable[[Any], Any]) -> None:
    """Replace a sequence's items, a dict's values, a partial's function and arguments, or an object's attributes."""
    if isinstance(holder, list | deque):
        for index in range(len(holder)):
            holder[index] = replace(holder[index])
    elif isinstance(holder, dict):
        for key, value in list(holder.items()):
            new = replace(value)
            if new is not value:
                holder[key] = new
    elif isinstance(holder, partial):
        keywords = {name: replace(value) for name, value in holder.keywords.items()}
        state = (replace(holder.func), replace(holder.args), keywords, vars(holder))
        holder.__setstate__(state)  # type: ignore[attr-defined]
    elif isinstance(getattr(holder, "__dict__", None), dict):
        _replace_contents(vars(holder), replace)


def _holders(tensors: Iterable[Tensor], within: nn.Module) -> dict[int, Any]:
    """Return, by id, all that can be reached from this model and leads to one of these tensors."""
    contents, held_by = _reachable_from(within)
    holders = {}
    waiting = [id(tensor) for tensor in tensors if id(tensor) in contents]
    while waiting:
        key = waiting.pop()
        if key not in holders:
            holders[key] = contents[key]
            waiting += held_by[key]
    return holders


def _reachable_from(model: nn.Module) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Return, by id, all that can be reached from the model, and what holds each."""
    contents: dict[int, Any] = {id(model): model}
    held_by: dict[int, list[int]] = defaultdict(list)
    waiting: list[Any] = [model]
    while waiting:
        holder = waiting.pop()
        for value in filter(gc.is_tracked, _referents(holder)):
            held_by[id(value)].append(id(holder))
            if id(value) not in contents:
                contents[id(value)] = value
                waiting.append(value)
    return contents, held_by


def _referents(value: Any) -> list[Any]:
    """Return the objects that this one refers to directly."""
    kind = type(value)
    if issubclass(kind, Tensor | type | ModuleType | FrameType):
        return []
    if kind is FunctionType:
        variables = outer_variables(value)
        if value.__globals__.get("__name__", "").startswith("torch."):  # its globals lead through all of torch
            variables = {name: variables.get(name) for name in value.__code__.co_freevars}
        defaults = value.__defaults__ or ()
        keyword_defaults = value.__kwdefaults__ or {}
        return [*variables.values(), *defaults, *keyword_defaults.values(), *vars(value).values()]
    if kind is weakref.ref:
        return [value()]
    referents = gc.get_referents(value)
    if issubclass(kind, nn.Module):  # classes are not searched, but a forward may refer to the original
        referents.append(inspect.getattr_static(kind, "forward"))
    return referents
