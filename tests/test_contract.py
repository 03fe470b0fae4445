"""What every kind, norm, figure and claim promises. A new one is tested here without an edit."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from bnrepro.claims import experiments
from bnrepro.claims.catalogue import CLAIMS, EXPERIMENTS, FIGURES, SWEEPS, draw, verify
from bnrepro.claims.suites import SUITES, Suite
from bnrepro.data.digits.loading import load_digits
from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import PRESETS
from bnrepro.models.kinds import KINDS
from bnrepro.models.norms import NORMS
from bnrepro.models.norms.layers import make_norm
from bnrepro.plotting.choice import NothingToDraw
from bnrepro.runs.discovery import find
from bnrepro.runs.execution import Execution
from bnrepro.runs.loop import train
from bnrepro.runs.run import Run
from tests.helpers import TINY_INCEPTION, invoke, logs, write_idx

SMALL = {"imagenet-variant": {"variant": "bn-x5", **TINY_INCEPTION}, "train-lstm": {"width": 4}}


@pytest.mark.parametrize("command", KINDS)
def test_a_kind_resumes_to_the_same_bytes_and_its_run_can_be_read(command, request):
    settings = KINDS[command].settings.from_user({"steps": 4, "eval_every": 2, "bn": True, **SMALL.get(command, {})})
    data = request.getfixturevalue("idx" if settings.default_fingerprint else "photos")
    for steps, out in ((2, "resumed"), (4, "resumed"), (4, "whole")):
        train(settings.replace(steps=steps), data, Path(out), Execution(device="cpu", threads=1))
    assert logs("resumed") == logs("whole")
    (listed,) = json.loads(invoke("runs", "whole", "--json", "--where", "bn=true"))
    assert (listed["command"], listed["status"], listed["settings"]["bn"]) == (command, "finished", True)
    assert Run.open(Path("whole")).settings == settings and not find([Path("whole")], ["bn=false"]).runs


@pytest.mark.parametrize("shape", [(6, 16), (6, 16, 3, 3)])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_keeps_the_shape_and_treats_examples_apart_in_eval(norm, shape):
    layer, x = make_norm(norm, 16, maps=len(shape) > 2), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert layer(x).shape == shape
    torch.testing.assert_close(layer.eval()(x)[:2], layer(x[:2]))


@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_without_runs_says_how_to_get_them(name):
    with pytest.raises(NothingToDraw, match="--reference") as lack:
        draw(name, find())
    assert lack.value.commands and all(command.startswith("bnrepro ") for command in lack.value.commands)


def test_the_help_lists_every_name():
    for arguments, names in (("plot --help", FIGURES), ("experiment --help", EXPERIMENTS), ("sweep", SWEEPS)):
        assert names.keys() <= {line.split()[0] for line in invoke(*arguments.split()).splitlines() if line.strip()}


def test_every_experiment_has_its_code():
    assert EXPERIMENTS.keys() == experiments._MEASURES.keys()


@pytest.mark.parametrize("suite", ["mnist", "inception"])
def test_a_suite_gives_each_of_its_claims_what_it_needs(suite, request, no_workers, monkeypatch):
    """At two steps a run, on small data. A verdict means nothing there, but none may lack its runs."""
    monkeypatch.setattr("bnrepro.claims.report.render", lambda *_: b"")  # the reference's report has the pixels
    if suite == "mnist":
        monkeypatch.setattr("bnrepro.claims.trained._POPULATION_EXAMPLES", 120)
        digits = load_digits(write_idx(Path("idx"), side=4, train=10_600))
        for module in ("data.digits.loading", "claims.trained", "claims.experiments"):
            monkeypatch.setattr(f"bnrepro.{module}.load_digits", lambda _: digits)
    else:
        monkeypatch.setitem(PRESETS, "small", PRESETS["small"] | {"width": 0.01, "image_size": 16})
        monkeypatch.setattr("bnrepro.models.inception.backend.unmet_needs", lambda _: ["no compiling"])
    photos = request.getfixturevalue("photos") if suite == "inception" else None
    made = Suite(suite, Path("results"), data=photos, rehearse=2).reproduce()
    made_needs = {need.id for need in SUITES[suite]}
    covered = [
        reading
        for judgement in made.report.judgements
        for reading in (judgement.reading, *judgement.controls)
        if judgement.claim.id != "ensemble"  # which takes two seeds
        and made_needs >= {need.id for need in reading.test.needs}
    ]
    assert not made.failures and len(covered) > 10
    assert not [reading.test.measure for reading in covered if reading.verdict == "not-run"]
    for number, (status, rows_kept, spares) in enumerate(EARLY_ENDS):
        ended = shutil.copytree("results/runs", f"ended-{number}")
        end_early(ended, status, rows_kept, spares)
        found = find([ended])
        assert len(verify(found)) == len(CLAIMS)
        for name in FIGURES:
            with suppress(BadInput):
                draw(name, found)


# How the runs end, the rows that they keep, and the norm whose runs are left as they are.
EARLY_ENDS = [("diverged", 0, None), ("diverged", 1, "none"), ("diverged", 1, "batch"), ("interrupted", 1, "none")]


def end_early(folder, status, rows_kept, spares):
    for run in find([folder]).runs:
        if run.facts["norm"] == spares:
            continue
        run.record.model_copy(update={"status": status, "steps_done": rows_kept}).write(run.folder / "run.json")
        for log in run.folder.glob("*.csv"):
            header, *lines = log.read_text().splitlines(keepends=True)
            log.write_text(header + "".join(line for line in lines if line.startswith("0,")))
            if not rows_kept or log.name == "measurements.csv":
                log.unlink()
