"""Walk a model's layers, each with the one that is known to run just before it."""

from typing import NamedTuple

from torch import nn


class Place(NamedTuple):
    parent: nn.Module
    name: str
    before: str | None  # only an nn.Sequential says in what order its layers run
    layer: nn.Module


def neighbours(model: nn.Module) -> list[Place]:
    places = []
    for parent in model.modules():
        in_order, before = type(parent).forward is nn.Sequential.forward, None
        # named_children() would pass over a layer that appears twice, such as a shared ReLU.
        for name, layer in parent._modules.items():
            if layer is not None:
                places.append(Place(parent, name, before, layer))
                before = name if in_order else None
    return places


def replace_child(parent: nn.Module, name: str, layer: nn.Module) -> None:
    parent.add_module(name, layer.train(parent.training))
