"""The device path, on the device that BNREPRO_TEST_DEVICE names: simulated, or gpu for a real CUDA or MPS one."""

import copy
import os
import shutil
from collections import UserDict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import bnrepro
from bnrepro.batchnorm import fold_batch_norm, insert_batch_norm, statistics_gap, with_population_statistics
from bnrepro.introspection import pairs
from bnrepro.models.inception import backend, layers
from bnrepro.models.inception.dataset import open_images
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.inception.trainer import InceptionTrainer
from bnrepro.models.trainer import ProcessGroup
from bnrepro.runs.execution import Execution
from tests.helpers import TINY_INCEPTION

IS_SIMULATED = os.environ["BNREPRO_TEST_DEVICE"] == "simulated"
if IS_SIMULATED:
    from tests.devices import simulated

    DEVICE, FLAG = simulated.DEVICE, "cuda"
else:
    DEVICE = backend.choose_device("auto")
    FLAG = DEVICE.type
    assert FLAG != "cpu", "torch finds no CUDA or MPS device that works"

only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated device counts its traffic")
# Sigmoids have no kink at which another device's rounding would tip a unit.
SMOOTH = {"activation": "sigmoid", "precision": "fp32", "workers": 0, "progress": False, **TINY_INCEPTION}


@pytest.fixture(autouse=True)
def device_behind_the_flag(monkeypatch):
    torch.manual_seed(0)
    if IS_SIMULATED:
        monkeypatch.setattr(backend, "choose_device", lambda name, **_: simulated.CPU if name == "cpu" else DEVICE)


@pytest.mark.parametrize(
    ("variant", "values"),
    [("bn-x5", {"staleness": 1}), ("inception", {"preset": "paper", "dropout": 0.0}), ("bn-x5", {"norm": "renorm"})],
)
def test_training_resuming_and_evaluating_give_what_the_cpu_gives(photos, variant, values):
    settings = {"data": photos, "eval_every": 1, "warmup": 0, **SMOOTH, **values}
    expected = bnrepro.train_inception(variant, steps=3, out="cpu", device="cpu", **settings)
    for steps in (2, 3):
        found = bnrepro.train_inception(variant, steps=steps, out="device", device=FLAG, **settings)
    assert found.record.execution["device"].startswith(DEVICE.type)
    for column in ("loss", "train_loss"):
        assert found.metrics[column].iloc[1:].tolist() == pytest.approx(expected.metrics[column].iloc[1:], rel=1e-3)
    shutil.copytree("device", "copy")
    scores = [
        bnrepro.evaluate([run], device=flag, crops=10, limit=6, progress=False)["top1"]
        for run, flag in (("device", FLAG), ("copy", "cpu"))
    ]
    assert scores[0] == scores[1]


def test_a_run_in_the_devices_own_precision_learns_and_leaves_the_generators_alone(photos):
    module = None if IS_SIMULATED else torch.get_device_module(DEVICE)
    before = torch.get_rng_state(), module and module.get_rng_state()
    steps = 2 if IS_SIMULATED else 300  # each of its operations goes through Python
    settings = {"data": photos, "device": FLAG, "progress": False, "warmup": 0, **TINY_INCEPTION}
    run = bnrepro.train_inception("bn-baseline", steps=steps, **settings | {"batch_size": 12})
    assert run.status == "finished" and (IS_SIMULATED or run.metrics["accuracy"].max() > 0.9)
    assert_close((torch.get_rng_state(), module and module.get_rng_state()), before)


def trainer_for(photos, **values):
    settings = InceptionSettings(variant="bn-x5", **TINY_INCEPTION | values)
    chosen = backend.choose_backend(Execution(device=FLAG, precision="fp32", workers=0), settings)
    return closing(InceptionTrainer(settings, open_images(photos, settings, 0)[0], chosen, ProcessGroup()))


def test_a_cpu_tensor_in_a_step_fails(photos, monkeypatch):
    with trainer_for(photos) as trainer:
        trainer.advance(0, 1)
        monkeypatch.setattr(layers.AveragePool, "forward", lambda _, x: x * torch.ones(x.shape))
        with pytest.raises(RuntimeError, match="same device"):
            trainer.advance(1, 1)


