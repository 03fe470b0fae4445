"""A user's layer: its arguments, and the digest of its source."""

import json
import logging
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import bnrepro
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.models.norms.layers import make_norm
from bnrepro.models.norms.own_layer import source_digest
from bnrepro.runs.loop import train as train_one
from tests.helpers import TINY_FLAGS, invoke, paste

FILES = {
    "mine.py": '''
import torch
from torch import nn
from parts.spread import spread as measure
EPS, UNUSED = 1e-5, 0
SPARE = 1

class Base(nn.Module):
    power = 1

class Layer(Base):
    """Divides."""
    def __init__(self, features, gain=1, mode=""):
        super().__init__()
        self.gain, self.mode = gain, mode
    def forward(self, x):
        from parts import late
        return self.gain * late.SIGN * x / (measure(x) + EPS) ** self.power  # the point

class Other(nn.Module):
    size = 3

if __name__ == "__main__":
    print("hello")
''',
    "parts/spread.py": "from .axes import *\ndef spread(x): return x.std(AXIS, keepdim=True)\ndef idle(): return 7",
    "parts/axes.py": "AXIS = 1",
    "parts/late.py": "SIGN = +1",
}


@pytest.fixture
def save(monkeypatch):
    """Writes the files with one edit, and has Python forget them."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("parts").mkdir()

    def write(old="", new=""):
        assert any(old in source for source in FILES.values())
        for name, source in FILES.items():
            Path(name).write_text(source.replace(old, new))
        for module in [name for name in sys.modules if name.partition(".")[0] in ("mine", "parts")]:
            del sys.modules[module]

    write()
    yield write
    write()


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("* x /", "* x *", True),
        ("1e-5", "1e-3", True),
        ("power = 1", "power = 2", True),
        ("x.std", "x.var", True),
        ("AXIS = 1", "AXIS = 0", True),
        ("SIGN = +1", "SIGN = -1", True),
        ("SPARE = 1", "EPS *= 2", True),
        ("# the point", "# another remark\n", False),
        ("Divides.", "It divides.", False),
        ("(measure(x) + EPS)", "(\n measure( x )+EPS\n)", False),
        ("import torch\n", "import math, torch\n", False),
        ("SPARE = 1", "SPARE = 2", False),
        ("size = 3", "size = 4", False),
        ("return 7", "return 8", False),
        ("hello", "goodbye", False),
    ],
)
def test_the_digest_follows_what_the_layer_uses(save, old, new, matters):
    before = source_digest("mine:Layer")
    save(old, new)
    assert (source_digest("mine:Layer(gain=2)") != before) == matters


def test_the_digest_is_of_the_code_that_runs(save):
    before = source_digest("mine:Layer")
    Path("mine.py").write_text("Layer = None")  # which Python has not imported
    assert source_digest("mine:Layer") == before and source_digest("batch") == "" != source_digest("torch.nn:LayerNorm")


def test_a_layer_from_a_notebook_has_a_digest_too(monkeypatch):
    def digest(eps):
        exec(f"class Layer:\n    def forward(self, x): return x / (x.std() + {eps})", vars(cell))
        return source_digest("cell:Layer")

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "cell", cell := ModuleType("cell"))
    assert digest(0.1) == digest(0.1) != digest(0.2)


def test_arguments_reach_the_layer_and_every_spelling_finds_one_run(save, idx):
    settings = MnistSettings(norm='mine:Layer( mode = "a/b", gain=2e0 )', steps=2)
    layer = make_norm(settings.norm, 3)
    assert (layer.gain, layer.mode) == (2, "a/b") and MnistSettings(norm="mine:Layer()").norm == "mine:Layer"
    paste(settings.command_line(idx))
    invoke("train-mnist", "--norm", "mine:Layer(gain=2.0,mode='a/b')", "--steps", 2, "--data", idx)
    assert len(json.loads(invoke("runs", "--json"))) == 1


def test_folders_are_valid_on_windows_and_differ_even_where_case_does_not_count():
    norms = [f"mine:Layer(mode={mode!r})" for mode in ("a", "A", "a/", "a\\", '<>:"|?*\n', "../..", "x" * 300)]
    names = [each.folder_name() for norm in norms for each in (MnistSettings(norm=norm), inception(norm))]
    assert len({name.lower() for name in names}) == len(names)
    assert all(re.fullmatch(r"[\w.+~-]{1,130}", name) for name in names)


def inception(norm):
    return InceptionSettings(variant="bn-x5", norm=norm)


@pytest.mark.parametrize(
    "arguments", ["(2)", "(a=b)", "(a=open('made', 'w'))", "(a=1, a=2)", "(**{'a': 1})", "(a=1", "(a=1)(b=2)", "() + 1"]
)
def test_only_literal_keywords_are_taken(arguments):
    with pytest.raises(BadInput, match="literal"):
        MnistSettings.parse({"norm": f"mine:Layer{arguments}"})
    assert not Path("made").exists()


def test_an_edited_layer_is_another_run_which_is_never_continued_or_averaged(save, idx, caplog):
    def train(norm="mine:Layer", steps=2, **more):
        return bnrepro.train_mnist(norm=norm, steps=steps, data=idx, engine="torch", progress=False, **more)

    first, _ = train(), train("layer")
    (record := first.folder / "run.json").write_text(record.read_text().replace('"started": "2', '"started": "1'))
    save("* x /", "* -x /")
    second = train(seed=1)
    with pytest.raises(BadInput, match="layer-digest"):
        train(steps=4, out=first.folder)
    with pytest.raises(BadInput, match="edited"):  # as when a sweep's job has waited in a queue
        train_one(first.settings.replace(seed=2), idx)
    assert train().folder != first.folder
    save("# the point", "")
    assert train(steps=2).folder == first.folder

    Path("mine.py").write_text("raise SystemExit")
    del sys.modules["mine"]
    old, new = first.settings.layer_digest, second.settings.layer_digest
    legend = {text.get_text() for text in bnrepro.plot("curves").legends[0].get_texts()}
    assert legend == {"LayerNorm", f"mine:Layer, layer-digest={old}", f"mine:Layer, layer-digest={new}"}
    with caplog.at_level(logging.WARNING):
        assert len(bnrepro.plot("norms").axes[0].lines) == 2
    assert f"layer-digest={old}" in caplog.text
    assert len(json.loads(invoke("runs", "--where", f"layer-digest={old}", "--json"))) == 2


def test_a_run_without_a_digest_opens_and_a_new_one_trains_beside_it(save, idx):
    old = train_one(MnistSettings(norm="mine:Layer", steps=2), idx)
    record = json.loads((old / "run.json").read_text())
    del record["settings"]["layer_digest"]
    (old / "run.json").write_text(json.dumps(record))
    invoke("train-mnist", "--norm", "mine:Layer", "--steps", 4, "--data", idx)
    assert [run["steps_done"] for run in json.loads(invoke("runs", "--json"))] == [2, 4]


def test_evaluate_refuses_an_edited_layer(save, photos):
    invoke(
        "imagenet-variant", "bn-x5", "--norm", "mine:Layer", "--steps", 1, "--data", photos, "--out", "a", *TINY_FLAGS
    )
    save("* x /", "* -x /")
    with pytest.raises(BadInput, match="edited"):
        invoke("evaluate", "a")
