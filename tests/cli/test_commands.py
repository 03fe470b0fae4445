import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
from rich.console import Console
from typer.testing import CliRunner

from bnrepro.claims.catalogue import CLAIMS, SWEEPS
from bnrepro.claims.suites import Suite
from bnrepro.cli import app
from bnrepro.errors import BadInput, BnreproError
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import Found
from bnrepro.terminal import results
from bnrepro.terminal.results import print_table
from tests.helpers import REFERENCE, ROOT, TINY_FLAGS, bnrepro, invoke, write_run, write_sweep


def imported(*arguments):
    finished = bnrepro(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert finished.returncode == 0
    return set(re.findall(r"\| +(\w+)$", finished.stderr, re.MULTILINE))


def test_each_command_imports_only_what_it_needs():
    assert imported("--help") & {"typer", "torch", "pandas", "numba", "matplotlib"} == {"typer"}
    assert imported("train-mnist", "--bn", "--steps", 60) & {"torch", "pandas", "numba"} == {"numba"}
    assert imported("plot", "fig1") & {"torch", "numba", "pandas"} == {"pandas"}
    assert Path("results/figures/fig1.png").exists()
    assert not imported("runs") & {"torch", "numba", "pandas"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train-mnist --bn --batch-size 1", "at least 2"),
        ("train-mnist --steps -1", "steps is -1"),
        ("train-mnist --lr nan", "finite"),
        ("train-mnist --data [red]", r"Cannot read \[red\]"),
        ("imagenet-variant bn-x6", "Did you mean"),
        ("imagenet-variant bn-x5 --device tpu", "device is 'tpu'"),
        ("evaluate run --crops 5", "1, 10 or 144"),
        ("plot fig11", "Did you mean 'fig1'"),
        ("verify --require mnist-fast", "Did you mean 'mnist-faster'"),
        ("sweep fig11", "Did you mean 'fig1'"),
        ("reproduce --suite everything", "Choose from"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message):
    with pytest.raises(BadInput, match=message):
        invoke(*arguments.split())
    assert not Path("results").exists()


def test_bad_input_is_one_message_and_status_2():
    finished = bnrepro("train-mnist", "--data", "[red]")
    assert (finished.returncode, finished.stdout) == (2, "")
    assert finished.stderr.startswith("Error: Cannot read [red]") and finished.stderr.count("\n") == 1


def test_track_activations_prints_each_layers_drift(idx):
    printed = invoke("track-activations", "--data", idx, "--steps", 100, "--out", "pair")
    assert re.findall(r"^(\d) +(With|Without) BN +\d\.\d+ +\d\.\d+", printed, re.MULTILINE) == [
        (layer, network) for layer in "123" for network in ("Without", "With")
    ]
    assert len(json.loads(invoke("runs", "pair", "--json"))) == 2


def test_runs_shows_what_differs_and_names_as_text():
    write_run(Path("results/runs/[red]x"), MnistSettings(lr=0.5), {0: 0.1, 50: 0.8, 100: 0.7}, "running")
    write_run(Path("results/runs/plain"), MnistSettings(), {0: 0.1})
    assert re.search(r"\[red\]x +interrupted +100 +80.00% +lr=0.5 *\n", invoke("runs"))


def test_dry_run_needs_no_data():
    assert re.search(
        "parameters +13,594,824", invoke("imagenet-variant", "inception", "--preset", "paper", "--dry-run")
    )


def test_evaluate_prints_one_json_object(photos):
    invoke("imagenet-variant", "bn-x30", *TINY_FLAGS, "--steps", 1, "--data", photos, "--out", "run")
    result = json.loads(invoke("evaluate", "run", "--json", "--limit", 7))
    assert (result["images"], result["top5"]) == (7, 1) and 0 <= result["top1"] <= 1


def test_require_gates_on_the_verdict():
    figure_1 = REFERENCE / "runs" / "fig1"
    listed = json.loads(invoke("verify", figure_1, "--require", "mnist-faster", "--json"))
    assert [each["id"] for each in listed] == list(CLAIMS)
    with pytest.raises(BnreproError, match="sigmoid has no runs") as refusal:
        invoke("verify", figure_1, "--claim", "mnist-stable", "--require", "sigmoid")
    assert refusal.value.exit_status == 1


def test_an_unmet_requirement_still_prints_the_verdicts():
    result = CliRunner().invoke(app, ["verify", "--require", "sigmoid", "--json"])
    assert [claim["id"] for claim in json.loads(result.stdout)] == list(CLAIMS) and result.exception.exit_status == 1


def test_the_summary_row_shows_a_control_that_fails():
    printed = invoke("verify", REFERENCE / "runs" / "bias-growth")
    assert re.search(r"bias-growth +holds \(C\)", printed) and "(C) A control contradicts" in printed
    assert "but a control fails" in Path(invoke("report", REFERENCE / "runs" / "bias-growth").strip()).read_text()


def test_help_cuts_nothing_at_80_columns_and_shows_no_python():
    for name, command in typer.main.get_command(app).commands.items():
        text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
        assert all(flag in text for flag in flags) and max(map(len, text.splitlines())) <= 80
        assert not re.search(r"<\w|\[\[|\]\]|\[default: \(|\u2026", text), text


@pytest.mark.posix
def test_runs_names_an_unreadable_folder_spells_out_escape_codes_and_tells_equal_names_apart(monkeypatch, caplog):
    for seed, name in enumerate(("a/same", "b/same", "\x1b[31mred", "secret/hidden")):
        write_run(Path("runs", name), MnistSettings(seed=seed), {0: 0.1})
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("secret"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    printed = invoke("runs", "runs")
    assert "runs/a/same" in printed and "runs/b/same" in printed and r"\x1b[31mred" in printed
    assert "Skipping runs/secret" in caplog.text


def test_figure_3_fits_a_narrow_terminal_without_breaking_a_number():
    printed = bnrepro("plot", "fig3", REFERENCE, FORCE_COLOR="1", TERM="xterm", COLUMNS="80").stdout
    assert printed.count("BN-x5-Sigmoid") == 2 and "31,000,000" in printed


def test_with_room_figure_3_is_one_table(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert invoke("plot", "fig3", REFERENCE).count("BN-x5-Sigmoid") == 1


@pytest.mark.parametrize("command", ["verify", "verify --all", "runs", "plot fig3", "plot fig4", "plot race"])
def test_in_a_pipe_no_line_is_over_80_columns(command):
    printed = invoke(*command.split(), "--reference")
    assert len(printed) > 500 and max(map(len, printed.splitlines())) <= 80


def test_verify_speaks_of_missing_runs_only_when_asked():
    figure_1 = REFERENCE / "runs" / "fig1"
    assert "x5-faster" not in invoke("verify", figure_1)
    assert "bnrepro sweep inception" in invoke("verify", figure_1, "--all")
    required = invoke("verify", figure_1, "--require", "mnist-faster")
    assert "mnist-faster" in required and "mnist-higher" not in required and "Was the paper" not in required


def test_many_runs_get_a_line_for_each_group_of_seeds():
    for seed in range(21):
        write_run(Path(f"runs/a{seed}"), MnistSettings(seed=seed, steps=10, eval_every=10), {0: 0.1, 10: seed / 100})
        write_run(Path(f"runs/b{seed}"), MnistSettings(bn=True, seed=seed, steps=10, eval_every=10), {0: 0.1, 10: 0.9})
    printed = invoke("runs", "runs")
    assert re.search(r"With BN .* 21 finished +90\.00%", printed) and "a20" not in printed
    assert len(json.loads(invoke("runs", "runs", "--json"))) == 42
    assert "a20" in invoke("runs", "runs", "--where", "bn=false")


@pytest.mark.parametrize("length", [50, 90])
def test_a_narrow_terminal_breaks_no_name(length, monkeypatch, capsys):
    monkeypatch.setattr(results, "_console", lambda: Console(force_terminal=True, width=80, color_system=None))
    results.print_table(["Run", "Differs by"], [["n" * length, "some=word " * 12]])
    printed = capsys.readouterr().out
    assert "n" * length in printed and printed.count("some=word") == 12


def test_reproduce_trains_only_what_is_missing_and_says_how_long_that_takes(monkeypatch):
    shutil.copytree(REFERENCE / "runs" / "fig1", "results/runs/fig1")
    monkeypatch.setattr("bnrepro.sweeps.launch.run_locally", pytest.fail)
    assert re.search("mnist-faster +holds", invoke("reproduce"))
    assert Path("results/figures/fig1.png").exists() and Path("results/report.html").exists()
    done, fresh = (json.loads(invoke("reproduce", "--dry-run", "--json", "--out", out)) for out in ("results", "new"))
    assert done["seconds"] < fresh["seconds"] / 3 and not Path("new").exists()
    assert (done["missing"], fresh["missing"]) == ([], [f"bnrepro sweep fig1 --out {Path('new/runs/fig1')}"])


def test_the_fig3_suite_prints_its_table(monkeypatch):
    for run in (REFERENCE / "runs" / "inception").glob("*_seed-1"):
        shutil.copytree(run, Path("results/runs/fig3", run.name))
    monkeypatch.setattr(Suite, "_make", lambda *_: {})
    printed = invoke("reproduce", "--suite", "fig3")
    assert "72.2%" in printed and re.search(r"BN-x5 +1 +[\d,]+ +\d\.\dx", printed)


def test_what_a_suite_lacks_is_listed_with_its_data(photos):
    (command,) = json.loads(invoke("reproduce", "--suite", "fig3", "--data", photos, "--dry-run", "--json"))["missing"]
    assert Path(command.removeprefix("bnrepro sweep fig3 --data ")).samefile(photos)


def test_finished_work_is_not_forecast():
    assert (
        Suite("mnist", REFERENCE, 1).forecast().seconds < 30 < 1000 < Suite("mnist", Path("no"), 1).forecast().seconds
    )


def test_scripts_get_json_and_silence(idx, no_workers, caplog):
    caplog.set_level("INFO", "bnrepro")
    for _ in range(2):
        run = json.loads(invoke("train-mnist", "--steps", 5, "--data", idx, "--json", "--quiet"))
    assert (run["status"], run["steps_done"]) == ("finished", 5) and Path(run["folder"]).is_dir()
    assert all(record.levelname == "WARNING" for record in caplog.records)
    sweep = json.loads(invoke("sweep", write_sweep("[settings]\nsteps = 5"), "--data", idx, "--json", "--quiet"))
    assert (sweep["runs"], sweep["trained"], sweep["failures"]) == (1, 1, {}) and Path(sweep["summary"]).exists()


def documented_commands():
    pages = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.stem != "extending")]
    blocks = [block for page in pages for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    needs = [need for claim in CLAIMS.values() for test in (claim.test, *claim.controls) for need in test.needs]
    commands = {line.strip() for line in lines if re.match(r" *bnrepro [a-z]", line) and "--help" not in line}
    return sorted(commands | {need.remedy(Found()) for need in needs})


def test_every_documented_command_parses_and_names_a_real_sweep():
    commands = typer.main.get_command(app).commands
    assert len(documented_commands()) > 30
    for line in documented_commands():
        _, name, *arguments = shlex.split(line, comments=True)
        file = commands[name].make_context(name, arguments).params.get("file")
        assert not file or file.endswith(".toml") or file in SWEEPS, line


def test_long_names_and_commands_fit_80_columns_and_a_command_can_still_be_copied(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "_".join(["decay-steps-60000"] * 8)
    command = ["bnrepro", "train-mnist", *["--out", "my own runs"] * 9]
    print_table(["Run", "Steps"], [[name, "60,000"]], note=f"To train it:\n  {shlex.join(command)}")
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80 and name in printed.replace("\n", "") and "60,000" in printed
    assert shlex.split(printed.partition("To train it:")[2].replace("\\\n", "")) == command
