"""The reference logs, and what the docs say of them."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bnrepro.claims.answer import answer
from bnrepro.claims.inception.sweeps import STALE_BASE_RATE
from bnrepro.claims.mnist import tuning
from bnrepro.claims.mnist.fit import fits, gaps_to_paper, rms
from bnrepro.models.mnist.settings import PRESETS, MnistSettings
from bnrepro.runs.curves import best_accuracy
from bnrepro.runs.discovery import find
from scripts import make_reference
from scripts.write_tables import PAGES, Tables
from tests.helpers import REFERENCE, ROOT, write_run

ON_THE_REFERENCE = pytest.mark.xdist_group("reference")


@pytest.fixture(scope="module")
def tables():
    return Tables()


@ON_THE_REFERENCE
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_logs_and_the_links_lead_somewhere(tables, page):
    text = page.read_text(encoding="utf-8")
    assert tables.filled_in(text) == text, "run `make docs`"
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, (
            anchor
        )


@ON_THE_REFERENCE
def test_the_reference_settles_every_claim_and_control(tables):
    readings = [reading for each in tables.judgements for reading in (each.reading, *each.controls)]
    assert [reading.test.measure for reading in readings if not reading.sample] == [] and not tables.found.absent
    counts = {each.claim.id: each.reading.count for each in tables.judgements}
    assert (counts["mnist-stable"], counts["recurrent"], counts["ensemble"]) == ("10 seeds", "5 seeds", "1,000 images")
    assert counts["x5-diverges"] == "6 seeds"
    assert sum(path.stat().st_size for path in REFERENCE.rglob("*") if path.is_file()) < 38e6


@ON_THE_REFERENCE
def test_the_preset_is_the_fits_winner_and_holds_on_other_seeds(tables):
    best = fits(tables.found)[0]
    assert (best.lr, best.init_std) == (PRESETS["paper"]["lr"], PRESETS["paper"]["init_std"])
    fitted_on = {run.settings.seed for run in find([REFERENCE / "runs" / "fig1-fit"]).runs}
    for group, most in zip(tables.evidence.mnist_pair(plain=False), (0.8, 0.4), strict=True):
        assert (
            len({run.settings.seed for run in group.runs} - fitted_on) == 10 and rms(gaps_to_paper(group.runs)) < most
        )


@ON_THE_REFERENCE
def test_the_tuned_settings_are_those_that_the_trials_chose(tables):
    assert tuning.choose_fastest(tables.evidence) == tuning.FASTEST
    assert tuning.choose_most_accurate(tables.evidence) == tuning.MOST_ACCURATE


@ON_THE_REFERENCE
@pytest.mark.parametrize("staleness", [3, 9])
def test_the_rate_for_late_gradients_won_its_trials_inside_the_grid(staleness):
    trials = find([REFERENCE / "runs" / "stale-trials"], [f"staleness={staleness}"]).runs
    rates = [run.settings.lr for run in trials]
    assert min(rates) < max(trials, key=best_accuracy).settings.lr == STALE_BASE_RATE < max(rates)


@ON_THE_REFERENCE
def test_the_answer_is_short_and_each_of_its_numbers_is_a_claims(tables):
    count, *paragraphs = answer(tables.judgements)
    text = " ".join(f"{opening} {sentences}" for opening, sentences in paragraphs)
    assert len(f"{count.text} {text}".split()) <= 350 and "no runs" not in text
    in_the_claims_tables = (ROOT / "docs" / "claims.md").read_text(encoding="utf-8")
    numbers = re.findall(r"\d+\.\d+", re.sub(r"(the paper's|bnrepro) [\d.]+", "", text))
    assert len(numbers) > 10
    for number in numbers:
        assert re.search(rf"\| [+-]?{re.escape(number)}(x|%| points) \[", in_the_claims_tables), number


@ON_THE_REFERENCE
def test_rewording_every_measure_leaves_the_answer_as_it_is(tables):
    def reworded(reading):
        return replace(reading, test=replace(reading.test, measure="Other words"))

    judgements = []
    for judgement in tables.judgements:
        reading = reworded(judgement.reading)
        controls = [reworded(control) for control in reversed(judgement.controls)]  # nor does their order matter
        claim = replace(judgement.claim, test=reading.test, controls=[control.test for control in controls])
        judgements.append(replace(judgement, claim=claim, reading=reading, controls=controls))
    assert answer(judgements) == answer(tables.judgements)


def test_the_old_reference_stays_until_the_new_is_whole(monkeypatch):
    old = write_run(Path("reference/runs/old"), MnistSettings(), {0: 0.1})
    write_run(Path("next/runs/new"), MnistSettings(), {0: 0.1})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(make_reference, "write_report", lambda *_, **__: 1 / 0)
        make_reference.replace_reference(Path("next/runs"), Path("reference"))
    assert old.exists()
    make_reference.replace_reference(Path("next/runs"), Path("reference"))
    assert [run.name for run in find([Path("reference")]).runs] == ["new"] and not list(Path().glob(".reference*"))


def test_the_worked_examples_run_on_a_copy_of_the_package(idx):
    """Each file is saved, and each diff is applied. The commands get short runs on small data."""
    text = re.sub(r"steps( = |=| )\d+", r"steps\g<1>4", (ROOT / "docs" / "extending.md").read_text(encoding="utf-8"))
    shutil.copytree(ROOT / "bnrepro", "bnrepro")
    for name, source in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(source)
    for name, anchor, added in re.findall(r"```diff\n--- (\S+)\n(?: (.*\n))?((?:\+.*\n)+)```", text):
        before, found, after = Path(name).read_text().partition(anchor or "\0")
        assert found == anchor
        Path(name).write_text(before + found + re.sub(r"(?m)^\+", "", added) + after)
    lines = re.findall(r"^bnrepro (.*)", text, re.MULTILINE)
    commands = [line + f" --data {idx}" * line.startswith(("sweep", "train")) for line in lines]
    script = f"""if True:
        import bnrepro.sweeps.launch, shlex
        from bnrepro.cli import app
        from tests.helpers import run_here
        bnrepro.sweeps.launch.run_locally = run_here
        for command in {commands}:
            app(shlex.split(command), standalone_mode=False)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", str(ROOT)])}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("45 trained", "10 trained", "halves-win", "clip-0.5"))
    assert {path.stem for path in Path("results/figures").iterdir()} == {"norms", "halves"}