@only_simulated
@pytest.mark.parametrize("norm", ["batch", "renorm"])
def test_a_step_has_one_upload_and_the_host_reads_only_after_the_last(photos, norm):
    with trainer_for(photos, norm=norm, staleness=1) as trainer:
        simulated.traffic.clear()
        trainer.advance(0, 3)
        assert simulated.traffic == {"uploads": 3, "reads": 1}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bn = nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.bn(self.linear(x))


class WantsLengthsOnTheCpu(Plain):
    def forward(self, x, lengths, kinds):
        y = super().forward(x) + kinds[:, None]
        if lengths.device.type != "cpu":  # as pack_padded_sequence says
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return y


class WantsLengthsOnItsDevice(Plain):
    def forward(self, x, lengths):
        return super().forward(x * (torch.arange(4, device=x.device) < lengths[:, None]))


@dataclass
class Fields:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("kind", "make", "forward"),
    [
        (Plain, lambda x, y: (x, y), None),
        (Plain, lambda x, y: (x, y), lambda model, batch: model(batch[0])),
        (Plain, lambda x, y: UserDict(x=x, labels=y), None),
        (Plain, lambda x, y: Fields(x), lambda model, batch: model(batch.x)),
        (Plain, lambda x, y: (x, y.double()), None),
        (WantsLengthsOnTheCpu, lambda x, y: (x, y + 1, y, y), None),
        (WantsLengthsOnItsDevice, lambda x, y: (x, y + 1, y), None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_batches_that_work_on_the_cpu_work_on_the_device(kind, make, forward, monkeypatch):
    if IS_SIMULATED:
        monkeypatch.setattr(simulated, "lacking_dtypes", {torch.float64})
    model, batches = kind(), [make(torch.randn(32, 4), torch.randint(3, (32,))) for _ in range(4)]
    expected = with_population_statistics(model, batches, forward, layers="*").bn
    model.to(DEVICE)
    found = with_population_statistics(model, batches, forward, layers="*").bn
    assert_close((found.running_mean.cpu(), found.running_var.cpu()), (expected.running_mean, expected.running_var))
    assert statistics_gap(model, batches, forward)["mean_gap"].notna().all()


def test_a_tuple_of_arguments_is_an_example_to_fold_with(monkeypatch):
    if IS_SIMULATED:  # its weights are of a class of their own, which folding would leave alone
        monkeypatch.setattr(pairs, "_has_plain_weights", lambda _: True)
    model, example = WantsLengthsOnItsDevice().eval(), (torch.randn(8, 4), torch.full((8,), 3))
    folded = fold_batch_norm(copy.deepcopy(model).to(DEVICE), example)
    assert isinstance(folded.bn, nn.Identity)
    assert_close(folded(*(tensor.to(DEVICE) for tensor in example)).cpu(), model(*example))


def test_a_model_gets_bn_is_tracked_and_is_diagnosed():
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))
    model = insert_batch_norm(plain.to(DEVICE), momentum=0.001)
    batches = [(5 + 0.3 * torch.randn(32, 3, 4, 4) + y[:, None, None, None], y) for y in torch.randint(2, (20, 32))]
    optimizer, reads = torch.optim.SGD(model.parameters(), 0.1), []
    with bnrepro.track(model, "tracked", every=10) as tracker:
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            optimizer.step()
            tracker.step(loss=loss)
            reads.append(simulated.traffic["reads"] if IS_SIMULATED else 0)
    assert reads[0] == reads[8]  # between the logged steps 1 and 10
    assert bnrepro.load_runs("tracked")["loss"].iloc[-1] == pytest.approx(loss.item(), rel=1e-5)
    assert Path("tracked/activations.csv").read_text().count("\n") == 1 + 3 * (4 + 8)
    found = bnrepro.diagnose(model, batches[:12], batches[12:])
    assert found.causes[0] == "stale" and next(found.model.parameters()).device.type == DEVICE.type
