"""Check a user's normalization from Python."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bnrepro.errors import BadInput
from bnrepro.models.norms.own_layer import own_layer
from bnrepro.terminal import progress_display

if TYPE_CHECKING:
    from bnrepro.models.norms.checks import LayerChecks, MakeLayer
    from bnrepro.yours.contest import Contest


def check_layer(
    layer: "MakeLayer | str",
    *,
    train: bool = False,
    out: str | Path | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> "LayerChecks":
    """Check a normalization of your own for five common faults, and print a line for each.

    Args:
        layer: A class or a function, such that `layer(features)` gives an nn.Module. Or its name, as "mine:Name".
        train: Also run the contest on MNIST, as `bnrepro check-layer` does. It needs the layer by name, and a script
            must call it under `if __name__ == "__main__"`.
        out: The contest's folder, by default results/check-layer.
        jobs: The contest's runs at a time, by default one a core.
        progress: Show the contest's progress.

    Returns:
        A result that is true if no check failed. Its `failed` lists the ids of those that did. After a contest, its
        `contest` has a dict for each row of the table.

    Raises:
        BadInput: If the layer cannot be imported or made.
    """
    folder = Path(out).expanduser() if out else None
    checks, contest = run_checks_and_contest(
        layer, train=train, out=folder, jobs=jobs, progress=progress, show_checks=print
    )
    if contest:
        print(contest.table.markdown(aligned=True))
        print(contest.figure)
    return checks


def run_checks_and_contest(
    layer: "MakeLayer | str",
    *,
    train: bool,
    out: Path | None,
    jobs: int | None,
    progress: bool,
    show_checks: Callable[["LayerChecks"], None],
) -> tuple["LayerChecks", "Contest | None"]:
    """Do the work of `check_layer` and of `bnrepro check-layer`, which each print it in their own way.

    `show_checks` is called before the contest, which takes minutes. The contest is None if there was none.
    """
    if train and not isinstance(layer, str):
        raise BadInput('The contest trains in other processes, so it needs the layer by name, as "mine:Name".')
    make_layer = own_layer(layer) if isinstance(layer, str) else layer
    from bnrepro.models.norms.checks import run_checks  # only now, so that a wrong name need not wait for torch

    checks = run_checks(make_layer)
    show_checks(checks)
    if not train:
        return checks, None
    from bnrepro.yours.contest import run_contest

    with progress_display(progress) as show:
        contest = run_contest(str(layer), out, jobs, show)
    if contest:
        checks = replace(checks, contest=[score._asdict() for score in contest.scores])
    return checks, contest
