"""What this computer offers: cores, a cache folder and a description for the record."""

import os
import platform
from pathlib import Path

import platformdirs


def usable_cores() -> int:
    """The cores that this process may use, which under Slurm or taskset are fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
