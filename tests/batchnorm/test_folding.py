import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

from bnrepro import BadInput
from bnrepro.batchnorm import Affine, BatchNormWarning, as_affine, fold_batch_norm, with_population_statistics
from bnrepro.models.inception.network import build_network
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.norms.layers import make_norm
from tests.batchnorm.helpers import as_if_trained, fold_and_compare, module_with, names_of, with_warning

X = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(0))


def conv(**options):
    return nn.Conv2d(4, 4, 1, **options)


def pair():
    return nn.Sequential(conv(), nn.BatchNorm2d(4))


def with_a_pair(forward):
    return module_with(forward, conv=conv(), bn=nn.BatchNorm2d(4))


class Activates(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


class ClipsRarely(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).clamp(max=1e6)


class ActivatesFirst(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.clamp(max=1e6))


class Bypasses(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).maximum(x)


class Squares(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * x


class ChannelsLast(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.transpose(1, 3)).transpose(1, 3)


class OnlyRenamed(nn.BatchNorm2d):
    pass


class InFloat32(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


class ByHand(nn.Module):
    """Normalizes the last dimension."""

    def __init__(self, features):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))

    def forward(self, x):
        return (x - self.running_mean) / (self.running_var + 0.1).sqrt()


@pytest.mark.parametrize("kind", [ActivatesFirst, Bypasses, Squares, ChannelsLast, ByHand])
def test_a_layer_that_does_more_than_bn_is_left_alone_and_named(kind):
    folded, said = fold_and_compare(nn.Sequential(conv(), kind(4), nn.ReLU(), nn.BatchNorm2d(4)), X)
    assert type(folded[1]) is kind and type(folded[3]) is Affine
    assert "more than BN: 1." in said and "convolution: 3." in said


@pytest.mark.parametrize(
    "kind", [Activates, ClipsRarely, timm.layers.BatchNormAct2d, timm.layers.norm_act.FrozenBatchNormAct2d]
)
def test_a_bn_with_a_built_in_activation_leaves_only_that(kind):
    layers = [kind(4), kind(4)]
    for layer in layers:
        layer.drop, layer.act = nn.Dropout(), nn.SiLU(inplace=True)
    model = nn.Sequential(conv(), *layers)
    folded, said = fold_and_compare(model, X)
    assert not any(hasattr(layer, "running_mean") for layer in folded.modules())
    assert names_of(folded, Affine) == ["2.0"] and said.endswith(": 2.")
    assert_close(pickle.loads(pickle.dumps(folded))(X * 1e8), model(X * 1e8), rtol=1e-3, atol=100)


@pytest.mark.parametrize(("name", "value"), [("running_mean", "nan"), ("running_var", "inf"), ("running_var", "-1e-9")])
def test_broken_statistics_stay_and_are_named(name, value):
    model = nn.Sequential(pair(), pair())
    getattr(model[0][1], name)[2] = float(value)
    folded, said = with_warning(fold_batch_norm, model, example=X)
    assert names_of(folded, nn.BatchNorm2d) == ["0.1"] and "not finite" in said and said.endswith(": 0.1.")
    with pytest.raises(BadInput, match="not finite"):
        as_affine(model[0][1])


def test_a_relative_of_bn_with_other_statistics_is_named():
    assert fold_and_compare(nn.Sequential(conv(), make_norm("renorm", 4, maps=True)), X)[1].endswith("running_var: 1.")


def test_as_affine_refuses_a_layer_that_does_more():
    with pytest.raises(ValueError, match="more than BN"):
        as_affine(Activates(4))


@pytest.mark.parametrize("kind", [FrozenBatchNorm2d, OnlyRenamed, InFloat32, nn.SyncBatchNorm])
def test_bn_in_all_but_class_is_folded(kind):
    folded, said = fold_and_compare(nn.Sequential(conv(), kind(4)), X)
    assert isinstance(folded[1], nn.Identity) and not said


def test_an_example_shows_that_a_hand_written_layer_is_bn():
    x = torch.randn(5, 3)
    folded, _ = fold_and_compare(nn.Sequential(nn.Linear(3, 4), ByHand(4)), x, example=x)
    assert type(folded[1]) is nn.Identity


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), self.bias)


