"""Print the verdicts on claims: the answer, a line for each claim, or each in detail."""

from collections.abc import Sequence

from rich.text import Text

from bnrepro.claims.answer import answer
from bnrepro.claims.verdicts import HOLM_NOTE, Judgement, Reading
from bnrepro.runs.evidence import DetailNote
from bnrepro.terminal.results import print_command, print_paragraph, print_table
from bnrepro.text import counted

_COLOURS = {"holds": "bold blue", "does-not-hold": "bold red", "inconclusive": "yellow", "not-run": "dim"}


def print_answer(judgements: Sequence[Judgement]) -> None:
    """Print the answer that the judgements of all claims give."""
    for paragraph in answer(judgements):
        print_paragraph(paragraph.text, opening=paragraph.opening)
        print()


def print_overview(judgements: Sequence[Judgement]) -> None:
    """Print the answer, and a line for each claim that has runs."""
    print_answer(judgements)
    judged = [judgement for judgement in judgements if judgement.reading.verdict != "not-run"]
    if judged:
        print_summary(judged)
    missing = len(judgements) - len(judged)
    if missing:
        print_paragraph(
            f"There are no runs for {counted(missing, 'claim')}. Add --all for the commands that make them."
        )


def print_summary(judgements: Sequence[Judgement]) -> None:
    """Print a table with a row for each claim, and notes under it."""
    setups: list[str] = []
    rows = []
    claims_notes = []
    for judgement in judgements:
        reading = judgement.reading
        setup = "; ".join(part for part in (reading.data, reading.settings) if part)
        if setup and setup not in setups:
            setups.append(setup)
        footnote = f"[{setups.index(setup) + 1}]" if setup else ""
        rows.append(_row(judgement, footnote))
        shown = [note for note in reading.notes if not isinstance(note, DetailNote)]  # --claim shows the others
        if shown:
            claims_notes.append(f"{judgement.claim.id}: {' '.join(shown)}")

    notes = [f"[{number}] {setup}" for number, setup in enumerate(setups, start=1)]
    notes += claims_notes
    notes += _notes_on_missing_runs(judgements)
    notes += _notes_on_notation(judgements)
    notes.append("For a claim's interval and controls, add --claim ID to `bnrepro verify`.")
    print_table(["Claim", "Verdict", "Measured", "Needs", "On"], rows, note="\n".join(notes), whole=(0, 2))


def _row(judgement: Judgement, footnote: str) -> list[str | Text]:
    reading = judgement.reading
    name = judgement.claim.id
    if not judgement.claim.is_papers_result:
        name += "*"
    verdict = reading.marked_verdict
    if judgement.caveats:
        verdict += " (C)"
    return [name, Text(verdict, _COLOURS[str(reading.verdict)]), reading.estimate_with_unit, reading.needed, footnote]


def _notes_on_missing_runs(judgements: Sequence[Judgement]) -> list[str]:
    """Give the commands that make the missing runs. Claims that need the same command share a note."""
    claims_by_command: dict[str, list[str]] = {}
    for judgement in judgements:
        if judgement.reading.verdict == "not-run":
            command = "\n  ".join(judgement.reading.commands)
            claims_by_command.setdefault(command, []).append(judgement.claim.id)
    return [f"To get the runs for {', '.join(ids)}:\n  {command}" for command, ids in claims_by_command.items()]


def _notes_on_notation(judgements: Sequence[Judgement]) -> list[str]:
    """Explain the signs and marks that the table uses."""
    notes = []
    if any(judgement.reading.fails_holm for judgement in judgements):
        notes.append(HOLM_NOTE)
    if any(judgement.caveats for judgement in judgements):
        notes.append("(C) A control contradicts this verdict.")
    if not all(judgement.claim.is_papers_result for judgement in judgements):
        notes.append("* Not a result of the paper.")
    return notes


def print_in_detail(judgements: Sequence[Judgement]) -> None:
    """Print what each claim says, its measure and every control."""
    for judgement in judgements:
        claim = judgement.claim
        print_paragraph(claim.says, opening=f"{claim.id} ({claim.section}):")
        if claim.paper:
            print_paragraph(f"The paper's, on ImageNet: {claim.paper}")
        _print_reading("Measure", judgement.reading)
        for control in judgement.controls:
            _print_reading("Control", control)
        print()


def _print_reading(role: str, reading: Reading) -> None:
    outcome = ": ".join(part for part in (reading.verdict, reading.measured) if part)
    if reading.needed:
        outcome += f", needs {reading.needed}"

    lines = [outcome]
    if reading.sample:
        lines += [reading.sample.ours, f"On {reading.basis}."]
    lines += reading.notes
    if reading.fails_holm:
        lines.append("It would not survive Holm's correction.")

    print()
    print_paragraph(f"{role}: {reading.test.measure}", indent=2)
    for line in lines:
        if line:
            print_paragraph(line, indent=4)
    if reading.verdict == "not-run":
        for command in reading.commands:
            print_command(command, indent=4)
