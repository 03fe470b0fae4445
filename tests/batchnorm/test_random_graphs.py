"""Small random programs with branches, loops, shared layers and hooks: folding never changes what they compute."""

import itertools
import random
import runpy

import torch
from torch import nn
from torch.testing import assert_close

from tests.batchnorm.helpers import fold_and_compare, module_with, names_of


class Gated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


FIRST = [
    lambda: nn.Conv1d(3, 3, 1),
    lambda: nn.ConvTranspose1d(3, 3, 1, bias=False),
    lambda: nn.Linear(3, 3),
    lambda: nn.Sequential(nn.Tanh(), nn.Conv1d(3, 3, 1)),
]
SECOND = [lambda: nn.BatchNorm1d(3), lambda: nn.BatchNorm1d(3), lambda: Gated(3), nn.Identity]
NAMED = [("first", FIRST), ("second", SECOND)]
HOOKS = [
    lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0].sin()),
    lambda layer: layer.register_forward_hook(lambda _, args, y: y.sin()),
    *[lambda layer: None] * 10,
]
PAIRS = [
    "{a} = self.second{n}(self.first{n}({b}))",
    "{a} = self.first{n}({b})\n{a} = self.second{n}({a})",
    "{a} = self.first{n}({b})\n{b} = self.second{n}({a})",
    "for layer in [self.first{n}, self.second{n}]:\n    {a} = layer({a})",
]
OTHERS = [
    *("{a} = self.first{n}({b})", "{a} = self.second{n}({b})", "{a}, {b} = {b}, {a}", "{a} = {a} + {b}"),
    *("{a} = {a} if self.flag else {b}", "{a} = [{a}, {b}][self.flag]", "{a} = (lambda: {b})()"),
    "{a} = (self.first{n} if self.flag else self.second{n})({b})",
    "{a} = sum(layer({b}) for layer in list(self.children())[{n} : {n} + 1])",
    "if self.flag:\n    return {a}",
]
BLOCKS = [
    "if x.sum() > 0:\n{0}\nelse:\n{1}",
    "if self.flag:\n{0}\n{1}",
    "for _ in range(len(x)):\n{0}\n    if self.flag:\n        break\n{1}",
    "for _ in range(2):\n{0}\n    if x.sum() > 0:\n        continue\n{1}",
    "try:\n{0}\n    assert self.flag\n{1}\nexcept AssertionError:\n    pass",
]


def statement(draw, depth):
    if depth and draw.random() < 0.3:
        text = draw.choice(BLOCKS).format(statement(draw, depth - 1), statement(draw, depth - 1))
    else:
        a, b = draw.sample("uv", 2)
        text = draw.choice(PAIRS if draw.random() < 0.6 else OTHERS).format(a=a, b=b, n=draw.randrange(3))
    return "\n".join(f"    {line}" for line in text.splitlines())


@torch.no_grad()
def test_no_prediction_changes(tmp_path):
    folds, x = 0, torch.randn(3, 3, 3)
    for seed in range(100):
        draw, file = random.Random(seed), tmp_path / f"model{seed}.py"
        body = "\n".join(statement(draw, 2) for _ in range(3))
        file.write_text(f"def forward(self, x):\n    u = v = x\n{body}\n    return {draw.choice(['u', 'u + v'])}\n")
        layers = {f"{name}{n}": draw.choice(kinds)() for name, kinds in NAMED for n in range(3)}
        for layer in layers.values():
            draw.choice(HOOKS)(layer)
        model = module_with(runpy.run_path(str(file))["forward"], flag=False, **layers)
        folded, said = fold_and_compare(model, example=x)
        assert "Could not follow" not in said
        for model.flag, inputs in itertools.product([False, True], [x + 1, x - 1, x[:1]]):
            folded.flag = model.flag
            assert_close(folded(inputs), model(inputs), rtol=1e-4, atol=1e-4, msg=file.read_text())
        folds += len(set(names_of(folded, nn.Identity)) - set(names_of(model, nn.Identity)))
    assert folds >= 10  # or doing nothing would pass
