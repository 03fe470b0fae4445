"""The commands that give verdicts on the paper's claims."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bnrepro
from bnrepro.cli.flags import Folders, Jobs, Json, Quiet, Reference, Where
from bnrepro.cli.plot import print_figures_table
from bnrepro.errors import RunFailed
from bnrepro.terminal.results import print_json
from bnrepro.text import counted, printable

if TYPE_CHECKING:
    from bnrepro.claims.verdicts import Judgement


def verify(
    folders: Folders = None,
    claim: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this claim, in detail. Repeatable.")
    ] = None,
    require: Annotated[list[str] | None, typer.Option(metavar="ID", help="Exit 1 unless it holds. Repeatable.")] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Every control, and the claims that were not run.")] = False,
    where: Where = None,
    reference: Reference = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Answer whether the paper was right, with a verdict on each claim."""
    from bnrepro.api.reading import UnmetRequirement
    from bnrepro.cli.verdicts import print_answer, print_in_detail, print_overview, print_summary

    def show(judgements: Sequence["Judgement"]) -> None:
        if as_json:
            print_json([judgement.as_json() for judgement in judgements])
        elif claim:
            print_in_detail(judgements)
        elif require:
            required = [judgement for judgement in judgements if judgement.claim.id in require]
            print_some = print_in_detail if show_all else print_summary
            print_some(required)
        elif show_all:
            print_answer(judgements)
            print_in_detail(judgements)
        else:
            print_overview(judgements)

    try:
        verdicts = bnrepro.verify(folders, claims=claim or [], require=require or [], where=where, reference=reference)
    except UnmetRequirement as unmet:
        show(unmet.judgements)
        raise
    show(verdicts.judgements)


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
    from bnrepro.cli.verdicts import print_summary

    outcome = bnrepro.reproduce(suite, jobs=jobs, data=data, out=out, dry_run=dry_run, progress=not quiet)
    judged = []
    files = []
    if outcome.report:
        judged = [judgement for judgement in outcome.report.judgements if judgement.reading.verdict != "not-run"]
        files = [outcome.report.page, *outcome.report.figures]

    if as_json:
        print_json(
            {
                "missing": outcome.missing,
                "seconds": round(outcome.seconds),
                "failures": {str(folder): reason for folder, reason in outcome.failures.items()},
                "files": files,
                "verdicts": [judgement.as_json() for judgement in judged],
            }
        )
    elif dry_run:
        print("\n".join(outcome.missing) if outcome.missing else "Nothing is missing.")
    else:
        if outcome.report and suite in outcome.report.tables:
            print_figures_table(outcome.report.tables[suite])
        print_summary(judged)
        print("", *files, sep="\n")
    if outcome.failures:
        raise RunFailed(f"{counted(len(outcome.failures), 'run')} failed. The same command tries them again.")
