import copy
import itertools
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bnrepro import BadInput, diagnose
from bnrepro.batchnorm import statistics_gap, with_population_statistics
from bnrepro.introspection.reshuffling import examples_in
from bnrepro.yours.diagnosing.sampling import sample_of
from scripts.diagnosis_rates import FAULTY, HEALTHY, build


@cache
def case(name):
    return build((FAULTY | HEALTHY)[name], seed=0)


@torch.no_grad()
def accuracy(model, batches, training=False):
    """By torch's own layers, with dropout off."""
    model = copy.deepcopy(model).eval()
    for layer in model.modules():
        layer.training = training and hasattr(layer, "running_mean")
    return float(torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean())


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@pytest.mark.parametrize("cause", FAULTY)
def test_a_model_that_fails_in_eval_has_its_cause_named_first(cause):
    model, train, held_out = case(cause)
    before = copy.deepcopy(model.state_dict())
    found = diagnose(model, train, held_out)
    assert found.causes[0] == cause
    assert model.training
    assert_close(model.state_dict(), before, equal_nan=True)

    taken = found.cures[found.cures.taken]
    assert len(taken) == 1 or cause not in ("not-finite", "stale", "shifted", "dropout-before", "frozen-but-training")
    if len(taken):
        assert accuracy(found.model, held_out) == pytest.approx(taken.metric.item())
        assert taken.metric.item() > accuracy(model, held_out) + 0.02


def percentages(found):
    return [float(number) / 100 for number in re.findall(r"([\d.]+)%", str(found))]


def test_the_scores_are_those_of_the_real_modes_and_halving_finds_the_one_layer():
    model, train, held_out = copy.deepcopy(case("five layers"))
    model[8].running_mean += 1.5 * model[8].running_var.sqrt() * torch.linspace(-2, 2, 48)
    found = diagnose(model, train, held_out)
    expected = [accuracy(model, held_out, training=True), accuracy(model, held_out)]
    assert percentages(found)[:2] == pytest.approx(expected, abs=6e-4)
    assert found.modules == ["8"] and "BatchNorm1d" in str(found)


def test_a_layer_that_is_no_bn_is_named_with_its_class():
    torch.manual_seed(0)
    y = torch.randn(400, 12) > 0
    x = ((y + 0.2 * torch.randn(400, 12)) + 3 * torch.randn(400, 1))[:, None]
    model = nn.Sequential(nn.InstanceNorm1d(1, track_running_stats=True), nn.BatchNorm1d(1), nn.Flatten())
    batches = list(zip(x.split(20), y.split(20), strict=True))
    for inputs, _ in batches:
        model(inputs)
    found = diagnose(model, batches, batches)
    assert (found.causes, found.modules) == (["other-layer"], ["0"]) and "InstanceNorm1d" in str(found)


@pytest.mark.parametrize(("cause", "module"), [("random-in-eval", "_AlwaysDropout"), ("batch-in-eval", "module 5")])
def test_an_eval_that_cannot_be_repeated_is_traced_to_its_module(cause, module):
    assert module in str(diagnose(*case(cause)))


def test_a_high_momentum_is_called_high_and_a_low_one_low():
    model, train, held_out = copy.deepcopy(case("five layers"))
    for layer in model.modules():
        layer.momentum = 0.99
    model(train[0][0][:3])
    assert "0.99 is so high" in str(diagnose(model, train, held_out))
    assert "200 batches leave 82%" in str(diagnose(*case("stale")))  # 0.999 ** 200


def test_a_frozen_backbone_is_named_only_while_it_is_in_train():
    model, train, held_out = copy.deepcopy(case("five layers"))
    model[:-1].requires_grad_(False)
    assert diagnose(model, train, held_out).causes == ["frozen-but-training"]
    model[:-1].eval()
    assert diagnose(model, train, held_out).causes == []


def test_small_batches_are_also_cured_from_larger_ones():
    model, train, held_out = case("small-batch")
    pairs = [[torch.cat(parts) for parts in zip(*train[at : at + 2], strict=True)] for at in range(0, 300, 2)]
    healthy_model, healthy_train, healthy_held_out = case("convolutional")
    x, y = joined(healthy_train[:20])
    cures = diagnose(healthy_model, list(zip(x.split(12), y.split(12), strict=True)), healthy_held_out).cures
    assert any("larger batches" in cure for cure in cures.cure)
    assert "frozen" in str(diagnose(model, pairs, held_out))


