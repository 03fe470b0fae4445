"""SGD with momentum, and L2 on the weights alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bnrepro.models.inception.network import weighted_layers
from bnrepro.models.inception.settings import InceptionSettings

MOMENTUM = 0.9  # GoogLeNet's; the paper does not state its own


def make_optimizer(
    network: nn.Module, settings: InceptionSettings, joined_in: Callable[[int], Any] | None = None
) -> tuple[torch.optim.SGD, dict[Tensor, Tensor]]:
    """Also return each parameter's momentum.

    Half of torch's step goes on visiting 200 small tensors. Given `joined_in`, which allocates zeros, they become
    pieces of one tensor for each group. From then on their gradients must be set in place.
    """
    decayed = {layer.weight for _, layer in weighted_layers(network)}
    weights = [each for each in network.parameters() if each in decayed]
    others = [each for each in network.parameters() if each not in decayed]  # biases, gamma and beta
    momentum: dict[Tensor, Tensor] = {each: torch.zeros_like(each) for each in network.parameters()}
    if joined_in:
        weights, others = ([_join(group, momentum, joined_in)] for group in (weights, others))
    groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": settings.weight_decay}, {"params": others}]
    optimizer = torch.optim.SGD(groups, settings.lr, MOMENTUM, fused=True)
    for each in weights + others:
        optimizer.state[each]["momentum_buffer"] = momentum[each]
    return optimizer, momentum


def _join(parameters: list[nn.Parameter], momentum: dict[Tensor, Tensor], zeros: Callable[[int], Any]) -> nn.Parameter:
    values, gradients, velocities = (torch.from_numpy(zeros(sum(map(torch.numel, parameters)))) for _ in range(3))
    start = 0
    for each in parameters:
        piece = each.shape, each.stride(), start
        each.data = values.as_strided(*piece).copy_(each.data)
        each.grad, momentum[each] = gradients.as_strided(*piece), velocities.as_strided(*piece)
        start += each.numel()
    joined = nn.Parameter(values)
    joined.grad, momentum[joined] = gradients, velocities
    return joined
