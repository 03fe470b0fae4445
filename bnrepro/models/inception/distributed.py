"""The processes that torchrun starts, as a team."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from bnrepro.errors import BnreproError
from bnrepro.models.trainer import Team

T = TypeVar("T")


class DistributedTeam(Team):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Bookkeeping goes by the CPU, and waits as long as checking all of ImageNet may take.
        self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=12))

    def as_leader(self, action: Callable[[], T]) -> T:
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (BnreproError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def maximum(self, value: int) -> int:
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return int(shared)

    def total(self, values: np.ndarray) -> np.ndarray:
        shared = torch.tensor(values)
        dist.all_reduce(shared, group=self.group)
        return shared.numpy()


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if dist.is_initialized():  # the caller's own script has done it
        yield DistributedTeam()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    library = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    dist.init_process_group(library, world_size=int(os.environ["WORLD_SIZE"]))
    try:
        yield DistributedTeam()
    finally:
        dist.destroy_process_group()
