"""Which values `track` takes for a layer's units, in other people's models and loops."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import bnrepro
from bnrepro.runs.discovery import find
from bnrepro.yours.units import UnitValues


@pytest.fixture(autouse=True)
def seeded_and_silent():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


class Model(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def tracked(model, *steps, **options):
    """Each step is a function. Gives {step: {layer's name: [unit, percentile]}}."""
    with bnrepro.track(model, "run", every=1, force=True, **options) as tracker:
        for step in steps:
            step()
            tracker.step()
    (run,) = find([Path("run")]).runs
    logged = {}
    for (step, layer), units in run.activations.groupby(["step", "layer"]):
        logged.setdefault(step, {})[run.facts["layers"][layer - 1]] = units[["p15", "p50", "p85"]].to_numpy()
    return logged


def assert_logged(logged, inputs, axis=-1):
    """`inputs` has each layer's, in order."""
    assert list(logged) == list(inputs)
    for name, x in inputs.items():
        expected = np.percentile(x.detach().movedim(axis, 0).flatten(1), [15, 50, 85], axis=1).T
        np.testing.assert_allclose(logged[name], expected, atol=1e-3)


def squeeze_excite(m, x):
    maps = m.conv(x)
    return maps * m.linear(maps.mean((2, 3)))[:, :, None, None]


# Every side is 4, so that no axis can be told by its size.
@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (lambda m, x: m.linear(x), 3),
        (lambda m, x: x[0] @ m.linear.weight + m.linear.bias, 2),
        (lambda m, x: torch.addmm(m.linear.bias, x.view(-1, 4), m.linear.weight).view(4, 16, 4), 2),
        (lambda m, x: m.linear(x[0]).transpose(1, 2), 1),
        (lambda m, x: m.linear(x).permute(0, 3, 1, 2).contiguous() + x, 1),
        (lambda m, x: m.conv(x).permute(0, 2, 3, 1).contiguous(), 3),
        (lambda m, x: F.layer_norm(m.conv(x).flatten(2).transpose(1, 2), [4]), 2),
        (lambda m, x: m.conv(x.contiguous(memory_format=torch.channels_last)), 1),
        (lambda m, x: m.conv(x[0]), 0),
        (lambda m, x: m.conv(x).mean(3), 1),
        (lambda m, x: (F.max_pool2d(m.conv(x), 2), m.linear(x))[0], 1),
        (squeeze_excite, 1),
        (lambda m, x: m.lstm(m.embed(x[0, 0].long().abs()))[0], 2),
        (lambda m, x: m.linear(x[0]).chunk(2, dim=-1)[1], 2),
        (lambda m, x: m.linear(x[0]).view(4, 4, 2, 2).transpose(1, 2), 3),
        (lambda m, x: torch.stack([m.linear(row) for row in x[0]], dim=1), 2),
        (lambda m, x: m.linear(x[0, 0]).view(4, 2, 1, 2), 1),
        (lambda m, x: torch.einsum("bchw,oc->bohw", x[:, :3], m.mixing), 1),
    ],
)
def test_the_units_are_the_features_of_the_layer_that_made_the_tensor(make, axis):
    parts = {"linear": nn.Linear(4, 4), "conv": nn.Conv2d(4, 4, 1), "embed": nn.Embedding(9, 4), "lstm": nn.LSTM(4, 4)}
    model = Model(lambda m, x: make(m, x).tanh(), mixing=nn.Parameter(torch.randn(5, 3)), **parts)
    x = torch.randn(4, 4, 4, 4)
    assert_logged(tracked(model, lambda: model(x))[1], {"tanh()": make(model, x)}, axis)


def test_a_transformers_units_are_its_features_whatever_the_length():
    model = nn.TransformerEncoderLayer(6, 2, 10, batch_first=True)
    logged = tracked(model, lambda: model(torch.randn(2, 5, 6)), lambda: model(torch.randn(2, 7, 6)))
    assert [step["relu()"].shape for step in logged.values()] == [(10, 3)] * 2


def test_an_axis_that_no_layer_shows_is_said_to_be_a_guess():
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(3, 2)), torch.randn(4, 5, 3)
    with pytest.warns(UserWarning, match="which axis"):
        assert_logged(tracked(model, lambda: model(x))[1], {"0": x})


def test_a_large_map_is_sampled_evenly_and_so_are_several_batches():
    columns = UnitValues.of(torch.arange(64.0).expand(32, 1, 64, 64), 1)
    np.testing.assert_allclose(np.percentile(columns.values, [15, 50, 85]), [9, 31.5, 54], atol=1)
    joined = columns.joined(UnitValues.of(torch.full((96, 1, 64, 64), -1.0), 1))
    assert len(joined.values) == 4096 and (joined.values == -1).mean() == 0.75


