"""The reference logs, and what the docs say of them."""

import re
from pathlib import Path

import pytest

from bnrepro.claims.catalogue import CLAIMS, FIGURES
from bnrepro.claims.mnist.fit import fits, gaps_to_paper, rms
from bnrepro.models.mnist.settings import PRESETS, MnistSettings
from bnrepro.plotting.drawing import Drawing
from bnrepro.runs.discovery import find
from scripts import make_reference
from scripts.write_tables import PAGES, Tables
from tests.helpers import REFERENCE, ROOT, paste, write_run

ON_THE_REFERENCE = pytest.mark.xdist_group("reference")


@pytest.fixture(scope="module")
def tables():
    return Tables()


@ON_THE_REFERENCE
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_logs_and_the_links_lead_somewhere(tables, page):
    text = page.read_text(encoding="utf-8")
    assert tables.filled_in(text) == text, "run `make docs`"
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


@ON_THE_REFERENCE
def test_the_reference_settles_every_claim_and_control(tables):
    readings = [reading for each in tables.judgements for reading in (each.reading, *each.controls)]
    lacking = {reading.commands[-1].partition(" --")[0] for reading in readings if not reading.sample}
    assert lacking <= {"bnrepro sweep inception-low-rate-x5"} and not tables.found.absent
    counts = {each.claim.id: each.reading.count for each in tables.judgements}
    assert (counts["mnist-stable"], counts["recurrent"], counts["ensemble"]) == ("10 seeds", "5 seeds", "1,000 images")
    assert counts["x5-diverges"] == "6 seeds"
    assert sum(path.stat().st_size for path in REFERENCE.rglob("*") if path.is_file()) < 35e6


@ON_THE_REFERENCE
def test_the_preset_is_the_fits_winner_and_holds_on_other_seeds(tables):
    best = fits(tables.found)[0]
    assert (best.lr, best.init_std) == (PRESETS["paper"]["lr"], PRESETS["paper"]["init_std"])
    fitted_on = {run.settings.seed for run in find([REFERENCE / "runs" / "fig1-fit"]).runs}
    for group, most in zip(tables.evidence.mnist_pair(plain=False), (0.8, 0.4), strict=True):
        assert (
            len({run.settings.seed for run in group.runs} - fitted_on) == 10 and rms(gaps_to_paper(group.runs)) < most
        )


def test_the_old_reference_stays_until_the_new_is_whole(monkeypatch):
    old = write_run(Path("reference/runs/old"), MnistSettings(), {0: 0.1})
    write_run(Path("next/runs/new"), MnistSettings(), {0: 0.1})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(make_reference, "write_report", lambda *_, **__: 1 / 0)
        make_reference.replace_reference(Path("next/runs"), Path("reference"))
    assert old.exists()
    make_reference.replace_reference(Path("next/runs"), Path("reference"))
    assert [run.name for run in find([Path("reference")]).runs] == ["new"] and not list(Path().glob(".reference*"))


def test_the_worked_examples_run(own_module, no_workers, idx, monkeypatch):
    """Each block that starts with a file's name is saved. The commands get short runs on small data."""
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("your-layer.md", "extending.md"))
    for name, source in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(re.sub(r"steps = \d+", "steps = 4", source))
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(CLAIMS, "rms-small-batch", __import__("rms_claims").CLAIMS[0])
    monkeypatch.setitem(FIGURES, "losses", Drawing(__import__("losses").draw))
    printed = [
        paste(line + f" --data {idx}" * (" sweep " in line)) for line in re.findall(r"^bnrepro .*", text, re.MULTILINE)
    ]
    assert "45 trained" in printed[1] and "On 5 seeds" in printed[3]
    assert {path.stem for path in Path("results/figures").iterdir()} == {"norms", "losses"}
