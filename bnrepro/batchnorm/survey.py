"""Run a model on some batches, with each BN normalizing by its batch, and add up what those layers saw."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.layers import BatchNorm, reduced_dims
from bnrepro.batchnorm.transform import batch_statistics
from bnrepro.introspection.batches import Forward, require_iterable, uncompiled
from bnrepro.introspection.exceptions import BadArgument, Notices
from bnrepro.introspection.kinds import has_statistics
from bnrepro.introspection.observing import BatchObserver, BatchStatistics, Calls, Statistics
from bnrepro.introspection.reshuffling import ExampleReservoir, examples_in
from bnrepro.measures.spread import ClassSpread, VarianceAnalysis
from bnrepro.measures.targets import labels_in

SMALL_BATCH = 8


class TooFewValues(Exception):
    """A BN was given one value of each activation."""


def _measure_batch(bn: Any, x: Tensor) -> BatchStatistics:
    """Return the statistics of one input of a BN layer, shaped like those that the layer stores."""
    stored = bn.running_mean
    x = x.to(torch.promote_types(stored.dtype, torch.float32))
    m = x.numel() // stored.numel()
    if x.dim() < 2 or x.shape[1:].numel() % stored.numel() != 0:
        raise ValueError(f"{bn} cannot take an input of shape {tuple(x.shape)}")
    if m < 2:
        raise TooFewValues
    feature_dims = stored.dim() if isinstance(bn, BatchNorm) else 1
    mu, var = batch_statistics(x, reduced_dims(x, feature_dims))
    row_means = x.reshape(len(x), *stored.shape, -1).mean(-1)
    row_var = row_means.var(0, correction=0)
    return BatchStatistics(mu.view_as(stored), var.view_as(stored), m, rows=len(x), row_var=row_var)


class Population:
    """E[x] = E_B[mu_B] and Var[x] = E_B[m / (m - 1) * var_B], where a batch weighs as much as it has values."""

    def __init__(self, first: BatchStatistics) -> None:
        self.spread = VarianceAnalysis(first)
        self._first_m = first.m
        self._sum_of_means = torch.zeros_like(first.mu)
        self._sum_of_variances = torch.zeros_like(first.mu)
        self._total_weight = 0.0

    def add(self, batch: BatchStatistics, examples: int) -> None:
        """Take in one mini-batch, which came from so many examples."""
        weight = batch.m / self._first_m
        unbiased_var = batch.m / (batch.m - 1) * batch.var
        self._sum_of_means = self._sum_of_means + weight * batch.mu
        self._sum_of_variances = self._sum_of_variances + weight * unbiased_var
        self._total_weight += weight
        self.spread.add(batch, examples)

    @property
    def statistics(self) -> Statistics:
        """E[x] and Var[x], as Algorithm 2 has them."""
        return self._sum_of_means / self._total_weight, self._sum_of_variances / self._total_weight

    @property
    def overall(self) -> Statistics:
        """The mean and the variance of all the values together, which do not depend on how they were batched."""
        return self._sum_of_means / self._total_weight, self.spread.total_var


class Survey:
    """One pass over some batches, which gathers the population of each of the named BN layers.

    The model, which should be a copy, keeps its statistics.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Collection[str],
        batches: Iterable[Any],
        forward: Forward | None,
    ) -> None:
        require_iterable(batches)
        self.populations: dict[str, Population] = {}  # by the layer's name, in forward order
        self.places: dict[str, dict[int, Population]] = defaultdict(dict)  # of a layer that is called several times
        self.sample = ExampleReservoir()
        self.batch_count = 0
        self.too_small = 0  # so many batches were left out for this reason
        self.not_finite = 0  # and so many for this
        self.is_labelled = False
        self.model = model
        self._forward = forward
        self._names = {bn: name for name, bn in model.named_modules() if name in layers}
        self._examples_are_known = True
        self._classes = ClassSpread()
        observer = BatchObserver([bn for bn in self._names if has_statistics(bn)], _measure_batch)
        with torch.no_grad(), uncompiled(model), observer:
            for batch in batches:
                self._observe(observer, batch)

    def _observe(self, observer: BatchObserver, batch: Any) -> None:
        """Run the model on one batch, and take in what its BN layers saw, unless that is unusable."""
        self.batch_count += 1
        try:
            _, seen = observer.observe(self.model, batch, self._forward)
        except TooFewValues:
            self.too_small += 1
            self.sample.add(batch)
            return
        for calls in seen.values():
            if not all(call.var.isfinite().all() for call in calls):
                self.not_finite += 1
                return
        self.sample.add(batch)
        self._add_labels(batch)
        self._add_calls(seen, batch)

    def _add_labels(self, batch: Any) -> None:
        labels = labels_in(batch)
        if labels is None:
            return
        self.is_labelled = True
        if labels.numel() == len(labels):  # one class for each example
            self._classes.add(labels.flatten().tolist())

    def _add_calls(self, seen: Calls, batch: Any) -> None:
        size = examples_in(batch)
        if size is None:
            self._examples_are_known = False
        for bn, calls in seen.items():
            name = self._names[bn]
            for place, call in enumerate(calls):
                examples = call.rows if size is None else min(call.rows, size)
                self.populations.setdefault(name, Population(call)).add(call, examples)
                if len(calls) > 1:
                    self.places[name].setdefault(place, Population(call)).add(call, examples)

    @property
    def batch_size(self) -> float:
        """The average number of examples in a batch."""
        return max((population.spread.batch_size for population in self.populations.values()), default=1)

    def _spreads(self) -> list[tuple[str, VarianceAnalysis]]:
        """Return the analyses of variance that can be trusted, by their layers' names."""
        spreads = []
        for name, population in self.populations.items():
            if name in self.places:  # apart, or differences between places would pass for those between batches
                spreads += [(name, place.spread) for place in self.places[name].values()]
            else:
                spreads.append((name, population.spread))
        if 1 < self.batch_size <= SMALL_BATCH:
            # After a BN, the few examples of a small batch depend on each other, and the tests do not hold.
            return spreads[:1]
        return spreads

    @cached_property
    def mixing(self) -> dict[str, float]:
        """The layers where the batches differ more than chance allows, and how many times more."""
        spreads = self._spreads()
        if not spreads or not self._examples_are_known:
            return {}
        first_name, first_spread = spreads[0]
        ratios = {first_name: first_spread.mixing(worst_feature=True)}
        if not ratios[first_name]:
            ratios[first_name] = self._classes.mixing()
        # After a BN, a rarely active feature moves its whole batch alike, so only the average counts.
        for name, spread in spreads[1:]:
            ratios[name] = max(ratios.get(name, 0.0), spread.mixing(worst_feature=False))
        return {name: ratio for name, ratio in ratios.items() if ratio}

    @property
    def labels_are_sorted(self) -> bool:
        """Whether the batches' labels differ more than chance allows."""
        return self._classes.mixing() > 0

    @property
    def is_biased(self) -> bool:
        """Whether the batches are too unlike each other to stand for their population, as they came."""
        hides_variance = any(spread.hides_variance for _, spread in self._spreads())
        all_too_small = self.batch_count > 0 and self.too_small == self.batch_count
        return hides_variance or bool(self.mixing) or all_too_small

    def statistics(self) -> dict[str, Statistics]:
        """Return Algorithm 2's E[x] and Var[x] for each layer, from the batches as they came."""
        return {name: population.statistics for name, population in self.populations.items()}

    def unbiased_statistics(self) -> dict[str, Statistics] | None:
        """Return each layer's statistics, shuffling biased batches first. None if they cannot be shuffled."""
        if not self.is_biased:
            return self.statistics()
        shuffled = self.sample.batches()
        if not shuffled:
            return None
        again = Survey(self.model, list(self._names.values()), shuffled, self._forward)
        return {name: population.overall for name, population in again.populations.items()}

    def require_batches(self) -> None:
        """Raise BadArgument if there are layers to measure, and no batch was large enough."""
        if self._names and self.batch_count == self.too_small:
            need = "batches of at least two examples" if self.batch_count else "at least one batch"
            raise BadArgument(f"Population statistics need {need}")

    def tell_of_exceptions(self, notices: Notices) -> None:
        """Note the batches that were left out, and the layers that were not measured as usual."""
        if self.too_small:
            notices.add(
                f"{self.too_small} of {self.batch_count} batches were left out, since one example has no variance."
            )
        if self.not_finite:
            notices.add(
                f"{self.not_finite} of {self.batch_count} batches were left out, "
                "since their statistics are not finite. Look for NaN in the data or the weights."
            )
        for bn, name in self._names.items():
            if not has_statistics(bn):
                notices.about(bn, "Not measured, since it has no running_mean and running_var")
            elif self.too_small + self.not_finite == self.batch_count:
                notices.about(bn, "Not measured, since no batch was left")
            elif name not in self.populations:
                notices.about(bn, "Not measured, since it did not run in eval mode, or does not normalize as BN does")
            elif name in self.places:
                notices.about(bn, "Called at several places, whose statistics are pooled and may suit none of them")

    def tell_of_bias(self, notices: Notices, remedy: str) -> None:
        """If the batches are biased, note why, followed by the sentence `remedy`."""
        if ratio := max(self.mixing.values(), default=0):
            notices.add(
                f"The batches differ up to {ratio:.0f} times more than chance allows, so they are sorted, "
                f"or come from several domains, which no one set of statistics may suit. {remedy}"
            )
        elif self.is_biased:
            notices.add(f"The batches are so small that much of the variance lies between them. {remedy}")
