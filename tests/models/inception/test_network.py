import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from bnrepro.batchnorm import PerActivationBatchNorm, fold_batch_norm
from bnrepro.models.inception.architecture import tower_pool
from bnrepro.models.inception.fused.convolution_stages import (
    Bf16Convolution,
    Bf16FirstConvolution,
    Packer,
    TiledConvolution,
    TiledFirstConvolution,
)
from bnrepro.models.inception.fused.engine import FusedInceptionEngine
from bnrepro.models.inception.fused.maps import Map
from bnrepro.models.inception.layers import LocalResponseNorm, SeparableConv
from bnrepro.models.inception.network import TrainingLoss, build_network, count_parameters
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.simd.tiles import enable_tiles
from tests.benchmarks.plain_inception import PlainInception

FIGURE_5 = {
    **{"stem": (192, 28), "3a": (256, 28), "3b": (320, 28), "3c": (576, 14), "4a": (576, 14), "4b": (576, 14)},
    **{"4c": (576, 14), "4d": (576, 14), "4e": (1024, 7), "5a": (1024, 7), "5b": (1024, 7)},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("variant", "side_tower", "parameters"),
    [("bn-x5", False, 11_188_288), ("inception", False, 11_178_336), ("inception", True, 13_594_824)],
)
def test_the_papers_network_has_the_tables_sizes(variant, side_tower, parameters):
    network = build_network(InceptionSettings(variant=variant, preset="paper", side_tower=side_tower), 1000).eval()
    assert count_parameters(network) == parameters
    x, shapes = torch.randn(1, 3, 224, 224), {}
    for name, module in network.body.named_children():
        x = module(x)
        shapes[name] = x.shape[1:3]
    assert shapes == FIGURE_5


@pytest.mark.parametrize("variant", ["inception", "bn-baseline"])
def test_merged_operators_compute_the_plain_network(variant):
    network = build_network(InceptionSettings(variant=variant, width=0.0625, dropout=0.0), 5).double()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    assert_close(network(x), PlainInception(network)(x))
    labels = torch.tensor([0, 1, 4])
    whole_loss, main_loss = TrainingLoss(network)(x, labels)
    assert whole_loss.item() == pytest.approx(PlainInception(network).training_loss(x, labels).item(), rel=1e-5)
    assert main_loss.item() == pytest.approx(F.cross_entropy(network(x), labels).item(), rel=1e-5)


def test_lrn_matches_torch_where_it_matters():
    x = 100 * torch.randn(2, 12, 3, 3)
    assert_close(LocalResponseNorm(12, 1e-4)(x), F.local_response_norm(x, 5, alpha=1e-4, beta=0.75))


def test_without_a_norm_the_small_presets_stem_is_caffes_on_unscaled_pixels():
    small, pixels = InceptionSettings(variant="inception"), 255 * torch.rand(2, 3, 32, 32) - 127.5
    caffes = InceptionSettings(variant="inception", pixel_unit=1.0)
    assert caffes.lrn_alpha == InceptionSettings(variant="bn-baseline").lrn_alpha == 1e-4
    ours = build_network(small, 5).body.stem(pixels / 63.75)
    assert_close(63.75 * ours, build_network(caffes, 5).body.stem(pixels), rtol=1e-4, atol=1e-3)
    without_lrn = build_network(small.replace(lrn=False), 5).body.stem(pixels / 63.75)
    assert ours.norm() < 0.9 * without_lrn.norm()


@pytest.mark.parametrize(("image_size", "pool"), [(224, (5, 3, 4)), (64, (2, 2, 2)), (16, (1, 1, 1)), (37, (2, 1, 2))])
def test_the_towers_pool_adapts_to_the_image(image_size, pool):
    assert tower_pool(image_size) == pool


