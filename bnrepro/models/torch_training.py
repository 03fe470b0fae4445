"""What the torch trainers share: optimizers that a checkpoint can hold, one thread, and a look at a user's layer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn

from bnrepro.errors import BadInput
from bnrepro.models.norms import NORMS
from bnrepro.models.norms.checks import run_checks
from bnrepro.models.norms.own_layer import own_layer
from bnrepro.models.settings import NormalizedSettings
from bnrepro.torch_state import borrowed_generators

log = logging.getLogger(__name__)

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
}


def make_optimizer(name: str, network: nn.Module, lr: float) -> torch.optim.Optimizer:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = _OPTIMIZERS[name](trained, lr, fused=True)
    # torch makes the state in the first step. One with no gradient moves nothing, and is then forgotten.
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for tensor in optimizer_tensors(optimizer, network).values():
        tensor.zero_()
    return optimizer


def optimizer_tensors(optimizer: torch.optim.Optimizer, network: nn.Module) -> dict[str, Tensor]:
    """The optimizer's own tensors, not copies."""
    return {
        f"optimizer.{name}.{key}": tensor
        for name, parameter in network.named_parameters()
        for key, tensor in optimizer.state.get(parameter, {}).items()
        if tensor is not None
    }


@contextmanager
def on_one_thread() -> Iterator[None]:
    """At this size a second thread is slower. The caller gets its threads and its random generator back."""
    with borrowed_generators():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def check_norm(settings: NormalizedSettings, shape: tuple[int, ...], warn: bool = True) -> None:
    """Refuse a user's layer that cannot be made, or fails on this shape or changes it. Warn of its other faults."""
    if (name := settings.norm) in NORMS:
        return
    settings.refuse_edited_layer()  # since a sweep planned this run
    make = own_layer(name)
    try:
        with borrowed_generators():
            layer = make(shape[1])
            if not isinstance(layer, nn.Module):
                raise TypeError(f"it gives a {type(layer).__name__}, not a torch.nn.Module")
            outputs = [layer.train(training)(torch.randn(shape)) for training in (True, False)]
    except Exception as error:  # a user's code can raise anything
        raise BadInput(
            f"--norm {name} fails when it is made with {shape[1]} features and given an input of shape {shape}: "
            f"{type(error).__name__}: {error}"
        ) from error
    for output in outputs:
        if getattr(output, "shape", None) != shape:
            found = f"the shape {tuple(output.shape)}" if torch.is_tensor(output) else f"a {type(output).__name__}"
            raise BadInput(f"--norm {name} must keep its input's shape, but for {shape} it returns {found}.")
    if warn:
        _warn_of_faults(name, shape[1], len(shape), make.func)


@cache
def _warn_of_faults(name: str, features: int, rank: int, _imported: object) -> None:
    """Once for the code that was imported, however many runs a sweep has."""
    for check in run_checks(own_layer(name), [features], [rank]).checks:
        if check.outcome == "failed":
            log.warning("%s fails the check %s, and trains all the same. %s", name, check.id, check.detail)
