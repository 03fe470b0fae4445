import math

import pytest
import torch
import torch.nn.functional as F

from bnrepro.analysis.claims.measures import standalone_log
from bnrepro.analysis.discovery import find
from bnrepro.experiments import gradient_ratio, run
from bnrepro.inception.dataset import open_images
from bnrepro.inception.feed import Feed
from bnrepro.inception.network import build_network
from bnrepro.sweeps.grid import SHIPPED, read_grid
from tests.helpers import paste


@pytest.mark.parametrize("network", gradient_ratio.NETWORKS)
def test_the_networks_are_trials_of_the_race(network):
    trials = [job.settings.replace(holdout=0, warmup=0) for job in read_grid(SHIPPED[f"race-{network}"], None).jobs]
    assert gradient_ratio.NETWORKS[network] in trials


def test_the_ratios_are_those_of_autograd(photos, monkeypatch):
    settings = gradient_ratio.NETWORKS["bn-sigmoid"].replace(dropout=0, width=0.0625)
    monkeypatch.setattr(gradient_ratio, "NETWORKS", {"bn-sigmoid": settings})
    monkeypatch.setattr(gradient_ratio, "STEPS", (0, 2))
    monkeypatch.setattr(run, "_SEEDS", 1)
    paste(f"bnrepro experiment gradient-ratio --data {photos}")
    log = standalone_log(find(), "gradient-ratio").loc["bn-sigmoid", "0"]

    images, _ = open_images(photos, settings, 1)
    network = build_network(settings, len(images.classes))
    pixels, labels = next(Feed(settings, images, torch.device("cpu"), 0, 0).training(0))
    F.cross_entropy(network(pixels), labels).backward()
    assert list(log.index) == [0, 2] and len(log.columns) == 11
    for name, block in network.body.named_children():
        ratios = [(each.grad.norm() / each.norm()).item() for each in block.parameters() if each.dim() == 4]
        assert log.loc[0, name] == pytest.approx(math.prod(ratios) ** (1 / len(ratios)), rel=0.01)
