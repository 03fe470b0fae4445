"""Where and how many at a time a list of tasks trains."""

import importlib.util
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bnrepro.errors import BadInput
from bnrepro.machine import default_jobs
from bnrepro.progress import ProgressCallback
from bnrepro.sweeps.local import run_locally
from bnrepro.sweeps.plan import Tally, Task
from bnrepro.sweeps.slurm import run_on_slurm, slurm_parameters
from bnrepro.text import suggest

log = logging.getLogger(__name__)

LAUNCHERS = ("local", "slurm")


@dataclass(frozen=True)
class Launch:
    """What --jobs, --shard and --launcher ask for."""

    jobs: int | None
    part: slice  # of the tasks, that this shard trains
    slurm: dict[str, Any] | None  # submitit's parameters, or None to train on this machine

    @classmethod
    def of(
        cls, launcher: str, jobs: int | None, shard: str | None, slurm_table: dict[str, Any], dry_run: bool = False
    ) -> "Launch":
        """Check the flags and a sweep's [slurm] table. A dry run checks that table for a local launch too."""
        if launcher not in LAUNCHERS:
            raise BadInput(f"There is no launcher '{launcher}'. {suggest(launcher, LAUNCHERS)}")
        if launcher == "local":
            if dry_run and slurm_table:
                _check_slurm_table(slurm_table, jobs)
            return cls(jobs, shard_of(shard), None)
        parameters = slurm_parameters(slurm_table, jobs)
        if not (dry_run or shutil.which("sbatch")):
            raise BadInput("--launcher slurm needs sbatch, which is not on the PATH. Run this on the login node.")
        return cls(jobs, shard_of(shard), parameters)

    def train(self, name: str, tasks: list[Task], out: Path, progress: ProgressCallback) -> Tally:
        """Train what this shard's tasks lack. Slurm's logs go into `out`."""
        tally = Tally(name, tasks[self.part], progress)
        if not tally.pending:
            return tally
        if self.slurm:
            run_on_slurm(tally, out, self.slurm)
        else:
            gpus = _gpus_for(tally.pending)
            run_locally(tally, self._jobs_at_a_time(tasks, gpus), gpus)
        return tally

    def _jobs_at_a_time(self, tasks: list[Task], gpus: int) -> int:
        """Return --jobs, or else one a GPU, or else one a core. A heavy run on the CPU takes all the cores itself."""
        if self.jobs:
            return self.jobs
        if gpus:
            return gpus
        if all(task.job.settings.is_light for task in tasks):
            return default_jobs()
        return 1


def _check_slurm_table(table: dict[str, Any], jobs: int | None) -> None:
    if importlib.util.find_spec("submitit"):
        slurm_parameters(table, jobs)
    else:
        log.warning("The [slurm] table is not checked, since submitit is not installed.")


def _gpus_for(tasks: list[Task]) -> int:
    """Return how many GPUs the tasks can spread over. That is 0 if they train on the CPU."""
    if all(task.device == "cpu" for task in tasks):
        return 0
    import torch

    return torch.cuda.device_count() if all(task.takes_any_gpu for task in tasks) else 1


def shard_of(shard: str | None) -> slice:
    """Return the slice of the runs that --shard I/N takes.

    Shards take the runs in turn, so that each gets its share of the slow ones.
    """
    match = re.fullmatch(r"(\d+)/(\d+)", "1/1" if shard is None else shard)
    if match:
        number = int(match[1])
        shards = int(match[2])
        if 1 <= number <= shards:
            return slice(number - 1, None, shards)
    raise BadInput(f"--shard takes I/N with I from 1 to N, such as 1/3, not '{shard}'.")
