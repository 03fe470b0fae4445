import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from bnrepro.batchnorm import ConvBatchNorm, LinearBatchNorm, PerActivationBatchNorm, batch_normalize


def assert_matches_torch(ours, theirs, shape, flatten=False):
    random = torch.Generator().manual_seed(0)
    ours, theirs = ours.double(), theirs.double()
    with torch.no_grad():
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.copy_(mine.normal_(generator=random).flatten())
    for training in (True, True, False):
        x = (3 * torch.randn(shape, dtype=torch.float64, generator=random) + 5).requires_grad_()
        g = torch.randn(shape, dtype=torch.float64, generator=random)
        y, expected = ours.train(training)(x), theirs.train(training)(x.flatten(1) if flatten else x).view(shape)
        assert_close(y, expected)
        gradients = torch.autograd.grad(y, [x, *ours.parameters()], g)
        for mine, other in zip(gradients, torch.autograd.grad(expected, [x, *theirs.parameters()], g), strict=True):
            assert_close(mine.flatten(), other.flatten())
        assert_close(ours.running_mean.flatten(), theirs.running_mean)
        assert_close(ours.running_var.flatten(), theirs.running_var)


@given(st.integers(2, 9), st.integers(1, 5))
def test_fully_connected_matches_torch(batch, features):
    assert_matches_torch(LinearBatchNorm(features), nn.BatchNorm1d(features), (batch, features))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(2, 4))
def test_convolutional_matches_torch(batch, maps, side):
    assert_matches_torch(ConvBatchNorm(maps), nn.BatchNorm2d(maps), (batch, maps, side, side + 1))


def test_per_activation_matches_torch_on_the_flattened_maps():
    assert_matches_torch(PerActivationBatchNorm((3, 2, 4)), nn.BatchNorm1d(24), (5, 3, 2, 4), flatten=True)


@pytest.mark.parametrize(("shape", "dims"), [((5, 3), (0,)), ((3, 2, 2, 3), (0, 2, 3)), ((4, 2, 2, 2), (0,))])
def test_backward_matches_finite_differences(shape, dims):
    torch.manual_seed(0)
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, kept, kept)]
    assert torch.autograd.gradcheck(lambda *values: batch_normalize(*values, dims)[0], inputs)


def test_variance_is_biased_to_normalize_and_unbiased_to_store():
    layer = LinearBatchNorm(1, eps=0, momentum=1)
    assert layer(torch.tensor([[1.0], [5.0]])).flatten().tolist() == [-1, 1]
    assert (layer.running_mean.item(), layer.running_var.item()) == (3, 8)


def test_bf16_input_gets_fp32_statistics():
    x, layer = (100 + torch.arange(64.0) % 8)[:, None].bfloat16(), LinearBatchNorm(1, momentum=1)
    assert layer(x).dtype == torch.bfloat16
    assert_close(layer.running_var, x.float().var(0))


def test_one_example_and_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="at least two"):
        LinearBatchNorm(3)(torch.zeros(1, 3))
    with pytest.raises(ValueError, match="cannot take"):
        LinearBatchNorm(3)(torch.zeros(4, 3, 3))
    with pytest.raises(ValueError, match="cannot take"):
        ConvBatchNorm(3)(torch.zeros(4, 1, 2, 2))
