"""The command that lists runs. It is quick, since it loads neither torch nor pandas."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import mean
from typing import Any

from bnrepro.api.runs import open_runs
from bnrepro.cli.flags import Folders, Json, Quiet, Reference, Where
from bnrepro.runs.descriptions import describe_changes
from bnrepro.runs.discovery import no_runs
from bnrepro.runs.groups import Group, identity
from bnrepro.runs.listing import differences, list_runs
from bnrepro.runs.run import Run
from bnrepro.settings import spell_all
from bnrepro.terminal.results import print_json, print_table

log = logging.getLogger(__name__)

_MOST_RUNS_LISTED = 40


def runs(
    folders: Folders = None,
    where: Where = None,
    reference: Reference = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """List the runs, and the settings in which they differ."""
    found = open_runs(folders, where, reference)
    if not found:
        log.warning("No run matches." if where else no_runs("runs", "bnrepro train-mnist --bn"))
    if as_json:
        print_json(list_runs(found))
    elif len(found) > _MOST_RUNS_LISTED:
        _print_groups(found)
    elif found:
        _print_runs(found)


def _print_runs(found: Sequence[Run]) -> None:
    """Print a row for each run. Runs that share a name are shown by their folders."""
    name_counts = Counter(run.name for run in found)
    rows = []
    for listed, differing in zip(list_runs(found), differences(found), strict=True):
        name = listed["name"] if name_counts[listed["name"]] == 1 else listed["folder"]
        best = "" if listed["best_accuracy"] is None else f"{listed['best_accuracy']:.2%}"
        rows.append([name, listed["status"], f"{listed['steps_done']:,}", best, spell_all(differing)])
    print_table(["Run", "Status", "Steps", "Best", "Differs by"], rows, right=(2, 3))


def _print_groups(found: Sequence[Run]) -> None:
    """Print a row for the runs that differ only by their seed."""
    members: dict[Hashable, list[dict[str, Any]]] = {}
    labels: dict[Hashable, list[str]] = {}
    for run, listed in zip(found, list_runs(found), strict=True):
        key: Hashable = identity(run)
        if key not in members:
            labels[key] = [f"{run.settings.title} {describe_changes([Group([run])])}".strip(), run.facts["data"]]
        members.setdefault(key, []).append(listed)

    rows = []
    for key, group in members.items():
        statuses = Counter(listed["status"] for listed in group)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        bests = [listed["best_accuracy"] for listed in group if listed["best_accuracy"] is not None]
        rows.append([*labels[key], counts, f"{mean(bests):.2%}" if bests else ""])
    note = (
        f"{len(found):,} runs, with a row for each group of seeds. For single runs, add --where or --json. "
        "A run's best is its highest single evaluation, which verdicts never use."
    )
    print_table(["Group", "Data", "Runs", "Mean best"], rows, right=(3,), note=note)
