"""Which examples make up each step's batch."""

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput


class BatchOrder:
    """Shuffles the examples into full batches. An epoch leaves out the few that would not fill one.

    With `thorough`, every epoch is a new permutation. Without, batches are cut once, keep their members and
    only change order: the state of things before section 4.2.1's sixth change.
    """

    def __init__(self, examples: int, batch_size: int, seed: int, thorough: bool = True) -> None:
        if batch_size > examples:
            raise BadInput(
                f"A batch of {batch_size:,} is more than the {examples:,} training images. Lower --batch-size."
            )
        self.examples = examples
        self.batch_size = batch_size
        self.seed = seed
        self.thorough = thorough
        self.steps_an_epoch = examples // batch_size
        self._latest: tuple[int, np.ndarray] | None = None  # an epoch and its batches

    def batches(self, step: int, count: int) -> np.ndarray:
        """Return the examples of the `count` steps that follow `step` earlier ones, a row a step."""
        parts = []
        while count:
            epoch, first = divmod(step, self.steps_an_epoch)
            part = self._epoch(epoch)[first : first + count]
            parts.append(part)
            step += len(part)
            count -= len(part)
        return np.concatenate(parts)

    def _epoch(self, epoch: int) -> np.ndarray:
        """Return all the batches of an epoch, a row a step."""
        if self._latest is None or self._latest[0] != epoch:
            epoch_of_cutting = epoch if self.thorough else 0
            members = generator(Purpose.SHUFFLE, self.seed, epoch_of_cutting).permutation(self.examples)
            batches = members[: self.steps_an_epoch * self.batch_size].reshape(-1, self.batch_size)
            if epoch and not self.thorough:
                batches = generator(Purpose.SHUFFLE, self.seed, epoch).permutation(batches)
            self._latest = epoch, batches
        return self._latest[1]


class FewClassesOrder:
    """Batches that are not independent samples: each takes equally from a few classes, chosen anew every step."""

    _STEPS_AT_A_TIME = 100

    def __init__(self, labels: np.ndarray, batch_size: int, classes_per_batch: int, seed: int) -> None:
        self.by_class = np.argsort(labels, kind="stable")
        _, self.starts, self.sizes = np.unique(labels[self.by_class], return_index=True, return_counts=True)
        if classes_per_batch > len(self.sizes):
            raise BadInput(f"The training images have only {len(self.sizes)} classes. Lower --classes-per-batch.")
        self.slots = np.arange(batch_size) % classes_per_batch  # which of a step's classes fills each place
        self.seed = seed

    def batches(self, step: int, count: int) -> np.ndarray:
        """Return the examples of the `count` steps that follow `step` earlier ones, a row a step."""
        first_block, skipped = divmod(step, self._STEPS_AT_A_TIME)
        last_block = (step + count - 1) // self._STEPS_AT_A_TIME
        batches = np.concatenate([self._block(block) for block in range(first_block, last_block + 1)])
        return batches[skipped : skipped + count]

    def _block(self, block: int) -> np.ndarray:
        """Draw the batches of one block of steps, a row a step."""
        random = generator(Purpose.SHUFFLE, self.seed, block)
        shuffled_classes = random.random((self._STEPS_AT_A_TIME, len(self.sizes))).argsort(axis=1)
        classes = shuffled_classes[:, self.slots]
        places_in_class = random.integers(self.sizes[classes])
        return self.by_class[self.starts[classes] + places_in_class]