class Head(nn.Module):
    """The stale model, with its ten logits turned into another kind of output."""

    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, x):
        return self.change(self.model(x))


def even(logits):
    return logits[:, ::2].logsumexp(1) - logits[:, 1::2].logsumexp(1)


KINDS_OF_TARGET = {
    "binary": (even, lambda y: (y % 2 == 0).float()),
    "a probability": (lambda out: even(out).sigmoid()[:, None], lambda y: (y % 2 == 0).long()),
    "multi-label": (
        lambda out: torch.stack([even(out), out[:, :3].logsumexp(1) - out[:, 3:].logsumexp(1)], 1),
        lambda y: torch.stack([y % 2 == 0, y < 3], 1),
    ),
    "one-hot": (lambda out: out, lambda y: F.one_hot(y, 10).float()),
    "regression": (lambda out: out.softmax(1) @ torch.arange(10.0), lambda y: y.float()),
    "segmentation": (
        lambda out: out[:, :, None, None].expand(-1, -1, 2, 2),
        lambda y: torch.stack([y, y, y, torch.full_like(y, 255)], 1).view(-1, 2, 2),
    ),
    "none": (lambda out: out, None),
}


@pytest.mark.parametrize("kind", KINDS_OF_TARGET)
@pytest.mark.parametrize(("name", "causes"), [("stale", ["stale"]), ("convolutional", [])])
def test_no_metric_is_needed_for_any_usual_target_or_for_none(kind, name, causes):
    model, *samples = case(name)
    change, target = KINDS_OF_TARGET[kind]
    train, held_out = ([(x, target(y)) if target else x for x, y in batches] for batches in samples)
    found = diagnose(Head(model, change), train, held_out)
    assert found.causes == causes and ("No problem found" in str(found)) == (not causes)


def test_a_loss_is_recognized_and_an_index_is_refused():
    model, train, held_out = case("stale")
    found = diagnose(model, train, held_out, metric=lambda output, batch: F.cross_entropy(output, batch[1]))
    assert found.causes == ["stale"] and "loss" in str(found) and (found.cures.metric < 0).all()
    with pytest.raises(BadInput, match="numbers up to 99"):
        diagnose(model, train, [(x, y, torch.arange(100)) for x, y in held_out])


@pytest.mark.parametrize("call", [diagnose, with_population_statistics, statistics_gap])
def test_a_forward_that_runs_the_original_is_refused_and_changes_nothing(call):
    model, train, held_out = case("stale")
    before = copy.deepcopy(model.state_dict())
    batches = (train, held_out) if call is diagnose else (train,)
    with pytest.raises(BadInput, match="your own model"):
        call(model, *batches, forward=lambda _, batch: model(batch[0]))
    assert_close(model.state_dict(), before)
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_a_model_that_wants_targets_in_train_has_its_layers_switched():
    class Detector(Head):
        def forward(self, x):
            assert not self.training, "targets should not be none when in training mode"
            return self.model(x)

    model, train, held_out = case("stale")
    assert diagnose(Detector(model, None), train, held_out).causes == ["stale"]


def test_a_batch_that_is_a_list_of_pictures_is_not_dealt_by_its_colours():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=None))
    batches = [list(torch.rand(2, 3, 9, 9)) for _ in range(20)]
    found = diagnose(model, batches, batches, forward=lambda model, pictures: model(torch.stack(pictures)))
    assert found.causes == ["stale"]


def test_large_sorted_data_is_sampled_from_all_over_and_only_that_is_loaded():
    loaded = []

    class Numbers(Dataset):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            loaded.append(index)
            return torch.tensor([float(index)])

    sample = sample_of(DataLoader(Numbers(), 100))
    assert len(loaded) == 100 + 5000 and sample.origin == "50 of 10,000"
    assert sample.batches[0][0] < 100_000 and sample.batches[-1][0] > 900_000
    assert sample_of(itertools.repeat(torch.ones(100))).origin == "50 of the first 500"


def test_a_graphs_edges_do_not_count_as_its_examples():
    assert examples_in((torch.ones(30, 4), torch.ones(2, 90).long())) == 30


@pytest.mark.parametrize("name", ["five layers", "convolutional"])
def test_a_healthy_model_has_no_problem_and_comes_back_as_it_was(name):
    model, train, held_out = case(name)
    state = torch.get_rng_state()
    found = diagnose(model, train, held_out)
    assert found.causes == [] and "no problem found" in str(found).lower()
    assert found.model is not model and torch.get_rng_state().equal(state)
    assert_close(found.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_sorted_loader_of_a_healthy_model_is_no_alarm():
    model, train, held_out = case("five layers")
    x, y = joined(train)
    assert diagnose(model, DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 64), held_out).causes == []


