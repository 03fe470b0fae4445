"""Find the few modules that make a gap, by switching some to training mode and halving that set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnrepro.introspection.reshuffling import examples_in
from bnrepro.measures.scores import Scores
from bnrepro.yours.diagnosing.running import Testbed

CLOSED = 0.7  # the share of a gap that a set of modules must close
_PROBE_EXAMPLES = 500
_MOST_PASSES = 6  # over the whole sample, for all the halving
_MOST_TRIALS = 24


class Gap(NamedTuple):
    """The scores of both modes on one sample. torch's dropout is off in both."""

    testbed: Testbed
    in_training_mode: Scores
    in_eval: Scores

    def share_closed(self, scores: Scores) -> float:
        """Return how much of the gap these scores close, on the batches that they have."""
        whole = self.in_training_mode.on(scores.by_batch).gain_over(self.in_eval).mean
        closed = scores.gain_over(self.in_eval).mean
        if whole == np.inf:  # eval() gives no number at all
            return float(closed == np.inf)
        return closed / whole if whole > 0 else 0.0


class Culprits(NamedTuple):
    """The modules that make a gap, and the score with only those in training mode."""

    modules: list[str]
    score: float
    others: list[str]  # those among them that are no BN
    needs_bn: bool


def find_culprits(gap: Gap, batch_norms: Sequence[str], others: Sequence[str]) -> Culprits:
    """Return the modules that close the gap. Whether they are BN layers is settled first, on the whole sample."""
    suspects = [*batch_norms, *others]
    if batch_norms and others:
        if gap.share_closed(gap.testbed.score("all but BN in training mode", others)) >= CLOSED:
            suspects = list(others)
        else:
            bn_alone = gap.testbed.score("BN alone in training mode", batch_norms)
            if gap.share_closed(bn_alone) >= CLOSED or not gap.in_training_mode.beats(bn_alone):
                suspects = list(batch_norms)
    modules = _halve(gap, suspects)
    score = gap.testbed.score("the modules that were found", modules).mean
    no_bn = [name for name in modules if name in others]
    return Culprits(modules, score, no_bn, needs_bn=len(no_bn) < len(modules))


def _halve(gap: Gap, suspects: list[str]) -> list[str]:
    """Drop halves, then quarters and so on, for as long as the rest closes the gap on a few batches."""
    scored = sorted(gap.in_training_mode.by_batch)
    batch_size = examples_in(gap.testbed.batches[scored[0]]) or 1
    stride = max(1, len(scored) * batch_size // _PROBE_EXAMPLES)
    probe = scored[::stride]
    trials_left = min(_MOST_TRIALS, _MOST_PASSES * len(scored) // len(probe))

    size = len(suspects) // 2
    while size and trials_left:
        start = len(suspects) - size  # from the end, since a later layer can make up for an earlier one
        while start > -size and trials_left:
            rest = suspects[: max(0, start)] + suspects[start + size :]
            if rest:
                trials_left -= 1
                if gap.share_closed(gap.testbed.score("halving", rest, only=probe)) >= CLOSED:
                    suspects = rest
            start -= size
        size = min(size, len(suspects)) // 2 if size > 1 else 0
    return suspects
