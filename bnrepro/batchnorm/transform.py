"""Algorithm 1, the Batch Normalizing Transform, and its backward pass (section 3)."""

from typing import Any

import torch
from torch import Tensor


def batch_statistics(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the mini-batch's mean and its biased variance over `dims`."""
    mu = x.mean(dims, keepdim=True)
    var = (x - mu).square().mean(dims, keepdim=True)
    return mu, var


class _Transform(torch.autograd.Function):
    """Algorithm 1 as an autograd function, whose backward pass is the paper's."""

    @staticmethod
    def forward(
        x: Tensor, gamma: Tensor, beta: Tensor, dims: tuple[int, ...], eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        mu, var = batch_statistics(x, dims)
        x_hat = (x - mu) / torch.sqrt(var + eps)  # normalize
        y = gamma * x_hat + beta  # scale and shift
        return y, mu.detach(), var.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """The paper's chain rule with dL/dmu and dL/dvar substituted in; g is dL/dy."""
        x_hat, gamma, std = _recall_forward_pass(ctx)
        d_gamma = (g * x_hat).sum(ctx.dims, keepdim=True)
        d_beta = g.sum(ctx.dims, keepdim=True)
        m = g.numel() // d_beta.numel()
        d_x = gamma / std * (g - d_beta / m - x_hat * d_gamma / m)
        return d_x, d_gamma, d_beta, None, None

    # The rest of the class is not in the paper. It serves autograd and torch.func.

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, gamma, _, dims, eps = inputs
        _, mu, var = output
        ctx.dims = dims
        ctx.eps = eps
        ctx.save_for_backward(x, gamma, mu, var)
        ctx.save_for_forward(x, gamma, mu, var)
        ctx.mark_non_differentiable(mu, var)

    @staticmethod
    def jvp(ctx: Any, *changes: Tensor) -> tuple[Tensor, None, None]:
        """Forward mode: the change in y, from small changes in x, gamma and beta."""
        x_hat, gamma, std = _recall_forward_pass(ctx)
        d_x, d_gamma, d_beta, _, _ = changes
        d_mu = d_x.mean(ctx.dims, keepdim=True)
        d_std = (d_x * x_hat).mean(ctx.dims, keepdim=True)
        d_y = gamma / std * (d_x - d_mu - x_hat * d_std) + d_gamma * x_hat + d_beta
        return d_y, None, None


def _recall_forward_pass(ctx: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the forward pass's x_hat, gamma and standard deviation."""
    x, gamma, mu, var = ctx.saved_tensors
    if torch.is_grad_enabled():  # a second derivative needs to see that these depend on x
        mu, var = batch_statistics(x, ctx.dims)
    std = torch.sqrt(var + ctx.eps)
    x_hat = (x - mu) / std
    return x_hat, gamma, std


def batch_normalize(
    x: Tensor, gamma: Tensor, beta: Tensor, dims: tuple[int, ...] = (0,), eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y = BN(x), and the mean and biased variance of the mini-batch.

    Statistics are taken over `dims`; gamma and beta broadcast against x, with one value for each statistic.
    """
    if x.dtype in (torch.bfloat16, torch.float16):  # too few digits for a variance
        y, mu, var = batch_normalize(x.float(), gamma.float(), beta.float(), dims, eps)
        return y.to(x.dtype), mu, var
    if torch.compiler.is_compiling():  # torch.compile derives its own backward pass
        return _Transform.forward(x, gamma, beta, dims, eps)
    return _Transform.apply(x.clone(), gamma, beta, dims, eps)  # the caller may overwrite x before the backward pass
