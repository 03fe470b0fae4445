"""Copy a model, so that running or editing the copy cannot touch the original."""

import copy
import dis
import gc
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, is_lazy

from bnrepro.introspection.exceptions import BadArgument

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
    replacements = replacements or {}
    handed_over = {id(tensor) for new in replacements.values() for tensor in (*new.parameters(), *new.buffers())}
    state = [tensor for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in handed_over]
    copied = _deep_copy(model, replacements, {})
    if leading_back := _holders(state, within=copied):
        copied = _deep_copy(model, replacements, leading_back)
        if _holders(state, within=copied):
            raise BadArgument(
                "The model cannot be copied: a forward, a hook or an attribute would still refer to the original, "
                "through a weak reference or a variable outside its class. Make it reach its layers through self."
            )
    return copied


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


def outer_variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that the function takes from its module and from the functions around it."""
    variables = {
        name: function.__globals__[name] for name in _global_names(function.__code__) & function.__globals__.keys()
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _deep_copy(model: Model, replacements: Mapping[nn.Module, nn.Module], leading_back: dict[int, Any]) -> Model:
    """Deep-copy the model, and also the functions among `leading_back`, which hold on to the original."""
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    # deepcopy refuses unfilled buffers, and computed tensors such as the weight that pruning leaves on a layer.
    for value in _contents(model)[0].values():
        if isinstance(value, UninitializedBuffer):
            memo[id(value)] = UninitializedBuffer(device=value.device, dtype=value.dtype)  # type: ignore[call-arg]
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    wrappers = [layer for layer in model.modules() if isinstance(layer, nn.parallel.DistributedDataParallel)]
    for wrapper in wrappers:
        memo[id(wrapper)] = Undistributed().train(wrapper.training)
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is not None:  # which cannot be copied
            memo[id(layer.process_group)] = layer.process_group
    given = set(memo)
    functions = [holder for holder in leading_back.values() if isinstance(holder, FunctionType)]
    for function in functions:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, dict(function.__globals__), closure=cells)

    def moved(value: Any) -> Any:
        if id(value) not in leading_back:
            return value
        if isinstance(value, MethodType):
            return MethodType(moved(value.__func__), moved(value.__self__))
        return with_twins(copy.deepcopy(value, memo))

    def with_twins(value: Any) -> Any:
        """deepcopy keeps a method's function and, from Python 3.14, every function, whatever its memo holds."""
        if isinstance(value, FunctionType):
            return memo.get(id(value), value)
        if isinstance(value, MethodType) and id(value.__func__) in memo:
            return MethodType(memo[id(value.__func__)], value.__self__)
        if type(value) is tuple and any(map(callable, value)):
            return tuple(map(with_twins, value))
        return value

    try:
        copied = copy.deepcopy(model, memo)
        for wrapper in wrappers:
            memo[id(wrapper)].module = copy.deepcopy(wrapper.module, memo)
        for function in functions:
            twin = memo[id(function)]
            cells_by_name = dict(zip(twin.__code__.co_freevars, twin.__closure__ or (), strict=True))
            for name, value in outer_variables(function).items():
                if name in cells_by_name:
                    cells_by_name[name].cell_contents = moved(value)
                elif name in twin.__globals__:
                    twin.__globals__[name] = moved(value)
            twin.__defaults__ = tuple(map(moved, function.__defaults__ or ()))
            twin.__kwdefaults__ = {name: moved(value) for name, value in (function.__kwdefaults__ or {}).items()}
            vars(twin).update({name: moved(value) for name, value in vars(function).items()})
    except (TypeError, RuntimeError) as error:
        raise BadArgument(f"The model cannot be copied: {error}. Remove the attribute that holds this.") from error
    if functions:
        for key in memo.keys() - given - {id(memo)}:  # under its own id, the memo keeps the originals alive
            _replace_contents(memo[key], with_twins)
    return copied


def _replace_contents(holder: Any, replace: Callable[[Any], Any]) -> None:
    """In place: a list's items, a dict's values, a partial's function and arguments, or an object's attributes."""
    if isinstance(holder, list):
        holder[:] = map(replace, holder)
    elif isinstance(holder, dict):
        for key, value in list(holder.items()):
            if (new := replace(value)) is not value:
                holder[key] = new
    elif isinstance(holder, partial):
        keywords = {name: replace(value) for name, value in holder.keywords.items()}
        holder.__setstate__((replace(holder.func), replace(holder.args), keywords, vars(holder)))  # type: ignore[attr-defined]
    elif isinstance(getattr(holder, "__dict__", None), dict):
        _replace_contents(vars(holder), replace)


def _holders(tensors: Iterable[Tensor], within: nn.Module) -> dict[int, Any]:
    """Return, by id, all that can be reached from this model and leads to one of these tensors."""
    contents, held_by = _contents(within)
    holders = {}
    waiting = [id(tensor) for tensor in tensors if id(tensor) in contents]
    while waiting:
        key = waiting.pop()
        if key not in holders:
            holders[key] = contents[key]
            waiting += held_by[key]
    return holders


def _contents(model: nn.Module) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Return, by id, all that can be reached from the model, and what holds each."""
    contents: dict[int, Any] = {id(model): model}
    held_by: dict[int, list[int]] = defaultdict(list)
    waiting: list[Any] = [model]
    while waiting:
        holder = waiting.pop()
        for value in filter(gc.is_tracked, _held(holder)):
            held_by[id(value)].append(id(holder))
            if id(value) not in contents:
                contents[id(value)] = value
                waiting.append(value)
    return contents, held_by


def _held(value: Any) -> list[Any]:
    """Return the objects that this one refers to directly."""
    kind = type(value)
    if issubclass(kind, Tensor | type | ModuleType | FrameType):
        return []
    if kind is FunctionType:
        variables = outer_variables(value)
        if value.__globals__.get("__name__", "").startswith("torch."):  # its globals lead through all of torch
            variables = {name: variables.get(name) for name in value.__code__.co_freevars}
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*variables.values(), *defaults, *vars(value).values()]
    if kind is weakref.ref:
        return [value()]
    forward = [inspect.getattr_static(kind, "forward")] if issubclass(kind, nn.Module) else []
    return gc.get_referents(value) + forward
