"""Is BN worth it in your own model? Train it with BN, with GroupNorm and with neither, and count the steps."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bnrepro
from bnrepro.batchnorm import replace_batch_norm

STEPS = 1000
EVALUATE_EVERY = 20
RUNS = Path("results/your-model")

Examples = tuple[Tensor, Tensor]


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(channels, channels), nn.ReLU(), convolution(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


def make_model(norm: str) -> nn.Module:
    stem = [convolution(1, 16, stride=2), nn.ReLU(), convolution(16, 32, stride=2), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    model = nn.Sequential(*stem, Residual(32), Residual(32), *head)
    return model if norm == "batch" else replace_batch_norm(model, norm)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    predictions = model.eval()(images).argmax(dim=1)
    model.train()
    return (predictions == labels).float().mean()


def train(norm: str, seed: int, training: Examples, test: Examples) -> None:
    torch.manual_seed(seed)
    model = make_model(norm)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    images, labels = training
    out = RUNS / f"{norm}-{seed}"
    with bnrepro.track(model, out, EVALUATE_EVERY, force=True, settings={"norm": norm}, seed=seed) as tracker:
        for step in range(1, STEPS + 1):
            batch = torch.randint(len(images), (32,))
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scores = {"accuracy": accuracy(model, *test)} if step % EVALUATE_EVERY == 0 else {}
            tracker.step(loss=loss, **scores)


def main() -> None:
    digits = bnrepro.load_digits()
    training, test = (
        (torch.tensor(part.unpacked()).float().view(-1, 1, 28, 28), torch.tensor(part.labels).long())
        for part in (digits.train, digits.test[:500])
    )
    for norm in ("batch", "group", "none"):
        for seed in range(3):
            print(f"Training with norm={norm}, seed {seed}")
            train(norm, seed, training, test)
    bnrepro.plot("fig2", RUNS, out=RUNS / "curves.png")
    bnrepro.plot("fig3", RUNS, out=RUNS / "table.md")
    print((RUNS / "table.md").read_text())


if __name__ == "__main__":
    main()
