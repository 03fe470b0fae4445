import copy
import subprocess
import sys
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchvision.ops import FrozenBatchNorm2d

from bnrepro import BadInput
from bnrepro.batchnorm import LinearBatchNorm, statistics_gap, with_population_statistics
from tests.batchnorm.helpers import module_with, with_warning

X = 3 + 2 * torch.randn(130, 4, generator=torch.Generator().manual_seed(0))


def test_batches_weigh_as_much_as_they_have_examples():
    bn = with_population_statistics(nn.BatchNorm1d(4), DataLoader(TensorDataset(X), batch_size=64))
    assert_close(bn.running_mean, X.mean(0))
    assert_close(bn.running_var, sum(len(batch) * batch.var(0) for batch in X.split(64)) / 130)
    assert_close(bn.running_var, X.var(0), rtol=0.05, atol=0)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, LinearBatchNorm])
def test_a_last_batch_of_one_is_left_out_with_a_warning(kind):
    bn, said = with_warning(with_population_statistics, kind(4), X.split(129))
    assert "1 of 2 batches" in said
    assert_close(bn.running_mean, X[:129].mean(0))
    with pytest.raises(ValueError, match="at least two"):
        with_population_statistics(kind(4), X.split(1))


@pytest.mark.parametrize(
    ("forward", "record"),
    [
        (lambda self, record: self.bn(record["x"]), lambda x: {"x": x, "label": 0}),
        (lambda self, record: self.bn(record["x"]), lambda x: ({"x": x}, 0)),
        (lambda self, x: self.bn(x), lambda x: {"image": x, "label": 0, "path": "a.png"}),
        (lambda self, a, b=0: self.bn(a + b), lambda x: {"b": x / 2, "a": x / 2, "label": 0}),
        (lambda self, a, b: self.bn(a - b), lambda x: (2 * x, x, 0)),
        (lambda self, a, b: self.bn(a - b), lambda x: ((2 * x, x), 0)),
        (lambda self, x, offset=0: self.bn(x + offset), lambda x: (x, 7)),
    ],
)
def test_ordinary_loaders_work(forward, record):
    loader = DataLoader([record(x) for x in X], batch_size=26)
    model = with_population_statistics(module_with(forward, bn=nn.BatchNorm1d(4)), loader)
    assert_close(model.bn.running_mean, X.mean(0))


def test_any_other_batch_takes_a_forward_and_the_error_says_so():
    batches = [{"a": X, "b": X}]
    with pytest.raises(ValueError, match=r"(?s)keys \['a', 'b'\].*forward="):
        with_population_statistics(nn.BatchNorm1d(4), batches)
    bn = with_population_statistics(nn.BatchNorm1d(4), batches, forward=lambda model, batch: model(batch["b"]))
    assert_close(bn.running_mean, X.mean(0))


def test_one_warning_names_shared_and_unused_layers():
    model = module_with(lambda self, x: self.bn(x) + self.bn(-x), bn=nn.BatchNorm1d(4), spare=nn.BatchNorm1d(4))
    _, said = with_warning(with_population_statistics, model, [X])
    assert "suit none of them: bn." in said and said.endswith(": spare.")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_batch_that_is_not_finite_is_left_out(value):
    bn, said = with_warning(with_population_statistics, nn.BatchNorm1d(4), [X.where(X > 0, value), X])
    assert "1 of 2 batches" in said and "not finite" in said
    assert_close(bn.running_var, X.var(0))
    bn, said = with_warning(with_population_statistics, nn.BatchNorm1d(4), [X.where(X > 0, value)])
    assert "not finite" in said and bn.running_var.eq(1).all()


@pytest.mark.parametrize("batch_size", [1, 2])
def test_tiny_batches_of_images_give_every_layer_the_statistics_of_all_the_images(batch_size):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), nn.ReLU(), nn.BatchNorm2d(3))
    images = 2 * torch.randn(256, 3, 1, 1) + 0.5 * torch.randn(256, 3, 4, 4)
    cured, said = with_warning(with_population_statistics, model, iter(images.split(batch_size)))
    assert "shuffled" in said
    assert_close(cured(images), model(images), rtol=0.05, atol=0.05)


def test_sorted_batches_are_said_and_shuffled():
    x = torch.randn(640, 4)
    x[:, 2] = 5 * x[:, 2].sort().values
    bn, said = with_warning(with_population_statistics, nn.BatchNorm1d(4), x.split(32))
    assert "chance" in said
    assert_close(bn.running_var, x.var(0))


def test_batches_sorted_by_class_are_said_even_if_their_means_are_alike():
    x, labels = torch.randn(640, 4), torch.randint(10, (640,))
    for order, is_said in ((labels, False), (labels.sort().values, True)):
        _, said = with_warning(with_population_statistics, nn.BatchNorm1d(4), DataLoader(TensorDataset(x, order), 32))
        assert ("chance" in said) == is_said


