"""Which examples make up each step's batch."""

import numpy as np

from bnrepro.data.randomness import Purpose, generator
from bnrepro.errors import BadInput


class BatchOrder:
    """Full batches only. An epoch leaves out the few examples that would not fill one.

    With `thorough`, every epoch is a new permutation. Without, batches are cut once, keep their members and
    only change order: the state of things before section 4.2.1's sixth change.
    """

    def __init__(self, examples: int, batch_size: int, seed: int, thorough: bool = True) -> None:
        if batch_size > examples:
            raise BadInput(
                f"A batch of {batch_size:,} is more than the {examples:,} training images. Lower --batch-size."
            )
        self.examples, self.batch_size, self.seed, self.thorough = examples, batch_size, seed, thorough
        self.steps_an_epoch = examples // batch_size
        self._latest: tuple[int, np.ndarray] | None = None

    def batches(self, step: int, count: int) -> np.ndarray:
        """The examples of the `count` steps that follow `step` earlier ones, a row a step."""
        parts = []
        while count:
            epoch, first = divmod(step, self.steps_an_epoch)
            parts.append(self._epoch(epoch)[first : first + count])
            step, count = step + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            members = generator(Purpose.SHUFFLE, self.seed, epoch if self.thorough else 0).permutation(self.examples)
            batches = members[: self.steps_an_epoch * self.batch_size].reshape(-1, self.batch_size)
            if epoch and not self.thorough:
                batches = generator(Purpose.SHUFFLE, self.seed, epoch).permutation(batches)
            self._latest = epoch, batches
        return self._latest[1]
