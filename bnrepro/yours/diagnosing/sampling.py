"""Take a sample of whole batches, as they came, from all over a user's data."""

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from bnrepro.introspection.batches import require_iterable
from bnrepro.introspection.reshuffling import examples_in, per_example_tensors

MOST_EXAMPLES = 5000
MOST_BATCHES = 1000
MOST_BYTES = 2**29
_FEWEST_BATCHES = 8
_STREAM_READ = 10  # a stream may be endless, so no more than so many samples' worth of it are read
_MOST_BATCHES_LISTED = 1_000_000  # a sampler may be endless too


class BatchSample(NamedTuple):
    """Some batches in their own order, and words for where they are from, unless they are all."""

    batches: list[Any]
    origin: str = ""


def sample_of(batches: Iterable[Any]) -> BatchSample:
    """Return a random sample. The first batches would not do, since the data may be sorted."""
    require_iterable(batches)
    if isinstance(batches, Sequence):
        chosen = _choose(len(batches), batches[0]) if batches else []
        return _described([batches[number] for number in chosen], len(batches))
    if isinstance(batches, DataLoader) and _loads_by_index(batches):
        return _sample_of_loader(batches)
    return _sample_of_stream(batches)


def _capacity(first_batch: Any) -> int:
    """Return how many batches like this one a sample holds."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in per_example_tensors(first_batch))
    by_examples = math.ceil(MOST_EXAMPLES / max(1, examples_in(first_batch) or 1))
    by_bytes = MOST_BYTES // max(1, size)
    return max(_FEWEST_BATCHES, min(by_examples, by_bytes, MOST_BATCHES))


def _choose(count: int, first_batch: Any) -> list[int]:
    return sorted(random.Random(0).sample(range(count), min(count, _capacity(first_batch))))


def _described(batches: list[Any], count: int) -> BatchSample:
    return BatchSample(batches, f"{len(batches):,} of {count:,}" if len(batches) < count else "")


def _loads_by_index(loader: DataLoader) -> bool:
    """Return whether the loader only fetches what its batch sampler names, so that it can skip batches."""
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _sample_of_loader(loader: DataLoader) -> BatchSample:
    members = list(itertools.islice(loader.batch_sampler or (), _MOST_BATCHES_LISTED))
    if not members:
        return BatchSample([])

    def load(numbers: Sequence[int], workers: int) -> list[Any]:
        chosen = DataLoader(
            loader.dataset,
            batch_sampler=[members[number] for number in numbers],
            num_workers=workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return list(chosen)

    (first_batch,) = load([0], loader.num_workers)
    return _described(load(_choose(len(members), first_batch), loader.num_workers), len(members))


def _sample_of_stream(batches: Iterable[Any]) -> BatchSample:
    """Keep each batch with the same chance, while reading them once."""
    kept: list[tuple[int, Any]] = []
    generator = random.Random(0)
    capacity = 0
    count = 0
    for count, batch in enumerate(batches, start=1):
        if not kept:
            capacity = _capacity(batch)
        if len(kept) < capacity:
            kept.append((count, batch))
        elif (place := generator.randrange(count)) < capacity:
            kept[place] = (count, batch)
        if count == _STREAM_READ * capacity:
            break
    in_order = [batch for _, batch in sorted(kept, key=lambda numbered: numbered[0])]
    if kept and count == _STREAM_READ * capacity:
        return BatchSample(in_order, f"{capacity:,} of the first {count:,}")
    return _described(in_order, count)
