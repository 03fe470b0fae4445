import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from bnrepro.batchnorm import BatchNorm, ConvBatchNorm, insert_batch_norm
from tests.batchnorm.helpers import fold_and_compare, module_with, names_of, with_warning


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.hidden, self.conv = nn.Linear(5, 3), nn.Linear(8, 5), nn.Conv2d(1, 2, 3)

    def forward(self, x):
        x = F.relu(self.conv(x)).view(-1, self.hidden.in_features)
        return self.last(self.hidden(x).tanh())


def normalized(x):
    return F.batch_norm(x, None, None, training=True)


def test_insertion_follows_the_graph_and_keeps_the_class_and_the_names():
    model, x = Classifier(), torch.randn(6, 1, 4, 4)
    before = copy.deepcopy(model.state_dict())
    inserted, said = with_warning(insert_batch_norm, model)
    assert type(inserted) is Classifier and not said
    assert names_of(inserted, BatchNorm) == ["hidden.bn", "conv.bn"]
    assert inserted.conv.bias is None and torch.equal(inserted.conv.weight, model.conv.weight)
    hidden = normalized(model.hidden(normalized(model.conv(x)).relu().flatten(1))).tanh()
    assert_close(pickle.loads(pickle.dumps(inserted))(x), model.last(hidden), atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), before)
    assert "No BN was inserted" in with_warning(insert_batch_norm, inserted)[1]
    assert not fold_and_compare(inserted, x)[1]


def test_after_a_transposed_convolution():
    inserted = insert_batch_norm(nn.Sequential(nn.ConvTranspose2d(2, 6, 2), nn.ReLU()))
    assert type(inserted[1]) is ConvBatchNorm and inserted(torch.randn(2, 2, 3, 3)).shape == (2, 6, 4, 4)


def test_a_linear_layer_on_a_sequence_is_normalized_over_batch_and_time():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.randn(5, 4, 3)
    inserted = insert_batch_norm(model)
    assert_close(inserted(x), normalized(model[0](x).mT).mT.relu())
    assert not fold_and_compare(inserted, x)[1]


def reused(self, x):
    y = self.layer(x)
    return y + y.relu()


def recurrent(self, x):
    return self.layer(self.layer(x).relu()).relu()


def pooled(self, x):
    return F.max_pool1d(self.layer(x), 2).relu()


def unreadable(self, x):
    return self.layer(x).relu() * (count := len(x)) / count


def gives_probabilities(self, x):
    return torch.sigmoid(self.layer(x)).squeeze(1)


def asks_the_class(self, x):
    return self.layer(x).relu() if isinstance(self.layer, nn.Linear) else x


@pytest.mark.parametrize("forward", [reused, recurrent, pooled, unreadable, gives_probabilities, asks_the_class])
def test_a_layer_that_gets_no_bn_is_named_and_keeps_its_bias(forward):
    model, x = module_with(forward, layer=nn.Linear(4, 4)), torch.randn(3, 4)
    inserted, said = with_warning(insert_batch_norm, model)
    assert said.endswith(": layer.")
    assert_close(inserted(x), model(x))


def by_position(self, x):
    return self.layers[2](self.layers[:2](x))


def percentiles_by_counting(self, x):
    for place, layer in enumerate(self.layers):
        x = layer(x) if place < 3 else x
    return x


def in_a_loop(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@pytest.mark.parametrize(
    ("forward", "name"),
    [(by_position, "layers.0.bn"), (percentiles_by_counting, "layers.0.bn"), (in_a_loop, "layers.1")],
)
def test_positions_that_a_forward_counts_on_do_not_shift(forward, name):
    model = module_with(forward, layers=nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    (inserted, _), x = with_warning(insert_batch_norm, model), torch.randn(5, 3)
    assert names_of(inserted, BatchNorm) == [name]
    assert_close(inserted(x), model.layers[2](normalized(model.layers[0](x)).relu()))


@pytest.mark.parametrize("kind", [nn.Sigmoid, nn.Tanh])
def test_the_output_stays_as_it_is(kind):
    inserted, said = with_warning(insert_batch_norm, nn.Sequential(nn.Linear(3, 4), kind(), nn.Linear(4, 1), kind()))
    assert names_of(inserted, BatchNorm) == ["1"] and inserted[3].bias is not None and said.endswith("output: 2.")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_lazy_meta_and_scripted_layers():
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    model = nn.Sequential(nn.LazyLinear(4), nn.ReLU(), torch.jit.script(block()))
    inserted, said = with_warning(insert_batch_norm, model)
    assert names_of(inserted, BatchNorm) == ["1"] and said.endswith("TorchScript: 2.0.")
    assert inserted(torch.randn(5, 3)).shape == (5, 4)
    assert insert_batch_norm(block().to("meta"))[1].gamma.is_meta


def test_a_shared_layer_keeps_the_bias_that_its_other_use_needs():
    shared = nn.Linear(3, 3)
    inserted = insert_batch_norm(nn.Sequential(shared, nn.ReLU(), shared))
    assert names_of(inserted, BatchNorm) == ["1"] and inserted[3].bias is not None