def test_biased_batches_that_cannot_be_shuffled_change_nothing_unless_the_layers_are_given():
    batches = [torch.randn(1, 4, length) + length for length in range(20, 40)]
    bn, said = with_warning(with_population_statistics, nn.BatchNorm1d(4), batches)
    assert "nothing was changed" in said and not bn.running_mean.any()
    bn, _ = with_warning(with_population_statistics, nn.BatchNorm1d(4), batches, layers="*")
    assert_close(bn.running_mean, torch.cat(batches, 2).mean((0, 2)))


def test_the_tokens_of_one_example_are_not_taken_for_a_sorted_batch():
    model = module_with(lambda self, x: self.bn(x.flatten(0, 1)), bn=nn.BatchNorm1d(4))
    sequences = torch.randn(640, 1, 4) + 0.1 * torch.randn(640, 30, 4)
    assert with_warning(with_population_statistics, model, sequences.split(32))[1] == ""


def body_and_head(kind=nn.BatchNorm1d):
    return nn.Sequential(
        OrderedDict(body=nn.Sequential(nn.Linear(4, 4), kind(4)), head=nn.Sequential(nn.BatchNorm1d(4)))
    )


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, partial(nn.BatchNorm1d, affine=False)])
@pytest.mark.parametrize("freeze", [lambda body: body.requires_grad_(False), nn.Module.eval])
def test_frozen_layers_stay_and_the_others_see_them_as_inference_will(kind, freeze):
    model = body_and_head(kind)
    freeze(model.body)
    cured, said = with_warning(with_population_statistics, model, [X])
    assert "frozen" in said and said.endswith(": body.1.") and not cured.body[1].running_mean.any()
    assert_close(cured.head[0].running_mean, model.body.eval()(X).mean(0))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_model_has_its_layers_named():
    model, said = with_warning(with_population_statistics, torch.jit.script(nn.Sequential(nn.BatchNorm1d(4))), [X])
    assert said.endswith(": 0.") and not model.state_dict()["0.running_mean"].any()


def test_a_wholly_frozen_model_is_measured():
    assert with_population_statistics(body_and_head().requires_grad_(False).eval(), [X]).body[1].running_mean.all()


@pytest.mark.parametrize("layers", [["body.*"], "body", ["body.1"]])
def test_layers_chooses_even_a_frozen_layer(layers):
    model = body_and_head()
    model.body.requires_grad_(False)
    cured = with_population_statistics(model, [X], layers=layers)
    assert cured.body[1].running_mean.all() and not cured.head[0].running_mean.any()
    with pytest.raises(BadInput, match="neck"):
        with_population_statistics(model, [X], layers=["neck"])


def test_statistics_that_lower_the_accuracy_are_not_taken():
    model, x = nn.BatchNorm1d(2), torch.randn(1000, 2) * torch.tensor([5, 0.2]) + torch.tensor([2, 0])
    batches = DataLoader(TensorDataset(x, x.argmax(1)), 50)
    kept, said = with_warning(with_population_statistics, model, batches)
    assert "accuracy" in said and kept(x).argmax(1).equal(x.argmax(1))
    forced, said = with_warning(with_population_statistics, model, batches, layers="*")
    assert "accuracy" in said and forced.running_mean[0] > 1


def head_on_borrowed_statistics(classes):
    """Nothing marks the BN as frozen. Its statistics keep features of noise small, and the head relies on that."""
    torch.manual_seed(0)
    labels = torch.arange(600) % classes
    x = torch.cat([4 * nn.functional.one_hot(labels) + torch.randn(600, classes) / 2, torch.randn(600, classes)], 1)
    model = nn.Sequential(nn.BatchNorm1d(2 * classes), nn.Linear(2 * classes, classes, bias=False)).eval()
    model[0].running_var[classes:] = 100
    model[1].weight.data = torch.eye(classes).repeat(1, 2)
    return model, x, labels


@pytest.mark.parametrize("classes", [2, 10])
def test_without_labels_statistics_that_blur_the_classes_are_not_taken(classes):
    model, x, labels = head_on_borrowed_statistics(classes)
    kept, said = with_warning(with_population_statistics, model, x.split(60))
    assert "classes" in said and kept(x).argmax(1).equal(labels)
    forced = with_population_statistics(model, x.split(60), layers="*")
    assert (forced(x).argmax(1) == labels).float().mean() < 0.95


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stale_variance", [0.01, 100])
def test_without_labels_more_or_less_confidence_alone_is_no_reason_to_keep_stale_statistics(stale_variance):
    x = head_on_borrowed_statistics(10)[1][:, :10]
    model = nn.BatchNorm1d(10)
    model.running_var.fill_(stale_variance)
    assert_close(with_population_statistics(model, [x]).running_var, x.var(0))


@pytest.mark.parametrize("function", [with_population_statistics, statistics_gap])
def test_the_callers_model_and_batches_are_not_changed(function):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4)), X.clone()
    inner, before = model.forward, copy.deepcopy(model.state_dict())
    model.forward = lambda *args: inner(*args)
    assert with_warning(function, model, [x])[1] == ""
    assert_close((model.state_dict(), x), (before, X))


