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

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_BYTES_A_JOB = 1_200_000_000  # a small Inception's peak on Imagenette; MNIST needs less


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm, taskset or a container's quota are fewer than all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> float:
    """In bytes: the machine's, or a container's limit. It is infinite where the system does not say."""
    memory = [limit for [limit] in (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))]
    if hasattr(os, "sysconf"):
        memory.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(memory, default=math.inf)


def default_jobs() -> int:
    """One a core, as far as the memory goes."""
    return max(1, int(min(usable_cores(), usable_memory() / _BYTES_A_JOB)))


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets them. Version 2 names no controller."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # no limit is no file, or "max", or -1
                texts = [(_CGROUPS / controller / group / name).read_text() for name in files]
                if min(numbers := [int(word) for text in texts for word in text.split()]) > 0:
                    yield numbers


def cache_folder() -> Path:
    return Path(os.environ.get("BNREPRO_CACHE") or platformdirs.user_cache_dir("bnrepro"))


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def describe_hardware() -> dict[str, str | int]:
    return {
        "processor": processor_name(),
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }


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
                lock = FileLock(core, timeout=0)
                held.enter_context(lock)
                held.enter_context(cleaned_up_at_a_stop(lock.release))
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
