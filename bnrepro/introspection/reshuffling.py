"""Take batches apart, and deal a random sample of their examples into shuffled batches."""

import random
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

_MOST_EXAMPLES = 10_000
_MOST_BYTES = 2**28
_BATCH_SIZE = 64
_LEAST_BATCH_SIZE = 4


def per_example_tensors(batch: Any) -> list[Tensor]:
    """Return the batch's tensors, apart from scalars."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]


def example_count(batch: Any) -> int | None:
    """Return the number of examples, or None unless every tensor in the batch has a row for each."""
    sizes = {len(tensor) for tensor in per_example_tensors(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def examples_in(batch: Any) -> int | None:
    """Return the likeliest number of examples, even if the tensors' lengths differ. None if it has no tensor."""
    tensors = per_example_tensors(batch)
    vectors = [tensor for tensor in tensors if tensor.dim() == 1]  # such as the labels
    # A graph's edges are pairs of integers, with the pair first.
    without_edges = [tensor for tensor in tensors if tensor.is_floating_point() or len(tensor) != 2]
    return min(map(len, vectors or without_edges or tensors), default=None)


def take(batch: Any, rows: int | slice) -> Any:
    """Return a copy of these examples. Raises TypeError for a batch that cannot be taken apart."""
    if isinstance(batch, Tensor) and batch.dim():
        return batch[rows].clone()
    if isinstance(batch, Mapping):
        return {key: take(value, rows) for key, value in batch.items()}
    if not isinstance(batch, tuple | list):
        raise TypeError(f"A {type(batch).__name__} has no rows")
    if batch and isinstance(batch[0], str):  # such as the files' names
        return batch[rows]
    parts = [take(part, rows) for part in batch]
    if hasattr(batch, "_make"):  # a named tuple
        return batch._make(parts)
    return parts


class ExampleReservoir:
    """A reservoir sample of the examples in some batches, which need only be read once."""

    def __init__(self) -> None:
        self._examples: list[Any] = []
        self._seen = 0
        self._capacity = _MOST_EXAMPLES
        self._shapes: list[Any] | None = None
        self._random = random.Random(0)

    def add(self, batch: Any) -> None:
        """Offer each example of the batch to the sample. One that cannot be stacked empties it for good."""
        size = example_count(batch)
        tensors = per_example_tensors(batch)
        shapes = [tensor.shape[1:] for tensor in tensors]
        try:
            if not size or self._shapes not in (None, shapes):
                raise TypeError("The examples cannot be stacked")
            self._shapes = shapes
            example_bytes = sum(tensor[0].numel() * tensor.element_size() for tensor in tensors)
            self._capacity = min(self._capacity, _MOST_BYTES // max(1, example_bytes))
            for row in range(size):
                self._offer(batch, row)
        except (TypeError, IndexError):
            self._examples = []
            self._capacity = 0

    def _offer(self, batch: Any, row: int) -> None:
        """Keep this example if there is room, or else with the same chance as every example so far."""
        self._seen += 1
        if len(self._examples) < self._capacity:
            self._examples.append(take(batch, row))
            return
        place = self._random.randrange(self._seen)
        if place < self._capacity:
            self._examples[place] = take(batch, row)

    def batches(self) -> list[Any]:
        """Return the sample in shuffled batches, or none if the examples cannot be stacked or are too large."""
        size = min(_BATCH_SIZE, self._capacity // 16)  # large examples make small batches, to fit in memory
        if size < _LEAST_BATCH_SIZE or not self._examples:
            return []
        self._random.shuffle(self._examples)
        count = max(1, len(self._examples) // size)
        return [default_collate(self._examples[start::count]) for start in range(count)]
