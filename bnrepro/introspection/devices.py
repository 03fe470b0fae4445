"""Bring a batch, of any structure, to the device that a model is on."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from bnrepro.torch_state import devices_of


def map_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Return a copy of the batch with each tensor changed, in tuples, lists, any mappings and dataclasses."""

    def changed(part: Any) -> Any:
        if isinstance(part, Tensor):
            return change(part)
        if isinstance(part, PackedSequence):  # its batch sizes must stay on the CPU
            data = change(part.data)
            indices = map_tensors(change, (part.sorted_indices, part.unsorted_indices))
            return PackedSequence(data, part.batch_sizes, *indices)
        if isinstance(part, Mapping):  # one that is no dict, such as a tokenizer's output
            values = {key: map_tensors(change, value) for key, value in part.items()}
            if not (isinstance(part, MutableMapping) and hasattr(part, "__copy__")):
                return values  # a shallow copy of it could share its contents with the original
            same_kind = copy.copy(part)
            same_kind.update(values)
            return same_kind
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            same_class = copy.copy(part)
            for field in dataclasses.fields(part):
                value = map_tensors(change, getattr(part, field.name))
                object.__setattr__(same_class, field.name, value)  # which works on a frozen dataclass too
            return same_class
        return part

    return tree_map(changed, batch, is_leaf=lambda part: isinstance(part, PackedSequence))


def on_device_of(model: nn.Module, batch: Any) -> Any:
    """Return the batch on the model's device. For a model that spans several devices, it stays where it is."""
    return next(placements(model, batch))


def placements(model: nn.Module, batch: Any) -> Iterator[Any]:
    """Yield the batch with all its tensors on the model's device, and then in the other ways that a loop may use.

    Those leave vectors of integers on the CPU, where torch wants the lengths of sequences: first all, then each alone.
    The last moves nothing, for a `forward` that works on the CPU before it moves its input itself.
    """
    devices = devices_of(model)
    if len(devices) != 1:
        yield batch
        return
    (device,) = devices
    if hasattr(batch, "to") and not isinstance(batch, Tensor | PackedSequence | Mapping):  # such as a batch of graphs
        yield batch if device.type == "cpu" else copy.copy(batch).to(device)
        return
    yield _moved(batch, device, staying=())
    if device.type == "cpu":
        return

    vectors = _integer_vectors_on_the_cpu(batch)
    if vectors:
        yield _moved(batch, device, staying=vectors)
    if len(vectors) > 1:
        for place in vectors:
            yield _moved(batch, device, staying=[place])
    yield batch


def _moved(batch: Any, device: torch.device, staying: Collection[int]) -> Any:
    """Return the batch on the device, except for the tensors whose places among its tensors are in `staying`."""
    places = itertools.count()

    def move(tensor: Tensor) -> Tensor:
        if next(places) in staying:
            return tensor
        try:
            return tensor.to(device)
        except TypeError:  # MPS has no float64, which is what a DataLoader makes of Python's floats
            return tensor.float().to(device)

    return map_tensors(move, batch)


def _integer_vectors_on_the_cpu(batch: Any) -> list[int]:
    """Return the places, among the batch's tensors, of the vectors of integers that are on the CPU."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, batch)
    return [
        place
        for place, tensor in enumerate(tensors)
        if tensor.device.type == "cpu" and tensor.dim() == 1 and not tensor.is_floating_point()
    ]
