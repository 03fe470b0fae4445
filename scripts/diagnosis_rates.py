"""How often does `diagnose` raise a false alarm, and how often does it name the right cause first?

It trains small models on MNIST. Each seed has healthy ones of five shapes, one with each fault, and mild ones.
"""

import argparse
import copy
import itertools
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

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


def _paler(batches: Batches, contrast: float) -> Batches:
    return [(contrast * images + 0.8 * (1 - contrast), labels) for images, labels in batches]


def _randomly_brightened(batches: Batches) -> Batches:
    return [(images + torch.randn(len(images), 1, 1, 1), labels) for images, labels in batches]


def _trained(
    model: nn.Module,
    train: Batches,
    held_out: Batches,
    steps: int = 400,
    rate: float = 0.1,
    optimizer_class: Any = torch.optim.SGD,
) -> Case:
    """Train the model, and return it with its batches."""
    optimizer = optimizer_class(model.parameters(), lr=rate)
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


def _stale(momentum: float = 0.001) -> Case:
    """Train with so low a momentum that the moving averages lag behind."""
    return _trained(_dense(64, 64, momentum=momentum), *_batches(), steps=200)


def _shifted(contrast: float = 0.4) -> Case:
    """Evaluate on images that are brighter, and have less contrast."""
    model, train, held_out = _trained(_dense(64, 64), *_batches(), steps=200)
    return Case(model, train, _paler(held_out, contrast))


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


def _dropout_before(brightness: float = 1.5) -> Case:
    """Put dropout before the first BN. The further its inputs lie from 0, the more variance it adds."""
    train, held_out = _batches()
    model = _dense(64, 64).insert(1, nn.Dropout(0.3))
    return _trained(model, _brightened(train, brightness), _brightened(held_out, brightness), steps=300)


class _Unscaled(nn.Module):
    """A residual branch that training drops at random, and that nothing rescales."""

    def __init__(self, kept: float) -> None:
        super().__init__()
        self.kept = kept
        self.branch = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48))

    def forward(self, x: Tensor) -> Tensor:
        is_kept = torch.rand(len(x), 1) < self.kept if self.training else 1
        return x + is_kept * self.branch(x)


def _other_layer(kept: float = 0.15) -> Case:
    """Drop residual branches in training, without rescaling."""
    model = _dense(48)
    for _ in range(12):
        model.insert(4, _Unscaled(kept))
    return _trained(model, *_batches(), rate=0.01, optimizer_class=torch.optim.Adam)


class _AlwaysDropout(nn.Module):
    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.share)


def _random_in_eval(share: float = 0.5) -> Case:
    """Call dropout without telling it the mode."""
    return _trained(_dense(32).insert(4, _AlwaysDropout(share)), *_batches())


def _batch_in_eval() -> Case:
    """Give the second BN no statistics to store, and sort the evaluation images by class."""
    model = _dense(64, 64)
    model[5] = nn.BatchNorm1d(64, track_running_stats=False)
    _, train, held_out = _trained(model, *_batches(), steps=200)
    images, labels = (torch.cat(parts) for parts in zip(*held_out, strict=True))
    return Case(model, train, [(images[rows], labels[rows]) for rows in labels.argsort().split(100)])


def _frozen_but_training() -> Case:
    """Tune a new head on paler images, over a backbone that only requires_grad freezes."""
    backbone = _trained(_dense(64, 64, momentum=0.003), *_batches()).model
    assert isinstance(backbone, nn.Sequential)
    head = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    train, held_out = (_paler(batches, 0.3) for batches in _batches())
    return _trained(nn.Sequential(backbone[:-2].requires_grad_(False), head), train, held_out, steps=150)


FAULTY: dict[str, Callable[[], Case]] = {
    "not-finite": _not_finite,
    "stale": _stale,
    "shifted": _shifted,
    "mixed-batches": _mixed_batches,
    "shared-layer": _shared_layer,
    "small-batch": _small_batch,
    "dropout-before": _dropout_before,
    "other-layer": _other_layer,
    "random-in-eval": _random_in_eval,
    "batch-in-eval": _batch_in_eval,
    "frozen-but-training": _frozen_but_training,
}
# Weaker forms. Only those that cost MILD_LOSS count, and they are diagnosed on MILD_IMAGES images.
MILD: dict[str, list[Callable[[], Case]]] = {
    "stale": [partial(_stale, momentum) for momentum in (0.003, 0.005, 0.008)],
    "shifted": [partial(_shifted, contrast) for contrast in (0.6, 0.7, 0.8)],
    "dropout-before": [partial(_dropout_before, brightness) for brightness in (0.3, 0.6, 1.0)],
    "other-layer": [partial(_other_layer, kept) for kept in (0.3, 0.4)],
    "random-in-eval": [partial(_random_in_eval, share) for share in (0.15, 0.3)],
}
MILD_LOSS = (0.03, 0.1)
MILD_IMAGES = (500, 2000)


def build(make: Callable[[], Case], seed: int) -> Case:
    """Make one of the HEALTHY or FAULTY cases, with this seed."""
    torch.manual_seed(seed)
    return make()


def _outcome(case: Case) -> str:
    """Return the cause that is named first, or else the kind of verdict."""
    found = bnrepro.diagnose(*case, progress=False)
    if found.causes:
        return found.causes[0]
    return "no problem" if "No problem found" in str(found) else "cannot tell"


@torch.no_grad()
def _points_lost(case: Case) -> float:
    """Return the accuracy in train() without dropout, less that in eval(), by torch's layers alone."""
    trains = copy.deepcopy(case.model).train()
    for layer in trains.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
        if isinstance(layer, _AlwaysDropout):
            layer.share = 0
    accuracies = []
    for model in (trains, copy.deepcopy(case.model).eval()):
        is_right = [model(images).argmax(1) == labels for images, labels in case.eval_batches]
        accuracies.append(float(torch.cat(is_right).float().mean()))
    return accuracies[0] - accuracies[1]


def _mild_outcomes(seeds: range) -> dict[int, Counter[str]]:
    """Count how the mild faults are diagnosed, by the number of evaluation images."""
    outcomes: dict[int, Counter[str]] = {images: Counter() for images in MILD_IMAGES}
    for cause, makers in MILD.items():
        for make, seed in itertools.product(makers, seeds):
            case = build(make, seed)
            if not MILD_LOSS[0] <= _points_lost(case) <= MILD_LOSS[1]:
                continue
            for images in MILD_IMAGES:
                outcome = _outcome(case._replace(eval_batches=case.eval_batches[: images // 100]))
                outcomes[images]["the cause" if outcome == cause else f"{outcome} for {cause}"] += 1
    return outcomes


def _print_row(models: str, outcomes: Counter[str]) -> None:
    counts = ", ".join(f"{outcome} in {count}" for outcome, count in outcomes.most_common())
    print(f"| {models} | {counts} |", flush=True)


def main() -> None:
    """Print a table of how often each cause is named first, for each kind of model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print("| Model | Named first |\n|---|---|")
    for name, make in (HEALTHY | FAULTY).items():
        health = "Healthy" if name in HEALTHY else "Faulty"
        _print_row(f"{health}: {name}", Counter(_outcome(build(make, seed)) for seed in seeds))
    for images, outcomes in _mild_outcomes(seeds).items():
        _print_row(f"Mild, on {images:,} images", outcomes)


if __name__ == "__main__":
    main()
