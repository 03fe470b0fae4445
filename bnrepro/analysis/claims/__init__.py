"""Every claim, in the paper's order. A claim's definition is committed before the runs that test it."""

from collections.abc import Sequence

from bnrepro.analysis.claims import beyond, inception, method, mnist, training
from bnrepro.analysis.discovery import Found
from bnrepro.analysis.evidence import Evidence
from bnrepro.analysis.verdicts import Judgement, read
from bnrepro.errors import BadInput
from bnrepro.settings.base import suggest

CLAIMS = {claim.id: claim for part in (method, training, mnist, inception, beyond) for claim in part.CLAIMS}


def check_ids(ids: Sequence[str]) -> None:
    for name in ids:
        if name not in CLAIMS:
            raise BadInput(f"There is no claim '{name}'. {suggest(name, CLAIMS)}")


def verify(found: Found, ids: Sequence[str] = ()) -> list[Judgement]:
    """Judge these claims, or all of them, from the runs that were found."""
    check_ids(ids)
    evidence = Evidence(found)
    return [
        Judgement(claim, read(claim.test, evidence), [read(control, evidence) for control in claim.controls])
        for claim in CLAIMS.values()
        if not ids or claim.id in ids
    ]