def hooked(layer):
    layer.register_forward_hook(lambda _layer, _inputs, y: y.abs())
    return layer


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        *(nn.utils.spectral_norm, nn.utils.weight_norm, parametrizations.spectral_norm, parametrizations.weight_norm),
        *(hooked, lambda layer: prune.l1_unstructured(layer, "weight", 0.5), lambda _: Standardized(4, 4, 1)),
    ],
)
def test_computed_weights_and_hooks_are_not_folded_into(change):
    folded, said = fold_and_compare(nn.Sequential(change(conv()), nn.BatchNorm2d(4)), X)
    assert type(folded[1]) is Affine and "hooks, computed weights" in said


def test_hooks_survive_and_never_see_a_proxy():
    seen, block = [], pair()
    block.register_forward_hook(lambda _layer, _inputs, y: seen.append(type(y)))
    folded, said = fold_and_compare(nn.Sequential(block, conv(), hooked(nn.BatchNorm2d(4))), X)
    assert names_of(folded, nn.Identity) == ["0.1"] and "has hooks: 2." in said
    assert seen == [torch.Tensor] * 2


@pytest.mark.parametrize(
    ("layer", "right", "wrong"), [(nn.Linear(4, 4), X[0, 0], X[0]), (nn.Conv1d(4, 4, 1), X[0], X[0, 0])]
)
def test_the_example_settles_which_dimension_holds_the_features(layer, right, wrong):
    model = nn.Sequential(layer, nn.BatchNorm1d(4))
    assert "example=" in fold_and_compare(model, right, wrong)[1]
    assert type(fold_and_compare(model, right, wrong, example=wrong)[0][1]) is Affine
    folded, said = fold_and_compare(model, right, example=right)
    assert isinstance(folded[1], nn.Identity) and not said
    with pytest.raises(AssertionError, match="dimensions"):
        folded(wrong)


def test_a_flattened_input_needs_no_example():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8))
    assert type(fold_and_compare(model, X)[0][4]) is nn.Identity


