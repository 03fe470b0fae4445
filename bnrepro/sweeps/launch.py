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
    jobs: int | None
    part: slice
    slurm: dict[str, Any] | None

    @classmethod
    def of(
        cls, launcher: str, jobs: int | None, shard: str | None, slurm_table: dict[str, Any], dry_run: bool = False
    ) -> "Launch":
        if launcher not in LAUNCHERS:
            raise BadInput(f"There is no launcher '{launcher}'. {suggest(launcher, LAUNCHERS)}")
        if launcher == "local":
            if dry_run and slurm_table and importlib.util.find_spec("submitit"):
                slurm_parameters(slurm_table, jobs)
            elif dry_run and slurm_table:
                log.warning("The [slurm] table is not checked, since submitit is not installed.")
            return cls(jobs, shard_of(shard), None)
        parameters = slurm_parameters(slurm_table, jobs)
        if not (dry_run or shutil.which("sbatch")):
            raise BadInput("--launcher slurm needs sbatch, which is not on the PATH. Run this on the login node.")
        return cls(jobs, shard_of(shard), parameters)

    def train(self, name: str, tasks: list[Task], out: Path, progress: ProgressCallback) -> Tally:
        """Train what this shard's tasks lack. Slurm's logs go into `out`."""
        tally = Tally(name, tasks[self.part], progress)
        if tally.pending and self.slurm:
            run_on_slurm(tally, out, self.slurm)
        elif tally.pending:
            light = all(task.job.settings.is_light for task in tasks)
            gpus = _gpus_for(tally.pending)
            run_locally(tally, self.jobs or gpus or (default_jobs() if light else 1), gpus)
        return tally


def _gpus_for(tasks: list[Task]) -> int:
    """How many the tasks can spread over. 0 if they train on the CPU."""
    if all(task.device == "cpu" for task in tasks):
        return 0
    import torch

    free_to_move = all(task.device.startswith("cuda") and ":" not in task.job.execution.device for task in tasks)
    return torch.cuda.device_count() if free_to_move else 1


def shard_of(shard: str | None) -> slice:
    """Shards take the runs in turn, so that each gets its share of the slow ones."""
    match = re.fullmatch(r"(\d+)/(\d+)", "1/1" if shard is None else shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 1/3, not '{shard}'.")
    return slice(int(match[1]) - 1, None, int(match[2]))
