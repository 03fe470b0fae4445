import copy
import functools
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bnrepro import BadInput
from bnrepro.batchnorm import fold_batch_norm
from bnrepro.introspection.copies import copy_of
from tests.batchnorm.helpers import module_with, with_warning

X = 2 + torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def in_a_closure(model):
    inner = model.forward
    return lambda x: inner(x)


def as_a_method(model):
    inner = model.forward
    return types.MethodType(lambda self, x: inner(x), model)


WRAPPERS = {
    "closure": in_a_closure,
    "method": as_a_method,
    "global": lambda model: eval("lambda x: inner(x)", {"inner": model.forward}),
    "default": lambda model: lambda x, inner=model.forward: inner(x),
    "partial": lambda model: functools.partial(in_a_closure(model)),
    "held": lambda model: functools.partial(lambda steps, x: steps[0](x), (in_a_closure(model),)),
    "decorator": lambda model: torch.autocast("cpu", enabled=False)(model.forward),
    "compiled": lambda model: torch.compile(model.forward, backend="eager"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_forward_runs_the_copy_and_not_the_original(wrapper):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    plain = copy.deepcopy(model)
    model.forward = WRAPPERS[wrapper](model)
    for each in (model, plain):
        each(X)
    before, copied = copy.deepcopy(model.state_dict()), copy_of(model)
    assert_close(copied(X), plain(X))
    assert_close(copied.state_dict(), plain.state_dict())
    folded, _ = with_warning(fold_batch_norm, copied, example=X)
    assert_close(folded(X), plain.eval()(X))
    assert_close(model.state_dict(), before)


def test_a_hook_follows_the_copy_and_keeps_what_is_not_the_models():
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(model))
    copied = copy_of(model)
    copied(torch.zeros(2))
    assert seen == [copied]


def test_a_way_back_to_the_original_that_cannot_be_moved_is_refused():
    bn = nn.BatchNorm2d(3)
    by_its_class = module_with(lambda self, x: bn(x), bn=bn)
    weakly = module_with(lambda self, x: self.weak()(x), bn=bn, weak=weakref.ref(bn))
    for model in (by_its_class, weakly):
        with pytest.raises(BadInput, match="refer to the original"):
            copy_of(model)


def test_what_cannot_be_copied_is_refused():
    with pytest.raises(BadInput, match=r"torch\.nn\.Module"):
        copy_of(nn.Linear(2, 2).state_dict())
    with pytest.raises(BadInput, match="lock"):
        copy_of(module_with(None, lock=threading.Lock()))


def test_a_layer_that_is_reached_through_eval_is_not_folded_into():
    def forward(self, x):
        return self.bn(self.conv(x)) + eval("self.conv(x)")

    model = module_with(forward, conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4))
    model(X)
    folded, _ = with_warning(fold_batch_norm, model)
    assert_close(folded(X), model.eval()(X))
