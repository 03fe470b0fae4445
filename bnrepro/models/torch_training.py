"""What the torch trainers share: optimizers that a checkpoint can hold, one thread, and a look at a user's layer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn

from bnrepro.errors import BadInput
from bnrepro.models.norms import NORMS
from bnrepro.models.norms.checks import describe_output, run_checks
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
    """Return an optimizer whose state exists already, so that a checkpoint can be copied into it."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = _OPTIMIZERS[name](trainable, lr, fused=True)
    # torch makes the state in the first step. So take one with a gradient of zero, and then zero the state.
    for parameter in trainable:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for tensor in optimizer_tensors(optimizer, network).values():
        tensor.zero_()
    return optimizer


def optimizer_tensors(optimizer: torch.optim.Optimizer, network: nn.Module) -> dict[str, Tensor]:
    """Return the optimizer's state, under a checkpoint's names. The tensors are its own, not copies."""
    tensors = {}
    for name, parameter in network.named_parameters():
        for key, tensor in optimizer.state.get(parameter, {}).items():
            if tensor is not None:
                tensors[f"optimizer.{name}.{key}"] = tensor
    return tensors


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Run torch on one thread, and then give the caller its threads and its random generator back.

    The networks that read digits are so small that a second thread is slower.
    """
    with borrowed_generators():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def check_norm(settings: NormalizedSettings, shape: tuple[int, ...], warn: bool = True) -> None:
    """Refuse a user's layer that cannot be made, or fails on this shape or changes it. Warn of its other faults."""
    norm = settings.norm
    if norm in NORMS:
        return
    settings.refuse_edited_layer()  # it may have been edited since a sweep planned this run
    make_layer = own_layer(norm)
    features = shape[1]
    try:
        with borrowed_generators():
            layer = make_layer(features)
            if not isinstance(layer, nn.Module):
                raise TypeError(f"it gives a {type(layer).__name__}, not a torch.nn.Module")
            outputs = [layer.train(training)(torch.randn(shape)) for training in (True, False)]
    except Exception as error:  # a user's code can raise anything
        raise BadInput(
            f"--norm {norm} fails when it is made with {features} features and given an input of shape {shape}: "
            f"{type(error).__name__}: {error}"
        ) from error
    for output in outputs:
        if getattr(output, "shape", None) != shape:
            raise BadInput(
                f"--norm {norm} must keep its input's shape, but for {shape} it returns {describe_output(output)}."
            )
    if warn:
        _warn_of_faults(norm, features, len(shape), make_layer.func)


@cache
def _warn_of_faults(norm: str, features: int, rank: int, _imported: object) -> None:
    """Log each check that the layer fails.

    `_imported` is only a key of the cache, so that a sweep warns once for the same code, however many runs it has.
    """
    for check in run_checks(own_layer(norm), [features], [rank]).checks:
        if check.outcome == "failed":
            log.warning("%s fails the check %s, and trains all the same. %s", norm, check.id, check.detail)
