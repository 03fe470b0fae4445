"""Make each run count once, however often it was copied, and whatever the order in which it was found."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bnrepro.errors import BadInput
from bnrepro.runs.run import Result, Run

# Another CPU adds in another order. That can move a value, or tip a few images, by this much.
_ACROSS_MACHINES = 1e-3


def in_order_of_preference(copies: Sequence[Run]) -> list[Run]:
    """Sort the copies of one seed, from the most complete. Those of another engine than the first are left out.

    Raises:
        BadInput: If two of them, from one release, have different logs.
    """
    if len(copies) == 1:
        return list(copies)
    by_folder = sorted(copies, key=lambda run: run.folder.resolve())
    best, *others = sorted(by_folder, key=Run.completeness, reverse=True)
    kept = [best]
    for other in others:
        if other.absent:
            continue
        if other.engine != best.engine:
            other.warn_once(f"Both engines ran {other.name}'s seed. The {best.engine} run counts: {best.folder}")
            continue
        contrary = next((run for run in kept if _disagree(run, other)), None)
        if contrary is None:
            kept.append(other)
        elif _release(contrary) != _release(other):  # releases round differently, and a high rate amplifies that
            other.warn_once(
                f"Two releases ran {other.name}'s seed, with other logs. This one counts: {contrary.folder}"
            )
        else:
            raise conflict(contrary, other)
    return kept


def _release(run: Run) -> str | None:
    return run.record.versions.get("bnrepro")


def conflict(first: Run | Result, second: Run | Result) -> BadInput:
    """Return the error for two folders that should be copies, and are not."""
    one, other = sorted([str(first.folder), str(second.folder)])
    return BadInput(
        f"These have the same settings and seed, but different logs:\n  {one}\n  {other}\n"
        "To choose, give only the folders that hold one of them, or move the other away."
    )


def findings_disagree(first: Run | Result, second: Run | Result) -> bool:
    """Return whether the two have different values for something that both have measured."""
    first_values = {finding.subject: finding.value for finding in first.findings}
    for finding in second.findings:
        if finding.subject not in first_values:
            continue
        if not np.isclose(first_values[finding.subject], finding.value, equal_nan=True):
            return True
    return False


def _tolerance(first: Run, second: Run) -> dict[str, Any]:
    """Return the keywords of `np.allclose` for these runs' logs."""
    if first.record.hardware == second.record.hardware and first.record.versions == second.record.versions:
        return {"rtol": 1e-6}
    return {"rtol": _ACROSS_MACHINES, "atol": _ACROSS_MACHINES}


def _disagree(first: Run, second: Run) -> bool:
    """Return whether the runs differ in anything that both have logged."""
    _, first_rows, second_rows = np.intersect1d(first.columns["step"], second.columns["step"], return_indices=True)
    for name in first.columns.keys() & second.columns.keys():
        first_values = first.columns[name][first_rows]
        second_values = second.columns[name][second_rows]
        if not np.allclose(first_values, second_values, equal_nan=True, **_tolerance(first, second)):
            return True
    if first.complete and second.complete and first.record.status != second.record.status:
        return True
    return findings_disagree(first, second) or _activations_disagree(first, second)


def _activations_disagree(first: Run, second: Run) -> bool:
    if not first.activations_file.exists() or not second.activations_file.exists():
        return False
    if first.activations_file.read_bytes() == second.activations_file.read_bytes():
        return False
    both = first.activations.merge(second.activations, on=["step", "layer", "unit"], suffixes=("_first", "_second"))
    first_percentiles = both.filter(regex=r"^p\d+_first")
    second_percentiles = both.filter(regex=r"^p\d+_second")
    return not np.allclose(first_percentiles, second_percentiles, **_tolerance(first, second))


def without_repeats(seeds: Iterable[list[Run]]) -> list[list[Run]]:
    """Leave out each seed, given as the list of its copies, that has the log of an earlier one.

    Two seeds never give the same log, so such a run is a copy whose seed was edited.
    """
    kept = []
    first_with_log: dict[bytes, Run] = {}
    for copies in seeds:
        run = copies[0]
        logged = _curves_as_bytes(run)
        if logged in first_with_log:
            original = first_with_log[logged]
            run.warn_once(f"{run.folder} has the very log of another seed, {original.folder}, so they count once.")
            continue
        if logged:
            first_with_log[logged] = run
        kept.append(copies)
    return kept


def _curves_as_bytes(run: Run) -> bytes:
    """Return the run's accuracies and losses, or nothing if it has too few rows to be told from another seed."""
    if len(run.columns["step"]) <= 1:
        return b""
    names = [name for name in ("accuracy", "loss", "train_loss") if name in run.columns]
    return b"".join(run.columns[name].tobytes() for name in names)