@pytest.fixture
def chain():
    """A model, a batch, and what its nonlinearities are given."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 6), nn.GELU())
    x = torch.randn(8, 3, requires_grad=True)
    return model, x, {str(n): model[:n](x) for n in (1, 3, 5)}


def functional_loss(model, weights, x):
    return torch.func.functional_call(model, weights, x).sum()


LOOPS = {
    "forward": lambda model, x: model.forward(x).sum().backward(),
    "accumulation": lambda model, x: [model(part).sum().backward() for part in x.split(3)],
    "one backward for two passes": lambda model, x: (model(x[:4]) * model(x[4:])).sum().backward(),
    "reentrant": lambda model, x: checkpoint_sequential(model, 3, x, use_reentrant=True).sum().backward(),
    "not reentrant": lambda model, x: checkpoint(model, x, use_reentrant=False).sum().backward(),
    "compiled": lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x).sum().backward(),
    "per-example gradients": lambda model, x: torch.vmap(torch.func.grad(functional_loss, 1), (None, None, 0))(
        model, dict(model.named_parameters()), x
    ),
}


@pytest.mark.parametrize("layers", [None, ["1", "3", "5"]])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_logs_the_steps_whole_batch_in_forward_order_and_no_validation(chain, loop, training, layers):
    model, x, inputs = chain

    def validate():
        model.eval()(x + 100).sigmoid()
        with torch.no_grad():
            checkpoint(model.train(), x + 100, use_reentrant=False)

    def step():
        validate()
        LOOPS[loop](model.train(training), x)
        validate()

    assert_logged(tracked(model, step, layers=layers)[1], inputs)


def test_a_model_that_was_compiled_and_run_before_is_logged_and_then_runs_compiled_again(chain):
    model, x, inputs = chain
    calls = []
    model.compile(backend=lambda graph, _: lambda *inputs: (calls.append(1), graph(*inputs))[1], fullgraph=True)
    whole_step = torch.compile(
        lambda: model(x).sum(), backend=lambda graph, _: lambda *a: (calls.append(1), graph(*a))[1]
    )
    whole_step()
    assert_logged(tracked(model, whole_step)[1], inputs)
    whole_step()
    assert len(calls) == 2


def test_a_loop_may_be_a_method_of_the_model_and_call_any_other():
    class Fitting(nn.Linear):
        def encode(self, x):
            return F.silu(self(x))

        def fit(self, x):
            return tracked(self, lambda: [self.encode(part).sigmoid() for part in x.split(4)])

    model, x = Fitting(3, 4), torch.randn(8, 3)
    assert_logged(model.fit(x)[1], {"silu()": model(x)})


def test_a_frozen_part_and_a_layer_called_with_keywords_are_logged():
    def forward(m, x):
        with torch.no_grad():
            x = m.frozen(x)
        return m.head(input=x)

    model = Model(forward, frozen=nn.Sequential(nn.Linear(3, 4), nn.ReLU()).eval(), head=nn.Linear(4, 1))
    x = torch.randn(8, 3)
    inputs = {"frozen.1": model.frozen[0](x), "head": model.frozen(x)}
    assert_logged(tracked(model, lambda: model(x), layers=list(inputs))[1], inputs)


@pytest.mark.parametrize("shared", ["relu()", "relu"])
def test_each_step_logs_the_layers_that_ran_under_their_own_names(shared):
    def forward(m, x, chosen):
        return sum((m.relu if shared == "relu" else F.relu)(m.blocks[n](x)) for n in chosen)

    model = Model(forward, blocks=nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), relu=nn.ReLU())
    x, choices = torch.randn(8, 3), [(0, 2), (2,), (0, 1, 2), (1, 2)]
    logged = tracked(model, *(lambda chosen=chosen: model(x, chosen) for chosen in choices))
    names = [shared, f"{shared}#2", f"{shared}#3"]
    for step, chosen in enumerate(choices, start=1):
        assert_logged(logged[step], {names[n]: model.blocks[n](x) for n in chosen})
    assert [len(axes.lines[0].get_xdata()) for axes in bnrepro.plot("activations", "run").axes] == [2, 2, 4]


def test_a_layer_that_is_not_finite_is_named_and_the_others_are_logged(chain):
    model, x, inputs = chain
    model[2].weight.data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="input of 3 is not finite"):
        assert_logged(tracked(model, lambda: model(x))[1], {"1": inputs["1"]})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_is_named_and_the_rest_is_logged(chain):
    model, x, inputs = chain
    model[3] = torch.jit.script(model[3])
    with pytest.warns(UserWarning, match="scripted.* in 3"):
        assert_logged(tracked(model, lambda: model(x))[1], {name: inputs[name] for name in "15"})


def test_what_cannot_be_read_or_was_never_called_is_named_and_training_goes_on(chain):
    model, x, _ = chain
    model.spare = nn.Identity()
    with pytest.warns(UserWarning, match="never|No logged step.*spare"):
        tracked(model, lambda: model[:2](x), layers=["1", "spare"])
    with pytest.warns(UserWarning) as said:
        assert not tracked(model, lambda: model.to("meta")(x.to("meta")))
    assert "1 cannot be read" in str(said[0].message)