@pytest.mark.parametrize("per_activation_bn", [False, True])
def test_a_folded_inception_predicts_the_same(per_activation_bn):
    settings = InceptionSettings(
        variant="bn-x30", width=0.0625, image_size=40, side_tower=False, per_activation_bn=per_activation_bn
    )
    network, x = build_network(settings, 5).double(), torch.randn(4, 3, 40, 40, dtype=torch.float64)
    assert sum(isinstance(layer, PerActivationBatchNorm) for layer in network.modules()) == 4 * per_activation_bn
    network(x)
    assert_close(fold_batch_norm(network)(x), network.eval()(x))


def test_initial_weights_have_their_variance_and_do_not_depend_on_bn():
    def weights(**values):
        network = build_network(InceptionSettings(**{"variant": "bn-x5"} | values), 10)
        return network.get_submodule("body.5b.three.0").weight.detach()

    assert weights(init="xavier").var() == pytest.approx(1 / 256, rel=0.05)
    assert weights(init="he", init_gain=3).var() == pytest.approx(9 * 2 / 256, rel=0.05)
    assert torch.equal(weights(), weights(variant="inception"))
    assert torch.equal(weights(), weights(side_tower=False))


def gradient_errors(settings):
    """Of the fused engine against autograd in float64, for each parameter."""
    network = build_network(settings, 7)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5)
            # Far from the ReLU's kink, where rounding would decide which units pass a gradient.
            layer.bias.data = (
                8 * torch.randn(layer.num_features).sign()
                if settings.activation == "relu"
                else layer.bias.data.normal_()
            )
    reference, engine = copy.deepcopy(network).double(), FusedInceptionEngine(network, settings.image_size)
    x, labels = torch.randn(32, 3, settings.image_size, settings.image_size), torch.randint(7, (32,))
    engine.set_gradients(x.flip(0), labels)  # whatever one step leaves behind must not reach the next
    reference(x.flip(0).double())
    engine.set_gradients(x, labels)
    TrainingLoss(reference)(x.double(), labels)[0].backward()
    assert_close(engine.predict(x[:5]).double(), reference.eval()(x[:5].double()), atol=1e-3, rtol=1e-3)
    largest = max(parameter.grad.norm() for parameter in reference.parameters())
    pairs = zip(network.parameters(), reference.parameters(), strict=True)
    return [float((a.grad - b.grad).norm() / (b.grad.norm() + 1e-4 * largest)) for a, b in pairs]


@pytest.mark.xdist_group("inception kernels")
@pytest.mark.parametrize(
    ("variant", "image_size"),
    [("inception", 64), ("bn-x5-sigmoid", 37), ("bn-baseline", 64), ("inception", 17), ("bn-x5-sigmoid", 100)],
)
def test_fused_engine_matches_autograd(variant, image_size):
    settings = InceptionSettings(variant=variant, width=0.1, image_size=image_size, dropout=0.0)
    assert max(gradient_errors(settings)) < 0.01


@pytest.mark.xdist_group("inception kernels")
def test_fused_engine_drops_the_units_that_torch_drops():
    network = build_network(InceptionSettings(variant="inception", width=0.1, dropout=0.5), 7)
    reference = copy.deepcopy(network)
    x, labels = torch.randn(32, 3, 64, 64), torch.randint(7, (32,))
    torch.manual_seed(1)
    FusedInceptionEngine(network, 64).set_gradients(x, labels)
    torch.manual_seed(1)
    TrainingLoss(reference)(x, labels)[0].backward()
    assert_close(network.head[-1].weight.grad, reference.head[-1].weight.grad, atol=1e-5, rtol=1e-3)


def examples_last(maps):
    return maps.detach().flatten(2).permute(2, 1, 0)


def assert_product_of_rounded_factors(ours, expected):
    assert (torch.as_tensor(ours) - expected).norm() < 2e-4 * expected.norm()  # unrounded would be ten times further


ON_TILES = pytest.mark.skipif(not enable_tiles(), reason="this CPU has no matrix tiles")


