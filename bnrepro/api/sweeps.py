"""Work through many runs. These start workers, so a script calls them under `if __name__ == "__main__"`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bnrepro.api import Folders, PathLike, Where, as_conditions, as_path, as_paths, given, keywords_from, take_execution
from bnrepro.claims import catalogue
from bnrepro.claims.suites import Reproduction, Suite
from bnrepro.errors import BadInput
from bnrepro.race import RaceSettings
from bnrepro.race.protocol import RaceOutcome, race
from bnrepro.runs.execution import Execution
from bnrepro.runs.folder import DEFAULT_RUNS
from bnrepro.settings import look_up
from bnrepro.sweeps.grid import Grid, read_grid
from bnrepro.sweeps.launch import Launch
from bnrepro.sweeps.sweep import SweepOutcome, preview, run_grid
from bnrepro.terminal import progress_display


def run_sweep(
    file: PathLike,
    *,
    jobs: int | None = None,
    shard: str | None = None,
    launcher: str = "local",
    out: PathLike | None = None,
    data: PathLike | None = None,
    force: bool = False,
    tensorboard: bool = False,
    dry_run: bool = False,
    progress: bool = True,
) -> SweepOutcome:
    """Train what a sweep lacks, as `bnrepro sweep` does. `file` is a TOML file, or the name of a shipped sweep.

    The outcome has the `folder`, the number of `runs`, how many were `trained`, and why any are among the `failures`.
    """
    grid = _find_grid(file, as_path(data))
    launch = Launch.of(launcher, jobs, shard, grid.slurm, dry_run)
    folder = as_path(out) or DEFAULT_RUNS / grid.name
    if dry_run:
        commands = preview(grid, folder, launch, force, tensorboard)
        return SweepOutcome(folder, runs=len(commands), trained=0, failures={}, summary=None, commands=commands)
    with progress_display(progress) as show:
        return run_grid(grid, folder, launch, show, force, tensorboard, summarise=not shard)


def _find_grid(file: PathLike, data: Path | None) -> Grid:
    """Return the grid of a TOML file, or else of the shipped sweep that has this name."""
    path = Path(file).expanduser()
    if path.is_file():
        return read_grid(path, data)
    shipped = look_up("file or shipped sweep", str(file).removesuffix(".toml"), catalogue.SWEEPS)
    return shipped.expanded(data)


@keywords_from(RaceSettings, Execution)
def run_race(
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    shard: str | None = None,
    launcher: str = "local",
    slurm: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    progress: bool = True,
    **settings: Any,
) -> RaceOutcome:
    """Run the tuned race, or resume it, as `bnrepro race` does. The outcome has its `folder`, and if it `finished`."""
    if slurm and launcher != "slurm":
        raise BadInput("--slurm needs --launcher slurm.")
    values = given(settings)
    execution = take_execution(values)
    checked = RaceSettings.parse(values)
    with progress_display(progress) as show:
        return race(checked, as_path(data), as_path(out), jobs, shard, launcher, slurm, execution, dry_run, show)


def run_experiment(
    name: str, folders: Folders = None, *, where: Where = None, data: PathLike | None = None, progress: bool = True
) -> list[Path]:
    """Measure inside networks, as `bnrepro experiment` does. It returns the files that hold the findings."""
    experiment = look_up("experiment", name, catalogue.EXPERIMENTS)
    from bnrepro.claims import experiments

    with progress_display(progress) as show:
        return experiments.run_experiment(experiment, as_paths(folders), as_conditions(where), as_path(data), show)


def reproduce(
    suite: str = "fig1",
    *,
    jobs: int | None = None,
    data: PathLike | None = None,
    out: PathLike = "results",
    dry_run: bool = False,
    progress: bool = True,
) -> Reproduction:
    """Train what a suite lacks, and write its figures and its report, as `bnrepro reproduce` does.

    The outcome has the commands that were `missing`, the `seconds` forecast for them, the `report` and any `failures`.
    """
    chosen = Suite(suite, Path(out).expanduser(), jobs, as_path(data))
    with progress_display(progress) as show:
        return chosen.forecast() if dry_run else chosen.reproduce(show)
