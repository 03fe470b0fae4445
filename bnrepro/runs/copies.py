"""Make each run count once, however often it was copied, and whatever the order in which it was found."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.runs.run import Result, Run

# Another CPU adds in another order. That can move a value, or tip a few images, by this much.
_ACROSS_MACHINES = 1e-3


def in_order_of_preference(copies: Sequence[Run]) -> list[Run]:
    """Copies of one seed. Those of the engine that does not count are left out."""
    if len(copies) == 1:
        return list(copies)
    best, *others = sorted(sorted(copies, key=lambda run: run.folder.resolve()), key=Run.completeness, reverse=True)
    kept = [best]
    for other in (run for run in others if not run.absent):
        if other.engine != best.engine:
            other.warn_once(f"Both engines ran {other.name}'s seed. The {best.engine} run counts: {best.folder}")
        elif any(_disagree(run, other) for run in kept):
            raise conflict(next(run for run in kept if _disagree(run, other)), other)
        else:
            kept.append(other)
    return kept


def conflict(first: Run | Result, second: Run | Result) -> BadInput:
    one, other = sorted(map(str, (first.folder, second.folder)))
    return BadInput(
        f"These have the same settings and seed, but different logs:\n  {one}\n  {other}\n"
        "To choose, give only the folders that hold one of them, or move the other away."
    )


def findings_disagree(first: Run | Result, second: Run | Result) -> bool:
    values = {finding[:4]: finding.value for finding in first.findings}
    pairs = [(values[each[:4]], each.value) for each in second.findings if each[:4] in values]
    return not all(np.isclose(a, b, equal_nan=True) for a, b in pairs)


def _tolerance(first: Run, second: Run) -> dict[str, Any]:
    if (first.record.hardware, first.record.versions) == (second.record.hardware, second.record.versions):
        return {"rtol": 1e-6}
    return {"rtol": _ACROSS_MACHINES, "atol": _ACROSS_MACHINES}


def _disagree(first: Run, second: Run) -> bool:
    """Where both have logged something."""
    _, ours, theirs = np.intersect1d(first.columns["step"], second.columns["step"], return_indices=True)
    for name in first.columns.keys() & second.columns.keys():
        both = first.columns[name][ours], second.columns[name][theirs]
        if not np.allclose(*both, equal_nan=True, **_tolerance(first, second)):
            return True
    if first.complete and second.complete and first.record.status != second.record.status:
        return True
    return findings_disagree(first, second) or _activations_disagree(first, second)


def _activations_disagree(first: Run, second: Run) -> bool:
    files = first.activations_file, second.activations_file
    if not all(path.exists() for path in files) or files[0].read_bytes() == files[1].read_bytes():
        return False
    both = first.activations.merge(second.activations, on=["step", "layer", "unit"])
    return not np.allclose(both.filter(regex=r"^p\d+_x"), both.filter(regex=r"^p\d+_y"), **_tolerance(first, second))


def without_repeats(seeds: Iterable[list[Run]]) -> list[list[Run]]:
    """Two seeds never give the same log, so one that does is a copy whose seed was edited."""
    kept: list[list[Run]] = []
    seen: dict[bytes, Run] = {}
    for copies in seeds:
        run = copies[0]
        logged = b"".join(
            run.columns[name].tobytes() for name in ("accuracy", "loss", "train_loss") if name in run.columns
        )
        if len(run.columns["step"]) > 1 and logged and seen.setdefault(logged, run) is not run:
            run.warn_once(f"{run.folder} has the very log of another seed, {seen[logged].folder}, so they count once.")
        else:
            kept.append(copies)
    return kept
