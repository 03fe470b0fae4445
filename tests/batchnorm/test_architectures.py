"""Folding on other people's architectures, against torch's own fuser. Weights are random; nothing is downloaded."""

import pytest
import timm
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torchvision import models

from bnrepro.batchnorm import fold_batch_norm, insert_batch_norm, with_population_statistics
from tests.batchnorm.helpers import as_if_trained, names_of, with_warning

SHALLOW = [1, 1, 1, 1]
TORCHVISION = {
    "resnet18": models.resnet18,
    "resnext": lambda: models.ResNet(models.resnet.Bottleneck, SHALLOW, groups=4, width_per_group=4),
    "densenet": lambda: models.DenseNet(8, (2, 2, 2, 2), 16),
    "googlenet": lambda: models.GoogLeNet(10, aux_logits=True, init_weights=False),
    "mobilenet_v2": lambda: models.mobilenet_v2(width_mult=0.25),
    "mobilenet_v3": models.mobilenet_v3_small,
    "mnasnet": models.mnasnet0_5,
    "shufflenet_v2": models.shufflenet_v2_x0_5,
    "efficientnet": models.efficientnet_b0,
    "regnet": models.regnet_y_400mf,
    "fcn": lambda: models.segmentation.fcn._fcn_resnet(models.ResNet(models.resnet.Bottleneck, SHALLOW), 5, False),
    "lraspp": lambda: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
}
TIMM = [
    "resnet10t",
    "test_byobnet",
    "dla46_c",
]


def logits(output):
    return output["out"] if isinstance(output, dict) else output


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
@torch.no_grad()
def test_folding_keeps_the_outputs_and_does_all_that_fuse_does(name):
    model, x = TORCHVISION[name]() if name in TORCHVISION else timm.create_model(name), torch.randn(8, 3, 64, 64)
    # With the data's own statistics the signal reaches the output, so that a wrong fold anywhere shows there.
    model, _ = with_warning(with_population_statistics, as_if_trained(model), [x])
    folded, said = with_warning(fold_batch_norm, model)
    expected = logits(model(x[:2]))
    assert type(folded) is type(model)
    assert (logits(folded(x[:2])) - expected).abs().max() < 1e-3 * (expected[0] - expected[1]).abs().max()

    def called(graph_module):
        return {node.target for node in graph_module.graph.nodes if node.op == "call_module"}

    fused = called(torch.fx.symbolic_trace(model)) - called(fuse(model))
    gone = set(names_of(folded, nn.Identity))
    assert fused <= gone
    assert all(bn in said for bn in names_of(folded, nn.BatchNorm2d))


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv3_small_050", "regnety_002"])
@torch.no_grad()
def test_timms_bn_with_an_activation_all_folds(name):
    x = torch.randn(8, 3, 64, 64)
    model, _ = with_warning(with_population_statistics, as_if_trained(timm.create_model(name)), [x])
    (folded, said), expected = with_warning(fold_batch_norm, model, example=x[:2]), model(x[:2])
    assert not said and not any(hasattr(layer, "running_mean") for layer in folded.modules())
    assert (folded(x[:2]) - expected).abs().max() < 1e-3 * (expected[0] - expected[1]).abs().max()


def test_insertion_into_squeezenet_and_a_vision_transformer():
    x = torch.randn(2, 3, 32, 32)
    for model, count in ((models.squeezenet1_1(), 26), (models.VisionTransformer(32, 16, 2, 2, 8, 16), 2)):
        inserted, _ = with_warning(insert_batch_norm, model)
        assert sum(hasattr(layer, "running_mean") for layer in inserted.modules()) == count
        assert inserted(x).shape == (2, 1000)
