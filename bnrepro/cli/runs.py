"""The command that lists runs. It is quick, since it loads neither torch nor pandas."""

import logging
from collections import Counter
from collections.abc import Sequence

from bnrepro.api.runs import open_runs
from bnrepro.cli.flags import Folders, Json, Quiet, Reference, Where
from bnrepro.runs.discovery import no_runs
from bnrepro.runs.listing import differences, list_runs
from bnrepro.runs.run import Run
from bnrepro.settings import spell_all
from bnrepro.terminal.results import print_json, print_table

log = logging.getLogger(__name__)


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
