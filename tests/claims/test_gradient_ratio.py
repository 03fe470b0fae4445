import math

import pytest
import torch
import torch.nn.functional as F

from bnrepro.claims import experiments
from bnrepro.claims.inception import experiments as gradient_ratio
from bnrepro.claims.measures import standalone_log
from bnrepro.claims.trained import OwnNetworks
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.feed import Feed
from bnrepro.models.inception.network import build_network
from bnrepro.race.tuning import FIRST_TRIALS
from bnrepro.runs.discovery import find
from tests.helpers import paste


@pytest.mark.parametrize("network", ["bn", "bn-sigmoid"])
def test_the_networks_are_trials_of_the_race(network):
    trials = [job.settings.replace(holdout=0, warmup=0) for job in FIRST_TRIALS[network].expanded().jobs]
    assert gradient_ratio.NETWORKS[network] in trials


def test_the_ratios_are_those_of_autograd(photos, monkeypatch):
    settings = gradient_ratio.NETWORKS["bn-sigmoid"].replace(dropout=0, width=0.0625)
    monkeypatch.setitem(gradient_ratio.NETWORKS, "bn-sigmoid", settings)
    monkeypatch.setitem(
        experiments._MEASURES, "gradient-ratio", OwnNetworks(gradient_ratio.gradient_ratio, ["bn-sigmoid"], 2)
    )
    monkeypatch.setattr(experiments, "SEEDS", [0])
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
