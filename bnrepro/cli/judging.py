"""The commands that give verdicts."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from bnrepro.cli.flags import Folders, Jobs, Json, Reference, Where
from bnrepro.cli.terminal import print_json, print_table, printable, progress_display
from bnrepro.errors import BnreproError, RunFailed

if TYPE_CHECKING:
    from bnrepro.analysis.verdicts import Judgement, Reading

log = logging.getLogger(__name__)

_COLOURS = {"holds": "bold blue", "does-not-hold": "bold red", "inconclusive": "yellow", "not-run": "dim"}


def verify(
    folders: Folders = None,
    claim: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this claim, in detail. Repeatable.")
    ] = None,
    require: Annotated[list[str] | None, typer.Option(metavar="ID", help="Exit 1 unless it holds. Repeatable.")] = None,
    where: Where = None,
    reference: Reference = False,
    as_json: Json = False,
) -> None:
    """Give a verdict on each of the paper's claims."""
    from bnrepro.analysis import claims
    from bnrepro.analysis.discovery import find, no_runs

    claims.check_ids(required := require or [])
    found = find(folders or [], where or [], reference)
    found.warn_of_absent()
    if not (found.runs or found.results):
        log.warning("%s", no_runs("runs", "bnrepro reproduce"))
    judgements = claims.verify(found, [*claim, *required] if claim else [])
    if as_json:
        print_json([judgement.as_json() for judgement in judgements])
    elif claim:
        for judgement in judgements:
            _print_in_detail(judgement)
    else:
        _print_summary(judgements)
    verdicts = {each.claim.id: each.reading.verdict for each in judgements}
    if unmet := [f"{name} is {verdicts[name]}" for name in required if verdicts[name] != "holds"]:
        raise BnreproError(f"A required claim is not shown to hold: {', '.join(unmet)}.")


def _row(name: str, verdict: str, reading: "Reading", basis: str) -> list[str | Text]:
    colour = _COLOURS.get(reading.verdict or "", "")
    return [name, Text(verdict, colour), reading.measured_without_unit, reading.needed, basis]


def _print_summary(judgements: list["Judgement"]) -> None:
    from bnrepro.analysis.verdicts import HOLM_NOTE

    data = list(dict.fromkeys(each.reading.data for each in judgements if each.reading.data))
    rows, remarks = [], [f"[{number}] {name}" for number, name in enumerate(data, start=1)]
    commands: dict[str, list[str]] = {}
    for each in judgements:
        name, reading = each.claim.id, each.reading
        source = f"{reading.count} [{data.index(reading.data) + 1}]" if reading.data else reading.count
        marked = name + ("" if each.claim.is_papers_result else " *")
        rows.append(_row(marked, each.summary, reading, f"{source} {reading.settings}".strip()))
        beside = [control for control in each.controls if control.test.short_name and control.sample]
        rows += [_row(f"  {control.test.short_name}", control.marked_verdict, control, "") for control in beside]
        if reading.notes:
            remarks.append(f"{name}: {' '.join(reading.notes)}")
        remarks += [f"{name}: A control does not hold. {c.test.measure}: {c.measured}." for c in each.caveats]
        if reading.verdict == "not-run":
            commands.setdefault(" && ".join(reading.commands), []).append(name)
    remarks += [f"To get the runs for {', '.join(names)}:\n  {command}" for command, names in commands.items()]
    if any(each.reading.sample and each.claim.test.scale == "points" for each in judgements):
        remarks.append("A value with a sign is in points of accuracy.")
    if any(reading.fails_holm for each in judgements for reading in (each.reading, *each.controls)):
        remarks.append(HOLM_NOTE)
    if not all(each.claim.is_papers_result for each in judgements):
        remarks.append("* Not a result of the paper.")
    remarks.append("For a claim's measure and its controls, add --claim ID to `bnrepro verify`.")
    print_table(["Claim", "Verdict", "Measured [95%]", "Needs", "On"], rows, note="\n".join(remarks), whole=(0, 2))


def _print_in_detail(judgement: "Judgement") -> None:
    claim = judgement.claim
    print(f"{claim.id} ({claim.section}): {claim.says}")
    if claim.paper:
        print(f"The paper's, on ImageNet: {claim.paper}")
    for reading in (judgement.reading, *judgement.controls):
        print(f"\n  {'Measure' if reading is judgement.reading else 'Control'}: {reading.test.measure}")
        needs = f", needs {reading.needed}" if reading.needed else ""
        outcome = ": ".join(filter(None, [reading.verdict, reading.measured])) + needs
        evidence = [reading.sample.ours, f"On {reading.basis}."] if reading.sample else []
        holm = ["It would not survive Holm's correction."] if reading.fails_holm else []
        to_run = [" && ".join(reading.commands)] if reading.verdict == "not-run" else []
        for line in filter(None, [outcome, *evidence, *reading.notes, *holm, *to_run]):
            print(f"    {printable(line)}")
    print()


def report(
    folders: Folders = None,
    where: Where = None,
    reference: Reference = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page. Default: results/report.html.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Save its figures here too.")] = None,
) -> None:
    """Write the verdicts and figures as one self-contained HTML page."""
    from bnrepro.figures.report import write_report

    print(write_report(folders or [], out, where or [], figures, reference).page)


def reproduce(
    suite: Annotated[str, typer.Option(metavar="NAME", help="fig1, fig3, mnist, inception or all.")] = "fig1",
    jobs: Jobs = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Inception's photographs. Default: Imagenette.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets runs/, figures/ and report.html.")] = Path("results"),
) -> None:
    """Train what is missing, then write the figures, the verdicts and the report."""
    from bnrepro import reproduce as suites

    with progress_display() as progress:
        made, failures = suites.reproduce(suite, out, jobs, data, progress)
    _print_summary([each for each in made.judgements if each.reading.verdict != "not-run"])
    print("", made.page, *made.figures, sep="\n")
    if failures:
        raise RunFailed(f"{len(failures)} runs failed. The same command tries them again.")
