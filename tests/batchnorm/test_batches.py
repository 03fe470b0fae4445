from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from bnrepro import BadInput
from bnrepro.batchnorm import with_population_statistics
from tests.batchnorm.helpers import module_with

MASK = (torch.arange(10) < 6).expand(8, 10)
X = (3 + torch.randn(8, 10, 4, generator=torch.Generator().manual_seed(0))) * MASK[..., None]
LABELS, LENGTHS = torch.zeros(8).long(), MASK.sum(1)


def masked(self, x, mask=None, return_features=False):
    return self.bn(x.flatten(0, 1) if mask is None else x[mask.bool()])


def by_keywords(self, x, **keywords):
    return masked(self, x, **keywords)


def by_lengths(self, x, lengths=None):
    return masked(self, x, None if lengths is None else torch.arange(10) < lengths[:, None])


@pytest.mark.parametrize("wrap", [lambda model: model, AveragedModel, nn.DataParallel])
@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (masked, (X, MASK)),
        (masked, (X, MASK.long(), LABELS)),
        (masked, ((X, MASK), LABELS)),
        (masked, (X, {"mask": MASK}, LABELS)),
        (masked, {"x": X, "mask": MASK, "index": LABELS}),
        (masked, {"frames": X, "mask": MASK, "label": LABELS}),
        (masked, namedtuple("Batch", "label mask x")(LABELS, MASK, X)),
        (by_keywords, {"x": X, "mask": MASK, "label": LABELS, "path": ["a"] * 8}),
        (by_keywords, (X, {"mask": MASK}, LABELS)),
        (by_lengths, (X, LENGTHS, LABELS)),
    ],
)
def test_a_mask_reaches_forward(wrap, forward, batch):
    model = with_population_statistics(wrap(module_with(forward, bn=nn.BatchNorm1d(4))), [batch])
    assert_close(getattr(model, "module", model).bn.running_mean, X[MASK].mean(0))


@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (masked, (X, MASK.long())),
        (masked, (X, LABELS, LABELS)),
        (masked, {"x": X, "valid": MASK}),
        (by_keywords, (X, MASK, LABELS)),
        (by_lengths, (X, LENGTHS)),
        (lambda self, x, state=None, mask=None: masked(self, x, mask), (X, MASK, LABELS)),
    ],
)
def test_what_may_or_may_not_be_an_input_is_refused(forward, batch):
    with pytest.raises(BadInput, match=r"ambiguous.*forward="):
        with_population_statistics(module_with(forward, bn=nn.BatchNorm1d(4)), [batch])


def test_a_label_is_not_taken_for_a_mask():
    model = with_population_statistics(module_with(masked, bn=nn.BatchNorm1d(4)), [(X, LABELS)])
    assert_close(model.bn.running_mean, X.mean((0, 1)))
