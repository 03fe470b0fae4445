"""Share the cores among the runs that are training on them, whoever started those."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bnrepro.machine import cache_folder, usable_cores


def _core_locks() -> list[Path]:
    """A lock file for each core. Runs on other hosts, or confined to other cores, have their own."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    place = hashlib.sha256(f"{platform.node()}{cores}".encode()).hexdigest()[:12]
    return [cache_folder() / "cores" / f"{place}-{core}.lock" for core in range(usable_cores())]


@contextmanager
def using_a_core() -> Iterator[None]:
    """Count as a live run. With every core taken, or no cache folder, the run goes on uncounted."""
    with ExitStack() as held:
        for core in _core_locks():
            with suppress(Timeout, OSError):
                held.enter_context(FileLock(core, timeout=0))
                break
        yield


def share_of_cores() -> int:
    taken = 0
    for core in _core_locks():
        try:
            with FileLock(core, timeout=0):
                pass
        except Timeout:
            taken += 1
        except OSError:
            break
    return max(1, usable_cores() // max(taken, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
