import copy
import json
import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnrepro
from bnrepro.runs.discovery import find
from tests.helpers import invoke, rows


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        self.drop, self.hidden = nn.Dropout(), nn.Linear(3, 4)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(x)))
        x = self.relu(x - 0.5).mean((2, 3))
        return F.gelu(self.hidden(self.drop(x)))


def train(model, steps, tracking=None, **values):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracking or nullcontext() as tracker:
        for _ in range(steps):
            loss = model(torch.randn(8, 2, 6, 6)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if tracker:
                tracker.step(loss=loss, **values)
    return model.state_dict()


def hooks(model):
    everywhere = torch.nn.modules.module._global_forward_pre_hooks
    return len(everywhere) + sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


def test_the_weights_are_bit_for_bit_those_without_it():
    model = Net()
    expected = train(copy.deepcopy(model), 7)
    torch.testing.assert_close(train(model, 7, bnrepro.track(model, "run", every=2)), expected, atol=0, rtol=0)
    assert [row["step"] for row in rows("run")] == ["1", "2", "4", "6", "7"] and not hooks(model)


def test_it_sees_every_nonlinearitys_input_before_an_in_place_one_overwrites_it():
    model, x = Net(), torch.randn(8, 2, 6, 6)
    with bnrepro.track(model, "run") as tracker:
        with torch.no_grad():
            model(100 * x)  # an evaluation, which does not count
        model(x)
        tracker.step()
    (run,) = find([Path("run")]).runs
    assert run.facts["layers"] == ("relu", "relu#2", "gelu()")
    expected = np.percentile(model.bn(model.conv(x)).detach(), [15, 50, 85], axis=(0, 2, 3)).T
    np.testing.assert_allclose(run.activations.query("layer == 1")[["p15", "p50", "p85"]], expected, atol=1e-4)


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_an_exception_in_the_middle_of_a_forward_pass_leaves_nothing_behind(error, status):
    def fail(*_):
        raise error

    model = Net()
    model.hidden.forward = fail
    with pytest.raises(error):
        train(model, 1, bnrepro.track(model, "run"))
    assert not hooks(model) and not torch.overrides._get_current_function_mode_stack()
    assert find([Path("run")]).runs[0].status == status


def test_layers_are_picked_by_name_and_keywords_may_come_late():
    model = Net()
    with bnrepro.track(model, "run", every=2, layers=["bn"]) as tracker:
        for values in ({}, {"loss": np.float32(2)}, {"accuracy": 91}, {}, {"loss": 1}):
            model(torch.randn(8, 2, 6, 6))
            tracker.step(**values)
        with pytest.raises(bnrepro.BadInput, match="single numbers"):
            tracker.step(loss=torch.ones(2))
    assert Path("run/metrics.csv").read_text() == "step,loss,accuracy\n1,,\n2,2,\n4,,91\n5,1,\n"
    with pytest.raises(bnrepro.BadInput, match="Did you mean 'hidden'"):
        train(model, 1, bnrepro.track(model, "other", layers="hiden"))


def test_a_run_is_not_overwritten_and_a_model_without_nonlinearities_is_named():
    model = nn.Conv2d(2, 2, 1)
    with pytest.warns(UserWarning, match="No nonlinearity"):
        train(model, 1, bnrepro.track(model, "run"))
    with pytest.raises(bnrepro.BadInput, match="force=True"):
        train(model, 1, bnrepro.track(model, "run"))


def test_the_commands_read_its_folder():
    for name, values in (("a", {"accuracy": 0.5}), ("b", {})):
        train(model := Net(), 4, bnrepro.track(model, f"runs/{name}", every=2), **values)
    assert [run["best_accuracy"] for run in json.loads(invoke("runs", "runs", "--json"))] == [0.5, None]
    for name in ("fig1", "activations"):
        assert [axes.get_title("left") for axes in bnrepro.plot(name, "runs").axes] == [
            "1: relu",
            "2: relu#2",
            "3: gelu()",
        ]
    assert len(bnrepro.plot("curves", "runs", column="loss").axes[0].lines) == 2
    assert set(bnrepro.verify("runs")["verdict"]) == {"not-run"} and len(bnrepro.load_runs("runs")) == 6
    assert "Your own data" in Path(invoke("report", "runs").strip()).read_text() and "finished" in invoke(
        "runs", "runs"
    )


@pytest.mark.parametrize("layers", [None, ["bn"]])
def test_a_copy_or_a_pickle_made_meanwhile_has_no_trace_and_is_not_logged(layers):
    model, x = Net(), torch.randn(8, 2, 6, 6)
    untracked = pickle.dumps(model)
    with bnrepro.track(model, "run", layers=layers) as tracker:
        twin = copy.deepcopy(model)
        assert len(pickle.dumps(model)) == len(pickle.dumps(twin)) == len(untracked)
        twin(x + 1000)
        model(x)
        tracker.step()
    assert not hooks(twin) and max(abs(float(row["p50"])) for row in rows("run", "activations.csv")) < 10


def test_two_models_are_tracked_at_once_at_different_intervals():
    first, second = Net(), Net()
    with bnrepro.track(first, "a", every=2) as a, bnrepro.track(second, "b", every=3) as b:
        for _ in range(6):
            for model, tracker in ((first, a), (second, b)):
                model(torch.randn(8, 2, 6, 6))
                tracker.step()
    assert [{row["step"] for row in rows(run, "activations.csv")} for run in "ab"] == [set("1246"), set("136")]
    assert not torch.overrides._get_current_function_mode_stack()


class Modes(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return len(torch.overrides._get_current_function_mode_stack())


@pytest.mark.posix
def test_a_loaders_workers_are_not_watched():
    loader = torch.utils.data.DataLoader(Modes(), sampler=[0], num_workers=1, multiprocessing_context="fork")
    with pytest.warns(UserWarning, match="never called"), bnrepro.track(Net(), "run"):
        assert Modes()[0] == 1 and list(loader) == [0]


def test_the_users_own_default_devices_are_kept():
    model, x = Net(), torch.randn(8, 2, 6, 6)
    torch.set_default_device("cpu")
    try:
        with bnrepro.track(model, "run", every=3) as tracker:
            for _ in range(3):
                model(x)
                with torch.device("meta"):
                    tracker.step()
                    assert torch.empty(1).is_meta
                assert not torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)
    assert {row["step"] for row in rows("run", "activations.csv")} == {"1", "3"}
