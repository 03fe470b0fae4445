"""The yardstick for `train-mnist --bn`: a tight PyTorch loop that does the same work on one core."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bnrepro.data.digits.loading import load_digits


def main(steps, depth=3):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    digits = load_digits()
    x, test_x = (torch.from_numpy(split.unpacked()).float() for split in (digits.train, digits.test))
    y, test_y = (torch.tensor(split.labels).long() for split in (digits.train, digits.test))
    layers = []
    for inputs in (784, *[100] * (depth - 1)):
        layers += [nn.Linear(inputs, 100, bias=False), nn.BatchNorm1d(100), nn.Sigmoid()]
    net = nn.Sequential(*layers, nn.Linear(100, 10))
    for layer in net[::3]:
        nn.init.normal_(layer.weight, std=0.1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, fused=True)

    @torch.inference_mode()
    def evaluate(step):
        net.eval()
        last_inputs = net[:-2](test_x)
        logits = net[-2:](last_inputs)
        ordered = np.sort(last_inputs.T.contiguous().numpy())  # several times quicker than np.percentile
        accuracy = (logits.argmax(1) == test_y).float().mean()
        print(step, float(accuracy), float(F.cross_entropy(logits, test_y)), ordered[:, [1500, 5000, 8500]].tolist())
        net.train()

    evaluate(0)
    for step in range(steps):
        if step % 1000 == 0:
            batches = torch.randperm(60_000).view(1000, 60)
        members = batches[step % 1000]
        optimizer.zero_grad()
        F.cross_entropy(net(x[members]), y[members]).backward()
        optimizer.step()
        if step + 1 in (50, 100, 200) or (step + 1) % 500 == 0:
            evaluate(step + 1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
