"""The yardstick for Inception: the same network as plain fp32 PyTorch, fed by torchvision."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

from bnrepro.models.inception.layers import AveragePool, Branches, LocalResponseNorm, SeparableConv


class Concatenated(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], dim=1)


class PlainInception(nn.Module):
    def __init__(self, network):
        super().__init__()
        through_4c = list(dict(network.body.named_children())).index("4c") + 1
        self.lower, self.upper = as_plain(network.body[:through_4c]), as_plain(network.body[through_4c:])
        self.head, self.side_tower = as_plain(network.head), network.side_tower and as_plain(network.side_tower)

    def forward(self, x):
        return self.head(self.upper(self.lower(x)))

    def training_loss(self, x, labels):
        middle = self.lower(x)
        loss = F.cross_entropy(self.head(self.upper(middle)), labels)
        return loss + 0.4 * F.cross_entropy(self.side_tower(middle), labels) if self.side_tower else loss


def as_plain(module):
    """With the same weights, but each layer of Figure 5 as its own operator, in the figure's order."""
    if isinstance(module, SeparableConv):
        return as_plain(nn.Sequential(module.depthwise, module.pointwise))
    if isinstance(module, LocalResponseNorm):
        return nn.LocalResponseNorm(5, alpha=module.alpha, beta=0.75)
    if isinstance(module, AveragePool):
        return nn.AvgPool2d(3, module.stride, padding=1, count_include_pad=False)
    if isinstance(module, Branches):
        return Concatenated(map(as_plain, module.branches()))
    if isinstance(module, nn.Sequential):
        pools_first = sorted(module, key=lambda layer: not isinstance(layer, nn.AvgPool2d))
        return nn.Sequential(*map(as_plain, pools_first))
    return copy.deepcopy(module).to(memory_format=torch.contiguous_format)


def plain_steps(network, settings, data, workers, device="cpu"):
    """A generator that takes one training step each time."""
    from torchvision import datasets, transforms

    size = settings.image_size
    if settings.preset == "paper":
        cropping = [transforms.RandomResizedCrop(size)]
    else:
        cropping = [transforms.Resize(round(size / 0.875)), transforms.RandomCrop(size)]
    distortion = [transforms.RandomHorizontalFlip(), transforms.ColorJitter(16 / 255, 0.25, 0.25)]
    pipeline = transforms.Compose([*cropping, *distortion, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    images = datasets.ImageFolder(data / "train", pipeline)
    loader = torch.utils.data.DataLoader(
        images,
        settings.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        pin_memory=str(device).startswith("cuda"),
    )
    network = PlainInception(network).to(device)
    optimizer = torch.optim.SGD(network.parameters(), settings.lr, 0.9, weight_decay=settings.weight_decay)
    for batch, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        network.training_loss(batch.to(device), labels.to(device)).backward()
        optimizer.step()
        yield
