import copy
import shutil
from collections import deque
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from bnrepro.errors import BadInput
from bnrepro.models.inception.backend import choose_backend
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.trainer import ProcessGroup
from bnrepro.race.tuning import Trial
from bnrepro.runs.execution import Execution
from bnrepro.runs.loop import train
from scripts import choose_stale_rates
from tests.benchmarks.plain_inception import PlainInception
from tests.helpers import TINY_INCEPTION

ON_CPU = Execution(device="cpu", threads=1, precision="fp32")
FUSED = pytest.param("fused", marks=pytest.mark.xdist_group("inception kernels"))


def asynchronous_sgd(network, batches, settings, steps):
    """As a parameter server does it: a worker copies the weights, and its gradient on that copy arrives later."""
    workers, velocities = deque(), [torch.zeros_like(parameter) for parameter in network.parameters()]
    for step in range(steps):
        workers.append((copy.deepcopy(network), *next(batches)))
        if len(workers) <= settings.staleness:
            continue
        old_copy, images, labels = workers.popleft()
        gradients = torch.autograd.grad(old_copy.training_loss(images.double(), labels), list(old_copy.parameters()))
        for parameter, gradient, velocity in zip(network.parameters(), gradients, velocities, strict=True):
            decay = settings.weight_decay if parameter.dim() > 1 else 0
            velocity.mul_(0.9).add_(gradient + decay * parameter.detach())
            parameter.data -= settings.lr * 0.1 ** (step / settings.decay_steps) * velocity


@pytest.mark.parametrize("engine", ["torch", FUSED])
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_it_is_the_loop_that_keeps_old_copies_of_the_weights(photos, engine, staleness):
    schedule = {"lr": 0.05, "warmup": 0, "decay_steps": 20, "weight_decay": 0.05, "staleness": staleness}
    settings = InceptionSettings(variant="bn-x5-sigmoid", norm="none", width=0.03, image_size=32, **schedule)
    images, _ = open_images(photos, settings, 0)
    backend = choose_backend(ON_CPU.model_copy(update={"engine": engine}), settings)
    with closing(InceptionTrainer(settings, images, backend, ProcessGroup())) as trainer:
        expected = PlainInception(trainer.network).double()
        initial = copy.deepcopy(expected)
        with closing(trainer.feed.training(0)) as batches:
            asynchronous_sgd(expected, batches, settings, steps=8)
        if staleness:
            trainer.advance(0, staleness)
            assert_close(PlainInception(trainer.network).double().state_dict(), initial.state_dict(), rtol=0, atol=0)
        trainer.advance(staleness, 8 - staleness)
        assert_close(PlainInception(trainer.network).double().state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


def test_gradients_that_cannot_fit_in_memory_are_refused(photos, monkeypatch):
    monkeypatch.setattr("bnrepro.models.inception.preparing.usable_memory", lambda: 10**8)
    with pytest.raises(BadInput, match="--staleness 1000 needs"):
        train(InceptionSettings(variant="bn-x5", staleness=1000, **TINY_INCEPTION), photos, Path("run"), ON_CPU)
    assert not Path("run").exists()


def test_a_checkpoint_that_cannot_fit_on_the_disk_is_refused(photos, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2 * 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    settings = InceptionSettings(variant="bn-x5", steps=1, **TINY_INCEPTION)
    train(settings, photos, Path("fits"), ON_CPU)
    with pytest.raises(BadInput, match="checkpoints need"):
        train(settings.replace(staleness=9), photos, Path("run"), ON_CPU)


def test_the_trials_go_past_an_edge_and_drop_the_hopeless(monkeypatch):
    """Here accuracy peaks at a rate of 0.0005 with a staleness of 9, and at 0.0015 with one of 3."""
    longest = {}

    def advance(trials: list[Trial], steps, *_):
        for trial in trials:
            staleness, lr = trial.settings.staleness, trial.settings.lr
            peak = 0.0005 if staleness == 9 else 0.0015
            accuracy = 0.7 if lr == peak else 0.6 if lr < 4 * peak else 0.15
            trial.steps = torch.arange(0, steps + 1, 750).numpy()
            trial.accuracy = accuracy + 0 * trial.steps
            longest[staleness, lr] = steps

    monkeypatch.setattr(choose_stale_rates, "advance", advance)
    winners = choose_stale_rates.choose_rates(Path(), None, print)
    assert {staleness: winner.settings.lr for staleness, winner in winners.items()} == {3: 0.0015, 9: 0.0005}
    assert (longest[9, 0.000167], longest[9, 0.0045], len(longest)) == (60_000, 15_000, 7)
