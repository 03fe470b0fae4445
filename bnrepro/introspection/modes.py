"""Put chosen modules of a copy into training mode, and keep a user's function away from the original."""

import threading
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from bnrepro.introspection.batches import Forward
from bnrepro.introspection.copies import copy_of
from bnrepro.introspection.exceptions import BadArgument

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_TORCHS_WITH_TWO_MODES = (_NormBase, nn.RReLU)  # in torch's other layers, the mode switches only dropout


def modules_with_two_modes(model: nn.Module) -> list[str]:
    """Name the modules that `model.train()` switches, and that may then do more than turn on torch's dropout.

    If the model came partly in training mode, what its owner has put into eval() is left out.
    """
    trained = dict(copy_of(model).train().named_modules())
    came_in_training_mode = any(module.training for module in model.modules() if list(module.parameters(False)))
    names = []
    for name, module in model.named_modules():
        if name not in trained or not trained[name].training:
            continue
        if came_in_training_mode and not module.training:
            continue
        is_torchs = type(module).__module__.startswith("torch.nn.modules.")
        if isinstance(module, _TORCHS_WITH_TWO_MODES) or not is_torchs:
            names.append(name)
    return names


class WithoutDropout(TorchFunctionMode):
    """Within this, torch's dropout does nothing, and the named modules of `model`, a copy, are in training mode.

    A SyncBatchNorm that trains would wait for the other processes, so it only gets its batch's statistics.
    """

    def __init__(self, model: nn.Module, training: Collection[str] = ()) -> None:
        super().__init__()
        self._means_of_synchronized = set()
        for name, module in model.named_modules():
            if name not in training:
                continue
            if isinstance(module, nn.SyncBatchNorm):
                self._means_of_synchronized.add(id(module.running_mean))
            else:
                module.training = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is F.batch_norm and id(args[1]) in self._means_of_synchronized:
            kwargs = kwargs | {"training": True}
        return func(*args, **kwargs)


def kept_from(original: nn.Module, forward: Forward | None) -> Forward | None:
    """Return the user's `forward`, made to refuse a call of the original model, or of a part that stores a state."""
    if forward is None:
        return None
    guarded = [module for module in original.modules() if module is original or list(module.buffers(recurse=False))]

    def guarded_forward(model: nn.Module, batch: Any) -> Any:
        with ExitStack() as hooks:
            for module in guarded:
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hook = partial(_refuse_call, threading.get_ident())
                    hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            return forward(model, batch)

    return guarded_forward


def _refuse_call(thread: int, *_: Any) -> None:
    if threading.get_ident() == thread:  # another may be serving with the model
        raise BadArgument(
            "forward= ran your own model, and not the copy that it was given. "
            "Use its first argument: forward=lambda model, batch: model(...)."
        )
