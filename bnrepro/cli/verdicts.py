"""Print the verdicts on claims: a table of them all, or one in detail."""

from collections.abc import Sequence

from rich.text import Text

from bnrepro.claims.verdicts import HOLM_NOTE, Judgement, Reading
from bnrepro.runs.evidence import DetailNote
from bnrepro.terminal.results import print_table
from bnrepro.text import printable

_COLOURS = {"holds": "bold blue", "does-not-hold": "bold red", "inconclusive": "yellow", "not-run": "dim"}


def print_summary(judgements: Sequence[Judgement]) -> None:
    """Print a table with a row for each claim and for its chief controls, and notes under it."""
    data_sets = list(dict.fromkeys(judgement.reading.data for judgement in judgements if judgement.reading.data))
    rows = []
    notes = [f"[{number}] {name}" for number, name in enumerate(data_sets, start=1)]
    for judgement in judgements:
        rows += _rows_of_claim(judgement, data_sets)
        notes += _notes_on_claim(judgement)
    notes += _notes_on_missing_runs(judgements)
    notes += _notes_on_notation(judgements)
    notes.append("For a claim's measure and its controls, add --claim ID to `bnrepro verify`.")
    print_table(["Claim", "Verdict", "Measured [95%]", "Needs", "On"], rows, note="\n".join(notes), whole=(0, 2))


def _rows_of_claim(judgement: Judgement, data_sets: list[str]) -> list[list[str | Text]]:
    """Return the claim's row, then one for each measured control that has a short name."""
    reading = judgement.reading
    name = judgement.claim.id
    if not judgement.claim.is_papers_result:
        name += " *"
    basis = reading.count
    if reading.data:
        basis += f" [{data_sets.index(reading.data) + 1}]"

    rows = [_row(name, judgement.summary, reading, f"{basis} {reading.settings}".strip())]
    for control in judgement.controls:
        if control.test.short_name and control.sample:
            rows.append(_row(f"  {control.test.short_name}", control.marked_verdict, control, ""))
    return rows


def _row(name: str, verdict: str, reading: Reading, basis: str) -> list[str | Text]:
    colour = _COLOURS.get(reading.verdict or "", "")
    return [name, Text(verdict, colour), reading.measured_without_unit, reading.needed, basis]


def _notes_on_claim(judgement: Judgement) -> list[str]:
    """Return the claim's own notes, and one for each failing control that has no row in the table."""
    name = judgement.claim.id
    lines = []
    notes = [note for note in judgement.reading.notes if not isinstance(note, DetailNote)]  # --claim shows those
    if notes:
        lines.append(f"{name}: {' '.join(notes)}")
    for control in judgement.caveats:
        if not control.test.short_name:
            lines.append(f"{name}: A control does not hold. {control.test.measure}: {control.measured}.")
    return lines


def _notes_on_missing_runs(judgements: Sequence[Judgement]) -> list[str]:
    """Give the commands that make the missing runs. Claims that need the same command share a note."""
    claims_by_command: dict[str, list[str]] = {}
    for judgement in judgements:
        if judgement.reading.verdict == "not-run":
            command = " && ".join(judgement.reading.commands)
            claims_by_command.setdefault(command, []).append(judgement.claim.id)
    return [f"To get the runs for {', '.join(ids)}:\n  {command}" for command, ids in claims_by_command.items()]


def _notes_on_notation(judgements: Sequence[Judgement]) -> list[str]:
    """Explain the signs and marks that the table uses."""
    readings = []
    for judgement in judgements:
        readings += [judgement.reading, *judgement.controls]

    notes = []
    if any(judgement.reading.sample and judgement.claim.test.scale == "points" for judgement in judgements):
        notes.append("A value with a sign is in points of accuracy.")
    if any(reading.fails_holm for reading in readings):
        notes.append(HOLM_NOTE)
    if not all(judgement.claim.is_papers_result for judgement in judgements):
        notes.append("* Not a result of the paper.")
    return notes


def print_in_detail(judgement: Judgement) -> None:
    """Print what a claim says, its measure and every control."""
    claim = judgement.claim
    print(f"{claim.id} ({claim.section}): {claim.says}")
    if claim.paper:
        print(f"The paper's, on ImageNet: {claim.paper}")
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
    if reading.verdict == "not-run":
        lines.append(" && ".join(reading.commands))

    print(f"\n  {role}: {reading.test.measure}")
    for line in lines:
        if line:
            print(f"    {printable(line)}")
