"""What this computer offers: cores and a run's share of them, memory, a cache folder and a description."""

import hashlib
import math
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from bnrepro.signals import cleaned_up_at_a_stop

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_V2 = ""  # in place of a controller, since version 2 names none
_BYTES_A_JOB = 1_200_000_000  # a small Inception's peak on Imagenette; MNIST needs less


def usable_cores() -> int:
    """Count the cores that this process may use. Slurm, taskset or a container's quota may allow fewer than all."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    quotas = _cgroup_limits(_CGROUP_V2, "cpu.max") + _cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in quotas:
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> float:
    """Return the machine's memory or a container's limit, in bytes. It is infinite where the system does not say."""
    limits = _cgroup_limits(_CGROUP_V2, "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    sizes = [numbers[0] for numbers in limits]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes, default=math.inf)


def default_jobs() -> int:
    """Return how many runs to train at a time: one a core, as far as the memory goes."""
    jobs_that_fit = usable_memory() / _BYTES_A_JOB
    return max(1, int(min(usable_cores(), jobs_that_fit)))


def _cgroup_limits(controller: str, *files: str) -> list[list[int]]:
    """Return the numbers in these files, for each of our cgroups that sets a limit in them."""
    limits = []
    for folder in _cgroup_folders(controller):
        with suppress(OSError, ValueError):  # no limit is no file, or "max", or -1
            text = " ".join((folder / name).read_text() for name in files)
            numbers = [int(word) for word in text.split()]
            if min(numbers) > 0:
                limits.append(numbers)
    return limits


def _cgroup_folders(controller: str) -> list[Path]:
    """Return the folder of this process's cgroup, and those of the cgroups above it."""
    if not _OWN_CGROUPS.exists():
        return []
    folders = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [_CGROUPS / controller / group for group in (own, *own.parents)]
    return folders


def cache_folder() -> Path:
    """Return the folder for compiled kernels and downloads: $BNREPRO_CACHE, or else the user's cache folder."""
    return Path(os.environ.get("BNREPRO_CACHE") or platformdirs.user_cache_dir("bnrepro"))


def processor_name() -> str:
    """Return the processor's model, or its architecture where the system names none."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_hardware() -> dict[str, str | int]:
    """Return what a run's record says about this computer."""
    return {
        "processor": processor_name(),
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _core_locks() -> list[Path]:
    """Return a lock file for each core. Runs on other hosts, or confined to other cores, have their own."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    place = hashlib.sha256(f"{platform.node()}{cores}".encode()).hexdigest()[:12]
    return [cache_folder() / "cores" / f"{place}-{core}.lock" for core in range(usable_cores())]


@contextmanager
def using_a_core() -> Iterator[None]:
    """Hold one core's lock within the block, so that `share_of_cores` counts this run.

    With every core taken, or no cache folder, the run goes on uncounted.
    """
    with ExitStack() as held:
        for core in _core_locks():
            with suppress(Timeout, OSError):
                lock = FileLock(core, timeout=0)
                held.enter_context(lock)
                held.enter_context(cleaned_up_at_a_stop(lock.release))
                break
        yield


def share_of_cores() -> int:
    """Return how many cores each run gets, if the runs that are training now share them equally."""
    taken = 0
    for core in _core_locks():
        try:
            with FileLock(core, timeout=0):
                pass
        except Timeout:
            taken += 1
        except OSError:
            break
    torchrun_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, usable_cores() // max(taken, torchrun_processes))
