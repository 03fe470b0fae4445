"""The layers that `replace_batch_norm` puts in a BN's place. They are no part of the paper."""

import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm(nn.Module):
    """BN as it is in eval(), in either mode. Its gamma and beta are buffers, so no optimizer moves them."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", gamma.detach())
        self.register_buffer("bias", beta.detach())
        self.register_buffer("running_mean", mean)
        self.register_buffer("running_var", var)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class Bias(nn.Module):
    """Adds a learnt number to each feature, in dimension 1. The layer before a BN usually has no bias of its own."""

    def __init__(self, bias: nn.Parameter) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        features_last = x.movedim(1, -1)
        return (features_last + self.bias.to(x.dtype)).movedim(-1, 1)


class OnLastDimension(nn.Module):
    """Gives a layer the rows of an input whose features are its last dimension."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(0, -2)).reshape(x.shape)
