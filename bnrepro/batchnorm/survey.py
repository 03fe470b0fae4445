"""Run a model on some batches, with each BN normalizing by its batch, and add up what those layers saw."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.batchnorm.exceptions import BadArgument, Notices
from bnrepro.batchnorm.graph.batches import Forward, uncompiled
from bnrepro.batchnorm.graph.kinds import has_statistics
from bnrepro.batchnorm.graph.observing import BatchObserver, BatchStatistics, TooFewValues
from bnrepro.batchnorm.graph.reshuffling import ExampleReservoir, per_example_tensors
from bnrepro.batchnorm.graph.scores import labels_in
from bnrepro.batchnorm.graph.spread import ClassSpread, VarianceAnalysis

Statistics = tuple[Tensor, Tensor]  # a mean and a variance for each feature

SMALL_BATCH = 8


class Population:
    """E[x] = E_B[mu_B] and Var[x] = E_B[m / (m - 1) * var_B], where a batch weighs as much as it has values."""

    def __init__(self, first: BatchStatistics) -> None:
        self.spread = VarianceAnalysis(first)
        self._first_m = first.m
        self._means = self._variances = torch.zeros_like(first.mu)
        self._weight = 0.0

    def add(self, batch: BatchStatistics, examples: int) -> None:
        weight = batch.m / self._first_m
        self._means = self._means + weight * batch.mu
        self._variances = self._variances + weight * (batch.m / (batch.m - 1) * batch.var)
        self._weight += weight
        self.spread.add(batch, examples)

    @property
    def statistics(self) -> Statistics:
        return self._means / self._weight, self._variances / self._weight

    @property
    def overall(self) -> Statistics:
        """With the variance of all the values together, which does not depend on how they were batched."""
        return self._means / self._weight, self.spread.total_var


class Survey:
    """One pass. The model, which should be a copy, keeps its statistics. Layers are known by name, in forward order."""

    def __init__(
        self,
        model: nn.Module,
        layers: Collection[str],
        batches: Iterable[Any],
        forward: Forward | None,
        on_output: Callable[[Any, Any], None] = lambda output, batch: None,
    ) -> None:
        require_iterable(batches)
        self.populations: dict[str, Population] = {}
        self.places: dict[str, dict[int, Population]] = defaultdict(dict)  # of a layer that is called several times
        self.sample = ExampleReservoir()
        self.count = self.too_small = self.not_finite = 0
        self.is_labelled = False
        self.model, self._forward = model, forward
        self._names = {bn: name for name, bn in model.named_modules() if name in layers}
        self._examples_are_known = True
        self._classes = ClassSpread()
        observer = BatchObserver([bn for bn in self._names if has_statistics(bn)])
        with torch.no_grad(), uncompiled(model), observer:
            for batch in batches:
                self._observe(observer, batch, on_output)

    def _observe(self, observer: BatchObserver, batch: Any, on_output: Callable[[Any, Any], None]) -> None:
        self.count += 1
        try:
            output, seen = observer.observe(self.model, batch, self._forward)
        except TooFewValues:
            self.too_small += 1
            self.sample.add(batch)
            return
        if not all(call.var.isfinite().all() for calls in seen.values() for call in calls):
            self.not_finite += 1
            return
        on_output(output, batch)
        self.sample.add(batch)
        if (labels := labels_in(batch)) is not None:
            self.is_labelled = True
            if labels.numel() == len(labels):
                self._classes.add(labels.flatten().tolist())
        sizes = [len(tensor) for tensor in per_example_tensors(batch)]
        self._examples_are_known &= bool(sizes)
        for bn, calls in seen.items():
            name = self._names[bn]
            for place, call in enumerate(calls):
                examples = min([call.rows, *sizes])
                self.populations.setdefault(name, Population(call)).add(call, examples)
                if len(calls) > 1:
                    self.places[name].setdefault(place, Population(call)).add(call, examples)

    @property
    def batch_size(self) -> float:
        return max((each.spread.batch_size for each in self.populations.values()), default=1)

    def _spreads(self) -> list[tuple[str, VarianceAnalysis]]:
        """Each place has its own, so that the differences between places are not taken for those between batches."""
        places = {name: self.places.get(name, {0: whole}) for name, whole in self.populations.items()}
        spreads = [(name, population.spread) for name, each in places.items() for population in each.values()]
        # After a BN, the few examples of a small batch depend on each other, and the tests do not hold.
        return spreads[:1] if 1 < self.batch_size <= SMALL_BATCH else spreads

    @cached_property
    def mixing(self) -> dict[str, float]:
        """The layers where the batches differ more than chance allows, and how many times more."""
        ratios: dict[str, float] = {}
        for name, spread in self._spreads() if self._examples_are_known else []:
            if ratios:  # after a BN, a rarely active feature moves its whole batch alike, so only the average counts
                ratios[name] = max(ratios.get(name, 0.0), spread.mixing(worst_feature=False))
            else:
                ratios[name] = spread.mixing(worst_feature=True) or self._classes.mixing()
        return {name: ratio for name, ratio in ratios.items() if ratio}

    @property
    def is_biased(self) -> bool:
        """Whether the batches are too unlike each other to stand for their population, as they came."""
        hides_variance = any(spread.hides_variance for _, spread in self._spreads())
        return hides_variance or bool(self.mixing) or 0 < self.too_small == self.count

    def statistics(self) -> dict[str, Statistics]:
        """Algorithm 2's, by layer."""
        return {name: population.statistics for name, population in self.populations.items()}

    def unbiased_statistics(self) -> dict[str, Statistics] | None:
        """Biased batches are shuffled, and surveyed again. None if they cannot be."""
        if not self.is_biased:
            return self.statistics()
        if not (shuffled := self.sample.batches()):
            return None
        again = Survey(self.model, list(self._names.values()), shuffled, self._forward)
        return {name: population.overall for name, population in again.populations.items()}

    def require_batches(self) -> None:
        if self._names and self.count == self.too_small:
            need = "batches of at least two examples" if self.count else "at least one batch"
            raise BadArgument(f"Population statistics need {need}")

    def tell_of_exceptions(self, notices: Notices) -> None:
        if self.too_small:
            notices.add(f"{self.too_small} of {self.count} batches were left out, since one example has no variance.")
        if self.not_finite:
            notices.add(
                f"{self.not_finite} of {self.count} batches were left out, since their statistics are not finite. "
                "Look for NaN in the data or the weights."
            )
        for bn, name in self._names.items():
            if not has_statistics(bn):
                notices.about(bn, "Not measured, since it has no running_mean and running_var")
            elif self.too_small + self.not_finite == self.count:
                notices.about(bn, "Not measured, since no batch was left")
            elif name not in self.populations:
                notices.about(bn, "Not measured, since it did not run in eval mode, or does not normalize as BN does")
            elif name in self.places:
                notices.about(bn, "Called at several places, whose statistics are pooled and may suit none of them")

    def tell_of_bias(self, notices: Notices, remedy: str) -> None:
        if ratio := max(self.mixing.values(), default=0):
            notices.add(
                f"The batches differ up to {ratio:.0f} times more than chance allows, so they are sorted, "
                f"or come from several domains, which no one set of statistics may suit. {remedy}"
            )
        elif self.is_biased:
            notices.add(f"The batches are so small that much of the variance lies between them. {remedy}")


def require_iterable(batches: Any) -> None:
    if isinstance(batches, Mapping) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise BadArgument(f"The batches must be a DataLoader or a list, and this is a {type(batches).__name__}.")
