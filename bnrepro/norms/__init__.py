"""From the name that --norm takes to a torch layer. The table of names is in settings/norms.py."""

import logging
from functools import cache

import torch
from torch import nn

from bnrepro.errors import BadInput
from bnrepro.norms import layers
from bnrepro.norms.checks import run_checks
from bnrepro.settings.normalized import NormalizedSettings
from bnrepro.settings.norms import NORMS
from bnrepro.settings.own_layer import own_layer

log = logging.getLogger(__name__)


def make_norm(name: str, features: int, maps: bool = False, affine: bool = True) -> nn.Module:
    """A layer for inputs of [example, feature], or with `maps` of [example, feature, row, column]."""
    if name in NORMS:
        return getattr(layers, NORMS[name].layer)(features, maps, affine)
    return own_layer(name)(features)


@torch.random.fork_rng(devices=[])
def check_norm(settings: NormalizedSettings, shape: tuple[int, ...]) -> None:
    """Refuse a user's layer that cannot be made, or fails on this shape or changes it. Warn of its other faults."""
    if (name := settings.norm) in NORMS:
        return
    settings.refuse_edited_layer()  # since a sweep planned this run
    make = own_layer(name)
    try:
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
    _warn_of_faults(name, shape[1], len(shape), make.func)


@cache
def _warn_of_faults(name: str, features: int, rank: int, _imported: object) -> None:
    """Once for the code that was imported, however many runs a sweep has."""
    for check in run_checks(own_layer(name), [features], [rank]).checks:
        if check.outcome == "failed":
            log.warning("%s fails the check %s, and trains all the same. %s", name, check.id, check.detail)
