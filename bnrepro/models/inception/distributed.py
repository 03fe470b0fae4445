"""The processes that torchrun starts, as one group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from bnrepro.errors import BadInput, BnreproError
from bnrepro.models.inception.backend import Backend
from bnrepro.models.trainer import ProcessGroup

T = TypeVar("T")


class DistributedProcessGroup(ProcessGroup):
    """The processes that torch.distributed has joined."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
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

    def require_same(self, backend: Backend) -> None:
        """Raise BadInput in every process, unless all compute on one kind of device and in one precision."""
        choices: list[Any] = [None] * self.size
        dist.all_gather_object(choices, f"{backend.device.type} in {backend.precision}", group=self.group)
        for rank, choice in enumerate(choices):
            if choice != choices[0]:
                raise BadInput(
                    f"Process 0 would train on {choices[0]}, and process {rank} on {choice}. "
                    "Look for a faulty GPU, or give a --device and a --precision that every process has."
                )


@contextmanager
def joined(backend: Backend) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun started, and yield their group.

    They meet through gloo, which they all have, and take NCCL only once they agree on CUDA.
    """
    is_ours = not dist.is_initialized()  # or else the caller's own script has joined them
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device)
    if is_ours:
        dist.init_process_group("gloo", world_size=int(os.environ["WORLD_SIZE"]))
    try:
        processes = DistributedProcessGroup()
        processes.require_same(backend)
        if is_ours and backend.device.type == "cuda" and dist.is_nccl_available():  # Windows has no NCCL
            processes.gradient_group = dist.new_group(backend="nccl")
        yield processes
    finally:
        if is_ours:
            dist.destroy_process_group()
