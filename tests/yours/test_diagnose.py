import copy
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from bnrepro import BadInput, diagnose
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
    shows_it = train if cause == "small-batch" else held_out
    assert accuracy(model, shows_it, training=True) > accuracy(model, shows_it) + 0.03
    before = copy.deepcopy(model.state_dict())
    found = diagnose(model, train, held_out)
    assert found.causes[0] == cause
    assert model.training
    assert_close(model.state_dict(), before, equal_nan=True)

    taken = found.cures[found.cures.taken]
    assert len(taken) == 1 or cause in ("shared-layer", "small-batch")  # which need new training
    expected = taken.metric.item() if len(taken) else accuracy(model, held_out)
    assert accuracy(found.model, held_out) == pytest.approx(expected)
    assert (taken.gain > 0.02).all()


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


def test_it_takes_at_most_ten_passes():
    model, train, _ = case("mixed-batches")
    examples = []

    def forward(model, batch):
        examples.append(len(batch[0]))
        return model(batch[0])

    assert diagnose(model, train[:40], train[40:80], forward=forward).causes == ["mixed-batches"]
    assert sum(examples) <= 10 * 40 * 32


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
        ([X], [X], None, "metric="),
        ([X], [(X, Y[:3])], None, "metric="),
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