@pytest.mark.xdist_group("inception kernels")
@pytest.mark.parametrize("kind", [Bf16Convolution, pytest.param(TiledConvolution, marks=ON_TILES)])
@pytest.mark.parametrize(
    ("size", "stride", "inputs", "outputs"),
    [(1, 1, 12, 8), (3, 1, 12, 12), (3, 2, 12, 8), (3, 1, 88, 52), (1, 1, 64, 68)],
)
def test_bf16_convolution_is_the_exact_product_of_rounded_factors(kind, size, stride, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(32, inputs, 7, 7)
    weight = torch.randn(outputs, inputs, size, size).contiguous(memory_format=torch.channels_last)
    rounded = [factor.bfloat16().float().requires_grad_() for factor in (x, weight)]
    y = F.conv2d(*rounded, stride=stride, padding=size // 2)
    g = torch.randn_like(y)
    y.backward(g.bfloat16().float())

    stage = kind(Map.zeros(7, inputs), weight, stride, Packer())
    stage.x.values[:], stage.y.gradient[:] = examples_last(x), examples_last(g)
    stage.forward(training=True)
    stage.backward()
    assert_product_of_rounded_factors(stage.y.values, examples_last(y))
    assert_product_of_rounded_factors(stage.x.gradient, examples_last(rounded[0].grad))
    assert_product_of_rounded_factors(weight.grad, rounded[1].grad)


@pytest.mark.xdist_group("inception kernels")
@pytest.mark.parametrize("kind", [Bf16FirstConvolution, pytest.param(TiledFirstConvolution, marks=ON_TILES)])
@pytest.mark.parametrize(("side", "outputs"), [(16, 16), (13, 36)])
def test_so_is_the_first_convolution(kind, side, outputs):
    torch.manual_seed(0)
    layer, x = SeparableConv(3, outputs, bias=False), torch.randn(32, 3, side, side)
    dense = layer.dense_weight()
    y = F.conv2d(x.bfloat16().float(), dense + (dense.bfloat16() - dense).detach(), stride=2, padding=3)
    g = torch.randn_like(y)
    gradients = torch.autograd.grad(y, list(layer.parameters()), g.bfloat16().float())

    stage = kind(side, layer, Packer())
    stage.image[:], stage.y.gradient[:] = x.permute(2, 3, 1, 0), examples_last(g)
    stage.forward(training=True)
    stage.backward()
    assert_product_of_rounded_factors(stage.y.values, examples_last(y))
    for parameter, expected in zip(layer.parameters(), gradients, strict=True):
        assert_product_of_rounded_factors(parameter.grad, expected)


@pytest.mark.xdist_group("inception kernels")
@pytest.mark.parametrize(("on_tiles", "image_size"), [(False, 32), pytest.param(True, 37, marks=ON_TILES)])
def test_the_whole_network_in_bf16_is_near_fp32_on_a_second_batch(on_tiles, image_size, monkeypatch):
    monkeypatch.setattr("bnrepro.models.inception.fused.engine.enable_tiles", lambda: on_tiles)
    torch.manual_seed(0)
    settings = InceptionSettings(variant="bn-x5-sigmoid", image_size=image_size)
    x, labels = torch.randn(32, 3, image_size, image_size), torch.randint(7, (32,))
    networks = [build_network(settings, 7) for _ in range(2)]
    for network, precision in zip(networks, ("fp32", "bf16"), strict=True):
        engine = FusedInceptionEngine(network, image_size, precision)
        engine.set_gradients(x.flip(0), labels)
        engine.set_gradients(x, labels)
    for exact, rounded in zip(*(network.parameters() for network in networks), strict=True):
        assert exact.dim() == 1 or (exact.grad - rounded.grad).norm() < 0.3 * exact.grad.norm()


def test_a_hook_on_any_layer_fires_and_changes_nothing():
    network, x, fired = (
        build_network(InceptionSettings(variant="bn-x5", width=0.0625, side_tower=False), 5).eval(),
        torch.randn(2, 3, 32, 32),
        set(),
    )
    expected = network(x)
    layers = {layer for layer in network.modules() if not any(layer.children())}
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: fired.add(layer))
    assert_close(network(x), expected)
    assert fired == layers
