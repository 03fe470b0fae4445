"""The commands that give verdicts: on the paper, on a night's runs, and on a user's layer."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import bnrepro
from bnrepro.cli.flags import Folders, Jobs, Json, Quiet, Reference, Where
from bnrepro.cli.plot import print_figures_table
from bnrepro.errors import BnreproError, RunFailed
from bnrepro.models.norms.own_layer import own_layer
from bnrepro.terminal import print_json, print_table, progress_display
from bnrepro.text import counted, printable

if TYPE_CHECKING:
    from bnrepro.claims.verdicts import Judgement, Reading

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
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Answer whether the paper was right, with a verdict on each claim."""
    from bnrepro.api.reading import check_required, judge_claims
    from bnrepro.claims.answer import Answer

    judgements = judge_claims(folders, claim or [], require or [], where, reference)
    if as_json:
        print_json([judgement.as_json() for judgement in judgements])
    elif claim:
        for judgement in judgements:
            _print_in_detail(judgement)
    else:
        print(printable(Answer(judgements).text()), end="\n\n")
        _print_summary(judgements)
    check_required(judgements, require or [])


def _row(name: str, verdict: str, reading: "Reading", basis: str) -> list[str | Text]:
    colour = _COLOURS.get(reading.verdict or "", "")
    return [name, Text(verdict, colour), reading.measured_without_unit, reading.needed, basis]


def _print_summary(judgements: list["Judgement"]) -> None:
    from bnrepro.claims.verdicts import HOLM_NOTE
    from bnrepro.runs.evidence import DetailNote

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
        if notes := [note for note in reading.notes if not isinstance(note, DetailNote)]:  # --claim has those
            remarks.append(f"{name}: {' '.join(notes)}")
        unlisted = [control for control in each.caveats if not control.test.short_name]
        remarks += [f"{name}: A control does not hold. {c.test.measure}: {c.measured}." for c in unlisted]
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
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Write the verdicts and figures as one self-contained HTML page."""
    page = bnrepro.write_report(folders, where=where, reference=reference, out=out, figures=figures)
    if as_json:
        print_json({"file": page})
    else:
        print(printable(str(page)))


def reproduce(
    suite: Annotated[str, typer.Option(metavar="NAME", help="fig1, fig3, mnist, inception or all.")] = "fig1",
    jobs: Jobs = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Inception's photographs. Default: Imagenette.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets runs/, figures/ and report.html.")] = Path("results"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what is missing, and how long it will take.")] = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Train what is missing, then write the figures, the verdicts and the report."""
    made = bnrepro.reproduce(suite, jobs=jobs, data=data, out=out, dry_run=dry_run, progress=not quiet)
    judged = [each for each in made.report.judgements if each.reading.verdict != "not-run"] if made.report else []
    files = [made.report.page, *made.report.figures] if made.report else []
    if as_json:
        failures = {str(folder): why for folder, why in made.failures.items()}
        about = {"missing": made.missing, "seconds": round(made.seconds), "failures": failures}
        print_json(about | {"files": files, "verdicts": [each.as_json() for each in judged]})
    elif dry_run:
        print(*made.missing or ["Nothing is missing."], sep="\n")
    else:
        if made.report and suite in made.report.tables:
            print_figures_table(made.report.tables[suite])
        _print_summary(judged)
        print("", *files, sep="\n")
    if made.failures:
        raise RunFailed(f"{counted(len(made.failures), 'run')} failed. The same command tries them again.")


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier runs.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later ones.")],
    tolerance: Annotated[float, typer.Option(metavar="POINTS", help="A fall in accuracy that always passes.")] = 1.0,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Exit 1 if a group of runs got worse, diverged or is gone. Prints a Markdown table."""
    from bnrepro.plotting.comparison import comparison_table

    changes = bnrepro.compare(old, new, tolerance)
    if as_json:
        print_json([vars(change) | {"failed": change.failed} for change in changes])
    else:
        print(printable(comparison_table(changes, tolerance).markdown(aligned=True)))
    if failed := [f"{change.group}: {change.outcome}" for change in changes if change.failed]:
        raise BnreproError(f"Worse than before. {'; '.join(failed)}.")


def check_layer(
    layer: Annotated[str, typer.Argument(metavar="LAYER", help="module:Name, or 'module:Name(alpha=2)'.")],
    train: Annotated[
        bool, typer.Option("--train/--no-train", help="Also run the contest, which takes minutes.")
    ] = True,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For the contest. Default: results/check-layer.")
    ] = None,
    jobs: Jobs = None,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Check a normalization of your own, and compare it with others on MNIST. Exit 1 if a check fails."""
    make = own_layer(layer)
    from bnrepro.models.norms.checks import run_checks

    checked, contest = run_checks(make), None
    if not as_json:
        print_table(["Check", "Outcome", "Detail"], checked.checks, whole=(0, 1))
        print(flush=True, end="\n" * train)
    if train:
        from bnrepro.yours.contest import run_contest

        with progress_display(not quiet) as progress:
            contest = run_contest(layer, out, jobs, progress)
    if as_json:
        print_json(
            {
                "layer": layer,
                "passed": bool(checked),
                "failed": checked.failed,
                "checks": [check._asdict() for check in checked.checks],
                "contest": contest and [score._asdict() for score in contest.scores],
                "figure": contest and str(contest.figure),
            }
        )
    elif contest:
        table = contest.table
        print_table(table.titles, table.text_rows(), range(1, len(table.columns)), table.caption)
        print(f"\n{contest.figure}")
    if not checked:
        raise BnreproError(f"{layer} fails these checks: {', '.join(checked.failed)}.")
