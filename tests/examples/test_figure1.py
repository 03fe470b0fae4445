from pathlib import Path

import pytest
import torch

import bnrepro
from bnrepro.data.order import BatchOrder
from bnrepro.models.mnist.draws import initial_state
from bnrepro.models.mnist.network import as_tensors
from examples import figure1


@pytest.mark.parametrize("bn", [False, True])
def test_from_the_same_weights_and_batches_it_logs_what_the_torch_engine_does(bn, monkeypatch):
    monkeypatch.setattr(figure1, "STEPS_A_ROW", 50)
    run, digits = bnrepro.train_mnist(bn=bn, steps=100, engine="torch"), bnrepro.load_digits()
    network, state = figure1.make_network(bn), initial_state(run.settings, 784, 10)
    assert network[0].weight.std().item() == pytest.approx(run.settings.init_std, rel=0.02)
    for number, layer in enumerate(network[::3], start=1):
        layer.weight.data = torch.tensor(state[f"linear{number}.weight"])
    batches = (as_tensors(digits.train[members]) for members in BatchOrder(60_000, 60, seed=0).batches(0, 100))
    log = figure1.train(network, batches, as_tensors(digits.test), 100)
    expected = run.metrics.reset_index()[["step", "accuracy", "p15", "p50", "p85"]][1:].to_numpy()
    assert log.numpy() == pytest.approx(expected, abs=3e-4)


def test_it_draws(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(figure1, "STEPS", 2)
    monkeypatch.setattr(figure1, "STEPS_A_ROW", 1)
    figure1.main()
    assert Path("figure1.png").read_bytes()[1:4] == b"PNG"
