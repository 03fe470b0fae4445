"""Check a user's normalization from Python."""

from dataclasses import replace
from pathlib import Path

from bnrepro.errors import BadInput
from bnrepro.models.norms.checks import LayerChecks, MakeLayer, run_checks
from bnrepro.models.norms.own_layer import own_layer
from bnrepro.terminal import progress_display


def check_layer(
    layer: MakeLayer | str,
    *,
    train: bool = False,
    out: str | Path | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> LayerChecks:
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
    if train and not isinstance(layer, str):
        raise BadInput('The contest trains in other processes, so it needs the layer by name, as "mine:Name".')
    print(checked := run_checks(own_layer(layer) if isinstance(layer, str) else layer))
    if train:
        from bnrepro.yours.contest import run_contest

        with progress_display(progress) as show:
            contest = run_contest(str(layer), Path(out).expanduser() if out else None, jobs, show)
        if contest:
            print(contest.table.markdown(aligned=True), contest.figure, sep="\n")
            return replace(checked, contest=[score._asdict() for score in contest.scores])
    return checked