@pytest.mark.parametrize("function", [with_population_statistics, statistics_gap])
@pytest.mark.parametrize(
    ("model", "batches", "cause"),
    [
        (nn.BatchNorm1d(4, device="meta"), [X], "meta"),
        (nn.LazyBatchNorm1d(), [X], "lazy"),
        ({}, [X], "Module"),
        (nn.BatchNorm1d(4), None, "DataLoader"),
        (nn.BatchNorm1d(4), {"x": X}, "DataLoader"),
        (nn.BatchNorm1d(4), [()], "forward="),
    ],
)
def test_bad_input_is_named(function, model, batches, cause):
    with pytest.raises(BadInput, match=cause):
        function(model, batches)


def test_frozen_layers_get_the_statistics_that_torchs_would():
    ours, theirs = (nn.Sequential(kind(2), nn.Tanh(), kind(2)) for kind in (FrozenBatchNorm2d, nn.BatchNorm2d))
    batches = X.view(10, 13, 2, 2, 1)
    for layer in theirs[::2]:
        layer.momentum = None
    for batch in batches:
        theirs(batch)
    ours = with_population_statistics(ours, batches)
    assert_close(ours(batches[0]), theirs.eval()(batches[0]))


def test_a_subclass_is_measured_on_what_it_normalizes_with_its_dropout_off():
    class OverTime(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(self.dropout(x).mT).mT

    bn, x = OverTime(4), X[:128].view(32, 4, 4)
    bn.dropout = nn.Dropout(0.5)
    assert_close(with_population_statistics(bn, [x]).running_var, X[:128].var(0))


def test_a_layer_that_normalizes_another_dimension_is_named_and_keeps_its_statistics():
    class OverWidth(FrozenBatchNorm2d):
        def forward(self, x):
            return super().forward(x.transpose(1, 3))

    bn, said = with_warning(with_population_statistics, OverWidth(4), [X[:128].view(8, 4, 4, 4)])
    assert "Not measured" in said and not bn.running_mean.any()


def test_the_gap_worked_out_on_paper():
    bn = nn.BatchNorm1d(2, eps=1e-12)
    bn.running_mean[:], bn.running_var[:] = torch.tensor([3.0, 17.0]), torch.tensor([8.0, 32.0])
    # Means 1 and 3, and variances 4 and 4: gaps of 1 and 7 deviations, and ratios of 2 and 8.
    table = statistics_gap(nn.Sequential(nn.Identity(), bn), [torch.tensor([[-1.0, 1], [1, 3], [3, 5]])])
    assert table.iloc[0].to_dict() == pytest.approx(
        {"layer": "1", "mean_gap": 5, "variance_ratio": 4}
        | {"worst_feature": 1, "worst_mean_gap": 7, "worst_variance_ratio": 8}
    )


def test_the_worst_feature_shows_what_the_averages_hide():
    bn = with_population_statistics(nn.BatchNorm1d(4), [X])
    bn.running_var *= torch.tensor([1, 0.01, 10, 10])
    row = statistics_gap(bn, [X]).iloc[0]
    assert (row.variance_ratio, row.worst_feature, row.worst_variance_ratio) == pytest.approx((1, 1, 0.01), rel=1e-3)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, FrozenBatchNorm2d])
@pytest.mark.parametrize(("buffer", "value"), [("mean", "nan"), ("var", "inf"), ("var", "-1")])
def test_broken_statistics_are_named_and_replaced(kind, buffer, value):
    model, batches = nn.Sequential(nn.Conv2d(4, 4, 1), kind(4)), [X[..., None, None]]
    getattr(model[1], f"running_{buffer}")[2] = float(value)
    table, said = with_warning(statistics_gap, model, batches)
    assert "not finite" in said and said.endswith(": 1.") and table.worst_feature[0] == 2
    assert_close(with_population_statistics(model, batches)[1].running_var, model[0](batches[0]).var((0, 2, 3)))


def test_the_gap_finds_the_stale_layer_and_population_statistics_cure_it():
    model = nn.Sequential(LinearBatchNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = with_population_statistics(model, X.split(26)).train()
    model[2].running_mean += 2 * model[2].running_var.sqrt()
    before = copy.deepcopy(model.state_dict())
    assert list(statistics_gap(model, X.split(26)).mean_gap) == pytest.approx([0, 2, 0], abs=1e-3)
    assert model.training
    assert_close(model.state_dict(), before)
    assert statistics_gap(with_population_statistics(model, X.split(26)), X.split(26)).mean_gap.max() < 1e-5


def test_the_gap_of_an_unused_layer_is_nan():
    model = module_with(lambda self, x: self.bn(x), bn=nn.BatchNorm1d(4), spare=nn.BatchNorm1d(4))
    table, said = with_warning(statistics_gap, model, [X])
    assert list(table.mean_gap.isna()) == [False, True] and "spare" in said


def test_importing_the_library_loads_no_pandas():
    program = "import sys, bnrepro.batchnorm; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