@pytest.mark.parametrize("batch_size", [1, 50])
def test_shifted_data_is_cured_from_a_sorted_loader_of_any_size(batch_size):
    model, train, held_out = case("shifted")
    x, y = joined(held_out[:3])
    found = diagnose(model, train, DataLoader(TensorDataset(x[y.argsort()], y.sort().values), batch_size))
    assert found.causes == ["shifted"] and accuracy(found.model, held_out) > 0.85
    assert found.layers.mean_gap[0] < 0.3 < 1 < found.layers.eval_mean_gap[0]


@pytest.mark.parametrize("freeze", [True, False])
def test_a_head_that_relies_on_another_datasets_statistics_is_left_alone(freeze):
    x = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([5, 0.2]) + 2
    model = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(not freeze), nn.Linear(2, 2, bias=False)).eval()
    nn.init.eye_(model[1].weight)
    batches = DataLoader(TensorDataset(x + torch.tensor([3, 0]), (x[:, 0] + 3 < x[:, 1]).long()), 50)
    found = diagnose(model, batches, batches)
    assert found.causes == [] and (found.cures.gain < -0.1).all() and accuracy(found.model, batches) == 1


def test_a_metric_a_forward_one_evaluation_batch_and_a_generator_without_labels():
    model, train, held_out = case("stale")
    x, y = joined(held_out)
    found = diagnose(
        model,
        ({"pixels": images} for images, _ in train),
        [{"pixels": x, "truth": y}],
        metric=lambda output, batch: -F.cross_entropy(output, batch["truth"]),
        forward=lambda model, batch: model(batch["pixels"]),
    )
    assert found.causes == ["stale"]
    assert found.cures.metric[0] == pytest.approx(-F.cross_entropy(found.model(x), y).item(), rel=1e-4)


def test_a_gain_on_a_handful_of_examples_is_noise():
    model, train, held_out = case("stale")
    found = diagnose(model, train, [(held_out[0][0][:12], held_out[0][1][:12])])
    assert found.cures.gain[0] > 0 and not found.cures.taken.any()
    assert "too little data" in str(found) and "No problem" not in str(found)


@pytest.mark.parametrize("cause", ["mixed-batches", "other-layer", "frozen-but-training"])
def test_it_takes_at_most_thirty_passes(cause):
    model, train, held_out = case(cause)
    examples = []

    def forward(model, batch):
        examples.append(len(batch[0]))
        return model(batch[0])

    assert diagnose(model, train[:64], held_out, forward=forward).causes[0] == cause
    assert sum(examples) <= 30 * 2000  # both samples have about so many


def test_the_figure_shows_each_layers_gaps():
    found = diagnose(*case("shifted"))
    means, _ = found.plot().axes
    assert [label.get_text() for label in means.get_yticklabels()] == list(found.layers.layer) == ["2", "5"]
    assert list(found.layers.eval_mean_gap) in [list(line.get_xdata()) for line in means.lines]


X, Y = torch.ones(8, 4).cumsum(0), torch.arange(8) % 4


def test_a_model_without_bn_has_no_cause():
    found = diagnose(nn.Linear(4, 4), [(X, Y)], [(X, Y)])
    assert found.causes == [] and found.layers.empty and "no BN" in str(found)


@pytest.mark.parametrize(
    ("train", "held_out", "metric", "cause"),
    [
        ([X], [(X[:1], Y[:1])], None, "metric="),
        ([X], [], None, "at least one batch"),
        ([], [(X, Y)], None, "at least one batch"),
        ([X], None, None, "DataLoader"),
        ([X], [(X, Y)], lambda output, batch: None, "number"),
        ([X], [(X, Y)], lambda output, batch: 1, "two evaluation batches"),
    ],
)
def test_bad_input_is_named(train, held_out, metric, cause):
    with pytest.raises(BadInput, match=cause):
        diagnose(nn.BatchNorm1d(4), train, held_out, metric)


@pytest.mark.filterwarnings("error::bnrepro.batchnorm.BatchNormWarning")
def test_the_examples_in_the_docs_run_and_their_own_assertions_hold(capsys):
    page = (Path(__file__).parents[2] / "docs" / "your-model.md").read_text().partition("## Watch your own")[0]
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "worst_variance_ratio" in capsys.readouterr().out
