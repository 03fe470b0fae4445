"""An analysis of variance: do the means of a BN's batches lie further apart than those of random samples would?"""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from bnrepro.introspection.observing import BatchStatistics

_LEVEL = 1e-5  # of each layer's F-test, over all its features
# Enough batches make any difference significant, so it must also be large enough to matter.
_LEAST_RATIO = 3
_LEAST_SHARE = 0.05
_LEAST_LOST_SHARE = 0.1
_ONE_FEATURE = 3  # a single feature must pass a bar that is so many times higher
_TINY = 1e-12


class VarianceAnalysis:
    """Splits the variance of each of a BN's features into that within its batches and that between them."""

    def __init__(self, first: BatchStatistics) -> None:
        self.batches = 0
        self.examples = 0
        self.values = 0
        self._origin = first.mu  # sums around it lose fewer digits
        self._offsets = self._squares = self._within = self._within_examples = torch.zeros_like(first.mu)

    def add(self, batch: BatchStatistics, examples: int) -> None:
        """Take in one batch. The rows of an example, such as its tokens, are alike, so `examples` may be fewer."""
        offset = batch.mu - self._origin
        self._offsets = self._offsets + batch.m * offset
        self._squares = self._squares + batch.m * offset.square()
        self._within = self._within + batch.m * batch.var
        self._within_examples = self._within_examples + examples * batch.row_var
        self.batches += 1
        self.examples += examples
        self.values += batch.m

    @property
    def batch_size(self) -> float:
        return self.examples / self.batches

    @property
    def total_var(self) -> Tensor:
        """The unbiased variance of all the values together, whichever batch they came in."""
        return (self._within + self.values * self._between) / (self.values - 1)

    def mixing(self, worst_feature: bool) -> float:
        """Return how many times more than chance the means vary, or 0 if chance can explain it."""
        ratios, least = self._f_test(self._within_examples, self.examples)
        matters = max(_LEAST_RATIO, _LEAST_SHARE * self.batch_size)
        if ratios.mean() > max(least, matters):
            return float(ratios.mean())
        if worst_feature and ratios.max() > max(least, _ONE_FEATURE * matters):
            return float(ratios.max())
        return 0.0

    @property
    def hides_variance(self) -> bool:
        """Whether much of the variance lies between the batches, where Algorithm 2 does not look."""
        ratios, least = self._f_test(self._within, self.values)
        lost = 1 - (self._within / (self.values - self.batches) + _TINY) / (self.total_var + _TINY)
        return bool(ratios.mean() > least and lost.mean() > _LEAST_LOST_SHARE)

    @property
    def _between(self) -> Tensor:
        return (self._squares / self.values - (self._offsets / self.values).square()).clamp(min=0)

    def _f_test(self, within: Tensor, count: int) -> tuple[Tensor, float]:
        """Return each feature's F statistic, and the least that is significant."""
        from scipy.special import fdtri

        if not 1 < self.batches < count:
            return torch.zeros(1), 1.0
        rounding = _TINY * (1 + self._origin.square())  # so that a constant feature has no ratio
        ratios = (count * self._between / (self.batches - 1)) / (within / (count - self.batches) + rounding)
        return ratios, float(fdtri(self.batches - 1, count - self.batches, 1 - _LEVEL / ratios.numel()))


class ClassSpread:
    """Tests whether the batches' labels differ. It finds sorted classes that look alike to the first BN."""

    def __init__(self) -> None:
        self._batches = 0
        self._totals: Counter[int] = Counter()
        self._squares: dict[int, float] = defaultdict(float)

    def add(self, labels: list[int]) -> None:
        self._batches += 1
        self._totals.update(labels)
        for label, count in Counter(labels).items():
            self._squares[label] += count**2 / len(labels)

    def mixing(self) -> float:
        """Return Pearson's chi-squared over its degrees of freedom, or 0 if chance can explain it."""
        from scipy.special import chdtri

        freedom = (self._batches - 1) * (len(self._totals) - 1)
        if freedom < 1 or not self._batches:
            return 0.0
        examples = self._totals.total()
        ratio = examples * (sum(self._squares[label] / total for label, total in self._totals.items()) - 1) / freedom
        least = max(chdtri(freedom, _LEVEL) / freedom, _LEAST_RATIO, _LEAST_SHARE * examples / self._batches)
        return ratio if ratio > least else 0.0
