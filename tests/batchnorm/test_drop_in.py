"""Our layers work where torch's do, and give the same there."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bnrepro.batchnorm import (
    BatchNormWarning,
    ConvBatchNorm,
    PerActivationBatchNorm,
    batch_normalize,
    insert_batch_norm,
)
from tests.batchnorm.helpers import as_if_trained, names_of

X = torch.randn(4, 3, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def penalty_gradient(model):
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def functional(model):
    def loss(x):
        buffers = {name: values.clone() for name, values in model.named_buffers()}
        return torch.func.functional_call(model, buffers, x).sin().sum()

    return loss


def for_each_example(model):
    return torch.func.vmap(torch.func.grad(lambda x: model.eval()(x[None]).sin().sum()))(X)


def traced(model):
    graph_module = torch.fx.symbolic_trace(model)
    return graph_module(X), graph_module.eval()(X)


def scripted(model):
    module = torch.jit.script(model)
    return module(X), module.eval()(X)


USES = {
    "double backward": penalty_gradient,
    "func.grad": lambda model: torch.func.grad(functional(model))(X),
    "func.jvp": lambda model: torch.func.jvp(functional(model), (X,), (X.cos(),)),
    "func.vmap": for_each_example,
    "fx": traced,
    "TorchScript": scripted,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use", USES)
def test_with_torchs_state_dict_we_give_what_torch_gives(use, training):
    theirs, ours = as_if_trained(nn.Sequential(nn.BatchNorm2d(3))).double(), nn.Sequential(ConvBatchNorm(3)).double()
    ours.load_state_dict(theirs.state_dict())
    assert_close(USES[use](ours.train(training)), USES[use](theirs.train(training)))


def test_the_saved_names_are_the_released_ones():
    assert list(ConvBatchNorm(3).state_dict()) == ["gamma", "beta", "running_mean", "running_var"]


def test_forward_mode_and_second_derivatives_match_finite_differences():
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((5, 2), (1, 2), (1, 2))]
    assert torch.autograd.gradcheck(lambda *values: batch_normalize(*values)[0], inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *values: batch_normalize(*values)[0], inputs, check_fwd_over_rev=True)


def test_the_input_may_be_overwritten_before_the_backward_pass():
    bn, x = ConvBatchNorm(3).double(), X.clone().requires_grad_()
    y = x.clone()
    y += bn(y)
    assert_close(torch.autograd.grad(y.sin().sum(), x), torch.autograd.grad((x + bn(x)).sin().sum(), x))


def test_torch_compile_needs_no_graph_break():
    bn = ConvBatchNorm(3).double()
    assert_close(torch.compile(bn, fullgraph=True, backend="eager")(X), bn(X))


def test_update_bn_averages_over_the_batches_as_for_torchs_layer():
    theirs, ours = nn.BatchNorm2d(3).double(), ConvBatchNorm(3).double()
    for layer in (theirs, ours):
        layer(X + 9)
        torch.optim.swa_utils.update_bn([X, 2 * X + 1, X[:2]], layer)
    assert_close((ours.running_mean, ours.running_var), (theirs.running_mean, theirs.running_var))
    assert ours.momentum == 0.1


@pytest.mark.parametrize("training", [True, False])
def test_inserted_layers_are_synchronized_and_normalize_the_same_features(training):
    layers = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.Linear(2, 2), nn.ReLU())  # every dimension is 2
    model = as_if_trained(insert_batch_norm(layers)).double().train(training)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert names_of(converted, nn.SyncBatchNorm) == ["1", "4"]
    assert_close(converted(X), model(X))


def test_a_per_activation_bn_survives_synchronizing_and_is_named():
    model = nn.Sequential(PerActivationBatchNorm((3, 2, 2))).double()
    with pytest.warns(BatchNormWarning, match="per-activation"):
        assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))(X), model(X))
