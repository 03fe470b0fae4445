"""Figure 1 of the Batch Normalization paper, in plain PyTorch. It takes only the digits from bnrepro.

    python examples/figure1.py

It takes a few minutes, and writes figure1.png.
"""

from collections.abc import Iterator

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import bnrepro

STEPS, BATCH_SIZE, STEPS_A_ROW = 50_000, 60, 500
RATE, INITIAL_SCALE = 0.12, 0.05  # the paper gives neither, so these are fitted to its curves

Examples = tuple[Tensor, Tensor]  # images and labels


def make_network(with_bn: bool) -> nn.Sequential:
    """Three hidden layers of 100 sigmoids. BN comes before each sigmoid, and its beta takes the place of the bias."""
    layers: list[nn.Module] = []
    for inputs in (28 * 28, 100, 100):
        layers.append(nn.Linear(inputs, 100, bias=not with_bn))
        layers.append(nn.BatchNorm1d(100) if with_bn else nn.Identity())
        layers.append(nn.Sigmoid())
    network = nn.Sequential(*layers, nn.Linear(100, 10))
    for layer in network:
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=INITIAL_SCALE)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network


def shuffled_batches(images: Tensor, labels: Tensor) -> Iterator[Examples]:
    while True:
        for members in torch.randperm(len(labels)).split(BATCH_SIZE):
            yield images[members], labels[members]


def train(network: nn.Sequential, batches: Iterator[Examples], test: Examples, steps: int) -> Tensor:
    """Rows of: the step, the test accuracy, and three percentiles of the input to one sigmoid of the last layer."""
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    below, above = network[:-2], network[-2:]  # cut just before the last sigmoids
    rows, sigmoid_inputs = [], []
    for step in range(1, steps + 1):
        images, labels = next(batches)
        inputs = below(images)
        loss = nn.functional.cross_entropy(above(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sigmoid_inputs.append(inputs[:, 0].detach())
        if step % STEPS_A_ROW == 0:
            network.eval()  # BN now uses its moving averages, in place of the batch's statistics
            accuracy = (network(test[0]).argmax(dim=1) == test[1]).float().mean().item()
            network.train()
            percentiles = torch.cat(sigmoid_inputs).quantile(torch.tensor([0.15, 0.5, 0.85]))
            rows.append([step, accuracy, *percentiles.tolist()])
            sigmoid_inputs.clear()
    return torch.tensor(rows)


def main() -> None:
    digits = bnrepro.load_digits()
    training, test = (
        (torch.tensor(part.unpacked()).float(), torch.tensor(part.labels).long())
        for part in (digits.train, digits.test)
    )
    figure, (accuracy, *panels) = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
    for panel, with_bn, title in zip(panels, (False, True), ("Without BN", "With BN"), strict=True):
        torch.manual_seed(0)
        log = train(make_network(with_bn), shuffled_batches(*training), test, STEPS)
        (line,) = accuracy.plot(log[:, 0], log[:, 1], label=title)
        panel.plot(log[:, 0], log[:, 2:], color=line.get_color())
        panel.set(title=f"{title}: the input to one sigmoid", xlabel="Steps")
    accuracy.set(title="Test accuracy", xlabel="Steps", ylim=(0.7, 1))
    accuracy.legend()
    figure.savefig("figure1.png")


if __name__ == "__main__":
    main()
