"""Algorithm 1, the Batch Normalizing Transform, and its backward pass (section 3)."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def batch_statistics(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mini-batch's mean and its biased variance over `dims`."""
    mu = x.mean(dims, keepdim=True)
    return mu, (x - mu).square().mean(dims, keepdim=True)


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, dims: tuple[int, ...], eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        mu, var = batch_statistics(x, dims)
        std = torch.sqrt(var + eps)
        x_hat = (x - mu) / std  # normalize
        y = gamma * x_hat + beta  # scale and shift

        ctx.save_for_backward(x_hat, gamma, std)
        ctx.dims = dims
        ctx.mark_non_differentiable(mu, var)
        return y, mu, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """The paper's chain rule with dL/dmu and dL/dvar substituted in; g is dL/dy."""
        x_hat, gamma, std = ctx.saved_tensors
        d_gamma = (g * x_hat).sum(ctx.dims, keepdim=True)
        d_beta = g.sum(ctx.dims, keepdim=True)
        m = g.numel() // d_beta.numel()
        d_x = gamma / std * (g - d_beta / m - x_hat * d_gamma / m)
        return d_x, d_gamma, d_beta, None, None


def batch_normalize(
    x: Tensor, gamma: Tensor, beta: Tensor, dims: tuple[int, ...] = (0,), eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y = BN(x), and the mean and biased variance of the mini-batch.

    Statistics are taken over `dims`; gamma and beta broadcast against x, with one value for each statistic.
    """
    if x.dtype in (torch.bfloat16, torch.float16):  # too few digits for a variance
        y, mu, var = batch_normalize(x.float(), gamma.float(), beta.float(), dims, eps)
        return y.to(x.dtype), mu, var
    return _Transform.apply(x, gamma, beta, dims, eps)
