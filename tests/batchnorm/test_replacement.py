"""replace_batch_norm against torch's own functions, on a copy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision.models import resnet18
from torchvision.ops import FrozenBatchNorm2d

from bnrepro.batchnorm import BatchNormWarning, fold_batch_norm, insert_batch_norm, replace_batch_norm


class BatchNormAct(nn.BatchNorm2d):
    """As timm has it."""

    def __init__(self, features):
        super().__init__(features)
        self.drop = nn.Dropout(0.5)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


def trained(bn):
    torch.manual_seed(0)
    for tensor in (bn.weight, bn.bias, bn.running_mean, bn.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return nn.Sequential(bn)


def expected_of(norm, bn, x):
    if norm == "group":
        return F.group_norm(x, 2, bn.weight, bn.bias)
    if norm == "layer":
        return F.layer_norm(x, x.shape[1:]) * bn.weight[:, None, None] + bn.bias[:, None, None]
    if norm == "frozen":
        return F.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias)
    return x + bn.bias[:, None, None]


@pytest.mark.parametrize("norm", ["group", "layer", "frozen", "none"])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, FrozenBatchNorm2d, BatchNormAct])
def test_each_substitute_computes_what_its_name_says(norm, kind):
    model = trained(kind(16)).double().eval()
    x = torch.randn(3, 16, 2, 5).double()
    expected = expected_of(norm, model[0], x)
    if kind is BatchNormAct:
        expected = expected.relu()
    assert_close(replace_batch_norm(model, norm)(x), expected)


def test_a_frozen_layer_survives_train_and_an_optimizer():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), *trained(nn.BatchNorm2d(4)))
    copy = replace_batch_norm(model, "frozen").requires_grad_().train()
    x = torch.randn(2, 3, 4, 4)
    copy(x).square().sum().backward()
    torch.optim.SGD(copy.parameters(), lr=0.01).step()
    assert not torch.equal(copy[0].weight, model[0].weight)
    for name, tensor in copy[1].state_dict().items():
        assert torch.equal(tensor, model[1].state_dict()[name])
    assert isinstance(fold_batch_norm(copy, x)[1], nn.Identity)


def test_a_built_in_dropout_still_follows_the_mode():
    copy = replace_batch_norm(trained(BatchNormAct(16)), "none")
    x = torch.ones(4, 16, 2, 2)
    assert (copy(x) == 0).any()
    assert (copy.eval()(x) > 0).all()


@pytest.mark.parametrize("norm", ["group", "layer", "frozen", "none", nn.InstanceNorm2d])
def test_a_resnet_learns_without_its_batch_and_shares_nothing_with_the_original(norm):
    model = resnet18(num_classes=3)
    copy = replace_batch_norm(model, norm)
    x = torch.randn(2, 3, 64, 64)
    assert type(copy) is type(model)
    assert_close(copy(x)[:1], copy(x[:1]), rtol=1e-3, atol=1e-3)
    copy(x).sum().backward()
    assert all(parameter.grad is not None for parameter in copy.parameters())
    originals = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert not originals & {tensor.data_ptr() for tensor in copy.state_dict().values()}


def test_layers_chooses_and_a_shared_layer_stays_shared():
    shared = nn.BatchNorm1d(4)
    model = nn.ModuleDict({"backbone": nn.Sequential(shared, shared), "head": nn.BatchNorm1d(4)})
    copy = replace_batch_norm(model, "group", layers=["backbone.*"])
    assert isinstance(copy.head, nn.BatchNorm1d)
    assert isinstance(copy.backbone[0], nn.GroupNorm) and copy.backbone[0] is copy.backbone[1]


def test_an_inserted_bn_on_sequences_keeps_its_last_dimension():
    model = insert_batch_norm(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)))
    x = torch.randn(2, 7, 5)
    assert_close(replace_batch_norm(model, "layer")[1](x), F.layer_norm(x, [5]))


def test_a_bn_without_gamma_and_beta_gets_none():
    for norm in ("group", "frozen", "none"):
        assert not list(replace_batch_norm(nn.BatchNorm1d(4, affine=False), norm).parameters())


def test_what_must_stay_is_named():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4))
    model[0].register_forward_hook(lambda *_: None)
    with pytest.warns(BatchNormWarning, match=r"hooks: 0\.\n.*no statistics to freeze: 1\."):
        copy = replace_batch_norm(model, "frozen")
    assert [isinstance(layer, nn.BatchNorm1d) for layer in copy] == [True, True, False]


@pytest.mark.parametrize(
    ("model", "norm", "words"),
    [
        (nn.BatchNorm1d(4), "groups", "'group'"),
        (nn.BatchNorm1d(4), nn.LayerNorm(4), "function"),
        (nn.BatchNorm1d(4), str, "made a str"),
        (nn.LazyBatchNorm1d(), "group", "lazy"),
        (nn.Linear(4, 4), "group", "no BN"),
    ],
)
def test_bad_arguments_are_refused(model, norm, words):
    with pytest.raises(ValueError, match=words):
        replace_batch_norm(model, norm)
