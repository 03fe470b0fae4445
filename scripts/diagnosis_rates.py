"""How often does `diagnose` raise a false alarm, and how often does it name the right cause first?

It trains small models on MNIST. Each seed has healthy ones of five shapes, and one with each fault.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bnrepro

Batches = list[tuple[Tensor, Tensor]]
_SIDE = 14  # of an image, in pixels
_TRAIN_IMAGES = 4096
_EVAL_IMAGES = 2000


class Case(NamedTuple):
    """A trained model and its batches, in the order that `diagnose` takes them."""

    model: nn.Module
    train_batches: Batches
    eval_batches: Batches


@cache
def _digits() -> tuple[Tensor, Tensor]:
    """Return some of MNIST's training images at half their size, and their labels."""
    digits = bnrepro.load_digits().train[:20_000]
    images = torch.tensor(digits.unpacked()).float().view(-1, 1, 28, 28)
    return F.adaptive_avg_pool2d(images, _SIDE), torch.tensor(digits.labels).long()


def _batches(size: int = 32) -> tuple[Batches, Batches]:
    """Return training and evaluation batches, from a random split."""
    images, labels = _digits()
    chosen = torch.randperm(len(labels))[: _TRAIN_IMAGES + _EVAL_IMAGES]
    train_rows, held_out_rows = chosen.split(_TRAIN_IMAGES)
    train = [(images[rows], labels[rows]) for rows in train_rows.split(size)]
    held_out = [(images[rows], labels[rows]) for rows in held_out_rows.split(100)]
    return train, held_out


def _brightened(batches: Batches, amount: float) -> Batches:
    return [(images + amount, labels) for images, labels in batches]


def _randomly_brightened(batches: Batches) -> Batches:
    return [(images + torch.randn(len(images), 1, 1, 1), labels) for images, labels in batches]


def _trained(model: nn.Module, train: Batches, held_out: Batches, steps: int = 400, rate: float = 0.1) -> Case:
    """Train the model with SGD, and return it with its batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for images, labels in itertools.islice(itertools.cycle(train), steps):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return Case(model, train, held_out)


def _dense(*widths: int, momentum: float = 0.1, last_dropout: float = 0.0) -> nn.Sequential:
    model = nn.Sequential(nn.Flatten())
    for inputs, outputs in itertools.pairwise((_SIDE**2, *widths)):
        model.extend([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs, momentum=momentum), nn.ReLU()])
    return model.extend([nn.Dropout(last_dropout), nn.Linear(widths[-1], 10)])


def _convolutional(*widths: int) -> nn.Sequential:
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise((1, *widths)):
        model.extend([nn.Conv2d(inputs, outputs, 3, stride=2), nn.BatchNorm2d(outputs), nn.ReLU()])
    return model.extend([nn.Flatten(), nn.LazyLinear(10)])


class _Residual(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


HEALTHY: dict[str, Callable[[], Case]] = {
    "one layer, batches of 8": lambda: _trained(_dense(64), *_batches(8), steps=1000, rate=0.03),
    "five layers": lambda: _trained(_dense(48, 48, 48, 48, 48), *_batches(64)),
    "dropout after the last BN": lambda: _trained(_dense(96, 64, last_dropout=0.5), *_batches()),
    "convolutional": lambda: _trained(_convolutional(8, 24), *_batches()),
    "residual": lambda: _trained(
        nn.Sequential(nn.Flatten(), nn.Linear(_SIDE**2, 48), _Residual(), _Residual(), nn.Linear(48, 10)),
        *_batches(128),
    ),
}


def _not_finite() -> Case:
    """Let the moving averages take in a batch with NaN. Its update is skipped, as a gradient scaler does."""
    case = _trained(_dense(64, 64), *_batches(), steps=200)
    images, _ = case.train_batches[0]
    case.model(images.index_fill(0, torch.tensor(0), torch.nan))
    return case


def _stale() -> Case:
    """Train with so low a momentum that the moving averages lag behind."""
    return _trained(_dense(64, 64, momentum=0.001), *_batches(), steps=200)


def _shifted() -> Case:
    """Evaluate on images that are brighter, and have less contrast."""
    model, train, held_out = _trained(_dense(64, 64), *_batches(), steps=200)
    return Case(model, train, [(0.4 * images + 0.5, labels) for images, labels in held_out])


def _mixed_batches() -> Case:
    """Train with brighter images in every other batch."""
    train, held_out = _batches()
    train[::2] = _brightened(train[::2], 1)
    return _trained(_dense(64, 64), train, held_out, steps=200)


def _shared_layer() -> Case:
    """Use the first BN in place of the second too."""
    model = _dense(64, 64)
    model[5] = model[2]
    return _trained(model, *_batches(), steps=200)


def _small_batch() -> Case:
    """Train on batches of one image, so that BN evens out their brightness in training, and not in eval()."""
    train, held_out = _batches(1)
    train = _randomly_brightened(train)
    held_out = _randomly_brightened(held_out)
    return _trained(_convolutional(8, 24), train[:300], held_out, steps=600, rate=0.03)


def _dropout_before() -> Case:
    """Put dropout before the first BN. The further its inputs lie from 0, the more variance it adds."""
    train, held_out = _batches()
    model = _dense(64, 64).insert(1, nn.Dropout(0.3))
    return _trained(model, _brightened(train, 1.5), _brightened(held_out, 1.5), steps=300)


FAULTY: dict[str, Callable[[], Case]] = {
    "not-finite": _not_finite,
    "stale": _stale,
    "shifted": _shifted,
    "mixed-batches": _mixed_batches,
    "shared-layer": _shared_layer,
    "small-batch": _small_batch,
    "dropout-before": _dropout_before,
}


def build(make: Callable[[], Case], seed: int) -> Case:
    """Make one of the HEALTHY or FAULTY cases, with this seed."""
    torch.manual_seed(seed)
    return make()


def _first_cause(case: Case) -> str:
    causes = bnrepro.diagnose(*case).causes
    return causes[0] if causes else "nothing"


def main() -> None:
    """Print a table of how often each cause is named first, for each kind of model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print("| Model | Named first |\n|---|---|")
    for name, make in (HEALTHY | FAULTY).items():
        firsts = Counter(_first_cause(build(make, seed)) for seed in seeds)
        counts = ", ".join(f"{cause} in {count}" for cause, count in firsts.most_common())
        health = "Healthy" if name in HEALTHY else "Faulty"
        print(f"| {health}: {name} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
