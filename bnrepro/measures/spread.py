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
        # Sums over the batches. Each batch counts once for each of its values, or in the last for each example.
        self._offsets = torch.zeros_like(first.mu)  # of the batches' means from the origin
        self._squares = torch.zeros_like(first.mu)  # of those offsets
        self._within = torch.zeros_like(first.mu)  # the variances of the values
        self._within_examples = torch.zeros_like(first.mu)  # the variances of the rows' means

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
        """The average number of examples in a batch."""
        return self.examples / self.batches

    @property
    def total_var(self) -> Tensor:
        """The unbiased variance of all the values together, whichever batch they came in."""
        return (self._within + self.values * self._between) / (self.values - 1)

    def mixing(self, worst_feature: bool) -> float:
        """Return how many times more than chance the means vary, or 0 if chance can explain it.

        The average over the features decides. With `worst_feature`, one feature that stands out is enough too.
        """
        ratios, least_significant = self._f_test(self._within_examples, self.examples)
        least_that_matters = max(_LEAST_RATIO, _LEAST_SHARE * self.batch_size)
        if ratios.mean() > max(least_significant, least_that_matters):
            return float(ratios.mean())
        if worst_feature and ratios.max() > max(least_significant, _ONE_FEATURE * least_that_matters):
            return float(ratios.max())
        return 0.0

    @property
    def hides_variance(self) -> bool:
        """Whether much of the variance lies between the batches, where Algorithm 2 does not look."""
        ratios, least_significant = self._f_test(self._within, self.values)
        within_var = self._within / (self.values - self.batches)
        lost_share = 1 - (within_var + _TINY) / (self.total_var + _TINY)
        return bool(ratios.mean() > least_significant and lost_share.mean() > _LEAST_LOST_SHARE)

    @property
    def _between(self) -> Tensor:
        """The variance of the batches' means."""
        mean_square = self._squares / self.values
        mean_offset = self._offsets / self.values
        return (mean_square - mean_offset.square()).clamp(min=0)

    def _f_test(self, within: Tensor, count: int) -> tuple[Tensor, float]:
        """Return each feature's F statistic, and the least that is significant."""
        from scipy.special import fdtri

        if not 1 < self.batches < count:
            return torch.zeros(1), 1.0
        rounding = _TINY * (1 + self._origin.square())  # so that a constant feature has no ratio
        freedom_between = self.batches - 1
        freedom_within = count - self.batches
        mean_square_between = count * self._between / freedom_between
        mean_square_within = within / freedom_within
        ratios = mean_square_between / (mean_square_within + rounding)
        level_per_feature = _LEVEL / ratios.numel()
        return ratios, float(fdtri(freedom_between, freedom_within, 1 - level_per_feature))


class ClassSpread:
    """Tests whether the batches' labels differ. It finds sorted classes that look alike to the first BN."""

    def __init__(self) -> None:
        self._batches = 0
        self._totals: Counter[int] = Counter()
        self._squares: dict[int, float] = defaultdict(float)

    def add(self, labels: list[int]) -> None:
        """Take in one batch's labels."""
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
        squared_shares = sum(self._squares[label] / total for label, total in self._totals.items())
        chi_squared = examples * (squared_shares - 1)
        ratio = chi_squared / freedom
        least_significant = chdtri(freedom, _LEVEL) / freedom
        least_that_matters = max(_LEAST_RATIO, _LEAST_SHARE * examples / self._batches)
        return ratio if ratio > max(least_significant, least_that_matters) else 0.0