def test_a_convolution_without_a_batch_is_not_folded_into():
    assert type(fold_and_compare(nn.Sequential(conv(), nn.BatchNorm1d(4)), X[0])[0][1]) is Affine


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("sides", [1, 2, 3])
def test_every_convolution_folds(kind, sides, groups):
    model = nn.Sequential(getattr(nn, f"{kind}{sides}d")(4, 6, 2, groups=groups), getattr(nn, f"BatchNorm{sides}d")(6))
    x = torch.randn(2, 4, *[3] * sides)
    assert not fold_and_compare(model, x, example=x if sides == 1 else None)[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision(dtype):
    model = as_if_trained(nn.Sequential(conv(bias=False).to(dtype), nn.BatchNorm2d(4), nn.BatchNorm2d(4)))
    folded, _ = with_warning(fold_batch_norm, model, X.to(dtype))
    assert type(folded[1]) is nn.Identity
    assert_close(folded(X.to(dtype)), model(X.to(dtype)), atol=0.05, rtol=0.02)


def test_weights_that_would_overflow_are_not_folded():
    model = nn.Sequential(conv().half(), nn.BatchNorm2d(4, eps=1e-14))
    model[1].running_var.zero_()
    assert "not be finite" in with_warning(fold_batch_norm, model)[1]


def skips_around(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def calls_twice(self, x):
    return self.conv(self.bn(self.conv(x)))


def shares_the_bn(self, x):
    return self.bn(self.conv(x)) + self.bn(x)


def reads_the_weight(self, x):
    return F.conv2d(self.bn(self.conv(x)), self.conv.weight)


def keeps_the_output(self, x):
    self.features = self.conv(x)
    return self.bn(self.features)


def branches_on_data(self, x):
    y = self.conv(x)
    return self.bn(y) if x.sum() > 0 else y


def branches_on_a_type(self, x):
    return self.conv(x) if isinstance(x, torch.Tensor) else self.bn(self.conv(x[0]))


def collects_in_a_list(self, x):
    outputs = []
    for layer in (self.conv, self.bn):
        x = layer(x)
        outputs.append(x)
    return sum(outputs)


def comes_round_again(self, x):
    y = x
    while len(x) > 1:
        x, y = self.bn(self.conv(x))[1:] + y[1:], self.conv(x)[1:]
    return x + y


def picks_by_name(self, x):
    return self.bn(self.conv(x)) + getattr(self, "conv" if x.sum() > 0 else "bn")(x)


def in_a_helper(self, x):
    def helper(layers):
        return torch.cat([each(x) for each in layers])

    return helper([self.conv]) + self.bn(self.conv(x))


@pytest.mark.parametrize(
    "forward",
    [
        *(skips_around, calls_twice, shares_the_bn, reads_the_weight, keeps_the_output, branches_on_data),
        *(branches_on_a_type, collects_in_a_list, comes_round_again, picks_by_name, in_a_helper),
    ],
)
def test_a_layer_that_is_also_used_without_its_bn_is_not_folded_into(forward):
    folded, said = fold_and_compare(with_a_pair(forward), X, -X)
    assert type(folded.bn) is Affine and said.endswith(": bn.")


@pytest.mark.parametrize(("usual", "other"), [(False, True), (None, "features"), ("logits", "features")])
def test_an_attribute_that_chooses_the_path_may_be_changed_afterwards(usual, other):
    def forward(self, x):
        y = self.conv(x)
        return y if self.mode in (True, "features") else self.bn(y)

    model = with_a_pair(forward)
    model.mode = usual
    folded, said = fold_and_compare(model, X, example=X)
    model.mode = folded.mode = other
    assert_close(folded(X), model(X))
    assert said.endswith(": bn.")


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = pair(), pair(), pair()

    def forward(self, x):
        return self.third(self.second(self.first(x)))

    def embed(self, x):
        return self._up_to_the_last_bn(x) + F.conv2d(x, self.second[0].weight)

    def _up_to_the_last_bn(self, x):
        return self.third[0](self.second(self.first(x)))

    def init_weights(self):
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                nn.init.ones_(layer.weight)


def test_other_methods_give_what_they_gave():
    model = nn.Sequential(Embedder())
    folded, said = fold_and_compare(model, X, example=X)
    assert_close(folded[0].embed(X), model[0].embed(X))
    assert names_of(folded, nn.Identity) == ["0.first.1"] and said.endswith(": 0.second.1, 0.third.1.")


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("name", ["_embed", "__call__", "embedding", "on_the_instance", "through_an_object"])
def test_every_other_way_in_counts(name):
    def embed(self, x=X):
        return self.conv(x)

    def through_an_object(self, x):
        return self.holder(x)

    model = with_a_pair(lambda self, x: self.bn(self.conv(x)))
    model.holder = Holder(model.conv)
    if name == "on_the_instance":
        model.embed = lambda x, conv=model.conv: conv(x)
    else:
        setattr(
            type(model), name, {"embedding": property(embed), "through_an_object": through_an_object}.get(name, embed)
        )
    assert with_warning(fold_batch_norm, model)[1].endswith(": bn.")


@pytest.mark.parametrize("required", [False, True])
def test_an_absent_argument_is_a_path_too(required):
    def forward(self, x, mask):
        return self.conv(x) if mask is None else self.bn(self.conv(x)) * mask

    forward.__defaults__ = () if required else (None,)
    fold_and_compare(with_a_pair(forward), (X, None), (X, X))


def checks_its_input(self, x, negate=False):
    if x.shape[1] != 4:
        raise ValueError("needs four maps")
    y = self.conv(x)
    y = self.bn(y).view(y.size(0), -1)
    return -y if negate or x.sum() > 0 else y


def repeats_the_pair(self, x):
    return self.bn(self.conv(self.bn(self.conv(x.to(self.conv.weight.dtype)))))


def takes_any_keywords(self, x, **keywords):
    x = self.conv(x.to(next(self.parameters()).dtype))
    if self.bn is not None:
        x = self.bn(x, **keywords) if self.training else self.bn(x)
    return x


def counts_its_layers(self, x):
    for place, layer in enumerate([self.conv, self.bn]):
        x = layer(x)
        if place == 1:
            x = x.relu()
    return x


def saves_memory(self, x):
    return self.bn(checkpoint(lambda x: self.conv(x), x, use_reentrant=False) if len(x) > 1 else self.conv(x))


@pytest.mark.parametrize(
    "forward", [checks_its_input, repeats_the_pair, takes_any_keywords, counts_its_layers, saves_memory]
)
def test_a_pair_that_holds_on_every_path_is_folded(forward):
    assert not fold_and_compare(with_a_pair(forward), X, -X)[1]


def test_weights_that_are_read_through_parameters_are_not_changed():
    def forward(self, x):
        return self.bn(self.conv(x)) + sum(each.sum() for each in self.parameters())

    assert type(fold_and_compare(with_a_pair(forward), X)[0].bn) is nn.BatchNorm2d


def test_tied_weights_and_aliases():
    def forward(self, x):
        return self.twin(self.in_a_list[0](self.alias(x)))

    model = with_a_pair(forward)
    model.alias, model.in_a_list, model.twin = model.conv, [model.bn], conv()
    model.twin.weight = model.conv.weight
    assert not fold_and_compare(model, X)[1]


def reads_the_bn(self, x):
    return self.block(self.bn(self.conv(x))) * self.bn.running_var.mean() + self.bn.eps


def asks_the_class(self, x):
    for layer in self.children():
        x = layer(x).relu() if isinstance(layer, nn.BatchNorm2d) else layer(x)
    return x


@pytest.mark.parametrize("forward", [reads_the_bn, asks_the_class])
def test_a_bn_that_a_forward_looks_at_is_left_alone(forward):
    folded, said = fold_and_compare(module_with(forward, conv=conv(), bn=nn.BatchNorm2d(4), block=pair()), X)
    assert names_of(folded, nn.Identity) == ["block.1"] and said.endswith("attributes: bn.")


def test_lists_of_layers_that_are_counted_through():
    def forward(self, x):
        for n in range(self.depth):
            x = self.bns[n](getattr(self, f"conv{n + 1}")(x))
        return x

    bns = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
    assert not fold_and_compare(module_with(forward, depth=2, conv1=conv(), conv2=conv(), bns=bns), X)[1]


def typed_at_the_prompt(source):
    exec(source, variables := {"F": F})
    return variables["forward"]


def test_code_without_source_folds_if_it_has_one_path():
    forward = typed_at_the_prompt("def forward(self, x): return F.relu(self.bn(self.conv(x))).view(x.size(0), -1)")
    assert not fold_and_compare(with_a_pair(forward), X)[1]


def test_other_code_without_source_gets_all_that_is_safe():
    forward = typed_at_the_prompt("""def forward(self, x):
        x = self.whole(self.bn(self.conv(x)) if x.sum() > 0 else self.conv(x))
        for block in self.blocks:
            x = block(x)
        for layer in self.one_by_one:
            x = x + layer(x)
        return x + self.nested[0][0](x) + self.nested(x)""")
    parts = {"whole": pair(), "blocks": nn.ModuleList([pair()]), "one_by_one": pair(), "nested": nn.Sequential(pair())}
    inner = module_with(forward, conv=conv(), bn=nn.BatchNorm2d(4), **parts)
    folded, said = fold_and_compare(nn.Sequential(inner, conv(), nn.BatchNorm2d(4)), X, -X)
    assert names_of(folded, nn.Identity) == ["0.whole.1", "0.blocks.0.1", "2"]
    assert all(name in said for name in ("yield: forward.", "0.bn", "0.one_by_one.1", "0.nested.0.1"))


def test_a_hook_may_use_the_layers_too():
    model = pair()
    model.register_forward_hook(lambda self, args, y: y + self[0](*args))
    assert type(fold_and_compare(model, X)[0][1]) is Affine


def test_the_example_catches_what_the_code_does_not_show():
    model = with_a_pair(lambda self, x: self.bn(self.conv(x)) + sys._getframe().f_locals["self"].conv(x))
    with pytest.raises(BadInput, match="moves the example's output"):
        fold_batch_norm(as_if_trained(model), example=X)


@pytest.mark.parametrize("example", [None, X])
def test_lazy_layers_fold_once_they_have_values(example):
    trained, model = (nn.Sequential(nn.LazyConvTranspose2d(4, 1), nn.LazyBatchNorm2d()) for _ in range(2))
    with pytest.raises(BadInput, match="lazy"):
        fold_batch_norm(model, example)
    trained(X)
    model.load_state_dict(trained.state_dict())
    folded = fold_batch_norm(model, example)
    assert type(folded[1]) is nn.Identity
    assert_close(folded(X), trained.eval()(X))


def test_what_cannot_be_used_is_refused():
    with pytest.raises(BadInput, match=r"cannot run on a batch of shape \(2, 3\)"):
        fold_batch_norm(pair(), example=torch.zeros(2, 3))
    with pytest.raises(BadInput, match="meta"):
        fold_batch_norm(pair().to("meta"))


def test_an_affine_layer_makes_one_pass_over_its_input_as_bn_does():
    with torch.profiler.profile() as profile:
        as_affine(nn.BatchNorm2d(4)).forward(X)
    assert "aten::native_batch_norm" in {event.name for event in profile.events()}


def test_a_bn_without_statistics_does_not_stop_the_rest():
    folded, said = fold_and_compare(nn.Sequential(*pair(), nn.BatchNorm2d(4, track_running_stats=False)), X)
    assert names_of(folded, nn.Identity) == ["1"] and said.endswith("running_var: 2.")


def test_the_callers_model_and_random_numbers_are_untouched():
    def forward(self, x):
        self.calls += 1
        return self.bn(self.conv(x)) + torch.rand(1)

    model = module_with(forward, conv=conv(), bn=nn.BatchNorm2d(4), calls=0)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    folded = fold_batch_norm(model, example=X)
    assert model.training and not folded.training and model.calls == folded.calls == 0
    assert torch.equal(torch.get_rng_state(), random)
    assert_close(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_folded_model_can_be_traced_scripted_and_pickled():
    layers = nn.BatchNorm2d(4), pair(), conv(), Activates(4), conv(), nn.SyncBatchNorm(4)
    folded, _ = fold_and_compare(nn.Sequential(*layers), X)
    for again in (torch.fx.symbolic_trace(folded), torch.jit.script(folded), pickle.loads(pickle.dumps(folded))):
        assert_close(again(X), folded(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_wrapped_models():
    compiled = torch.compile(as_if_trained(pair()), backend="eager")
    folded = fold_batch_norm(with_population_statistics(compiled, [X]), example=X)
    assert names_of(folded, nn.Identity) == ["_orig_mod.1"]
    assert not fold_and_compare(nn.DataParallel(pair()), X, example=X)[1]
    assert not fold_and_compare(torch.fx.symbolic_trace(pair()), X, example=X)[1]
    assert "Left alone" in fold_and_compare(torch.jit.script(pair()), X, example=X)[1]


def test_another_thread_can_run_its_model_during_a_trace():
    other, outputs = as_if_trained(pair()), []

    def meanwhile():
        with ThreadPoolExecutor(1) as pool:
            outputs.append(pool.submit(other, X).result())

    class Slow(nn.BatchNorm2d):
        def forward(self, x):
            Slow.meanwhile()
            return super().forward(x)

    Slow.meanwhile = meanwhile
    assert type(fold_batch_norm(nn.Sequential(conv(), Slow(4)))[1]) is nn.Identity
    assert_close(outputs[0], other(X))


def test_our_inception_folds_through_its_merged_convolutions():
    network = build_network(InceptionSettings(variant="bn-x5", width=0.0625, side_tower=False), 5)
    with pytest.warns(BatchNormWarning):
        folded = fold_batch_norm(network)
    pooled_after_the_convolution = [f"body.{name}.pool.2" for name in ("3a", "3b", "4a", "4b", "4c", "4d", "5a")]
    assert names_of(folded, Affine) == ["body.stem.1", *pooled_after_the_convolution]


class Framework(nn.Module):
    """Like LightningModule: a forward that only hands on, and helpers that cannot be followed."""

    def forward(self, *args):
        return super().forward(*args)

    def toggled(self):
        yield from self.parameters()

    def log(self, name, value):
        if metrics := [getattr(module, name, None) for module in self.modules()]:
            self.logged = metrics, value


def test_a_frameworks_base_class_does_not_stop_folding():
    class Mine(Framework):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            self.log("loss", self(batch).mean())

    model = as_if_trained(Mine()).eval()
    folded = fold_batch_norm(model)
    assert isinstance(folded.net[1], nn.Identity)
    assert_close(folded(X), model(X))
