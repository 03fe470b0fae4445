"""SGD with momentum, whose gradients may come late, as they did in the paper's asynchronous training."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnrepro.models.inception.network import weighted_layers
from bnrepro.models.inception.settings import InceptionSettings

MOMENTUM = 0.9  # GoogLeNet's; the paper does not state its own

Allocator = Callable[[int], np.ndarray]  # gives so many float32 zeros


class DelayedSgd:
    """Applies each gradient `settings.staleness` updates after the weights that it was computed on.

    Half of torch's step goes on visiting 200 small tensors. Given `joined_in`, they become pieces of one tensor
    for the weights, and one for the rest. From then on their gradients must be set in place.
    """

    def __init__(self, network: nn.Module, settings: InceptionSettings, joined_in: Allocator | None = None) -> None:
        self.network = network
        self.staleness = settings.staleness
        self.momentum: dict[Tensor, Tensor] = {}
        # A parameter's gradients that are on their way. That of step t waits in row t % staleness.
        self.in_flight: dict[Tensor, Tensor] = {}

        decayed = {layer.weight for _, layer in weighted_layers(network)}
        weights = [parameter for parameter in network.parameters() if parameter in decayed]
        others = [parameter for parameter in network.parameters() if parameter not in decayed]  # biases, gamma, beta
        if joined_in:
            weights = [self._join(weights, joined_in)]
            others = [self._join(others, joined_in)]
        else:
            for parameter in network.parameters():
                self.momentum[parameter] = torch.zeros_like(parameter)
                self.in_flight[parameter] = parameter.new_zeros(self.staleness, *parameter.shape)
        self.parameters = weights + others

        groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": settings.weight_decay}, {"params": others}]
        self.sgd = torch.optim.SGD(groups, settings.lr, MOMENTUM, fused=True)
        for parameter in self.parameters:
            self.sgd.state[parameter]["momentum_buffer"] = self.momentum[parameter]

    def step(self, step: int, lr: float) -> None:
        """Take in the parameters' gradients of this step, counted from 0, and apply those that are due."""
        if self.staleness:
            self._exchange_gradients(row=step % self.staleness)
        if step < self.staleness:  # no gradient has arrived yet
            return
        for group in self.sgd.param_groups:
            group["lr"] = lr
        self.sgd.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return what a checkpoint must hold, by name. These are not copies."""
        named = {}
        for name, parameter in self.network.named_parameters():
            named[f"momentum.{name}"] = self.momentum[parameter]
            if self.staleness:
                named[f"in_flight.{name}"] = self.in_flight[parameter]
        return named

    def _exchange_gradients(self, row: int) -> None:
        """Put each fresh gradient into the row, and the one that waited there into its place."""
        for parameter in self.parameters:
            if parameter.grad is None:
                continue
            waiting = self.in_flight[parameter][row]
            due = waiting.clone()
            waiting.copy_(parameter.grad)
            parameter.grad.copy_(due)

    def _join(self, parameters: list[nn.Parameter], zeros: Allocator) -> nn.Parameter:
        """Return one flat parameter, of which the given ones are now pieces. So is their state in the optimizer."""
        size = sum(parameter.numel() for parameter in parameters)
        values = torch.from_numpy(zeros(size))
        gradients = torch.from_numpy(zeros(size))
        momentum = torch.from_numpy(zeros(size))
        in_flight = torch.zeros(self.staleness, size)
        start = 0
        for parameter in parameters:
            shape = parameter.shape
            strides = parameter.stride()
            parameter.data = values.as_strided(shape, strides, start).copy_(parameter.data)
            parameter.grad = gradients.as_strided(shape, strides, start)
            self.momentum[parameter] = momentum.as_strided(shape, strides, start)
            self.in_flight[parameter] = in_flight.as_strided((self.staleness, *shape), (size, *strides), start)
            start += parameter.numel()
        joined = nn.Parameter(values)
        joined.grad = gradients
        self.momentum[joined] = momentum
        self.in_flight[joined] = in_flight
        return joined
