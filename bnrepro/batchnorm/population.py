"""Algorithm 2, step 10: each BN's population statistics, E[x] and Var[x], from training batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnrepro.batchnorm.exceptions import BadArgument, Notices
from bnrepro.batchnorm.graph.batches import Forward, call_on_batch, cannot_run, uncompiled
from bnrepro.batchnorm.graph.copies import Model, copy_of
from bnrepro.batchnorm.graph.kinds import has_statistics, is_batch_norm
from bnrepro.batchnorm.graph.observing import BatchObserver, BatchStatistics, TooFewValues

_HOW_TO_CALL = (
    "Batches come from a DataLoader or a list, and each is the input, (inputs..., label) or a dict. "
    "For any other, give forward=lambda model, batch: model(...)."
)


@dataclass
class Population:
    """E[x] = E_B[mu_B] and Var[x] = E_B[m / (m - 1) * var_B], where a batch weighs as much as it has values."""

    first_m: int
    means: Tensor | float = 0.0
    variances: Tensor | float = 0.0
    weight: float = 0.0

    def add(self, batch: BatchStatistics) -> None:
        mu, var, m, *_ = batch
        weight = m / self.first_m
        self.means = self.means + weight * mu
        self.variances = self.variances + weight * (m / (m - 1) * var)
        self.weight += weight

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self.means / self.weight)

    @property
    def var(self) -> Tensor:
        return torch.as_tensor(self.variances / self.weight)


def with_population_statistics(model: Model, batches: Iterable[Any], forward: Forward | None = None) -> Model:
    """A copy of the model, in eval mode, whose BN layers hold E[x] and Var[x] over these batches.

    Pass shuffled training batches. Each is the input, a tuple that starts with the inputs, or a dict; for any
    other, `forward(model, batch)` runs the model. Dropout is off meanwhile, as it will be at inference. One warning
    names any layer that keeps its old statistics, or is called at several places.

    Raises ValueError if no batch has two examples, if the model cannot run on a batch, or if no BN stores statistics.
    """
    model = copy_of(model)
    notices = Notices(model)
    for bn, population in measure_populations(model, batches, forward, notices).items():
        bn.running_mean.copy_(population.mean)
        bn.running_var.copy_(population.var)
    notices.warn()
    return model


@torch.no_grad()
def measure_populations(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, notices: Notices
) -> dict[Any, Population]:
    """Each BN's population. The model, which should be a copy, ends in eval mode with the statistics that it had."""
    model.eval()
    layers = [layer for layer in model.modules() if is_batch_norm(layer)]
    require_statistics(layers)
    populations: dict[nn.Module, Population] = {}
    shared, too_small, count = set(), 0, 0
    with uncompiled(model), BatchObserver([bn for bn in layers if has_statistics(bn)]) as observer:
        for count, batch in enumerate(batches, start=1):  # noqa: B007
            try:
                seen = observer.observe(forward or call_on_batch, model, batch)
            except TooFewValues:
                too_small += 1
                continue
            except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
                if forward or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise cannot_run(batch, error, _HOW_TO_CALL) from error
            for bn, calls in seen.items():
                for statistics in calls:
                    populations.setdefault(bn, Population(statistics.m)).add(statistics)
                if len(calls) > 1:
                    shared.add(bn)

    if layers and count == too_small:
        need = "batches of at least two examples" if count else "at least one batch"
        raise BadArgument(f"Population statistics need {need}")
    if not layers:
        notices.add("The model has no BN layers.")
    if too_small:
        notices.add(f"{too_small} of {count} batches were left out, since one example has no variance.")
    for bn in layers:
        if not has_statistics(bn):
            notices.about(bn, "Not measured, since it has no running_mean and running_var")
        elif bn not in populations:
            notices.about(bn, "Not measured, since it did not run in eval mode, or does not normalize as BN does")
        elif not populations[bn].var.isfinite().all():
            notices.about(bn, "The statistics are not finite, so look for NaN in the data or the weights")
        elif bn in shared:
            notices.about(bn, "Called at several places, whose statistics are pooled and may suit none of them")
    return populations


def require_statistics(layers: Sequence[nn.Module]) -> None:
    if layers and all(isinstance(bn, _BatchNorm) and not has_statistics(bn) for bn in layers):
        raise BadArgument(f"{layers[0]} stores no statistics. Build it with track_running_stats=True.")
